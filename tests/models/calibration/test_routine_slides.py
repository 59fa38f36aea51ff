import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import pcir
from pcir.bundle import open_bundle, write_bundle
from pcir.calibration.conformal import Calibration, SiteCalibration
from pcir.calibration.screening import screen_slides
from tests import commands
from tests.models.slides.pyramids import tissue, write_pyramid
from tests.toy import AT_CHANCE, write_toy_bundle

LESION = tuple(np.ndindex(3, 4))


def scores(rng, tumour_slides, lesion=14, between=0.0, slides=24):
    """A row of 36 tiles for each slide, with a lesion on the first ones."""
    drawn = rng.normal(size=(slides, 36)) + between * rng.normal(size=(slides, 1))
    drawn[:tumour_slides, :lesion] += 3
    return drawn


def screen(rng, slides, between=0.0):
    """The new site's scores are higher and a little wider than the training site's."""
    known = np.sort(scores(rng, 0, between=between, slides=40).ravel())
    site = SiteCalibration(known, slides=None, reference=None)
    calibration = Calibration(None, None, pooled=site, training={}, sites={})
    return screen_slides([1.1 * slide + 0.3 for slide in slides], calibration)


@pytest.mark.parametrize("between", [0, 0.4])
@pytest.mark.parametrize(("tumour_slides", "lesion"), [(0, 0), (8, 6), (8, 14), (8, 36)])
def test_screening_gives_the_threshold_that_diagnoses_would(tumour_slides, lesion, between):
    rng, found = np.random.default_rng(0), []
    for _ in range(10):
        slides = scores(rng, tumour_slides, lesion, between)
        is_normal, doubt = screen(rng, slides, between)
        assert doubt is None
        found.append(np.mean(slides[tumour_slides:] > np.quantile(slides[is_normal], 0.95)))
    assert 0.03 < np.mean(found) < 0.09


@pytest.mark.parametrize(("known_between", "is_kept"), [(0, False), (1, True)])
def test_a_borderline_slide_is_kept_if_the_training_site_had_such_slides(known_between, is_kept):
    offsets = [0, 1.5, *0.4 * norm.ppf((np.arange(22) + 0.5) / 22)]
    slides = norm.ppf((np.arange(36) + 0.5) / 36) + np.c_[offsets]
    slides[0, -14:] += 4
    is_normal, _ = screen(np.random.default_rng(0), slides, known_between)
    assert is_normal.tolist() == [False] * 2 + [True] * 20 + [is_kept] * 2


def test_slides_of_any_size_are_screened_together():
    rng = np.random.default_rng(0)
    slides = [rng.normal(size=size) for size in [8, 20, 60, 200] * 6]
    for slide in slides[:8]:
        slide[: len(slide) // 2] += 3
    is_normal, doubt = screen(rng, slides)
    assert (is_normal[:8].any(), is_normal[8:].sum() >= 15, doubt) == (False, True, None)


def test_a_stain_that_raises_every_score_is_not_taken_for_tumour():
    rng = np.random.default_rng(0)
    is_normal, doubt = screen(rng, scores(rng, 8) + 0.6)  # A quarter of normal tiles are flagged.
    assert (is_normal[:8].any(), doubt) == (False, None)


def test_slides_that_all_score_the_same_are_kept():
    is_normal, doubt = screen(np.random.default_rng(0), np.zeros((9, 30)))
    assert (is_normal.all(), doubt) == (True, None)


@pytest.mark.parametrize(
    ("tumour_slides", "lesion", "slides", "doubt"),
    [
        (0, 0, 5, "takes 8 slides"),
        (16, 14, 24, "most may hold tumour"),
        (24, 10, 24, "even the lowest"),
        (24, 36, 24, "even the lowest"),
    ],
)
def test_screening_says_when_it_cannot_tell(tumour_slides, lesion, slides, doubt):
    rng = np.random.default_rng(0)
    assert doubt in screen(rng, scores(rng, tumour_slides, lesion, slides=slides))[1]


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """Eighteen slides of 20 tiles. The first five hold tumour."""
    folder = tmp_path_factory.mktemp("week")
    for number in range(18):
        pixels = tissue(4, 5, seed=number, anomalous=LESION * (number < 5))
        write_pyramid(folder / f"s{number:02}.tiff", (340, 300), {(48, 48): pixels})
    paths = sorted(folder.iterdir())
    names = {"path": list(map(str, paths)), "slide": [path.stem for path in paths]}
    return pd.DataFrame(names).assign(site="delft", label=[1] * 5 + [0] * 13)


def test_routine_slides_are_screened_and_promise_no_rate_by_slide(toy_bundle, week, tmp_path):
    week.drop(columns="label").to_csv(manifest := tmp_path / "week.csv", index=False)
    done = commands.pcir("calibrate", toy_bundle, manifest, "--out", tmp_path / "screened")
    assert "set aside as possible tumour: s00, s01, s02, s03, s04" in done.stderr
    screened = pcir.inspect(tmp_path / "screened").details["sites"]["delft"]
    told = pcir.calibrate(toy_bundle, week, tmp_path / "told").sites["delft"]
    assert screened["threshold"] == pytest.approx(told.threshold, rel=0.02)
    assert (screened["whole_slides"], told.whole_slides, told.set_aside) == (0, 13, None)


def test_a_few_undiagnosed_slides_must_be_declared_normal(toy_bundle, week, tmp_path):
    few = week.drop(columns="label")[-3:]
    with pytest.raises(pcir.InputError, match=r"cannot be told.*there are 3.*--all-normal"):
        pcir.calibrate(toy_bundle, few, tmp_path / "model")
    done = pcir.calibrate(toy_bundle, few, tmp_path / "model", all_normal=True)
    assert done.sites["delft"].whole_slides == 3


def test_a_sites_verdicts_by_slide_are_not_lost_by_mistake(toy_bundle, week, tmp_path):
    bundle, model = open_bundle(toy_bundle), tmp_path / "model"
    calibration = bundle.calibration.with_slide_scores({"synthetic-a": np.arange(19)})
    write_bundle(model, bundle.metadata, calibration, bundle.contents())
    few = week[-3:].assign(site="synthetic-a")
    with pytest.raises(pcir.InputError, match=r"lose its verdicts.*need 19.*has 3.*--force"):
        pcir.calibrate(model, few, model)
    assert len(open_bundle(model).calibration.of("synthetic-a").slide_scores) == 19
    assert pcir.calibrate(model, few, model, force=True).sites["synthetic-a"].whole_slides == 3


def test_a_model_at_chance_does_not_screen(synthetic_manifest, week, tmp_path):
    model = write_toy_bundle(tmp_path / "model", synthetic_manifest, check=AT_CHANCE)
    with pytest.raises(pcir.BundleError, match="no better than chance"):
        pcir.calibrate(model, week.drop(columns="label"), model)


def test_evaluate_and_compare_measure_the_worklists_verdicts(toy_bundle, week, tmp_path):
    model = pcir.load(pcir.calibrate(toy_bundle, week[9:], tmp_path / "m"), false_alarm_rate=0.1)
    evaluation = pcir.evaluate(model, week[:9])
    entries = pcir.score_slides(model, week[:9], tmp_path / "out").entries
    verdicts = {entry.slide: entry.is_anomaly for entry in entries}
    assert {case.slide: case.is_anomaly for case in evaluation.slides} == verdicts
    slides = evaluation.overall.slides
    assert (slides.auroc, slides.sensitivity, slides.set_aside_at_95) == (1, 1, 4 / 9)
    assert slides.specificity == np.mean([not verdicts[name] for name in week.slide[5:9]])
    assert max(slides.auroc_interval[0], slides.sensitivity_interval[0]) < 0.7
    comparison = pcir.compare(toy_bundle, model, week[:9])
    assert comparison.overall.b.slides == slides
    assert comparison.overall.slide_auroc_difference == 0
    assert "A: delft has no verdict by slide" in str(comparison)
