"""Decides which of DATA's rows a run fits on, calibrates on, and is checked on."""

import hashlib
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from pcir.bundle.metadata import DataCounts, SiteCounts
from pcir.calibration.conformal import patches_needed
from pcir.data import Row, balanced_order, grouped
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import read_image
from pcir.imaging.patches import check_shape, is_region
from pcir.imaging.tissue import is_background
from pcir.progress import track
from pcir.sites.fit import MIN_ANOMALIES

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.25
MAX_HELD_OUT = 1000  # For each site.
MAX_CHECKED = 400
MAX_TUNING = 1000
MAX_VALIDATION = 100  # Of each label.
MIN_FITTED = 8
MAX_NATIVE_SIDE = 224  # Larger patches are shrunk to this, unless --input-size says otherwise.


class SplitSettings(Protocol):
    """The training options that decide how rows are split."""

    @property
    def seed(self) -> int:
        """The seed of every draw."""

    @property
    def max_patches(self) -> int | None:
        """The most normal patches to take."""

    @property
    def known_anomalies(self) -> int:
        """How many anomalous patches training may use."""

    @property
    def false_alarm_rate(self) -> float:
        """The promised rate, which sets how many patches calibration needs."""

    @property
    def pcir_weight(self) -> float | str:
        """The penalty's weight, or "auto"."""

    @property
    def auroc_checks(self) -> int:
        """How often training logs a validation AUROC."""


@dataclass(frozen=True)
class Plan:
    """Readable rows, each list in an order that is spread over sites and slides.

    Attributes:
        held_out: Normal rows for the threshold. They share no patient with `fitted` or `known`.
        known: Anomalous rows that the detector may learn from.
        unseen: Anomalous rows that the finished model is checked on.
        native_side: The commonest size of patch.
        tuning: Anomalous rows for choosing the weight. They share no patient with `held_out` or
            `unseen`.
        validation: The part of `held_out` and `unseen` whose AUROC is logged during training.
        digest: Changes with any row's pixels, site, slide, patient or label.
    """

    fitted: list[Row]
    held_out: list[Row]
    known: list[Row]
    unseen: list[Row]
    native_side: int
    counts: DataCounts
    tuning: list[Row] = field(default_factory=list)
    digest: str = ""
    validation: list[Row] = field(default_factory=list)

    @property
    def sites(self) -> list[str]:
        """The sites that are fitted on, in order."""
        return sorted({row.site for row in self.fitted})


def make_plan(data: Iterable[Row], options: SplitSettings) -> Plan:
    """Read the rows that a run will use, and split them by patient."""
    rows = with_patients(list(data))
    normal_rows = [row for row in rows if not row.label]
    anomalous_rows = balanced_order((row for row in rows if row.label), options.seed)
    unlabelled = sum(row.label is None for row in rows)
    reader = _Reader()
    normals = reader.take(balanced_order(normal_rows, options.seed), options.max_patches)
    fitted, held_out = _hold_out(normals, options, reader.is_tissue)
    if reader.repeats:
        log.warning("%d normal rows repeat another's pixels, and are left out.", reader.repeats)

    reserved = groups(held_out)
    known = reader.take(
        [row for row in anomalous_rows if row.group not in reserved], options.known_anomalies
    )
    if len(known) < options.known_anomalies:
        log.warning(
            "--known-anomalies is %d, but only %d anomalous rows are readable and outside the "
            "slides held out for calibration.",
            *(options.known_anomalies, len(known)),
        )
    seen, used = groups(fitted + known), set(map(id, known))
    unused = [row for row in anomalous_rows if id(row) not in used]
    apart = [row for row in unused if row.group not in seen]
    unseen = reader.take(apart if len(apart) >= MIN_ANOMALIES else unused, MAX_CHECKED)
    closed, checked = reserved | groups(unseen), set(map(id, unseen))
    tuning = reader.take(
        [row for row in unused if row.group not in closed and id(row) not in checked],
        MAX_TUNING if options.pcir_weight == "auto" else 0,
    )
    counts = DataCounts(
        normal=len(normal_rows),
        unlabelled=unlabelled,
        anomalous=len(anomalous_rows),
        known_anomalies=len(known),
        unreadable=len(reader.skipped),
        sites={
            site: SiteCounts(
                fitted=sum(row.site == site for row in fitted),
                held_out=sum(row.site == site for row in held_out),
                slides=len({row.slide for row in normals if row.site == site and row.slide}),
            )
            for site in sorted({row.site for row in normals})
        },
    )
    _log_split(counts)
    side = reader.sides.most_common(1)[0][0]
    validation = _validation_rows(held_out, unseen) if options.auroc_checks else []
    digest = reader.digest.hexdigest()
    return Plan(fitted, held_out, known, unseen, side, counts, tuning, digest, validation)


def _validation_rows(held_out: list[Row], unseen: list[Row]) -> list[Row]:
    count = min(len(held_out) // 3, len(unseen) // 3, MAX_VALIDATION)
    return held_out[:count] + unseen[:count] if count >= MIN_ANOMALIES else []


def _log_split(counts: DataCounts) -> None:
    known, others = counts.known_anomalies, counts.anomalous - counts.known_anomalies
    log.info(
        "%d normal rows (%d of them unlabelled); %s are left out of the fit.",
        *(counts.normal, counts.unlabelled),
        f"{known} anomalous rows are learnt from, and {others}"
        if known
        else f"{others} anomalous rows",
    )
    for site, own in counts.sites.items():
        log.info("%s: %d patches to fit, %d held out.", site, own.fitted, own.held_out)


def with_shuffled_sites(plan: Plan, seed: int) -> Plan:
    """Shuffle the sites of the fitted patches, as a control. The split stays the same."""
    sites = random.Random(seed).sample([row.site for row in plan.fitted], len(plan.fitted))
    fitted = [replace(row, site=site) for row, site in zip(plan.fitted, sites, strict=True)]
    return replace(plan, fitted=fitted, digest=f"{plan.digest} shuffled")


def with_patients(rows: list[Row]) -> list[Row]:
    """Give all of a slide's rows the patient that some of them name, so that it is not split."""
    patients = {(row.site, row.slide): row.patient for row in rows if row.slide and row.patient}
    return [
        row if row.patient else replace(row, patient=patients.get((row.site, row.slide or "")))
        for row in rows
    ]


class _Reader:
    """Opens each chosen image once, so that a bad one is found before the run and not in it."""

    def __init__(self) -> None:
        self.sides: Counter[int] = Counter()
        self.skipped: set[int] = set()
        self.digest = hashlib.sha256()
        self.repeats = 0
        self._seen: set[bytes] = set()
        self._glass: set[int] = set()

    def is_tissue(self, row: Row) -> bool:
        return id(row) not in self._glass

    def take(self, rows: list[Row], limit: int | None) -> list[Row]:
        taken: list[Row] = []
        rows = [row for row in rows if id(row) not in self.skipped]
        if limit == 0 or not rows:
            return taken
        for row in track(rows, "Reading", min(len(rows), limit or len(rows))):
            try:
                pixels = read_image(row.image)
                _check_shape(row, *pixels.shape[1::-1])
            except ImageError as error:
                log.warning("Skipped %s: %s", row.path, error)
                self.skipped.add(id(row))
                continue
            if is_background(pixels):
                self._glass.add(id(row))
            elif not row.label:
                # A copy in the bank would give its twin in the calibration a score of zero.
                if (content := hashlib.sha256(pixels.tobytes()).digest()) in self._seen:
                    self.repeats += 1
                    continue
                self._seen.add(content)
            self.sides[min(pixels.shape[:2])] += 1
            facts = (row.site, row.slide, row.patient, row.label, pixels.shape)
            self.digest.update(repr(facts).encode() + pixels.tobytes())
            taken.append(row)
            if len(taken) == limit:
                break
        return taken


def _check_shape(row: Row, width: int, height: int) -> None:
    """Refuse a strip or a large region. The model's input size is not known yet."""
    if not row.any_shape:
        too_large = is_region(width, height, MAX_NATIVE_SIDE)
        side = MAX_NATIVE_SIDE if too_large else min(width, height)
        check_shape(width, height, side=side, patch_size=side)


def _hold_out(
    normals: list[Row], options: SplitSettings, is_tissue: Callable[[Row], bool]
) -> tuple[list[Row], list[Row]]:
    needed = patches_needed(options.false_alarm_rate)
    if (tissue := sum(map(is_tissue, normals))) < needed + MIN_FITTED:
        glass = f", apart from {len(normals) - tissue} of bare glass" * (tissue < len(normals))
        raise InputError(
            f"There are {tissue} readable normal patches to train on{glass}. "
            f"A false-alarm rate of {options.false_alarm_rate:g} needs {needed} for calibration "
            f"and {MIN_FITTED} more to fit, and a useful model some hundreds."
        )
    split = partial(split_normals, normals, needed, options.seed, counts=is_tissue)
    fitted, held_out = split(whole_slides=True)
    if sum(map(is_tissue, held_out)) < needed or len(fitted) < MIN_FITTED:
        log.warning(
            "There are too few slides to hold whole ones out, so the threshold comes from patches "
            "of the fitted slides. Expect more false alarms than promised on new slides."
        )
        fitted, held_out = split(whole_slides=False)
    elif (share := len(held_out) / len(normals)) > 0.4 and groups(held_out):
        log.warning(
            "%.0f%% of the normal patches are held out, not a quarter, since the threshold needs "
            "%d or more from whole slides. That leaves %d of %d slides to fit on: add slides.",
            *(100 * share, needed, len(groups(fitted)), len(groups(normals))),
        )
    by_site = grouped(filter(is_tissue, held_out), lambda row: row.site)
    held_out = [row for site in by_site for row in site[: max(MAX_HELD_OUT, needed)]]
    return fitted, balanced_order(held_out, options.seed)


def split_normals(
    normals: list[Row],
    needed: int,
    seed: int,
    *,
    whole_slides: bool,
    counts: Callable[[Row], bool] = lambda row: True,
) -> tuple[list[Row], list[Row]]:
    """Split into rows to fit and a quarter of each site to hold out, or more to reach `needed`.

    Only the rows that `counts` accepts go towards that number.
    """

    def unit(row: Row) -> str | int:
        return row.group if whole_slides and row.group else id(row)

    def size(*units: list[Row]) -> int:
        return sum(counts(row) for rows in units for row in rows)

    sites = [grouped(site, unit) for site in grouped(normals, lambda row: row.site)]
    # A patient or slide may occur at two sites, and neither may lose its last one to the other.
    kept: set[str | int] = set()
    for units in sites:
        random.Random(seed).shuffle(units)
        if kept.isdisjoint(unit(rows[0]) for rows in units):
            kept.add(unit(units[0][0]))
    held: set[str | int] = set()
    for units in sites:
        unit_quota = min(HELD_OUT_SHARE * len(units), MAX_HELD_OUT)
        patch_quota = math.ceil(needed * size(*units) / size(normals))
        taken = [rows for rows in units if unit(rows[0]) in held]
        patches = size(*taken)
        free = [rows for rows in units if (u := unit(rows[0])) not in held and u not in kept]
        while free and (len(taken) < unit_quota or patches < patch_quota):
            taken.append(free.pop())
            patches += size(taken[-1])
        held.update(unit(rows[0]) for rows in taken)
    return (
        [row for row in normals if unit(row) not in held],
        [row for row in normals if unit(row) in held],
    )


def groups(rows: list[Row]) -> set[str]:
    """Return the patients, or else the slides, that these rows come from."""
    return {row.group for row in rows if row.group}
