"""What every kind of DATA becomes: a stream of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pcir.data.sites import DEFAULT_SITE, site_name
from pcir.imaging.decode import ImageSource


@dataclass(frozen=True, slots=True)
class Row:
    """One patch, and what DATA says of it.

    Attributes:
        path: The patch's name as DATA gave it.
        image: Where its pixels are. Nothing is read until `images.read_image` is called.
        label: True for anomalous, False for normal, None for unknown.
        slide: A group of patches that are not independent. A patient with no slide is a slide.
        split: Case-folded, with every spelling of the training split as "train".
    """

    path: str
    image: ImageSource
    site: str = DEFAULT_SITE
    label: bool | None = None
    slide: str | None = None
    patient: str | None = None
    split: str | None = None

    @property
    def group(self) -> str | None:
        """What a split must keep whole: the patient where there is one, else the slide."""
        return self.patient or self.slide


@dataclass(frozen=True)
class Dataset:
    """Rows that can be gone through any number of times without being held in memory.

    Attributes:
        description: How DATA was read, in a line for the user.
        rows: Starts a fresh pass.
    """

    description: str
    rows: Callable[[], Iterator[Row]]

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def at(self, site: str | None) -> "Dataset":
        """Every row as from `site`, if one is given."""
        if site is None:
            return self
        name = site_name(site)
        description = f"{self.description}; all as site {name}"
        return Dataset(description, lambda: (replace(row, site=name) for row in self))
