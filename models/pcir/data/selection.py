"""Choosing among a dataset's rows: by split, by what is known of their labels, and by sampling."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Literal, TypeVar

from pcir.data.conventions import TRAIN, Declared, split_name
from pcir.data.dataset import Dataset, Row
from pcir.errors import InputError

T = TypeVar("T")

_OR_ALL_NORMAL = "If all of DATA is normal tissue, say so with --all-normal."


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
        note = "all declared normal"
        return taken.noting(
            note, lambda: (replace(r, label=False, slide_label=False) for r in taken)
        )
    if all(row.is_unknown for row in dataset):
        if dataset.doubt:
            raise InputError(f"No labels were found in DATA. {dataset.doubt} {_OR_ALL_NORMAL}")
        if not any(row.is_tile for row in taken):
            note = "no labels, so all are taken as normal"
            return taken.noting(note, lambda: (replace(row, label=False) for row in taken))
    counts = Counter(row.is_unknown for row in taken)
    if not counts[False] and not (can_screen and all(row.slide for row in taken)):
        raise InputError(
            f"None of the {counts[True]:,} patches has a label or a slide with a diagnosis, so any "
            "could be tumour. Slides, and tiles cut from them, are never assumed to be normal. "
            f'List them in a manifest with a column "label". {_OR_ALL_NORMAL}'
        )
    unknown = f"label unknown: {counts[True]:,} of {counts.total():,}"
    return taken.noting(unknown, taken.rows) if counts[True] else taken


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
    missing = chosen - counts.keys()
    if missing or not chosen:
        wanted = f'in split "{_names(missing)}"' if missing else "outside the training split"
        found = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if name)
        hint = f"Its splits are: {found}. Choose with --split NAME, or --split all."
        hint = hint if found else "It has no splits, so leave out --split."
        raise InputError(f"DATA has no rows {wanted}. {hint}")
    size = sum(counts[name] for name in chosen)
    note = f"taking split {_names(chosen)} ({size:,} of {counts.total():,})"
    return replace(
        dataset.noting(note, lambda: (r for r in dataset if r.split in chosen)), size=size
    )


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
    return list(_round_robin(_round_robin(grouped(site, lambda row: row.slide)) for site in sites))


def _round_robin(groups: Iterable[Iterable[Row]]) -> Iterator[Row]:
    return (row for turn in zip_longest(*groups) for row in turn if row is not None)


def _names(splits: set[str | None]) -> str:
    return ", ".join(sorted(name or "(empty)" for name in splits))
