"""A detector can run cleanly and see nothing. Comparing it with counting pixels shows that."""

import numpy as np

from pcir.bundle.metadata import Check
from pcir.calibration.fit import MIN_ANOMALIES, Measurements
from pcir.evaluation.metrics import auroc


def beats_baseline(model: float, baseline: float) -> bool:
    """Clearly: by a tenth of the way to a perfect AUROC, from the baseline or from chance."""
    bar = max(baseline, 0.5)
    return model > bar + (1 - bar) / 10


def check_against_baseline(
    normals: Measurements, anomalies: Measurements, *, used_anomalies: bool, apart: bool
) -> Check:
    """Both sets must be ones that the detector was not fitted on; `apart`, from other slides."""
    if len(anomalies) < MIN_ANOMALIES:
        return Check(
            verdict="unchecked",
            message=f"This model is unchecked: the data had {len(anomalies)} anomalous patches "
            f"that it had not learnt from, and a check needs {MIN_ANOMALIES}. Run "
            "`pcir evaluate` on labelled patches before relying on it.",
        )
    both = normals + anomalies
    labels = np.arange(len(both)) >= len(normals)
    model, baseline = auroc(both.scores, labels), auroc(both.dark_shares, labels)
    figures = (
        f"AUROC {model:.2f} against {baseline:.2f} for the share of dark pixels, on "
        f"{len(normals)} normal and {len(anomalies)} anomalous patches that it was not fitted on."
    )
    if not apart:
        figures += " The anomalous ones are from slides that it learnt from, which may flatter it."
    if beats_baseline(model, baseline):
        message = f"This model beats the trivial baseline: {figures}"
        return Check(
            verdict="beats_baseline", message=message, auroc=model, baseline_auroc=baseline
        )
    first_try = (
        "more --known-anomalies" if used_anomalies else "region-knn with --known-anomalies 32"
    )
    return Check(
        verdict="fails_baseline",
        message="This model does NOT beat the trivial baseline and chance by a clear margin: "
        f"{figures} Do not rely on it. Try {first_try}, another --input-size, or a pathology "
        "encoder as --backbone.",
        auroc=model,
        baseline_auroc=baseline,
    )
