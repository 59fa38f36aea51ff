from dataclasses import replace

import numpy as np
import pytest

from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain
from pcir_training import selection
from pcir_training.options import WEIGHT_GRID
from pcir_training.selection import magnify_centre, make_folds, select_weight
from pcir_training.splits import groups, make_plan
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.guards import TrainingFailed
from tests.training import tiny

ROWS = tiny.rows("abc", slides=12, normal=4, anomalous=4)


def plan_of(sites, labelled=True, **given):
    rows = [row for row in ROWS if row.site in sites and (labelled or not row.label)]
    return make_plan(rows, tiny.options(pcir_weight="auto", **{"known_anomalies": 0} | given))


def paths(rows):
    return {row.path for row in rows}


def test_each_of_three_sites_is_left_out_in_turn():
    folds = make_folds(plan_of("abc"), seed=0)
    assert [fold.site for fold in folds] == ["a", "b", "c"]
    for fold in folds:
        assert {row.site for row in fold.normals + fold.anomalies} == {fold.site}
        assert {*fold.plan.sites} == {row.site for row in fold.familiar} == {*"abc"} - {fold.site}


def test_with_two_sites_a_restained_one_is_left_out():
    (fold,) = make_folds(plan_of("ab"), seed=0)
    assert fold.plan.sites == ["a", "b"]
    expected = restain(fold.familiar[0].image, 1.4, 0.7)
    assert np.array_equal(read_image(fold.normals[0].image), expected)


@pytest.mark.parametrize("sites", ["ab", "abc"])
def test_a_fold_scores_no_slide_that_it_learnt_and_touches_no_calibration_or_check_row(sites):
    plan = plan_of(sites, known_anomalies=12)
    for fold in make_folds(plan, seed=0):
        learnt = fold.plan.fitted + fold.plan.known
        scored = fold.normals + fold.anomalies + fold.familiar
        assert fold.plan.known
        assert fold.anomalies
        assert groups(learnt).isdisjoint(groups(scored))
        assert groups(learnt + scored).isdisjoint(groups(plan.held_out + plan.unseen))


def test_without_slides_the_check_rows_are_still_left_alone():
    plan = make_plan([replace(row, slide=None) for row in ROWS], tiny.options(pcir_weight="auto"))
    for fold in make_folds(plan, seed=0):
        used = fold.plan.fitted + fold.normals + fold.anomalies + fold.familiar
        assert paths(used).isdisjoint(paths(plan.held_out + plan.unseen))


@pytest.mark.parametrize("sites", ["ab", "abc"])
@pytest.mark.parametrize(
    ("labelled", "rule"), [(True, "left-out-auroc"), (False, "lesion-over-site")]
)
def test_the_rule_follows_the_labels_and_a_tie_goes_to_the_smaller_weight(
    sites, labelled, rule, monkeypatch, tmp_path
):
    monkeypatch.setattr(selection, "fit_detector", lambda plan, options, run: options.pcir_weight)
    monkeypatch.setattr(selection, "measure_auroc", lambda weight, *_: min(weight, 1) / 2)
    plan = plan_of(sites, labelled, known_anomalies=None)
    chosen = select_weight(plan, tiny.options(), RunFolder(tmp_path, "key"))
    assert (chosen["rule"], chosen["weight"]) == (rule, 1)


def test_the_stand_in_lesion_doubles_the_middle_and_keeps_the_rim():
    pixels = np.full((96, 96, 3), 200, np.uint8)
    pixels[44:52, 44:52] = pixels[:8, :8] = 0
    dark = magnify_centre(pixels)[..., 0] < 100
    assert dark[:16, :16].sum() == 64
    assert dark[16:, 16:].sum() == pytest.approx(4 * 64, abs=4)


def test_a_sweep_in_which_every_weight_fails_says_why(monkeypatch, tmp_path):
    def collapse(*_):
        raise TrainingFailed("It collapsed.")

    monkeypatch.setattr(selection, "fit_detector", collapse)
    with pytest.raises(TrainingFailed, match=r"No PCIR weight could be trained\. It collapsed"):
        select_weight(plan_of("ab"), tiny.options(), RunFolder(tmp_path, "key"))


def test_a_sweep_resumes_and_passes_over_a_weight_that_fails(monkeypatch, tmp_path):
    tiny.register(monkeypatch)
    plan, options = plan_of("ab", labelled=False), tiny.options(detector="tiny", epochs=1)
    faults, fitted, fit = (
        {1: KeyboardInterrupt(), 100: TrainingFailed("It collapsed.")},
        [],
        selection.fit_detector,
    )

    def faulty_fit(plan, options, *arguments):
        if fault := faults.pop(options.pcir_weight, None):
            raise fault
        fitted.append(options.pcir_weight)
        return fit(plan, options, *arguments)

    monkeypatch.setattr(selection, "fit_detector", faulty_fit)
    run = RunFolder(tmp_path, "key")
    with pytest.raises(KeyboardInterrupt):
        select_weight(plan, options, run)
    *trials, failed = select_weight(plan, options, run)["trials"]
    assert fitted == [trial["weight"] for trial in trials] == list(WEIGHT_GRID[:-1])
    assert all(0 <= trial["mean"] <= 1 for trial in trials)
    assert (failed["mean"], failed["failure"]) == (None, "It collapsed.")
