"""Which of DATA's rows a command takes."""

from collections import Counter
from typing import Literal

from pcir.data.dataset import Dataset
from pcir.data.spellings import TRAIN, parse_split
from pcir.errors import InputError


def select_split(
    dataset: Dataset, split: str | None, *, default: Literal["train", "rest"]
) -> Dataset:
    """The rows of the chosen splits.

    Args:
        dataset: DATA, opened.
        split: One name, several with commas between, or "all".
        default: What to take when `split` is None. DATA that has no splits is then taken whole.
    """
    if split is not None and split.strip().casefold() == "all":
        return dataset
    counts = Counter(row.split for row in dataset)
    if split is not None:
        chosen = {parse_split(name.strip()) for name in split.strip(", ").split(",")}
    elif counts.keys() <= {None}:
        return dataset
    else:
        chosen = {TRAIN} if default == "train" else counts.keys() - {TRAIN}
    missing = chosen - counts.keys()
    if missing or not chosen:
        wanted = f'in split "{_names(missing)}"' if missing else "outside the training split"
        raise InputError(f"DATA has no rows {wanted}. {_cure(counts)}")
    count = sum(counts[name] for name in chosen)
    return Dataset(
        f"{dataset.description}; taking split {_names(chosen)} ({count:,} of {counts.total():,})",
        lambda: (row for row in dataset if row.split in chosen),
    )


def _names(splits: set[str | None]) -> str:
    return ", ".join(sorted(name or "(empty)" for name in splits))


def _cure(counts: Counter[str | None]) -> str:
    found = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if name)
    if not found:
        return "It has no splits, so leave out --split."
    return f"Its splits are: {found}. Choose with --split NAME, or --split all."
