"""Both checks, on images through a real bundle."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import pcir
from pcir.data import Row
from pcir.drift import BatchDrift, Monitor, RunningSum, Window, batch
from pcir.drift.messages import report_lines
from pcir.drift.window import SlideId
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from pcir.sites.fit import measure, with_site
from tests.toy import SIDE

SITE = "synthetic-a"


def grey(patch):
    return np.repeat(patch.mean(axis=-1, keepdims=True), 3, axis=-1).astype(np.uint8)


def white(patch):
    return np.full_like(patch, 250)


def blurred(patch):
    return gaussian_filter(patch, (1.5, 1.5, 0))


@pytest.fixture(scope="module")
def scorer(toy_bundle):
    return pcir.load(toy_bundle, threads=1)


@pytest.fixture(scope="module")
def slides():
    rng = np.random.default_rng(5)
    stains = [tuple(rng.lognormal(0, 0.06, 2)) for _ in range(8)]
    return [[synthetic_patch(rng, stain=stain, side=SIDE) for _ in range(8)] for stain in stains]


@pytest.fixture(scope="module")
def observe(scorer, slides):
    def observe(slide, change=np.copy):
        rows = [Row("", change(patch), SITE) for patch in slides[slide % len(slides)]]
        return [scored.observation for _, scored in scorer.stream(rows)]

    return observe


@pytest.fixture
def send(scorer, observe):
    """Feeds one window as a server does, and gives the report after each slide."""
    window, clock = Window(), iter(range(1_800_000_000, 1_900_000_000, 10))

    def send(slide, change=np.copy, *, site=SITE, name=None, repeats=1):
        identity, now = SlideId.of(str(slide) if name is None else name, keep=True), next(clock)
        window.extend(identity, observe(slide, change) * repeats, time=now)
        window.split_rescan(identity, partial(scorer.monitor.is_rescan, site))
        return scorer.monitor.follow(site, window, now)

    return send


@pytest.mark.parametrize(
    ("change", "name", "amount", "words"),
    [
        (lambda patch: restain(patch, 0.6, 1), "haematoxylin", -0.4, "paler"),
        (lambda patch: restain(patch, 1, 1.5), "eosin", 0.5, "darker"),
        (lambda patch: (patch * [1, 1, 0.9]).astype(np.uint8), "brightness", -0.1, "blue"),
    ],
)
def test_an_alarm_says_what_moved_which_way_and_how_far(send, change, name, amount, words):
    *_, report = (send(slide, change) for slide in range(8))
    assert (report.state, report.basis) == ("drift", "slides")
    assert report.changes[0].name == name
    assert words in report.changes[0].text
    assert report.changes[0].text in report.message
    assert report.changes[0].amount == pytest.approx(amount, rel=0.15)


@pytest.mark.parametrize("site", [SITE, "unknown"])
@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        (grey, "acquisition", "greyscale"),
        (lambda patch: patch[..., ::-1], "acquisition", "red and blue channels swapped"),
        (lambda patch: 255 - (255 - patch) // 2, "acquisition", "paler"),
        (blurred, "acquisition", "sharpness"),
        (white, "background", "100% bare glass"),
    ],
)
def test_one_grossly_wrong_slide_is_drift_at_once(send, site, change, cause, words):
    report = send(0, change, site=site)
    assert (report.state, report.causes[0]) == ("drift", cause)
    assert words in report.message
    assert [(slide.slide, slide.quality) for slide in report.bad_slides] == [("0", "unusable")]
    assert ("not calibrated" in report.message) == (site == "unknown")


@pytest.mark.parametrize("change", [grey, white])
def test_so_is_a_run_of_patches_without_ids(send, change):
    assert [send(slide, name="").state for slide in range(32)][-1] == "stable"
    *_, report = (send(slide, change, name="") for slide in range(4))
    assert (report.state, report.basis) == ("drift", "patches")


@pytest.mark.parametrize(("change", "state"), [(grey, "drift"), (np.copy, "warming_up")])
def test_slides_of_one_patch_are_checked_together(scorer, observe, change, state):
    window = Window()
    for slide, observation in enumerate(observe(0, change)):
        window.extend(SlideId.of(str(slide)), [observation])
    assert scorer.monitor.report(SITE, window).state == state


@pytest.mark.parametrize("site", [SITE, "unknown"])
def test_unchanged_tissue_warms_up_and_says_what_it_still_needs(send, site):
    reports = [send(slide, site=site) for slide in range(8)]
    assert [report.state for report in reports] == ["warming_up"] * 7 + ["stable"]
    assert "needs 7 more slides and 24 more tissue patches" in reports[0].message
    assert "needs 1 more slide." in reports[6].message


def test_a_change_of_both_hue_and_sharpness_is_another_tissue_and_not_blur(scorer, observe):
    def names(change):
        check = scorer.monitor.check_slide(SITE, RunningSum.of(observe(0, change)))
        return [change.name for change in check.changes]

    assert names(blurred) == ["sharpness"]
    assert names(lambda p: gaussian_filter(restain(p, 0.4, 1.6), (0.6, 0.6, 0)))[0] == "tissue"


def test_an_alarm_keeps_its_start_while_the_window_moves_on(send):
    for slide in range(8):
        assert send(slide).since is None
    reports = [send(slide, blurred) for slide in range(8, 20)]
    assert {report.since for report in reports} == {reports[0].bad_slides[0].first_seen}
    *_, report = (send(slide) for slide in range(20, 28))
    assert (report.state, report.since) == ("stable", None)


@pytest.mark.parametrize("change", [blurred, white])
@pytest.mark.parametrize("earlier", [8, 16])
def test_a_broken_scan_under_a_used_id_alarms_and_a_sound_rescan_clears_it(send, earlier, change):
    for slide in range(earlier):
        send(slide, repeats=20)
    assert send(3, change).state == "drift"
    assert send(3).state == "stable"


def test_one_blurred_slide_casts_no_doubt_on_the_sound_ones(send):
    *_, report = (send(slide, blurred if slide == 7 else np.copy) for slide in range(8))
    assert [(slide.slide, slide.site_in_drift) for slide in report.bad_slides] == [("7", False)]
    assert not report.signals["acquisition"].is_over


def test_a_slide_behind_an_alarm_is_never_ok(scorer, observe):
    window = Window()
    for slide in range(8):
        window.extend(SlideId.of(str(slide)), observe(slide, lambda p: restain(p, 0.8, 1.1)))
    assert scorer.monitor.check_slide(SITE, window.slides[0].sums).quality == "ok"
    report = scorer.monitor.follow(SITE, window, 1.0)
    stored = Window.from_bytes(window.to_bytes()).slides
    found = [scorer.monitor.report_slide(SITE, slide) for slide in stored if slide.site_in_drift]
    assert (report.state, report.bad_slides) == ("drift", found)
    assert {slide.quality for slide in found} == {"warning"}


def test_an_alarm_names_the_site_that_the_slides_look_like(send):
    *_, report = (send(slide, site="synthetic-b") for slide in range(8))
    assert (report.state, report.resembles) == ("drift", SITE)
    assert f'looks like tissue from "{SITE}"' in report.message
    *_, report = (send(slide, blurred) for slide in range(8, 16))
    assert (report.state, report.resembles) == ("drift", None)


def test_glass_at_a_slides_edges_is_part_of_it(send):
    *_, report = (send(0, change) for change in (white, np.copy, white))
    assert (report.state, report.slides) == ("warming_up", 1)


def test_tumour_alone_is_no_fault_of_a_slide(scorer):
    rng = np.random.default_rng(0)
    rows = [Row("", synthetic_patch(rng, anomalous=True, side=SIDE), SITE) for _ in range(16)]
    sums = RunningSum.of([scored.observation for _, scored in scorer.stream(rows)])
    assert scorer.monitor.check_slide(SITE, sums).quality == "ok"


def test_another_laboratorys_stain_is_only_a_warning_until_it_is_calibrated(scorer, observe):
    sums = RunningSum.of(observe(0, lambda patch: restain(patch, 0.5, 1.5)))
    assert scorer.monitor.check_slide(SITE, sums).quality == "unusable"
    check = scorer.monitor.check_slide("unknown", sums)
    assert check.quality == "warning"
    assert "not calibrated" in check.message


def test_too_few_patches_are_not_judged_and_none_are_unusable(scorer, observe):
    check = scorer.monitor.check_slide(SITE, RunningSum.of(observe(0, grey)[:3]))
    assert (check.quality, check.distance) == ("ok", None)
    assert "Not checked" in check.message
    assert scorer.monitor.check_slide(SITE, RunningSum()).quality == "unusable"


def test_a_site_that_is_calibrated_with_its_glass_may_send_it(scorer, slides, observe):
    patches = [
        image for slide in slides for patch in slide for image in (white(patch),) * 5 + (patch,)
    ]
    normals = measure(scorer.runtime, [Row("", patch) for patch in patches], SIDE)
    monitor = Monitor(with_site(scorer.bundle.calibration, "unmasked", normals), "model", 0.05)
    sums = RunningSum.of(observe(0))
    assert monitor.is_unusable(SITE, replace(sums, background=50))
    assert not monitor.is_unusable("unmasked", replace(sums, background=50))
    assert monitor.is_unusable("unmasked", replace(sums, background=5000))


@pytest.mark.parametrize("window", [8192, 4])
def test_a_batch_names_its_bad_slides(scorer, observe, monkeypatch, window):
    monkeypatch.setattr(batch, "WINDOW_SLIDES", window)
    drift = BatchDrift(scorer.monitor)
    for patient in range(40):
        for observation in observe(patient, grey if patient in (2, 39) else np.copy):
            drift.add(SITE, "A1", observation, patient=f"p{patient}")
    report = drift.report(SITE)
    assert (report.state, [slide.patient for slide in report.bad_slides]) == (
        "drift",
        ["p2", "p39"],
    )
    assert report_lines(report)[-1] == "  A1 of patient p39: greyscale"


def test_a_short_batch_is_finished_and_not_warming_up(scorer, observe):
    drift = BatchDrift(scorer.monitor)
    drift.add_slide(SITE, "only", RunningSum.of(observe(0)))
    assert drift.report(SITE).state == "stable"
    assert "could pass unseen" in drift.report(SITE).message
    for slide in range(4):
        paler = observe(slide, lambda patch: restain(patch, 0.7, 1.2))
        drift.add_slide("unknown", str(slide), RunningSum.of(paler))
    assert drift.report("unknown").state == "drift"
