"""What each experiment trains on and is tested on."""

import logging
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.data import TRAIN, UNDECLARED, Declared, Row, grouped, open_data, select_for_fitting
from pcir.errors import InputError
from pcir.imaging.decode import ImageSource, read_image
from pcir.imaging.stain import restain
from pcir_training.experiments.glyphs import STYLES, Drawing, Style, read_glyphs
from pcir_training.splits import groups, with_patients

log = logging.getLogger(__name__)

# Of haematoxylin and eosin. Both lie outside the range that training's stain jitter draws from.
STAIN_SHIFT = (0.5, 2.0)
TESTED_SHARE = 0.25  # Of DATA that has no test split of its own.


class Source(NamedTuple):
    """Where the images are, and how to read them. Synthetic ones are drawn at `canvas` px."""

    data: str
    validation: str | None = None
    declared: Declared = UNDECLARED
    left_out: str | None = None
    force: bool = False
    canvas: int = 64


class Environment(NamedTuple):
    """A test set. `shifts` counts the ways in which it differs from training."""

    name: str
    rows: list[Row]
    shifts: int


class Fold(NamedTuple):
    """A training set and its tests. `content` has rows and their classes, for pretraining."""

    name: str
    train: list[Row]
    tests: list[Environment]
    content: Sequence[tuple[Row, int]] = ()


@dataclass(frozen=True, slots=True)
class Restained:
    """An image that is given the test's stain shift when it is read."""

    image: ImageSource

    def read(self) -> NDArray[np.uint8]:
        """Decode the image, and shift its stain."""
        return restain(read_image(self.image), *STAIN_SHIFT)


def camelyon17(source: Source, centres: tuple[int, ...]) -> list[Fold]:
    """Train on these centres of Camelyon17-WILDS, and test on each centre."""
    sites = [f"centre-{centre}" for centre in centres]
    # The benchmark's in-distribution test is of other patches from its training slides.
    train, tested = _train_and_test(source._replace(force=True), "Camelyon17-WILDS", *sites)
    return [_fold("all", [row for row in train if row.site in sites], tested)]


def waterbirds(source: Source) -> list[Fold]:
    """Train on birds that are mostly on their usual backgrounds, and test with those swapped."""
    train, tested = _train_and_test(source, "a copy of Waterbirds", "land", "water")
    usual = [row for row in tested if row.label == (row.site == "water")]
    swapped = [row for row in tested if row.label != (row.site == "water")]
    tests = [Environment("usual backgrounds", usual, 0), Environment("swapped", swapped, 1)]
    return [Fold("all", train, _measurable(tests))]


def stain_shift(source: Source) -> list[Fold]:
    """Test on each site as it is, and restained."""
    fold = _fold("all", *_train_and_test(source))
    for name, rows, shifts in list(fold.tests):
        restained = [replace(row, image=Restained(row.image)) for row in rows]
        fold.tests.append(Environment(f"{name} restained", restained, shifts + 1))
    return [fold]


def by_site(source: Source) -> list[Fold]:
    """Train on every site but `left_out`, if one is, and test on each."""
    if not source.left_out:
        return [_fold("all", *_train_and_test(source))]
    train, tested = _train_and_test(source, "one of its sites to --leave-out", source.left_out)
    return [_without(source.left_out, train, tested)]


def leave_one_site_out(source: Source) -> list[Fold]:
    """Make a fold without each site in turn. One that cannot be tested only trains the others."""
    train, tested = _train_and_test(source)
    sites = {row.site for row in train if not row.label}
    testable = {test.name for test in _fold("all", train, tested).tests}
    if len(sites) < 2 or sites.isdisjoint(testable):
        raise InputError(
            "Leaving a site out needs normal patches from two sites, and test rows of both labels "
            f"from one of them. {source.data} has {', '.join(sorted(sites))}. Add a `site` column "
            "or --validation, or use the stain-shift experiment."
        )
    tested = [row for row in tested if row.site in testable]
    return [_without(site, train, tested) for site in sorted(sites & testable)]


def _without(site: str, train: list[Row], tested: list[Row]) -> Fold:
    return _fold(f"without {site}", [row for row in train if row.site != site], tested)


def synthetic(source: Source, normal: int, anomalous: int) -> list[Fold]:
    """Draw glyphs in two styles. Every test has the same unseen ones, and one more shift."""
    parts = {part: read_glyphs(Path(source.data).expanduser(), part) for part in ("train", "t10k")}

    def drawn(part: str, kind: int, shifts: int = 0) -> list[Row]:
        (glyphs, classes), rows = parts[part], []
        for index, site in zip(np.flatnonzero(classes == kind).tolist(), cycle(STYLES)):
            usual, shifted = STYLES[site]
            style = Style._make(shifted[:shifts] + usual[shifts:])
            drawing = Drawing(glyphs[index], style, source.canvas, 2 * index + (part == "train"))
            rows.append(Row(f"{part}/{index}", drawing, site, kind == anomalous))
        return rows

    tests = [
        Environment(name, drawn("t10k", normal, shifts) + drawn("t10k", anomalous, shifts), shifts)
        for shifts, name in enumerate(["no shift", *(f"+ {f}" for f in Style._fields[:-1])])
    ]
    content = [(row, k) for k in range(10) if k != anomalous for row in drawn("train", k)]
    train = drawn("train", normal) + drawn("train", anomalous)  # Anomalies only check the bundle.
    return [Fold("all", train, _measurable(tests), content)]


def _train_and_test(source: Source, what: str = "", *sites: str) -> tuple[list[Row], list[Row]]:
    """Read the training and test rows. If training lacks one of `sites`, ask for `what`."""
    train, tested = _read(source.data, source.declared)
    if not train:
        if splits := sorted({row.split for row in tested if row.split}):
            raise InputError(
                f'{source.data} has no rows in split "train", only in {", ".join(splits)}. Give '
                "the training patches as DATA, and these with --validation."
            )
        train, tested = tested, []
    if source.validation is not None:
        its_training, its_rest = _read(source.validation, source.declared)
        tested = its_rest or its_training
    elif not tested:
        train, tested = _set_tests_aside(train)
    if missing := set(sites) - {row.site for row in train}:
        raise InputError(f"{source.data} has no training rows from {min(missing)}. Give {what}.")
    _check_apart([row for row in train if not row.label], tested, force=source.force)
    return train, tested


def _read(location: str, declared: Declared) -> tuple[list[Row], list[Row]]:
    """Read the labelled rows of the training split, and those of the rest."""
    data = select_for_fitting(open_data(location, declared), replace(declared, split="all"))
    log.info("%s", data.description)
    rows = with_patients([row for row in data if row.label is not None])
    return [r for r in rows if r.split == TRAIN], [r for r in rows if r.split != TRAIN]


def _check_apart(trained: list[Row], tested: list[Row], *, force: bool) -> None:
    def place(row: Row) -> ImageSource:
        return os.path.normpath(row.image) if isinstance(row.image, str) else row.image

    places = set(map(place, trained))
    if both := [row for row in tested if place(row) in places]:
        raise InputError(
            f"{len(both):,} test rows, such as {both[0].path}, are training rows too, and would "
            "score as too normal. Take them out of one of the two."
        )
    if (shared := groups(trained) & groups(tested)) and not force:
        raise InputError(
            f"{len(shared)} patients or slides, such as {min(shared)}, have both training and test "
            "rows, which flatters the figures. Split by patient, or add --force."
        )


def _set_tests_aside(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    log.info("DATA has no test split, so %.0f%% of each site is set aside.", 100 * TESTED_SHARE)
    if not all(row.group for row in rows):
        log.warning("Without slide ids, tested patches may share a slide with trained ones.")
    aside: set[str] = set()
    for site in grouped(rows, lambda row: row.site):
        units = sorted({row.group or row.path for row in site})
        if len(units) == 1:
            log.warning('"%s" has one patient or slide, so it is not tested.', site[0].site)
            continue
        aside.update(random.Random(0).sample(units, max(round(TESTED_SHARE * len(units)), 1)))
    train = [row for row in rows if (row.group or row.path) not in aside]
    return train, [row for row in rows if (row.group or row.path) in aside]


def _fold(name: str, train: list[Row], tested: list[Row]) -> Fold:
    """Make a test of each site, with those that training has seen first."""
    seen, sites = {row.site for row in train if not row.label}, grouped(tested, lambda r: r.site)
    tests = (Environment(rows[0].site, rows, int(rows[0].site not in seen)) for rows in sites)
    return Fold(name, train, _measurable(sorted(tests, key=lambda t: (t.shifts, t.name))))


def _measurable(tests: Iterable[Environment]) -> list[Environment]:
    kept = []
    for test in tests:
        if {row.label for row in test.rows} >= {False, True}:
            kept.append(test)
        else:
            log.warning('"%s" lacks normal or anomalous rows, so it is not tested.', test.name)
    if not kept:
        raise InputError(
            "No test set has both normal and anomalous rows. Add a `label` column or more slides, "
            "or give labelled patches with --validation."
        )
    return kept
