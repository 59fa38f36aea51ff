"""The trivial baseline: a detector can run cleanly and still see less than a count of pixels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.bundle.check import Check
from pcir.evaluation.metrics import Flags, Values, auroc, auroc_interval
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
    normals: Measurements, anomalies: Measurements, *, used_anomalies: bool, apart: bool
) -> Check:
    """Check a newly trained model on patches that it was not fitted on.

    Args:
        normals: Held-out normal patches.
        anomalies: Anomalous patches that training did not use.
        used_anomalies: Whether training had known anomalies, which decides the advice.
        apart: Whether the anomalous patches come from slides that training did not use.
    """
    if len(anomalies) < MIN_ANOMALIES:
        return Check(
            verdict="unchecked",
            message=f"This model is unchecked: the data had {len(anomalies)} anomalous patches "
            f"that it had not learnt from, and a check needs {MIN_ANOMALIES}. Run "
            "`pcir evaluate` on labelled patches before relying on it.",
        )
    both = normals + anomalies
    labels = np.arange(len(both)) >= len(normals)
    baseline = best_baseline(both.colours, labels)
    model = auroc(both.scores, labels)
    passed = beats_baseline(model, baseline.auroc)
    message = (
        f"This model {baseline_verdict(model, baseline.auroc, baseline.name)}, on "
        f"{len(normals)} normal and {len(anomalies)} anomalous patches that it was not fitted on."
    )
    message += _losses_by_site(both, labels)
    if not apart:
        message += " The anomalous ones are from slides that it learnt from, which may flatter it."
    if not passed:
        first_try = "more --known-anomalies" if used_anomalies else "--known-anomalies 32"
        message += (
            f" Do not rely on it. Try {first_try}, another --input-size, or a pathology encoder "
            "as --backbone."
        )
    return Check(
        verdict="beats_baseline" if passed else "fails_baseline",
        message=message,
        auroc=model,
        auroc_interval=auroc_interval(both.scores, labels, np.arange(len(both))),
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
