"""Decides which of DATA's rows a run fits on, calibrates on, and is checked on."""

import hashlib
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from pcir.bundle.metadata import DataCounts, SiteCounts
from pcir.calibration.conformal import scores_needed
from pcir.data import Row, balanced_order, grouped
from pcir.errors import ImageError, InputError
from pcir.evaluation.metrics import MIN_SLIDES
from pcir.imaging.decode import read_image
from pcir.imaging.patches import check_shape, is_region
from pcir.imaging.tissue import is_background
from pcir.progress import track
from pcir.sites.fit import MIN_ANOMALIES
from pcir_training.options import Options

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.25
MAX_HELD_OUT = 1000  # For each site.
MAX_KNOWN = 2048  # Anomalous patches to learn from, unless --known-anomalies asks for more.
MAX_DIAGNOSED = 4096  # Unlabelled tiles of anomalous slides to learn from.
MAX_DIAGNOSED_SLIDES = 128  # That share them, so that each has enough tiles to show its lesion.
MAX_CHECKED = 400
MAX_CHECKED_TILES = 2048
MAX_TUNING = 1000
MAX_VALIDATION = 100  # Of each label.
MIN_FITTED = 8
MIN_FITTED_SLIDES = 10  # Of a site's normal slides, which come before its slide verdicts.
MAX_NATIVE_SIDE = 224  # Larger patches are shrunk to this, unless --input-size says otherwise.


@dataclass(frozen=True)
class Plan:
    """Readable rows, each list in an order that is spread over sites and slides."""

    fitted: list[Row]
    held_out: list[Row]  # Normal, for the threshold. No patient of `fitted` or `known` is here.
    known: list[Row]  # Anomalous, to learn from.
    unseen: list[Row]  # Anomalous, for the check.
    tuning: list[Row]  # Anomalous, to choose the weight by, and apart from `held_out` and `unseen`.
    diagnosed: list[Row]  # Unlabelled tiles of anomalous slides, to learn from.
    unseen_diagnosed: list[Row]  # Those of other slides, for a check if `unseen` are too few.
    validation: list[Row]  # The part of `held_out` and `unseen` whose AUROC is logged in training.
    native_side: int  # The commonest size of patch.
    counts: DataCounts
    digest: str  # Changes with any row's pixels, site, slide, patient or label.

    @property
    def sites(self) -> list[str]:
        """The sites that are fitted on, in order."""
        return sorted({row.site for row in self.fitted})


def make_plan(data: Iterable[Row], options: Options, *, use_diagnoses: bool = False) -> Plan:
    """Read the rows that a run will use, and split them by patient. Unknown rows are left out."""
    rows, seed, reader = with_patients(list(data)), options.seed, _Reader()
    normal = balanced_order((row for row in rows if row.label is False), seed)
    anomalous = balanced_order((row for row in rows if row.label), seed)
    # Where a slide has labelled anomalies, the rest of it may hold no tumour at all.
    explained = set(map(slide_of, anomalous))
    tiles = [row for row in rows if row.label is None and row.slide_label and row.slide]
    tiles = balanced_order((row for row in tiles if slide_of(row) not in explained), seed)

    fitted, held_out = _hold_out(reader.take(normal, options.max_patches), options, reader)
    if reader.repeats:
        log.warning("%d normal rows repeat another's pixels, and are left out.", reader.repeats)
    taught = groups(fitted)
    reserved, divided = groups(held_out) - taught, groups(held_out) & taught
    # Where a slide's normal patches are on both sides, its anomalies may be too.
    anomalous = [
        replace(row, slide=None, patient=None) if row.group in divided else row for row in anomalous
    ]
    sites = _comparable_sites(fitted, anomalous + tiles, options)
    known, unseen, tuning = _split_anomalies(anomalous, sites, taught, reserved, options, reader)
    taught, reserved = taught | groups(known), reserved | (groups(unseen) - taught)
    learns, checks = use_diagnoses and options.known_anomalies != 0, len(unseen) < MIN_ANOMALIES
    if learns and checks and len(set(map(slide_of, held_out))) >= MIN_SLIDES:
        slides = [own[0] for own in grouped(tiles, slide_of)]
        reserved |= groups(_hold_back(slides, MIN_SLIDES, taught, reserved, seed))
    free = [row for row in tiles if learns and row.site in sites and row.group not in reserved]
    diagnosed = reader.take(first_slides(free, MAX_DIAGNOSED_SLIDES), MAX_DIAGNOSED)
    taught |= groups(diagnosed)
    others = [row for row in tiles if checks and row.group not in taught and not row.is_selected]
    unseen_diagnosed = reader.take(first_slides(others, MAX_CHECKED_TILES // 32), MAX_CHECKED_TILES)

    # Where DATA names no slides, a patch that is listed twice could be learnt from and checked on.
    learnt = {reader.contents[id(row)] for row in known + tuning + diagnosed}
    unseen, unseen_diagnosed = (
        [row for row in checked if reader.contents[id(row)] not in learnt]
        for checked in (unseen, unseen_diagnosed)
    )
    count = min(len(held_out) // 3, len(unseen) // 3, MAX_VALIDATION) if options.auroc_checks else 0
    validation = held_out[:count] + unseen[:count] if count >= MIN_ANOMALIES else []
    counts = DataCounts(
        normal=len(normal),
        unlabelled=0,
        anomalous=len(anomalous),
        unknown=len(rows) - len(normal) - len(anomalous) - len(tiles),
        known_anomalies=len(known),
        normal_slides=len({slide_of(row) for row in rows if row.slide_label is False}),
        anomalous_slides=len({slide_of(row) for row in rows if row.slide_label}),
        diagnosed_tiles=len(diagnosed),
        unreadable=len(reader.skipped),
        sites=_site_counts(fitted, held_out),
    )
    parts = fitted, held_out, known, unseen, tuning, diagnosed, unseen_diagnosed, validation
    return Plan(*parts, reader.sides.most_common(1)[0][0], counts, reader.digest.hexdigest())


def _comparable_sites(normal: list[Row], others: list[Row], options: Options) -> set[str]:
    """Return the sites whose anomalies may be learnt from, which are those with normal patches."""
    sites = {row.site for row in others}
    lacking = sites - {row.site for row in normal}
    if not lacking or options.force or options.known_anomalies is not None:
        return sites
    log.warning(
        "Anomalies of %s are not learnt from: with no normal tissue from there, they would teach "
        "the site and not the lesion. Add some, or use --force.",
        ", ".join(sorted(lacking)),
    )
    return sites - lacking


def _split_anomalies(
    rows: list[Row],
    sites: set[str],
    taught: set[str],
    reserved: set[str],
    options: Options,
    reader: "_Reader",
) -> tuple[list[Row], list[Row], list[Row]]:
    """Divide anomalous rows into those to learn from, to check on, and to choose the weight by."""
    asked = options.known_anomalies
    held = _hold_back(rows, MIN_ANOMALIES, taught, reserved, options.seed) if asked is None else []
    free = [row for row in apart(rows, held, reserved) if row.site in sites]
    known = reader.take(free, MAX_KNOWN if asked is None else asked)
    if asked and len(known) < asked:
        log.warning(
            "--known-anomalies is %d, but only %d anomalous rows are readable and outside the "
            "slides held out for calibration.",
            *(asked, len(known)),
        )
    used = set(map(id, known))
    unused = [row for row in rows if id(row) not in used and not row.is_selected]
    others = apart(unused, known, taught)
    unseen = reader.take(others if len(others) >= MIN_ANOMALIES else unused, MAX_CHECKED)
    wanted = MAX_TUNING if options.pcir_weight == "auto" else 0
    return known, unseen, reader.take(apart(unused, unseen, reserved), wanted)


def _hold_back(
    rows: list[Row], needed: int, taught: set[str], reserved: set[str], seed: int
) -> list[Row]:
    """Choose a quarter of the rows for the check, unless it would need over half of them."""
    free = [row for row in apart(rows, [], taught | reserved) if not row.is_selected]
    if len(rows) < 2 * needed or not free:
        return []
    lacking = max(needed - sum(row.group in reserved for row in rows), 0)
    return split_rows(free, lacking, seed, whole_slides=True)[1]


def _site_counts(fitted: list[Row], held_out: list[Row]) -> dict[str, SiteCounts]:
    fits, holds = (Counter(row.site for row in rows) for rows in (fitted, held_out))
    slides = Counter(site for site, _, slide in set(map(slide_of, fitted + held_out)) if slide)
    return {
        site: SiteCounts(fitted=fits[site], held_out=holds[site], slides=slides[site])
        for site in sorted(fits | holds)
    }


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
        self.contents: dict[int, bytes] = {}
        self._normals: set[bytes] = set()
        self.glass: set[int] = set()

    def take(self, rows: list[Row], limit: int | None) -> list[Row]:
        taken: list[Row] = []
        rows = [row for row in rows if id(row) not in self.skipped]
        if limit == 0 or not rows:
            return taken
        for row in track(rows, "Reading", min(len(rows), limit or len(rows))):
            try:
                pixels = read_image(row.image)
                if not row.any_shape:  # A strip or a large region is refused at any input size.
                    height, width = pixels.shape[:2]
                    too_large = is_region(width, height, MAX_NATIVE_SIDE)
                    side = MAX_NATIVE_SIDE if too_large else min(width, height)
                    check_shape(width, height, side=side, patch_size=side)
            except ImageError as error:
                log.warning("Skipped %s: %s", row.path, error)
                self.skipped.add(id(row))
                continue
            content = self.contents[id(row)] = hashlib.sha256(pixels.tobytes()).digest()
            if is_background(pixels):
                self.glass.add(id(row))
            elif row.label is False:
                # A copy in the bank would give its twin in the calibration a score of zero.
                if content in self._normals:
                    self.repeats += 1
                    continue
                self._normals.add(content)
            self.sides[min(pixels.shape[:2])] += 1
            facts = (row.site, row.slide, row.patient, row.label, pixels.shape)
            self.digest.update(repr(facts).encode() + pixels.tobytes())
            taken.append(row)
            if len(taken) == limit:
                break
        return taken


def _hold_out(normals: list[Row], options: Options, reader: _Reader) -> tuple[list[Row], list[Row]]:
    def calibrates(row: Row) -> bool:
        return id(row) not in reader.glass and not row.is_selected

    needed, usable = scores_needed(options.false_alarm_rate), sum(map(calibrates, normals))
    if usable < needed or len(normals) - len(reader.glass) < needed + MIN_FITTED:
        others = f", apart from {len(normals) - usable} of bare glass or chosen by their score"
        raise InputError(
            f"There are {usable} readable normal patches{others * (usable < len(normals))}. "
            f"A false-positive rate of {options.false_alarm_rate:g} needs {needed} for calibration "
            f"and {MIN_FITTED} more to fit, and a useful model some hundreds. Label more as normal."
        )
    split = partial(split_rows, normals, needed, options.seed, counts=calibrates)
    fitted, held_out = split(whole_slides=True, slides_needed=needed)
    if sum(map(calibrates, held_out)) < needed or len(fitted) < MIN_FITTED:
        log.warning(
            "There are too few slides to hold whole ones out, so the threshold comes from patches "
            "of the fitted slides. Expect more false positives than promised on new slides."
        )
        fitted, held_out = split(whole_slides=False)
    by_site = grouped(filter(calibrates, held_out), lambda row: row.site)
    held_out = [row for site in by_site for row in site[: max(MAX_HELD_OUT, needed)]]
    return fitted, balanced_order(held_out, options.seed)


def split_rows(
    normals: list[Row],
    needed: int,
    seed: int,
    *,
    whole_slides: bool,
    slides_needed: int = 0,
    counts: Callable[[Row], bool] = lambda row: True,
) -> tuple[list[Row], list[Row]]:
    """Split into rows to fit and a quarter of each site to hold out, or more to reach `needed`.

    Only the rows that `counts` accepts go towards that number. A site that can spare them also
    has `slides_needed` of its normal WSIs held out.
    """

    def unit(row: Row) -> str | int:
        return row.group if whole_slides and row.group else id(row)

    def size(*units: list[Row]) -> int:
        return sum(counts(row) for rows in units for row in rows)

    def normal_slides(units: list[list[Row]]) -> int:
        tiles = (row for rows in units for row in rows if row.position and counts(row))
        return len({slide_of(row) for row in tiles if row.slide_label is False})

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
        free = [rows for rows in free if not all(row.is_selected for row in rows)]
        slide_quota = slides_needed * (normal_slides(units) >= slides_needed + MIN_FITTED_SLIDES)
        while free and (
            len(taken) < unit_quota or patches < patch_quota or normal_slides(taken) < slide_quota
        ):
            taken.append(free.pop())
            patches += size(taken[-1])
        held.update(unit(rows[0]) for rows in taken)
    return (
        [row for row in normals if unit(row) not in held],
        [row for row in normals if unit(row) in held],
    )


def slide_of(row: Row) -> tuple[str, str | None, str | None]:
    """Return what tells a row's slide from all others."""
    return row.site, row.patient, row.slide


def first_slides(rows: list[Row], count: int) -> list[Row]:
    """Keep the rows of the first `count` slides that occur."""
    kept = set(islice(dict.fromkeys(map(slide_of, rows)), count))
    return [row for row in rows if slide_of(row) in kept]


def apart(rows: list[Row], others: list[Row], closed: Iterable[str] = ()) -> list[Row]:
    """Keep the rows that are not among `others`, nor of their patients or the `closed` ones."""
    closed, taken = groups(others).union(closed), set(map(id, others))
    return [row for row in rows if row.group not in closed and id(row) not in taken]


def groups(rows: list[Row]) -> set[str]:
    """Return the patients, or else the slides, that these rows come from."""
    return {row.group for row in rows if row.group}
