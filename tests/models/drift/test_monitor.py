"""The slow check, on generated statistics whose distribution is known."""

import numpy as np
import pytest

from pcir.calibration.conformal import Calibration, SiteCalibration
from pcir.calibration.reference import AnomalyShift, FourierFeatures, Reference
from pcir.drift import Monitor, Window
from pcir.drift.slide_check import SlideTest
from pcir.drift.window import SlideId
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from pcir.imaging.tissue import stain_and_focus
from pcir.sites.fit import Measurements, fit_calibration

WIDTH = 8 + 128
TUMOUR = np.full(WIDTH, 2.0)
CENTRE = np.append([-1.0, -0.5, -0.8], np.zeros(WIDTH - 3))


def slide_features(rng, patches):
    return CENTRE + 0.1 * (rng.normal(size=WIDTH) + rng.normal(size=(patches, WIDTH)))


def gaussian_monitor(rng, slides):
    """Slides that differ from each other as much as patches do within one."""
    features = np.concatenate([slide_features(rng, 20) for _ in range(slides)])
    numbers = np.repeat(np.arange(slides, dtype=np.int32), 20)
    scores = np.arange(len(features), dtype=np.float32)
    site = SiteCalibration(scores, rng.permutation(numbers), Reference.fit(features, numbers))
    fourier = FourierFeatures(np.zeros(0))
    return Monitor(Calibration(fourier, AnomalyShift(TUMOUR, 32), site, {}, {"a": site}), "m", 0.05)


def gaussian_window(rng, shift=0.0, flagged=0.05):
    window = Window()
    for slide in range(8):
        for features in slide_features(rng, rng.integers(5, 30)):
            window.extend(
                SlideId.of(str(slide)), [np.append(features + shift, rng.random() < flagged)]
            )
    return window


@pytest.mark.parametrize("slides", [8, 21, 100])
def test_unseen_slides_stay_quiet_however_few_the_reference_has(slides):
    rng = np.random.default_rng(slides)
    monitors = [gaussian_monitor(rng, slides) for _ in range(40)]
    states = [m.report("a", gaussian_window(rng)).state for m in monitors for _ in range(5)]
    assert states.count("stable") >= 0.95 * len(states)


def test_any_share_of_tumour_is_elevated_and_its_opposite_is_drift():
    rng = np.random.default_rng(0)
    monitor = gaussian_monitor(rng, 100)
    for share in (0.5, 1):
        report = monitor.report("a", gaussian_window(rng, share * TUMOUR, flagged=0.6 * share))
        assert (report.state, report.causes) == ("elevated", ["anomaly_rate"])
    report = monitor.report("a", gaussian_window(rng, -0.2 * TUMOUR))
    assert (report.state, report.causes) == ("drift", ["acquisition", "features"])


def stained(rng, haematoxylin=1.0):
    """The drift features of a slide of 8 patches, whose embeddings say nothing."""
    patches = np.array([synthetic_patch(rng, side=24) for _ in range(8)])
    stains = rng.lognormal(0, 0.06, 2) * [haematoxylin, 1]
    statistics = stain_and_focus(restain(patches, *stains))
    return FourierFeatures(np.ones((1, 64)), 11).drift_features(statistics, rng.random((8, 1)))


@pytest.fixture(scope="module")
def blind_monitor():
    """Of a model that knows no anomaly, and whose calibration flags all lie in a few slides."""
    rng, numbers = np.random.default_rng(0), np.repeat(np.arange(40, dtype=np.int32), 8)
    reference = Reference.fit(np.concatenate([stained(rng) for _ in range(40)]), numbers)
    site = SiteCalibration(np.arange(320, dtype=np.float32), numbers, reference)
    guess = AnomalyShift(np.zeros_like(reference.mean), 32, is_guess=True)
    calibration = Calibration(FourierFeatures(np.zeros(0)), guess, site, {}, {"a": site})
    return Monitor(calibration, "m", 0.05)


def stained_window(ids, haematoxylin=1.0, flagged=0.0):
    rng, window = np.random.default_rng(1), Window()
    for slide in ids:
        for features in stained(rng, haematoxylin):
            window.extend(SlideId.of(slide), [np.append(features, rng.random() < flagged)])
    return window


@pytest.mark.parametrize("site", ["a", "unknown"])
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("ids", [["only"] * 8, [None] * 8, "abcdefgh"])
def test_nearly_all_flagged_is_never_quiet(blind_monitor, site, finished, ids):
    report = blind_monitor.report(site, stained_window(ids, flagged=0.93), finished=finished)
    assert report.state == "elevated"
    assert "the threshold does not fit" in report.message


def test_flags_do_not_excuse_the_shift_of_a_site_that_is_not_calibrated(blind_monitor):
    window = stained_window("abcdefgh", haematoxylin=0.85, flagged=0.93)
    assert blind_monitor.report("unknown", window).state == "drift"
    report = blind_monitor.report("a", window)
    assert (report.state, report.changes[0].name) == ("elevated", "haematoxylin")


def test_darker_haematoxylin_that_could_be_tumour_is_named_without_an_alarm(blind_monitor):
    report = blind_monitor.report("a", stained_window("abcdefgh", haematoxylin=1.25))
    assert (report.state, report.changes[0].name) == ("stable", "haematoxylin")
    assert report.changes[0].amount == pytest.approx(0.25, abs=0.06)
    assert "Tumour can look the same" in report.message
    assert blind_monitor.report("a", stained_window("abcdefgh")).message is None


def test_only_a_slide_that_has_changed_is_measured_again(blind_monitor, monkeypatch):
    window, measured, distance = stained_window("abcdefgh"), [], SlideTest.distance
    blind_monitor.report("a", window)
    monkeypatch.setattr(SlideTest, "distance", lambda *a: measured.append(a[1]) or distance(*a))
    window = Window.from_bytes(window.to_bytes())
    window.extend(SlideId.of("c"), [None])
    blind_monitor.report("a", window)
    assert [(slide.count, slide.background) for slide in measured] == [(8, 1)]


def test_the_features_signal_is_the_gaussian_kernels_mmd():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(300, 6)), rng.normal(1, size=(300, 6))
    fourier, width = FourierFeatures.fit(first), 2 * first.var(axis=0).sum()

    def kernel(a, b):
        return np.exp(-np.square(a[:, None] - b).sum(axis=2) / (2 * width)).mean()

    exact = kernel(first, first) + kernel(second, second) - 2 * kernel(first, second)
    means = [fourier.drift_features(np.zeros((300, 0)), x).mean(axis=0) for x in (first, second)]
    assert np.square(means[0] - means[1]).sum() == pytest.approx(exact, rel=0.35)


def test_a_huge_slide_counts_as_one_and_takes_no_more_room():
    rng = np.random.default_rng(0)
    monitor, window = gaussian_monitor(rng, 100), gaussian_window(rng)
    size = len(window.to_bytes())
    for features in np.tile(slide_features(rng, 500), (100, 1)):
        window.extend(SlideId.of("huge"), [np.append(features, 0)])
    report = monitor.report("a", window)
    assert (report.state, report.slides) == ("stable", 8)
    assert report.patches > 50_000
    assert len(window.to_bytes()) <= size + 16


def measurements(rng, sites, slides, digests=None):
    features = np.concatenate([slide_features(rng, 20) for _ in range(len(sites) // 20)])
    scores = rng.random(len(sites), np.float32)
    digests = np.arange(len(sites)).astype(str) if digests is None else digests
    none = np.zeros(len(sites), int)
    return Measurements(sites, slides, scores, features, features[:, :11], none, digests, none)


def test_one_slide_a_site_says_nothing_of_how_slides_differ():
    names = np.repeat(list("abcdef"), 20)
    normals = measurements(np.random.default_rng(0), names, names)
    calibration = fit_calibration(normals, normals[:0], normals[:0], 0.05)
    assert {reference.covariance_slides for reference in calibration.training.values()} == {1}


def test_repeats_of_a_patch_count_once():
    names, digests = np.repeat("a", 100), np.arange(100).clip(max=39).astype(str)
    normals = measurements(np.random.default_rng(0), names, names, digests)
    assert len(fit_calibration(normals, normals[:0], normals[:0], 0.05).pooled.scores) == 40


def test_a_few_missing_slide_ids_do_not_cost_the_slide_basis():
    rng = np.random.default_rng(0)
    assert Reference.fit(slide_features(rng, 61), np.append(np.arange(60) // 6, -1)).slides == 10
