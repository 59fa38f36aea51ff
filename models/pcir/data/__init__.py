"""DATA, whatever its form, as a stream of rows."""

from pcir.data.dataset import (
    DEFAULT_SITE,
    TRAIN,
    Dataset,
    Row,
    balanced_order,
    grouped,
    select_split,
    site_name,
)
from pcir.data.files import Limits
from pcir.data.open import Data, open_data, rows_of
from pcir.data.scale import check_scale, read_row, recorded_mpp

__all__ = [
    "DEFAULT_SITE",
    "TRAIN",
    "Data",
    "Dataset",
    "Limits",
    "Row",
    "balanced_order",
    "check_scale",
    "grouped",
    "open_data",
    "read_row",
    "recorded_mpp",
    "rows_of",
    "select_split",
    "site_name",
]
