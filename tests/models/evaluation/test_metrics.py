import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from pcir.evaluation.metrics import auroc, auroc_interval, average_precision


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_metrics_match_scikit_learn_with_ties_too(decimals):
    rng = np.random.default_rng(0)
    labels = rng.random(300) < 0.3
    scores = (rng.normal(size=300) + labels).round(decimals)
    assert auroc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))
    assert average_precision(scores, labels) == pytest.approx(
        average_precision_score(labels, scores)
    )


def test_copies_of_a_slides_patches_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2 == 0
    scores, slides = rng.normal(size=40) + labels, np.arange(40)
    low, high = auroc_interval(scores, labels, slides)
    copies = [np.repeat(column, 25) for column in (scores, labels, slides)]
    assert low < auroc(scores, labels) < high
    assert auroc_interval(*copies) == pytest.approx((low, high))
    assert np.ptp(auroc_interval(*copies[:2], np.arange(1000))) < (high - low) / 3
