"""The trivial baseline: a detector can run cleanly and still see less than a count of pixels."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.bundle.metadata import Check
from pcir.calibration.conformal import Calibration
from pcir.calibration.slide_score import slide_score
from pcir.evaluation.metrics import MIN_SLIDES, Flags, Values, auroc, auroc_interval
from pcir.imaging.colour import COLOUR_STATISTICS
from pcir.sites.fit import MIN_ANOMALIES, Measurements


class Baseline(NamedTuple):
    """The colour statistic that best separates some labelled patches, and its value on each."""

    name: str
    auroc: float
    scores: Values


def best_baseline(colours: NDArray[np.floating], labels: Flags) -> Baseline:
    """Choose the column of `colour_statistics` with the highest AUROC on these very patches.

    Choosing on the reported patches favours the baseline, which is the safe side to err on.
    """
    candidates = (
        Baseline(name, auroc(scores, labels), scores)
        for name, scores in zip(COLOUR_STATISTICS, colours.T, strict=True)
    )
    return max(candidates, key=lambda candidate: candidate.auroc)


def beats_baseline(model: float, baseline: float) -> bool:
    """Say whether an AUROC closes a tenth of the gap from the baseline's, or chance's, to 1."""
    bar = max(baseline, 0.5)
    return model > bar + (1 - bar) / 10


def baseline_verdict(model: float, baseline: float, name: str) -> str:
    """Put a model's AUROC beside the baseline's, as the rest of a sentence about the model."""
    figures = f"AUROC {model:.2f} against {baseline:.2f} for the {name}"
    if beats_baseline(model, baseline):
        return f"beats the trivial baseline: {figures}"
    if model < baseline:
        return f"does NOT beat the trivial baseline, and loses to it: {figures}"
    return f"does NOT beat the trivial baseline and chance by a clear margin: {figures}"


def check_against_baseline(
    normals: Measurements,
    anomalies: Measurements,
    diagnosed: Measurements | None = None,
    calibration: Calibration | None = None,
    *,
    apart: bool,
) -> Check:
    """Check a new model on tissue that it was not fitted on: by patch, or failing that by slide.

    `diagnosed` is the unlabelled tiles of anomalous slides, which are scored by `calibration`.
    `apart` is whether all the patches come from slides that training did not use.
    """
    normal, anomalous = normals.by_slide(), diagnosed.by_slide() if diagnosed else []
    unit: Literal["patches", "slides"] = "patches" if len(anomalies) >= MIN_ANOMALIES else "slides"
    if unit == "patches":
        both = normals + anomalies
        scores, colours, labels = both.scores, both.colours, np.arange(len(both)) >= len(normals)
        remarks, slide = _losses_by_site(both, labels), both.slide_numbers()
        if not apart:
            remarks += " Some are from slides that it learnt from, which flatters it."
        # A handful of slides would put even a perfect model's interval across chance.
        alone = (slide < 0) | (len(np.unique(slide[slide >= 0])) < MIN_SLIDES)
        units = np.where(alone, -1 - np.arange(len(both)), slide)
    elif calibration and min(len(normal), len(anomalous)) >= MIN_SLIDES:
        slides, units, remarks = normal + anomalous, np.arange(len(normal + anomalous)), ""
        scores = np.array([slide_score(s.scores, None, calibration.of(s.sites[0])) for s in slides])
        colours = np.array([np.quantile(own.colours, 0.9, axis=0) for own in slides])
        labels = units >= len(normal)
    else:
        message = (
            f"This model is unchecked: the data had {len(anomalies)} anomalous patches that it had "
            f"not learnt from, and a check needs {MIN_ANOMALIES}, or else {MIN_SLIDES} held-out "
            "slides of each diagnosis. Run `pcir evaluate` on labelled data before relying on it."
        )
        return Check(verdict="unchecked", message=message)
    model, interval = auroc(scores, labels), auroc_interval(scores, labels, units)
    baseline = best_baseline(colours, labels)
    passed = beats_baseline(model, baseline.auroc) and interval[0] > 0.5
    if interval[0] <= 0.5:
        remarks += " That is no better than chance, so it is refused without --force."
    if not passed:
        remarks += " Train it on more labels or diagnosed slides, or with a pathology encoder."
    return Check(
        verdict="beats_baseline" if passed else "fails_baseline",
        message=f"This model {baseline_verdict(model, baseline.auroc, baseline.name)}, on "
        f"{(~labels).sum()} normal and {labels.sum()} anomalous {unit} that it was not fitted on. "
        f"Its 95% interval is {interval[0]:.2f} to {interval[1]:.2f}.{remarks}",
        auroc=model,
        auroc_interval=interval,
        unit=unit,
        baseline=baseline.name,
        baseline_auroc=baseline.auroc,
    )


def _losses_by_site(patches: Measurements, labels: Flags) -> str:
    """Differences in stain between sites weaken a pooled baseline, so look within each too."""
    sites, text = np.unique(patches.sites).tolist(), ""
    for site in sites if len(sites) > 1 else []:
        own = patches.sites == site
        if np.bincount(labels[own], minlength=2).min() >= MIN_ANOMALIES:
            model = auroc(patches.scores[own], labels[own])
            name, baseline, _ = best_baseline(patches.colours[own], labels[own])
            if model < baseline:
                text += (
                    f" At {site} it loses, with {model:.2f} against {baseline:.2f} for the {name}."
                )
    return text
