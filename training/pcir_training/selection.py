"""`--pcir-weight auto`: leave-one-site-out selection over the paper's grid."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from pcir.data import Row
from pcir.sites.fit import MIN_ANOMALIES
from pcir_training.data.folds import HeldOutSite, altered, magnify_centre, make_folds
from pcir_training.data.splits import Plan
from pcir_training.options import WEIGHT_GRID, Options
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.devices import choose_device
from pcir_training.trainer.distributed import broadcast, is_rank_zero
from pcir_training.trainer.fit import fit_detector, input_side, measure_auroc
from pcir_training.trainer.guards import TrainingFailed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    """A model-selection rule: the AUROC of `positives` against the left-out site's normals."""

    name: str
    positives: Callable[[HeldOutSite], list[Row]]


LEFT_OUT_AUROC = Rule("left-out-auroc", lambda fold: fold.anomalies)
# Without labels, a lesion at a familiar site should outscore a mere change of site. Asking only
# that sites score alike would choose a detector that sees nothing.
LESION_OVER_SITE = Rule("lesion-over-site", lambda fold: altered(fold.familiar, magnify_centre))


@dataclass(frozen=True)
class WeightTrial:
    """One weight's AUROC at each left-out site, or why it has none."""

    weight: float
    auroc: dict[str, float]
    mean: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class WeightChoice:
    """The chosen weight, and the sweep that it came from."""

    rule: str
    weight: float
    trials: list[WeightTrial]


def choose_rule(folds: list[HeldOutSite]) -> Rule:
    """Use real anomalies if every left-out site has enough, and else synthetic lesions."""
    labelled = all(len(fold.anomalies) >= MIN_ANOMALIES for fold in folds)
    return LEFT_OUT_AUROC if labelled else LESION_OVER_SITE


def best_weight(trials: list[WeightTrial]) -> float:
    """Return the weight with the highest mean AUROC, and the smaller of two that tie."""
    ranked = [(-trial.mean, trial.weight) for trial in trials if trial.mean is not None]
    if not ranked:
        raise TrainingFailed(f"No PCIR weight could be trained. {trials[0].failure}")
    return min(ranked)[1]


def select_weight(plan: Plan, options: Options, run: RunFolder) -> WeightChoice:
    """Fit each weight of the grid with each site left out, and choose the best."""
    folds = make_folds(plan, options.seed)
    rule = choose_rule(folds)
    log.info(
        "Choosing the PCIR weight by %s, in %d fits.", rule.name, len(WEIGHT_GRID) * len(folds)
    )
    trials = [_try(weight, folds, rule, options, run) for weight in WEIGHT_GRID]
    selection = WeightChoice(rule.name, best_weight(trials), trials)
    log.info("%s", _table(selection, [fold.site for fold in folds]))
    return selection


def _try(
    weight: float, folds: list[HeldOutSite], rule: Rule, options: Options, run: RunFolder
) -> WeightTrial:
    options = options.model_copy(update={"pcir_weight": weight})
    found = {}
    for number, fold in enumerate(folds):
        log.info("Weight %g, leaving out %s.", weight, fold.site)
        try:
            part = run.named(f"weight-{weight:g}-fold-{number}")
            found[fold.site] = _remembered_auroc(fold, rule, options, part)
        except TrainingFailed as error:
            log.warning("%s", error)
            return WeightTrial(weight, found, failure=str(error))
    return WeightTrial(weight, found, fmean(found.values()))


def _remembered_auroc(fold: HeldOutSite, rule: Rule, options: Options, run: RunFolder) -> float:
    """Fit and measure one fold. Its AUROC replaces its checkpoint, so a sweep resumes too."""
    record = run.named(f"{run.part}-result")
    if result := broadcast(record.load):
        return float(result["auroc"])
    detector = fit_detector(fold.plan, options, run)
    side, device = input_side(fold.plan.native_side, options), choose_device(options.device)
    area = broadcast(
        lambda: measure_auroc(detector, fold.normals, rule.positives(fold), side, device)
    )
    if is_rank_zero():
        record.save({"auroc": area})
        run.checkpoint.unlink(missing_ok=True)
    return area


def _table(selection: WeightChoice, sites: list[str]) -> str:
    rows = [["weight", *sites, "mean"]]
    for trial in selection.trials:
        figures = [*map(trial.auroc.get, sites), trial.mean]
        rows.append([f"{trial.weight:g}", *("-" if f is None else f"{f:.3f}" for f in figures)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join([*lines, f"Chose {selection.weight:g} by {selection.rule}."])
