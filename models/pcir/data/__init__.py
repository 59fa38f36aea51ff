"""DATA, whatever its form, as a stream of rows."""

from pcir.data.dataset import Dataset, Row
from pcir.data.open import open_data
from pcir.data.splits import select_split

__all__ = ["Dataset", "Row", "open_data", "select_split"]
