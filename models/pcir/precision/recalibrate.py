"""Moves a calibration from the FP32 graph to the quantised one.

DATA is usually the training data, whose fitted patches score too low to set a threshold. So it
only measures what quantising changes, and that change is applied to the held-out calibration.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.conformal import Calibration, SiteCalibration
from pcir.drift.features import Floats
from pcir.drift.reference import Reference
from pcir.errors import InputError
from pcir.precision.parity import Paired
from pcir.sites.fit import MIN_ANOMALIES

MIN_HIGH_SCORES = 10


def refit(calibration: Calibration, paired: Paired) -> Calibration:
    """Move the calibration. A site with too few patches in `paired` moves as all of them do."""
    normals = paired[~paired.anomalous]
    trained_on = normals[np.isin(normals.before.sites, list(calibration.training))]
    pool = trained_on if _covers(trained_on, calibration.pooled) else normals
    if not _covers(pool, calibration.pooled):
        raise InputError(
            f"Fewer than {MIN_HIGH_SCORES} of DATA's normal patches score above the median of the "
            "calibration patches, which is too few to move the threshold by. Add normal patches "
            "that the model was not fitted on."
        )
    own = {
        site: patches
        if _covers(patches := normals[normals.before.sites == site], known)
        else normals
        for site, known in calibration.sites.items()
    }
    anomalies = calibration.anomalies
    if paired.anomalous.sum() >= MIN_ANOMALIES:  # Otherwise both kinds are taken to move alike.
        moves = _moves(calibration, paired[paired.anomalous]).mean(axis=0)
        anomalies = replace(
            anomalies, gap=anomalies.gap + moves - _moves(calibration, normals).mean(axis=0)
        )
    return replace(
        calibration,
        anomalies=anomalies,
        pooled=_moved_site(calibration.pooled, calibration, pool),
        training={
            site: _reference(reference, calibration, own.get(site, pool))
            for site, reference in calibration.training.items()
        },
        sites={site: _moved_site(calibration.sites[site], calibration, own[site]) for site in own},
    ).with_cautious_pool()


def carry_over(scores: Floats, before: Floats, after: Floats) -> NDArray[np.float32]:
    """Map `scores` quantile by quantile, from `before` to `after`.

    Beyond the ends of `before`, the shift at the end goes on.
    """
    before, after = np.sort(before), np.sort(after)
    return np.asarray(scores + np.interp(scores, before, after - before), np.float32)


def _covers(normals: Paired, known: SiteCalibration) -> bool:
    """Thresholds lie in the upper half of the scores, so that is where the map must be known."""
    return int((normals.before.scores >= np.median(known.scores)).sum()) >= MIN_HIGH_SCORES


def _moved_site(
    known: SiteCalibration, calibration: Calibration, normals: Paired
) -> SiteCalibration:
    scores = carry_over(known.scores, normals.before.scores, normals.after.scores)
    ascending = np.maximum.accumulate(scores)  # Rounding may swap near ties.
    return replace(
        known, scores=ascending, reference=_reference(known.reference, calibration, normals)
    )


def _reference(reference: Reference, calibration: Calibration, normals: Paired) -> Reference:
    """The same slides as before, moved by quantising's bias and widened by its noise."""
    change = Reference.fit(_moves(calibration, normals), np.full(len(normals), -1))
    mean, within = reference.mean + change.mean, reference.within + change.within
    return replace(reference, mean=mean, within=within)


def _moves(calibration: Calibration, paired: Paired) -> Floats:
    before, after = (
        calibration.drift_features(m.stain_and_focus, m.embeddings)
        for m in (paired.before, paired.after)
    )
    return after - before
