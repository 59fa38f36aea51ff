import numpy as np
import pytest
from scipy.stats import binomtest, norm, ttest_1samp
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from pcir.evaluation.metrics import (
    auroc,
    auroc_difference_interval,
    auroc_interval,
    average_precision,
    rate_interval,
    sensitivity_at,
    set_aside_at,
    specificity_at,
)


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


@pytest.mark.parametrize("decimals", [0, 8])
def test_operating_points_match_scikit_learns_curve(decimals):
    rng = np.random.default_rng(1)
    labels = np.arange(300) < 100
    scores = (rng.normal(size=300) + labels).round(decimals)
    false_positives, found, _ = roc_curve(labels, scores, drop_intermediate=False)
    for level in (0.9, 0.95):
        expected = 1 - false_positives[found >= level].min()
        assert specificity_at(scores, labels, level) == pytest.approx(expected)
    for rate in (0.01, 0.05):
        expected = found[false_positives <= rate].max()
        assert sensitivity_at(scores, labels, rate) == pytest.approx(expected)


@pytest.mark.parametrize("flagged", [0, 3, 40])
def test_a_rates_interval_is_wilsons_and_is_never_a_point(flagged):
    flags = np.arange(40) < flagged
    expected = binomtest(flagged, 40).proportion_ci(method="wilson")
    assert rate_interval(flags) == pytest.approx(tuple(expected), abs=1e-6)
    assert np.ptp(rate_interval(flags, np.arange(40) // 4)) >= np.ptp(expected) - 1e-6


def test_flags_that_come_from_one_slide_widen_a_rates_interval():
    flags, slides = np.arange(1000) < 100, np.arange(1000) // 100
    assert rate_interval(flags)[1] < 0.13
    one_slide_in_ten = binomtest(1, 10).proportion_ci(method="wilson")
    assert rate_interval(flags, slides) == pytest.approx(tuple(one_slide_in_ten), abs=0.06)


def test_pairing_tells_apart_two_models_whose_own_intervals_overlap():
    rng = np.random.default_rng(0)
    labels, slides = np.arange(200) % 2 == 0, np.arange(200) // 10
    a = rng.normal(size=200) + labels
    b = a + 0.2 * labels
    assert auroc_interval(a, labels, slides)[1] > auroc_interval(b, labels, slides)[0]
    low, high = auroc_difference_interval(a, b, labels, slides)
    assert 0 < low < auroc(b, labels) - auroc(a, labels) < high
    assert auroc_difference_interval(a, a, labels, slides) == (0, 0)


def test_an_interval_on_five_slides_is_about_as_wide_as_students():
    slides, within = np.divmod(np.arange(500), 100)
    shares = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    students = ttest_1samp(shares, 0).confidence_interval()
    assert np.ptp(rate_interval(within < 100 * shares[slides], slides)) > 0.8 * np.ptp(students)


@pytest.mark.parametrize(("patches", "likeness"), [(1, 0), (30, 0.4)])
def test_the_interval_of_an_auroc_holds_the_truth_on_six_slides_a_label(patches, likeness):
    rng, held = np.random.default_rng(0), []
    slides = np.repeat(np.arange(12), patches)
    for _ in range(200):
        own, shared = rng.normal(size=len(slides)), rng.normal(size=12)[slides]
        scores = own * (1 - likeness) ** 0.5 + shared * likeness**0.5 + 2 * (slides >= 6)
        low, high = auroc_interval(scores, slides >= 6, slides)
        held.append(low <= norm.cdf(2 / 2**0.5) <= high)
    assert np.mean(held) >= 0.92


def test_a_few_slides_without_a_mistake_give_no_certainty():
    slides = np.repeat(np.arange(6), 50)
    scores, labels = slides + np.random.default_rng(0).random(300), slides >= 3
    assert auroc_interval(scores, labels, slides)[0] < 0.7
    assert rate_interval(np.ones(300, bool), slides, scores)[0] < 0.7
    low, high = auroc_difference_interval(scores, scores.round(1), labels, slides)
    assert low < -0.2 < 0.2 < high


@pytest.mark.parametrize("normal", [[0, 1, 3], [0, 1, 1.2, 1.4, 1.6, 3]])
def test_two_models_that_rank_a_few_slides_alike_are_not_shown_to_be_equal(normal):
    scores = np.append(normal, np.add(normal, 2.5))
    labels, slides = np.arange(len(scores)) >= len(normal), np.arange(len(scores))
    low, high = auroc_difference_interval(scores, 2 * scores, labels, slides)
    assert low < -0.2 < 0.2 < high


def test_few_anomalous_slides_cannot_promise_that_any_may_be_set_aside():
    rng = np.random.default_rng(0)
    labels = np.arange(4000) % 2 == 0
    scores = rng.normal(size=4000) + 3 * labels
    share, (low, high) = set_aside_at(scores, labels, 0.95)
    assert np.mean(scores[labels] >= np.sort(scores)[round(share * 4000)]) == pytest.approx(0.95)
    assert low < (norm.cdf(3 + norm.ppf(0.05)) + 0.05) / 2 < high < low + 0.08
    assert set_aside_at(scores[:40], labels[:40], 0.95)[1][0] == 0
