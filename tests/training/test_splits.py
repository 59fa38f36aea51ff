from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from pcir.data import Row
from pcir.errors import InputError
from pcir_training.splits import groups, make_plan
from tests.training.tiny import options

RNG = np.random.default_rng(0)


def pixels():
    return RNG.integers(0, 200, (8, 8, 3), np.uint8)


def slide(site, name, normal, anomalous=0, patient=None):
    labels = [False] * normal + [True] * anomalous
    return [
        Row(f"{site}/{name}/{number}", pixels(), site, label, name, patient)
        for number, label in enumerate(labels)
    ]


def hospital(site, slides=12, normal=8, anomalous=0):
    return [row for n in range(slides) for row in slide(site, f"{site}{n}", normal, anomalous)]


@pytest.mark.parametrize("seed", range(3))
def test_a_quarter_of_each_sites_slides_is_held_out_whole(seed):
    plan = make_plan(hospital("a") + hospital("b"), options(seed=seed))
    assert groups(plan.fitted).isdisjoint(groups(plan.held_out))
    assert Counter(row.site for row in plan.held_out) == {"a": 24, "b": 24}
    assert len(plan.fitted) == 144


@pytest.mark.parametrize("seed", range(5))
def test_a_patient_stays_whole_across_slides_and_sites(seed):
    rows = [
        row
        for site in "ab"
        for n in range(24)
        for row in slide(site, f"{site}{n}", 4, patient=f"p{n // 2}")
    ]
    plan = make_plan(rows, options(seed=seed))
    assert {row.patient for row in plan.fitted}.isdisjoint(row.patient for row in plan.held_out)


@pytest.mark.parametrize("seed", range(10))
def test_a_site_is_not_lost_because_another_has_a_slide_of_the_same_name(seed):
    rows = [row for n in range(4) for row in slide("b", str(n), 30)] + slide("a", "0", 10)
    assert make_plan(rows, options(seed=seed)).sites == ["a", "b"]


def test_one_slide_is_split_with_a_warning(caplog):
    plan = make_plan(slide("a", "only", 80), options())
    assert (len(plan.fitted), len(plan.held_out)) == (60, 20)
    assert "too few slides" in caplog.text


def test_the_anomalies_of_a_single_slide_are_learnt_from_and_checked_on():
    plan = make_plan(slide("a", "only", 80, anomalous=60), options())
    assert (len(plan.known), len(plan.unseen)) == (45, 15)
    assert {row.path for row in plan.known}.isdisjoint(row.path for row in plan.unseen)


def test_max_patches_is_spread_over_sites_and_slides_and_includes_calibration():
    rows = slide("a", "huge", 1000) + hospital("a", slides=9) + hospital("b", slides=10)
    plan = make_plan(rows, options(max_patches=100))
    counts = Counter(row.slide for row in plan.fitted + plan.held_out)
    assert list(counts.values()) == [5] * 20


def test_unreadable_images_are_named_skipped_and_replaced(caplog, tmp_path):
    bad = [Row("gone.png", tmp_path / "gone.png", "a", False), Row("junk.png", b"junk", "a", False)]
    plan = make_plan(bad + hospital("a"), options(max_patches=90))
    assert plan.counts.unreadable == 2
    assert len(plan.fitted + plan.held_out) == 90
    assert "Skipped gone.png" in caplog.text
    assert "Skipped junk.png" in caplog.text


@pytest.mark.parametrize(
    ("count", "rate", "needed"), [(0, 0.05, 19), (26, 0.05, 19), (60, 0.01, 99)]
)
def test_too_few_patches_is_an_error_with_the_number_needed(count, rate, needed):
    with pytest.raises(InputError, match=f"are {count} readable.* needs {needed} .* 8 more"):
        make_plan(slide("a", None, count), options(false_alarm_rate=rate))


def test_the_number_that_the_error_asks_for_is_enough():
    plan = make_plan(slide("a", None, 19 + 8), options())
    assert (len(plan.held_out), len(plan.fitted)) == (19, 8)


def test_anomalies_are_never_fitted_and_each_use_has_its_own_slides():
    rows = hospital("a", anomalous=4) + hospital("b", anomalous=4)
    plan = make_plan(rows, options(known_anomalies=5, pcir_weight="auto"))
    assert not any(row.label for row in plan.fitted + plan.held_out)
    assert (len(plan.known), len(plan.unseen), len(plan.tuning)) == (5, 24, 67)
    learnt = plan.fitted + plan.known + plan.tuning
    assert groups(learnt).isdisjoint(groups(plan.held_out + plan.unseen))


@pytest.mark.parametrize("change", [{"image": pixels() + 1}, {"site": "b"}, {"slide": "other"}])
def test_the_digest_follows_the_data(change):
    first, *others = hospital("a")
    digests = [make_plan([row, *others], options()).digest for row in (first, replace(first))]
    assert digests[0] == digests[1]
    assert digests[0] != make_plan([replace(first, **change), *others], options()).digest


def test_glass_does_not_count_towards_the_calibration():
    tissue = [Row(str(n), pixels(), label=False) for n in range(50)]
    glass = [Row("glass", np.full((8, 8, 3), 255, np.uint8), label=False) for _ in range(50)]
    plan = make_plan(tissue + glass, options())
    assert sum(row.path != "glass" for row in plan.held_out) == len(plan.held_out) >= 19
    with pytest.raises(InputError, match="apart from 50 of bare glass"):
        make_plan(tissue[:20] + glass, options())


def test_a_patch_listed_twice_is_not_both_fitted_and_held_out():
    rows = [Row(str(n), pixels(), label=False) for n in range(60)]
    plan = make_plan(rows + [replace(row) for row in rows], options())
    assert Counter(row.path for row in plan.fitted + plan.held_out).most_common(1)[0][1] == 1


def test_a_patient_written_on_one_row_holds_for_the_whole_slide():
    rows = [
        replace(r, patient=f"p{r.slide}" if n % 2 else None) for n, r in enumerate(hospital("a"))
    ]
    plan = make_plan(rows, options())
    assert {row.slide for row in plan.fitted}.isdisjoint(row.slide for row in plan.held_out)


def diagnosed(count, tumour, tiles=6):
    """WSIs that have nothing but a diagnosis."""
    known = {"label": None if tumour else False, "slide_label": tumour, "is_tile": True}
    return [
        Row("tile", pixels(), slide=f"{tumour}{n}", position=(x, 0), **known)
        for n in range(count)
        for x in range(tiles)
    ]


@pytest.mark.parametrize("slides", [True, False])
def test_all_anomalies_are_learnt_from_but_a_quarter_that_the_check_needs(slides):
    rows = hospital("a") + [row for n in range(12) for row in slide("a", f"t{n}", 0, 5)]
    plan = make_plan(rows if slides else [replace(row, slide=None) for row in rows], options())
    assert (len(plan.known), len(plan.unseen)) == (45, 15)
    assert groups(plan.known).isdisjoint(groups(plan.unseen))
    assert not {row.path for row in plan.known} & {row.path for row in plan.unseen}


def test_anomalies_of_a_site_with_no_normal_tissue_are_not_learnt_from_without_force(caplog):
    rows = hospital("a") + slide("b", None, 0, 12) + diagnosed(3, True)
    plan = make_plan(rows, options(), use_diagnoses=True)
    assert (plan.known, plan.diagnosed, len(plan.unseen)) == ([], [], 12)
    assert "Anomalies of b, default are not learnt from" in caplog.text
    forced = make_plan(rows, options(force=True), use_diagnoses=True)
    assert (len(forced.known), len(forced.diagnosed)) == (12, 18)


def test_anomalies_too_few_for_a_check_are_all_learnt_from():
    plan = make_plan(hospital("a") + slide("a", None, 0, 12), options())
    assert (len(plan.known), len(plan.unseen)) == (12, 0)


def test_diagnosed_slides_are_learnt_from_and_checked_on_but_never_taken_as_normal():
    rows = diagnosed(20, False) + diagnosed(12, True)
    plan = make_plan(rows, options(), use_diagnoses=True)
    assert not any(row.slide_label for row in plan.fitted + plan.held_out)
    assert (len(groups(plan.diagnosed)), len(groups(plan.unseen_diagnosed))) == (7, 5)
    assert groups(plan.diagnosed).isdisjoint(groups(plan.unseen_diagnosed))
    alone = make_plan(rows, options(known_anomalies=0), use_diagnoses=True)
    assert (alone.diagnosed, len(groups(alone.unseen_diagnosed))) == ([], 12)


def test_a_patients_tumour_slide_goes_with_their_normal_one():
    rows = [
        replace(row, patient=row.slide[-1]) for row in diagnosed(10, False) + diagnosed(10, True)
    ]
    plan = make_plan(rows, options(), use_diagnoses=True)
    assert plan.diagnosed
    assert groups(plan.diagnosed + plan.fitted).isdisjoint(groups(plan.held_out))


def test_unknown_rows_and_the_rest_of_an_outlined_slide_are_left_out():
    outlined = diagnosed(1, True)
    outlined[0] = replace(outlined[0], label=True)
    unknown = [Row("unknown", pixels()) for _ in range(7)]
    plan = make_plan(hospital("default") + outlined + unknown, options(), use_diagnoses=True)
    assert (len(plan.fitted + plan.held_out), len(plan.known), plan.diagnosed) == (96, 1, [])
    assert plan.counts.unknown == 12


@pytest.mark.parametrize(("slides", "held"), [(28, 7), (29, 19), (100, 25)])
def test_enough_normal_slides_for_a_verdict_are_held_out_where_they_can_be_spared(slides, held):
    assert len(groups(make_plan(diagnosed(slides, False), options()).held_out)) == held


def test_labels_that_were_chosen_by_score_are_fitted_on_but_set_no_threshold_and_no_check():
    chosen = [replace(row, is_selected=True) for row in slide("a", None, 40, 30)]
    plan = make_plan(chosen + slide("a", None, 30), options())
    assert not any(row.is_selected for row in plan.held_out + plan.unseen)
    assert sum(row.is_selected for row in plan.fitted + plan.known) == 70
    with pytest.raises(InputError, match="chosen by their score"):
        make_plan(chosen, options())


def test_an_anomaly_listed_twice_is_not_both_learnt_from_and_checked_on():
    anomalies = slide("a", None, 0, 60)
    plan = make_plan(hospital("a") + anomalies + [replace(row) for row in anomalies], options())
    assert plan.unseen
    assert not {row.path for row in plan.known} & {row.path for row in plan.unseen}
