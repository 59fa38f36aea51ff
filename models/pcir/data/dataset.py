"""What every kind of DATA becomes, a stream of rows, and the ways to select and sample them."""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Literal

from pcir.data.urls import Location
from pcir.errors import InputError
from pcir.imaging.decode import ImageSource

DEFAULT_SITE = "default"
TRAIN = "train"
_TRAIN_SPELLINGS = frozenset({"training", "trn", "trainset", "train set", "training set"})


@dataclass(frozen=True, slots=True)
class Row:
    """One patch, and what DATA says of it.

    Attributes:
        path: The patch's name as DATA gave it.
        image: Where its pixels are. Nothing is read until `read_row` is called.
        site: A hospital or scanner: what the paper calls an environment.
        label: True for anomalous, False for normal, None for unknown.
        slide: A group of patches that are not independent. A patient with no slide is a slide.
        split: Case-folded, with every spelling of the training split as "train".
        mpp: µm per pixel of the stored image, where known.
        any_shape: A photograph, which is resized whatever its size and aspect ratio.
        position: A tile's column and row in its slide's grid.
        slide_label: The diagnosis of the whole slide, where a slide manifest gives it.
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

    @property
    def group(self) -> str | None:
        """What a split must keep whole: the patient where there is one, else the slide."""
        return self.patient or self.slide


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
    """

    description: str
    rows: Callable[[], Iterator[Row]]
    skipped: Mapping[str, int] = field(default_factory=dict)
    root: Location | None = None
    files: tuple[Location, ...] = ()
    size: int | None = None

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def at(self, site: str | None) -> "Dataset":
        """Give every row the site `site`, if one is given."""
        if site is None:
            return self
        name = site_name(site)
        return replace(
            self,
            description=f"{self.description}; all as site {name}",
            rows=lambda: (replace(row, site=name) for row in self),
        )


def site_name(given: str | None) -> str:
    """Return the one spelling of a site, so that "Utrecht " and "utrecht" are the same place."""
    # A command line in another encoding arrives with surrogates, which cannot be stored.
    text = (given or "").encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", text.strip().casefold()) or DEFAULT_SITE


def split_name(given: str | None) -> str | None:
    """Return a split's name case-folded, with every spelling of the training split as "train"."""
    name = (given or "").strip().casefold()
    return TRAIN if name in _TRAIN_SPELLINGS else name or None


def describe_skipped(skipped: Mapping[str, int]) -> list[str]:
    """Return a phrase of a description for each reason to pass something over."""
    return [f"{reason} passed over: {count:,}" for reason, count in skipped.items() if count]


def select_split(
    dataset: Dataset, split: str | None, *, default: Literal["train", "rest"]
) -> Dataset:
    """Keep the rows of the chosen splits.

    Args:
        dataset: DATA, opened.
        split: One name, several with commas between, or "all".
        default: What to take when `split` is None. DATA that has no splits is then taken whole.
    """
    if split_name(split) == "all":
        return dataset
    counts = Counter(row.split for row in dataset)
    if split is not None:
        chosen = {split_name(name) for name in split.strip(", ").split(",")}
    elif counts.keys() <= {None}:
        return dataset
    else:
        chosen = {TRAIN} if default == "train" else counts.keys() - {TRAIN}
    missing = chosen - counts.keys()
    if missing or not chosen:
        wanted = f'in split "{_names(missing)}"' if missing else "outside the training split"
        found = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if name)
        hint = (
            f"Its splits are: {found}. Choose with --split NAME, or --split all."
            if found
            else "It has no splits, so leave out --split."
        )
        raise InputError(f"DATA has no rows {wanted}. {hint}")
    size = sum(counts[name] for name in chosen)
    share = f"{size:,} of {counts.total():,}"
    return replace(
        dataset,
        description=f"{dataset.description}; taking split {_names(chosen)} ({share})",
        rows=lambda: (row for row in dataset if row.split in chosen),
        size=size,
    )


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    """Group rows by `key`, in the order in which each group first appears."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def balanced_order(rows: Iterable[Row], seed: int = 0) -> list[Row]:
    """Shuffle rows so that every prefix is a sample stratified by site and slide."""
    shuffled = list(rows)
    random.Random(seed).shuffle(shuffled)
    sites = grouped(shuffled, lambda row: row.site)
    return list(_round_robin(_round_robin(grouped(site, lambda row: row.slide)) for site in sites))


def _round_robin(groups: Iterable[Iterable[Row]]) -> Iterator[Row]:
    return (row for turn in zip_longest(*groups) for row in turn if row is not None)


def _names(splits: set[str | None]) -> str:
    return ", ".join(sorted(name or "(empty)" for name in splits))
