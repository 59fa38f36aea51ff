import json
import shutil
from dataclasses import replace

import pytest

import pcir
from pcir.bundle import write_bundle
from pcir.data import open_data
from pcir.evaluation.metrics import columns
from pcir.evaluation.outcomes import patch_items, score_rows
from tests import commands


def test_it_agrees_with_two_evaluations_and_lists_the_disagreements(scorer, other_bundle, frame):
    options = {"false_alarm_rate": 0.3, "site": "synthetic-a"}
    comparison = pcir.compare(scorer, other_bundle, frame, **options)
    a, b = (pcir.evaluate(model, frame, **options) for model in (scorer, other_bundle))
    paired = comparison.sites["synthetic-a"]
    assert (comparison.a.revision, comparison.b.revision) == (a.revision, b.revision)
    assert paired.auroc_difference == pytest.approx(b.overall.auroc - a.overall.auroc)
    low, high = paired.auroc_difference_interval
    assert low <= paired.auroc_difference <= high
    assert paired.a.interval_basis == "slides"
    assert [at["false_positive_rate"] for at in paired.matched_sensitivity] == [0.01, 0.05, 0.1]

    differ = a.to_pandas("patch").is_anomaly != b.to_pandas("patch").is_anomaly
    assert comparison.to_pandas("disagreement").path.tolist() == frame.path[differ].tolist()
    assert paired.only_a + paired.only_b == differ.sum() > 0
    assert comparison.to_pandas().loc["synthetic-a", "b.auroc"] == b.overall.auroc


def test_both_models_figures_by_slide_have_intervals(scorer, other_bundle, frame):
    is_tumour = frame.groupby("slide").ngroup() < 4
    diagnosed = frame[is_tumour | (frame.label == 0)]
    comparison = pcir.compare(scorer, other_bundle, diagnosed)
    _, a, b = comparison.tables()["Ranking of slides"]
    assert (a[:3], b[0]) == (["synthetic-c, A", "4", "4"], "synthetic-c, B")
    assert all(" to " in row[column] for row in (a, b) for column in (3, -1))
    assert "needs 19 of its normal slides" in str(comparison)


def test_a_candidate_that_ranks_worse_is_called_so(scorer, frame):
    class Backwards:
        name, max_batch, side = "cpu", 16, scorer.runtime.side

        def run(self, pixels):
            outputs = scorer.runtime.run(pixels)
            return outputs._replace(score=-outputs.score)

    backwards = pcir.Scorer(scorer.bundle, Backwards())
    assert "B ranks patches WORSE" in str(pcir.compare(scorer, backwards, frame))
    assert "B ranks patches better" in str(pcir.compare(backwards, scorer, frame))


def test_unlabelled_data_shows_a_lost_calibration(scorer, frame, tmp_path):
    bundle = scorer.bundle
    pooled = replace(bundle.calibration, sites={})
    write_bundle(tmp_path / "b", bundle.metadata, pooled, bundle.contents())
    frame.loc[0, "path"] = str(tmp_path / "absent.png")
    comparison = pcir.compare(scorer, tmp_path / "b", frame[["path"]], site="synthetic-a")
    assert (comparison.overall.auroc_difference, comparison.left_out) == (None, 1)
    assert "Calibrated in A and not in B: synthetic-a" in str(comparison)


def test_the_command_prints_json(toy_bundle, labelled):
    found = json.loads(commands.pcir("compare", toy_bundle, toy_bundle, labelled, "--json").stdout)
    assert found["sites"]["synthetic-c"]["auroc_difference_interval"] == [0, 0]
    assert (found["format_version"], found["disagreements"]) == (2, [])


def test_one_row_without_an_id_leaves_the_other_slides_whole(scorer, frame):
    frame.loc[0, "slide"] = None
    assert len(set(columns(patch_items(score_rows(scorer, open_data(frame))))[2])) == 8 + 1
    assert pcir.evaluate(scorer, frame).overall.interval_basis == "patches"


def test_anomalies_from_one_slide_are_said_to_show_little(scorer, frame):
    one = frame[(frame.label == 0) | (frame.slide == frame.slide[0])]
    assert "fewer than 5 slides" in str(pcir.compare(scorer, scorer, one))
    assert "too narrow" not in str(pcir.compare(scorer, scorer, frame))


def test_slides_are_refused_if_the_models_read_their_colours_differently(scorer, tmp_path):
    metadata = scorer.bundle.metadata.model_copy(update={"icc": "srgb"})
    converting = pcir.Scorer(replace(scorer.bundle, metadata=metadata), scorer.runtime)
    (tmp_path / "slide.svs").touch()
    with pytest.raises(pcir.InputError, match="B with --icc srgb"):
        pcir.compare(scorer, converting, tmp_path / "slide.svs")


def test_tiles_are_refused_by_a_model_that_reads_their_colours_differently(scorer, frame, tmp_path):
    metadata = scorer.bundle.metadata.model_copy(update={"icc": "srgb"})
    converting = pcir.Scorer(replace(scorer.bundle, metadata=metadata), scorer.runtime)
    (tiles := tmp_path / "tiles").mkdir()
    shutil.copy(frame.path[0], tiles)
    (tiles / "slide.json").write_text(json.dumps({"mpp": 1, "tile_size": 48, "icc": "ignore"}))
    with pytest.raises(pcir.InputError, match="cut with --icc ignore"):
        pcir.compare(scorer, converting, tiles)
    with pytest.raises(pcir.InputError, match="cut with --icc ignore"):
        pcir.score(converting, tiles, tmp_path / "scores.csv")
