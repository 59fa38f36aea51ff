"""Drawing rows so that no site or slide crowds out the others."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import zip_longest

from pcir.data import Row


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def balanced_order(rows: Iterable[Row], seed: int = 0) -> list[Row]:
    """The rows in a random order whose every beginning is spread evenly over sites and slides."""
    shuffled = list(rows)
    random.Random(seed).shuffle(shuffled)
    sites = grouped(shuffled, lambda row: row.site)
    return list(_in_turn(_in_turn(grouped(site, lambda row: row.slide)) for site in sites))


def _in_turn(groups: Iterable[Iterable[Row]]) -> Iterator[Row]:
    return (row for turn in zip_longest(*groups) for row in turn if row is not None)
