import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import pcir
from pcir.calibration.conformal import Calibration, SiteCalibration
from pcir.calibration.fit import Measurements, fit_calibration
from pcir.data import Row
from pcir.drift import Monitor, Window
from pcir.drift.reference import AnomalyShift, FourierFeatures, Reference
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from pcir.imaging.tissue import LOOK_SIZE
from tests.toy import SIDE

WIDTH = LOOK_SIZE + 16
TUMOUR = np.full(WIDTH, 2.0)


def slide_views(rng, patches):
    return 0.1 * (rng.normal(size=WIDTH) + rng.normal(size=(patches, WIDTH)))


def gaussian_monitor(rng, slides):
    """Slides that differ from each other as much as patches do within one."""
    views = np.concatenate([slide_views(rng, 20) for _ in range(slides)])
    numbers = np.repeat(np.arange(slides, dtype=np.int32), 20)
    profile = SiteCalibration(
        np.arange(len(views), dtype=np.float32),
        rng.permutation(numbers),
        Reference.fit(views, numbers),
    )
    calibration = Calibration(
        FourierFeatures(np.zeros(0)), AnomalyShift(TUMOUR, 32), profile, {}, {}
    )
    return Monitor("model", calibration, 0.05)


def gaussian_window(rng, shift=0.0, flagged=0.05):
    window = Window()
    for slide in range(8):
        for view in slide_views(rng, rng.integers(5, 30)):
            window.add(str(slide), np.append(view + shift, rng.random() < flagged))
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


def test_the_features_signal_is_the_gaussian_kernels_mmd():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(300, 6)), rng.normal(1, size=(300, 6))
    lens, width = FourierFeatures.fit(first), 2 * first.var(axis=0).sum()

    def kernel(a, b):
        return np.exp(-np.square(a[:, None] - b).sum(axis=2) / (2 * width)).mean()

    exact = kernel(first, first) + kernel(second, second) - 2 * kernel(first, second)
    means = [lens.view(np.zeros((300, 0)), side).mean(axis=0) for side in (first, second)]
    assert np.square(means[0] - means[1]).sum() == pytest.approx(exact, rel=0.35)


def test_a_huge_slide_counts_as_one_and_takes_no_more_room():
    rng = np.random.default_rng(0)
    monitor, window = gaussian_monitor(rng, 100), gaussian_window(rng)
    size = len(window.to_bytes())
    for view in np.tile(slide_views(rng, 500), (100, 1)):
        window.add("huge", np.append(view, 0))
    report = monitor.report("a", window)
    assert (report.state, report.slides) == ("stable", 8)
    assert report.patches > 50_000
    assert len(window.to_bytes()) <= size + 16


def test_the_window_is_the_last_eight_slides_by_first_arrival():
    window = Window()
    for slide in [*range(10), 0, 5, 9]:
        window.add(f"patient-{slide}", np.array([float(slide)]))
        window = Window.from_bytes(window.to_bytes())
    assert [t.total[0] / t.count for t in window.tallies] == [2, 3, 4, 5, 6, 7, 8, 9]
    assert [t.count for t in window.tallies] == [1, 1, 1, 2, 1, 1, 1, 2]
    assert b"patient" not in window.to_bytes()


def test_patches_without_a_slide_make_units_of_32():
    window = Window()
    for _ in range(70):
        window.add(None, np.ones(1))
    assert [tally.count for tally in window.tallies] == [32, 32, 6]
    assert not window.has_slide_ids


def report_on(bundle, change, *, slides=8, patches=8, named=True, site="synthetic-a"):
    scorer, window, rng = pcir.load(bundle, threads=1), Window(), np.random.default_rng(5)
    for slide in range(slides):
        stain = tuple(rng.lognormal(0, 0.06, 2))
        images = [change(synthetic_patch(rng, stain=stain, side=SIDE)) for _ in range(patches)]
        for _, scored in scorer.stream(Row("", image, site) for image in images):
            window.add(str(slide) if named else None, scored.observation)
    return scorer.monitor.report(site, window)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda patch: restain(patch, 0.6, 1), "haematoxylin"),
        (lambda patch: restain(patch, 1, 1.5), "eosin"),
        (lambda patch: (patch * [1, 1, 0.9]).astype(np.uint8), "brightness"),
        (lambda patch: gaussian_filter(patch, (1.5, 1.5, 0)), "sharpness"),
    ],
)
def test_acquisition_says_what_moved(toy_bundle, change, named):
    report = report_on(toy_bundle, change)
    assert (report.state, report.basis) == ("drift", "slides")
    assert report.signals["acquisition"].moved[0] == named


@pytest.mark.parametrize("site", ["synthetic-a", "unknown"])
def test_unchanged_tissue_is_not_drift(toy_bundle, site):
    assert report_on(toy_bundle, np.copy, site=site).state == "stable"
    report = report_on(toy_bundle, np.copy, site=site, patches=32, named=False)
    assert (report.state, report.basis) == ("stable", "patches")


@pytest.mark.parametrize(("slides", "patches"), [(7, 8), (8, 1)])
def test_too_little_data_is_warming_up(toy_bundle, slides, patches):
    report = report_on(toy_bundle, np.zeros_like, slides=slides, patches=patches)
    assert (report.state, report.causes) == ("warming_up", [])
    assert all(np.isfinite(signal.value) for signal in report.signals.values())


def test_one_slide_a_site_says_nothing_of_how_slides_differ():
    rng = np.random.default_rng(0)
    views = np.concatenate([slide_views(rng, 20) for _ in range(6)])
    names, scores = np.repeat(list("abcdef"), 20), rng.random(120, np.float32)
    normals = Measurements(names, names, scores, views, views[:, :LOOK_SIZE], scores)
    calibration = fit_calibration(normals, normals[:0], normals[:0], 0.05)
    assert {reference.spread_slides for reference in calibration.training.values()} == {1}


def test_a_few_missing_slide_ids_do_not_cost_the_slide_basis():
    rng = np.random.default_rng(0)
    assert Reference.fit(slide_views(rng, 61), np.append(np.arange(60) // 6, -1)).slides == 10
