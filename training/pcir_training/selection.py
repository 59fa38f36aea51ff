"""`--pcir-weight auto`: leave-one-site-out selection over the paper's grid."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.data import Row
from pcir.errors import InputError
from pcir.imaging.decode import read_image, resize
from pcir.imaging.stain import restain
from pcir.sites.fit import MIN_ANOMALIES
from pcir_training.options import WEIGHT_GRID, Options
from pcir_training.splits import MIN_FITTED, Plan, apart, split_rows
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.devices import choose_device
from pcir_training.trainer.distributed import broadcast, is_rank_zero
from pcir_training.trainer.fit import fit_detector, input_side, measure_auroc
from pcir_training.trainer.guards import TrainingFailed

log = logging.getLogger(__name__)

MIN_REAL_SITES = 3  # With fewer, leaving one out leaves the penalty no pair of sites.
MIN_SCORED = 10
MAX_SCORED = 500

Pixels = NDArray[np.uint8]


class Fold(NamedTuple):
    """A plan without one site, that site's rows, and normal rows of the others that it spares."""

    site: str
    plan: Plan
    normals: list[Row]
    anomalies: list[Row]
    familiar: list[Row]


def select_weight(plan: Plan, options: Options, run: RunFolder) -> dict[str, Any]:
    """Fit each weight with each site left out, and return the best with its rule and all trials."""
    folds, rule = make_folds(plan, options.seed), "left-out-auroc"
    if any(len(fold.anomalies) < MIN_ANOMALIES for fold in folds):
        # Without labels, a lesion at a familiar site should outscore a mere change of site. Asking
        # only that sites score alike would choose a detector that sees nothing.
        folds = [f._replace(anomalies=_altered(f.familiar, magnify_centre)) for f in folds]
        rule = "lesion-over-site"
    log.info("Choosing the PCIR weight by %s, in %d fits.", rule, len(WEIGHT_GRID) * len(folds))
    trials: list[dict[str, Any]] = []
    for weight in WEIGHT_GRID:
        weighted, found = options.model_copy(update={"pcir_weight": weight}), {}
        try:
            for number, fold in enumerate(folds):
                part = run.named(f"weight-{weight:g}-fold-{number}")
                found[fold.site] = _remembered_auroc(fold, weighted, part)
                log.info("Weight %g: AUROC %.3f at %s.", weight, found[fold.site], fold.site)
            outcome: dict[str, Any] = {"mean": fmean(found.values()), "failure": None}
        except TrainingFailed as error:
            log.warning("%s", error)
            outcome = {"mean": None, "failure": str(error)}
        trials.append({"weight": weight, "auroc": found, **outcome})
    if not (finished := [trial for trial in trials if trial["mean"] is not None]):
        raise TrainingFailed(f"No PCIR weight could be trained. {trials[0]['failure']}")
    best = max(finished, key=lambda trial: trial["mean"])["weight"]  # Of a tie, the smaller.
    log.info("Chose %g by %s.", best, rule)
    return {"rule": rule, "weight": best, "trials": trials}


def make_folds(plan: Plan, seed: int) -> list[Fold]:
    """Leave out each real site in turn or, if there are too few, one simulated site."""
    sites = plan.sites if len(plan.sites) >= MIN_REAL_SITES else (None,)
    return [_fold(plan, site, seed) for site in sites]


def magnify_centre(pixels: Pixels) -> Pixels:
    """Make a synthetic lesion: the same stain, and nuclei twice the size in the middle."""
    reach = max(min(pixels.shape[:2]) // 6, 1)
    y, x = pixels.shape[0] // 2, pixels.shape[1] // 2
    centre = resize(pixels[y - reach : y + reach, x - reach : x + reach].copy(), 4 * reach)
    result = pixels.copy()
    result[y - 2 * reach : y + 2 * reach, x - 2 * reach : x + 2 * reach] = centre
    return result


def _fold(plan: Plan, site: str | None, seed: int) -> Fold:
    own = [row for row in plan.fitted if row.site == site]
    others = [row for row in plan.fitted if row.site != site]
    fitted, familiar = _set_aside(apart(others, own) or others, seed)
    known, diagnosed = (
        apart([row for row in rows if row.site != site], own + familiar)
        for rows in (plan.known, plan.diagnosed)
    )
    if not (site or plan.tuning):  # The simulated site needs anomalies that are not learnt from.
        known = split_rows(known, MIN_SCORED, seed, whole_slides=True)[0]
    anomalies = [row for row in plan.tuning + plan.known if site in (None, row.site)]
    anomalies = apart(anomalies, fitted + known + diagnosed)
    own, anomalies, familiar = own[:MAX_SCORED], anomalies[:MAX_SCORED], familiar[:MAX_SCORED]
    if site is None:
        simulate = partial(restain, haematoxylin=1.4, eosin=0.7)
        own, anomalies = _altered(familiar, simulate), _altered(anomalies, simulate)
    inner = replace(plan, fitted=fitted, known=known, diagnosed=diagnosed, validation=[])
    return Fold(site or "stain-simulated", inner, own, anomalies, familiar)


def _set_aside(rows: list[Row], seed: int) -> tuple[list[Row], list[Row]]:
    for whole_slides in (True, False):
        fitted, aside = split_rows(rows, MIN_SCORED, seed, whole_slides=whole_slides)
        if len(fitted) >= MIN_FITTED and len(aside) >= MIN_SCORED:
            return fitted, aside
    raise InputError(
        f"--pcir-weight auto has {len(rows)} patches for one of its fits, and needs over "
        f"{MIN_FITTED + MIN_SCORED}. Add patches, or give a weight."
    )


def _altered(rows: Iterable[Row], alter: Callable[[Pixels], Pixels]) -> list[Row]:
    return [replace(row, image=alter(read_image(row.image))) for row in rows]


def _remembered_auroc(fold: Fold, options: Options, run: RunFolder) -> float:
    """Fit and measure one fold. Its AUROC replaces its checkpoint, so a sweep resumes too."""
    record = run.named(f"{run.part}-result")
    if result := broadcast(record.load):
        return float(result["auroc"])
    detector = fit_detector(fold.plan, options, run)
    side, device = input_side(fold.plan.native_side, options), choose_device(options.device)
    area = broadcast(lambda: measure_auroc(detector, fold.normals, fold.anomalies, side, device))
    if is_rank_zero():
        record.save({"auroc": area})
        run.checkpoint.unlink(missing_ok=True)
    return area
