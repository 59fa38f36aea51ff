"""What every kind of DATA becomes: a stream of rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter

from pcir.data.conventions import DEFAULT_SITE, site_name
from pcir.data.urls import Location
from pcir.imaging.decode import ImageSource


@dataclass(frozen=True, slots=True)
class Row:
    """One patch, and what DATA says of it.

    Attributes:
        path: Its name as DATA gave it. `image` is where its pixels are, for `read_row`.
        site: A hospital or scanner: what the paper calls an environment.
        label: True for anomalous, False for normal, None for unknown.
        slide: A group of patches that are not independent. A patient with no slide is a slide.
        mpp: µm per pixel of the stored image, where known.
        any_shape: A photograph, which is resized whatever its size and aspect ratio.
        position: A tile's column and row in its slide's grid.
        slide_label: The diagnosis of the whole slide.
        is_tile: It was cut from a WSI, and so is never assumed to be normal.
        is_selected: A reviewer chose it for labelling by its score, so it is no random sample. It
            may be trained on, but must set no threshold and no measured rate.
        unscored: Why `pcir slide` would not judge this tile, such as "ink" or "background".
    """

    path: str
    image: ImageSource
    site: str = DEFAULT_SITE
    label: bool | None = None
    slide: str | None = None
    patient: str | None = None
    split: str | None = None
    mpp: float | None = None
    any_shape: bool = False
    position: tuple[int, int] | None = None
    slide_label: bool | None = None
    is_tile: bool = False
    is_selected: bool = False
    unscored: str | None = None

    @property
    def group(self) -> str | None:
        """What a split must keep whole: the patient where there is one, else the slide."""
        return self.patient or self.slide

    @property
    def is_unknown(self) -> bool:
        """Whether it has no label and its slide has no diagnosis."""
        return self.label is None and self.slide_label is None


# With this, a row is copied three times as fast as by `replace`.
_after_site = attrgetter(*(one.name for one in fields(Row)[3:]))


@dataclass(frozen=True)
class Dataset:
    """Rows that can be iterated any number of times without being held in memory.

    Attributes:
        description: How DATA was read, in a line for the user.
        rows: Starts a fresh pass.
        skipped: How many files or lines were passed over, by reason.
        root: The folder from which the rows' relative paths start.
        files: The tables and array files that it is read from, which no output may replace.
        size: The number of rows, where opening counted them. Whoever filters `rows` resets it.
        doubt: What in DATA was not read and could be its labels, with the option that settles it.
    """

    description: str
    rows: Callable[[], Iterator[Row]]
    skipped: Mapping[str, int] = field(default_factory=dict)
    root: Location | None = None
    files: tuple[Location, ...] = ()
    size: int | None = None
    doubt: str | None = None

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def at(self, site: str | None) -> "Dataset":
        """Give every row the site `site`, if one is given."""
        if site is None:
            return self
        name = site_name(site)
        note = f"all as site {name}"
        return self.noting(
            note, lambda: (Row(r.path, r.image, name, *_after_site(r)) for r in self)
        )

    def noting(self, note: str, rows: Callable[[], Iterator[Row]]) -> "Dataset":
        """Give it other rows, and say in its description how they differ."""
        return replace(self, description=f"{self.description}; {note}", rows=rows)


def describe_skipped(skipped: Mapping[str, int]) -> list[str]:
    """Return a phrase of a description for each reason to pass something over."""
    return [f"{reason} passed over: {count:,}" for reason, count in skipped.items() if count]
