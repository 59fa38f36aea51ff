import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import pcir
from pcir.bundle import FITTED, open_bundle, write_bundle
from pcir.bundle.metadata import DataCounts, SiteCounts
from pcir.data import Row, open_data
from pcir.evaluation.evaluate import summarise
from pcir.evaluation.outcomes import score_rows
from pcir.sites.fit import hash_rows
from tests.toy import SIDE


def test_a_frame_gives_what_its_manifest_gives(scorer, toy_bundle, labelled, frame):
    evaluation = pcir.evaluate(toy_bundle, labelled)
    assert pcir.evaluate(scorer, frame).overall.auroc == pytest.approx(evaluation.overall.auroc)
    patches, site = evaluation.to_pandas("patch"), evaluation.to_pandas().loc["synthetic-c"]
    assert site.auroc == pytest.approx(roc_auc_score(patches.label, patches.score))
    assert site.false_alarm_rate == pytest.approx(patches[~patches.label].is_anomaly.mean())
    for rate in ("false_alarm_rate", "sensitivity"):
        low, high = site[f"{rate}_interval"]
        assert low <= site[rate] <= high > low
    assert site.specificity_at_90 >= site.specificity_at_95
    assert f"for the {site.baseline}" in str(evaluation)
    stored = json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))
    assert (stored["format_version"], stored["revision"]) == (3, scorer.bundle.revision)
    assert pickle.loads(pickle.dumps(evaluation)) == evaluation


def test_a_model_that_sees_more_than_colour_beats_the_baseline(scorer):
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2 == 0
    patches = [np.zeros((SIDE, SIDE, 3), np.uint8) + np.uint8([160, 90, 160]) for _ in labels]
    for patch, is_anomalous in zip(patches, labels, strict=True):
        order = rng.permutation(SIDE) if is_anomalous else np.arange(SIDE)  # Stripes, or a block.
        patch[order[:24]] = 90, 40, 120
    rows = [Row(str(n), patch, label=bool(labels[n])) for n, patch in enumerate(patches)]
    evaluation = summarise(scorer, score_rows(scorer, rows))
    assert evaluation.overall.beats_baseline
    assert "beats the trivial baseline: AUROC 1.00" in evaluation.verdicts()[0]


def test_another_rate_is_another_revision(scorer, frame):
    usual, loose = pcir.evaluate(scorer, frame), pcir.evaluate(scorer, frame, false_alarm_rate=0.5)
    assert (usual.model, loose.promised_false_alarm_rate) == (loose.model, 0.5)
    assert usual.revision != loose.revision


def test_a_false_positive_rate_far_above_the_promise_is_called_out(scorer, frame):
    assert not pcir.evaluate(scorer, frame).broken_promises()
    noise = np.random.default_rng(0).integers(0, 200, (20, SIDE, SIDE, 3), np.uint8)
    evaluation = summarise(scorer, score_rows(scorer, [Row("", p, label=False) for p in noise]))
    assert "flags 100.0% of normal patches, clearly more than the 5.0%" in str(evaluation)


def test_slides_of_one_name_in_several_patients_are_ranked_apart(scorer, frame):
    number = frame.groupby("slide").ngroup()
    frame = frame.assign(patient=number // 2, slide=(number % 2).map({0: "A1", 1: "A2"}))
    evaluation = pcir.evaluate(scorer, frame[(frame.label == 0) | number.isin([0, 2, 3])])
    slides, patients = evaluation.to_pandas("slide"), evaluation.to_pandas("patient")
    assert slides.label.tolist() == [True, False, True, True, False, False, False, False]
    assert patients.label.tolist() == [True, True, False, False]
    assert patients.score.tolist() == slides.groupby("patient").score.max().tolist()
    for cases, metrics in (
        (slides, evaluation.overall.slides),
        (patients, evaluation.overall.patients),
    ):
        assert metrics.auroc == pytest.approx(roc_auc_score(cases.label, cases.score))
    assert {"Ranking of slides", "Ranking of patients"} <= evaluation.tables().keys()


def test_training_patches_are_known_under_any_name(toy_bundle, labelled, frame, tmp_path):
    bundle, fitted = open_bundle(toy_bundle), hash_rows(list(open_data(labelled))[:5], SIDE)
    contents = bundle.contents() | {FITTED: fitted}
    trained = write_bundle(tmp_path / "m", bundle.metadata, bundle.calibration, contents).path
    frame.loc[0, "path"] = str(shutil.copy(frame.path[0], tmp_path / "renamed.png"))
    evaluation, others = (pcir.evaluate(trained, rows) for rows in (frame, frame[9:]))
    assert (evaluation.overall.fitted, evaluation.overall.auroc) == (5, others.overall.auroc)
    assert "as from slides of the training data: 9." in str(evaluation)
    assert "training data" not in str(others)
    assert "training data, which flatters the model: 5." in str(
        pcir.evaluate(trained, frame, force=True)
    )


def test_labels_that_were_chosen_by_score_do_not_count(scorer, frame):
    frame = frame.assign(sampling=["selected"] * 27 + ["random"] * 45)
    overall = pcir.evaluate(scorer, frame).overall
    assert (overall.normal, overall.withheld) == (30, {"chosen by score": 27})
    assert pcir.compare(scorer, scorer, frame).overall.b.normal == 30
    with pytest.raises(pcir.InputError, match=r"chosen by score.*--force"):
        pcir.evaluate(scorer, frame[:27])
    assert pcir.evaluate(scorer, frame, force=True).overall.normal == 48


def test_tumour_that_is_taken_for_background_is_missed(scorer):
    rng = np.random.default_rng(0)
    noise, glass = rng.integers(0, 200, (5, SIDE, SIDE, 3), np.uint8), np.uint8(240)
    patches = [*noise, *np.full_like(noise, glass)]
    evaluation = summarise(scorer, score_rows(scorer, [Row("", p, label=True) for p in patches]))
    assert (evaluation.overall.sensitivity, evaluation.overall.missed_as) == (
        0.5,
        {"background": 5},
    )
    assert "Anomalous patches missed, as background: 5." in str(evaluation)


def test_the_patches_that_set_a_threshold_are_noticed(scorer, toy_bundle, frame, tmp_path):
    calibrated = pcir.calibrate(toy_bundle, frame[:36], tmp_path / "m")
    assert pcir.evaluate(calibrated, frame).calibrated_on == {"synthetic-c": 24}
    assert "B: These patches set the threshold" in str(pcir.compare(scorer, calibrated, frame))
    assert not pcir.evaluate(calibrated, frame[36:]).calibrated_on


def test_a_bundle_with_no_record_of_its_patches_warns_by_split_or_site(scorer, frame):
    assert "flatters the model: 72." in str(
        pcir.evaluate(scorer, frame.assign(split="train"), split="all", force=True)
    )
    sites = {"synthetic-a": SiteCounts(fitted=9, held_out=9, slides=0)}
    bundle = scorer.bundle.with_metadata(data=DataCounts(normal=18, anomalous=0, sites=sites))
    evaluation = pcir.evaluate(pcir.Scorer(bundle, scorer.runtime), frame, site="synthetic-a")
    assert "trained at: synthetic-a" in str(evaluation)


def test_resized_repeated_and_unreadable_rows_are_counted(scorer, frame, tmp_path):
    Image.open(frame.path[0]).resize((96, 96)).save(tmp_path / "large.png")
    frame.loc[:2, "path"] = [str(tmp_path / "large.png"), frame.path[3], str(tmp_path / "no.png")]
    evaluation = pcir.evaluate(scorer, frame)
    overall = evaluation.overall
    assert (overall.resized, overall.repeated, overall.rejected) == (1, 1, 1)
    assert "Patches resized to the model's input: 1." in evaluation.notes()


def test_normal_names_the_normal_classes(scorer, frame):
    classes = frame.assign(label=frame.label.map({0: "stroma", 1: "lesion-x"}))
    overall = pcir.evaluate(scorer, classes, normal=["stroma"]).overall
    assert (overall.normal, overall.anomalous) == (48, 24)


def test_a_notebook_gets_tables_and_a_picture_with_names_as_text(scorer, frame):
    evaluation = pcir.evaluate(scorer, frame, site="<b>$x^$")
    assert "<td>&lt;b&gt;" in evaluation._repr_html_()
    assert "<b>" not in evaluation._repr_html_()
    assert evaluation.plot()._repr_png_().startswith(b"\x89PNG")
