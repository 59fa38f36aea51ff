"""DATA, whatever its form, as a stream of rows.

A source (a table, a folder, an array file or a published set) gives rows by the conventions and by
what the user declared, and the rows make a `Dataset`.
"""

# Everything that is imported here is for other packages.
# ruff: noqa: F401, I001
# mypy: implicit-reexport

from pcir.data.conventions import DEFAULT_SITE, TRAIN, quoted, site_name
from pcir.data.conventions import UNDECLARED, Columns, Declared, Normal
from pcir.data.dataset import Dataset, Facts, Row, describe_skipped
from pcir.data.dataset import balanced_order, grouped, select_for_fitting, select_split
from pcir.data.files import Limits, image_in, open_zip, walk
from pcir.data.labels import Labels, meaning
from pcir.data.layouts import read_layout
from pcir.data.manifest import MANIFEST, Manifest, check_spelling
from pcir.data.open import Data, Images, OneOrEach, open_data, rows_of
from pcir.data.scale import TILES_RECORD, check_scale, read_row, recorded_mpp, row_maker
from pcir.data.sources.arrays import ArrayImage
from pcir.data.tables import DataFrame
