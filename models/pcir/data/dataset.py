"""What every kind of DATA becomes, a stream of rows, and how rows are chosen from it."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import zip_longest
from operator import attrgetter
from typing import Any, Literal, TypeVar

from pcir.data.conventions import DEFAULT_SITE, TRAIN, Declared, site_name, split_name
from pcir.data.urls import Location
from pcir.errors import InputError
from pcir.imaging.decode import ImageSource

T = TypeVar("T")
Facts = dict[str, Any]  # What a table's row or a folder's name says of a file, by `Row`'s fields.

_OR_ALL_NORMAL = "If all of DATA is normal tissue, say so with --all-normal."


@dataclass(slots=True, unsafe_hash=True)  # Never changed. Frozen, it takes five times as long.
class Row:
    """One patch, and what DATA says of it."""

    path: str  # Its name, as DATA gave it.
    image: ImageSource  # Where its pixels are, for `read_row`.
    site: str = DEFAULT_SITE  # A hospital or scanner: what the paper calls an environment.
    label: bool | None = None  # True for anomalous, False for normal, None for unknown.
    slide: str | None = None  # Patches that are not independent. A patient with no slide is one.
    patient: str | None = None
    split: str | None = None
    mpp: float | None = None  # µm per pixel of the stored image, where known.
    any_shape: bool = False  # A photograph, which is resized whatever its size and aspect ratio.
    position: tuple[int, int] | None = None  # A tile's column and row in its slide's grid.
    slide_label: bool | None = None  # The diagnosis of the whole slide.
    is_tile: bool = False  # It was cut from a WSI, and so is never assumed to be normal.
    # A reviewer chose it by its score, so it may train, but sets no threshold or measured rate.
    is_selected: bool = False
    unscored: str | None = None  # Why `pcir slide` would not judge this tile, such as "ink".

    @property
    def group(self) -> str | None:
        """What a split must keep whole: the patient where there is one, else the slide."""
        return self.patient or self.slide

    @property
    def is_unknown(self) -> bool:
        """Whether it has no label and its slide has no diagnosis."""
        return self.label is None and self.slide_label is None


# With the fields after its site, a row is copied three times as fast as by `replace`.
_rest = attrgetter(*(one.name for one in fields(Row)[3:]))


@dataclass(frozen=True)
class Dataset:
    """Rows that can be iterated any number of times without being held in memory."""

    description: str  # How DATA was read, in a line for the user.
    rows: Callable[[], Iterator[Row]]  # Starts a fresh pass.
    skipped: Mapping[str, int] = field(default_factory=dict)  # What was passed over, by reason.
    root: Location | None = None  # The folder from which the rows' relative paths start.
    files: tuple[Location, ...] = ()  # Its tables and array files, which no output may replace.
    size: int | None = None  # Its rows, where opening counted them. Whoever filters them resets it.
    doubt: str | None = None  # What was not read and could be its labels, and what settles that.

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def at(self, site: str | None) -> "Dataset":
        """Give every row the site `site`, if one is given."""
        if site is None:
            return self
        name = site_name(site)
        return self.noting(f"all as site {name}", lambda r: Row(r.path, r.image, name, *_rest(r)))

    def noting(self, note: str, change: Callable[[Row], Row | None] = lambda row: row) -> "Dataset":
        """Change each row, or drop it by returning None, and say so in the description."""
        description = f"{self.description}; {note}"
        return replace(self, description=description, rows=lambda: filter(None, map(change, self)))


def describe_skipped(skipped: Mapping[str, int]) -> list[str]:
    """Return a phrase of a description for each reason to pass something over."""
    return [f"{reason} passed over: {count:,}" for reason, count in skipped.items() if count]


def select_for_fitting(
    dataset: Dataset, declared: Declared, *, can_screen: bool = False
) -> Dataset:
    """Take the split that a model or a threshold is fitted on, and settle which rows are normal.

    Afterwards a row is normal only if its label is False. One whose label is None is unknown.

    If any split has a label, a row with none is unknown. Otherwise patches are normal, unless
    something unread could be their label. Tiles never are. DATA of which nothing is then known is
    refused, unless it has slides and the caller `can_screen` them for the normal ones.
    """
    taken = select_split(dataset, declared.split, default="train")
    if declared.all_normal:
        if anomalous := next((row for row in taken if row.label or row.slide_label), None):
            raise InputError(
                f"--all-normal contradicts DATA, which calls {anomalous.path} or its slide "
                "anomalous. Leave out the option, and give the normal rows their label."
            )
        return taken.noting("all declared normal", partial(replace, label=False, slide_label=False))
    if all(row.is_unknown for row in dataset):
        if dataset.doubt:
            raise InputError(f"No labels were found in DATA. {dataset.doubt} {_OR_ALL_NORMAL}")
        if not any(row.is_tile for row in taken):
            return taken.noting("no labels, so all taken as normal", partial(replace, label=False))
    counts = Counter(row.is_unknown for row in taken)
    if not counts[False] and not (can_screen and all(row.slide for row in taken)):
        raise InputError(
            f"None of the {counts[True]:,} patches has a label or a slide with a diagnosis, so any "
            "could be tumour. Slides, and tiles cut from them, are never assumed to be normal. "
            f'List them in a manifest with a column "label". {_OR_ALL_NORMAL}'
        )
    unknown = f"label unknown: {counts[True]:,} of {counts.total():,}"
    return taken.noting(unknown) if counts[True] else taken


def select_split(
    dataset: Dataset, split: str | None, *, default: Literal["train", "rest"]
) -> Dataset:
    """Keep the rows of the splits that `split` names, or else of `default`, if DATA has splits."""
    if split_name(split) == "all":
        return dataset
    counts = Counter(row.split for row in dataset)
    if split is not None:
        chosen = {split_name(name) for name in split.strip(", ").split(",")}
    elif counts.keys() <= {None}:
        return dataset
    else:
        chosen = {TRAIN} if default == "train" else counts.keys() - {TRAIN}
    if (missing := chosen - counts.keys()) or not chosen:
        wanted = f'in split "{_names(missing)}"' if missing else "outside the training split"
        found = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if name)
        hint = f"Its splits are: {found}. Choose with --split NAME, or --split all."
        hint = hint if found else "It has no splits, so leave out --split."
        raise InputError(f"DATA has no rows {wanted}. {hint}")
    size = sum(counts[name] for name in chosen)
    note = f"taking split {_names(chosen)} ({size:,} of {counts.total():,})"
    return replace(dataset.noting(note, lambda r: r if r.split in chosen else None), size=size)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group items by `key`, in the order in which each group first appears."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def balanced_order(rows: Iterable[Row], seed: int = 0) -> list[Row]:
    """Shuffle rows so that every prefix is a sample stratified by site and slide."""
    shuffled = list(rows)
    random.Random(seed).shuffle(shuffled)
    sites = grouped(shuffled, lambda row: row.site)
    return _in_turn(_in_turn(grouped(site, lambda row: row.slide)) for site in sites)


def _in_turn(groups: Iterable[list[Row]]) -> list[Row]:
    return [row for turn in zip_longest(*groups) for row in turn if row is not None]


def _names(splits: set[str | None]) -> str:
    return ", ".join(sorted(name or "(empty)" for name in splits))
