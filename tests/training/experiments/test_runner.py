"""The runner, on real runs, and what the report says of known figures."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import pcir
from pcir.bundle import open_bundle
from pcir.errors import InputError
from pcir.evaluation.metrics import auroc
from pcir_training import pipeline
from pcir_training.experiments.folds import Source
from pcir_training.experiments.report import write_report
from pcir_training.experiments.results import Arm, Measured, RunResult
from pcir_training.experiments.runner import RESULT, run_trials
from pcir_training.experiments.trials import plan_trials
from tests.training import tiny

DIVERGING = 1e300  # Infinite in single precision.


@pytest.fixture(scope="module")
def asked(synthetic_manifest):
    with pytest.MonkeyPatch.context() as patch:
        tiny.register(patch)
        yield {
            "name": "stain-shift",
            "source": Source(str(synthetic_manifest)),
            "detectors": ["tiny"],
            "pcir_weights": [DIVERGING],
            "seeds": [0],
            "max_tested": 10,
            "max_patches": 64,
            "epochs": 1,
            "input_size": 32,
            "device": "cpu",
        }


@pytest.fixture(scope="module")
def finished(asked, tmp_path_factory):
    """The diverging run goes first, so that the baseline must outlive its failure."""
    out, trials = tmp_path_factory.mktemp("experiment"), plan_trials(**asked)[::-1]
    return out, trials, run_trials(trials, out)


@pytest.fixture
def results_only(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out", ignore=shutil.ignore_patterns("bundle"))


def test_the_figures_are_those_of_the_bundle_as_served(finished):
    out, (_, trial), (_, run) = finished
    scorer = pcir.load(out / trial.folder / "bundle", force=True)
    assert len(trial.fold.tests) == 4
    for test in trial.fold.tests:
        scores = np.array([r.score for r in scorer.score([row.image for row in test.rows])])
        labels = np.array([row.label for row in test.rows])
        assert run.tests[test.name].auroc == auroc(scores, labels)
        assert (run.tests[test.name].normal, run.tests[test.name].anomalous) == (10, 6)


def test_a_failed_run_is_reported_and_the_report_needs_no_bundle(finished, results_only):
    failed, baseline = runs = finished[2]
    assert failed.failure
    assert baseline.failure is None
    write_report("stain-shift", "small", runs, results_only)
    table = (results_only / "table.md").read_text()
    assert f"PCIR 1e+300, seed 0, fold all: {failed.failure}" in table
    plots = {path.stem: Image.open(path) for path in results_only.glob("plots/all/*.png")}
    assert plots.keys() == {"shifts", "weights", "gain", "tsne"}
    assert all(np.std(plot) > 10 for plot in plots.values())


def test_only_unfinished_runs_are_made_on_resuming(finished, results_only):
    _, trials, runs = finished
    assert run_trials(trials, results_only) == runs
    (results_only / trials[0].folder / RESULT).unlink()
    assert run_trials(trials, results_only)[0].failure == runs[0].failure
    assert (results_only / trials[0].folder / RESULT).exists()
    assert not list(results_only.rglob("scorer.onnx"))


def test_a_failed_run_is_repeated_on_request(finished, results_only):
    _, trials, runs = finished
    stale = runs[0].model_copy(update={"failure": "the disk was away"})
    (results_only / trials[0].folder / RESULT).write_text(stale.model_dump_json())
    assert run_trials(trials, results_only, retry_failed=True)[0].failure == runs[0].failure


def test_runs_of_other_settings_are_never_mixed_in(asked, results_only):
    longer = asked | {"epochs": 2}
    with pytest.raises(InputError, match="its epochs is 1, and now 2"):
        run_trials(plan_trials(**longer), results_only)
    trial = plan_trials(**asked)[0]
    del trial.settings["max_patches"]
    with pytest.raises(InputError, match="its max-patches is 64, and now the default"):
        run_trials([trial], results_only)
    with pytest.raises(InputError, match="its test data is 64 rows"):
        run_trials(plan_trials(**asked | {"max_tested": 5}), results_only)


@pytest.mark.parametrize(
    ("second", "given", "message"),
    [
        ("reverse-distillation", {"input_size": 48}, "needs a multiple of 32"),
        ("stfpm", {"backbone": "convnext_atto"}, "stfpm needs a ResNet"),
        ("cfa", {"weights": __file__}, "does not hold weights for resnet18"),
    ],
)
def test_a_later_detectors_objection_comes_before_any_run(asked, tmp_path, second, given, message):
    request = asked | given | {"detectors": ["csi", second]}
    with pytest.raises(InputError, match=message):
        run_trials(plan_trials(**request), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_control_fits_and_holds_out_the_same_patches(asked, monkeypatch, tmp_path):
    plans, fit = [], pipeline.fit_detector
    monkeypatch.setattr(pipeline, "fit_detector", lambda p, *a: plans.append(p) or fit(p, *a))
    trials = plan_trials(**asked | {"pcir_weights": [1], "control": True})[1:]
    run_trials(trials, tmp_path)

    real, dealt = plans
    assert real.held_out == dealt.held_out
    assert [row.path for row in real.fitted] == [row.path for row in dealt.fitted]
    assert sorted(row.site for row in real.fitted) == sorted(row.site for row in dealt.fitted)
    moved = np.mean([a.site != b.site for a, b in zip(real.fitted, dealt.fitted, strict=True)])
    assert 0.25 < moved < 0.75
    recorded = [open_bundle(tmp_path / t.folder / "bundle").metadata.options for t in trials]
    assert [options.get("shuffled_sites") for options in recorded] == [None, True]


def test_a_sites_name_is_not_read_as_tex(finished, tmp_path):
    run = finished[2][1]
    sample = [point.model_copy(update={"site": "lab$_$2"}) for point in run.sample]
    write_report("stain-shift", "small", [run.model_copy(update={"sample": sample})], tmp_path)
    assert (tmp_path / "plots/all/tsne.png").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [(json.dumps({"format_version": 3}), "format 3.*Upgrade"), ("{", "damaged"), ("[]", "damaged")],
)
def test_a_newer_or_damaged_result_is_refused(finished, results_only, text, message):
    trials = finished[1]
    (results_only / trials[1].folder / RESULT).write_text(text)
    with pytest.raises(InputError, match=message):
        run_trials(trials, results_only)


def runs_of(arm, shifted, seen=0.8):
    def measured(value, shifts):
        facts = {"normal": 90, "anomalous": 10, "trivial": 0.61, "shifts": shifts}
        return Measured(auroc=value, interval=(value - 0.04, value + 0.04), **facts)

    facts = {"fold": "all", "detector": "stfpm", "arm": arm, "settings": {}, "seconds": 1}
    return [
        RunResult(
            seed=seed, tests={"centre-0": measured(seen, 0), "centre-1": measured(x, 1)}, **facts
        )
        for seed, x in enumerate(shifted)
    ]


@pytest.mark.parametrize(
    ("shifted", "control", "cells"),
    [
        ([0.75, 0.66, 0.84], [0.7, 0.6, 0.8], ["0.750 ± 0.090", *["+0.050 ± 0.010 *"] * 2]),
        ([0.75, 0.66, 0.84], [0.76, 0.64, 0.82], ["+0.050 ± 0.010 *", "+0.010 ± 0.017"]),
        ([0.85, 0.55, 0.83], [], ["+0.043 ± 0.101", ""]),
        ([0.75], [], ["0.750", "+0.050", ""]),
        ([0.52, 0.53, 0.51], [], ["0.520 ± 0.010 †", "-0.180 ± 0.110", ""]),
    ],
)
def test_the_table_claims_no_more_than_the_figures(shifted, control, cells, tmp_path):
    runs = runs_of(Arm(), [0.7, 0.6, 0.8]) + runs_of(Arm(weight=1), shifted)
    runs += runs_of(Arm(weight=1, shuffled=True), control)
    write_report("by-site", "cpu", runs, tmp_path)
    table = (tmp_path / "table.md").read_text()
    (row,) = (line for line in table.splitlines() if "PCIR 1" in line)
    assert [cell.strip() for cell in row.split("|")][-len(cells) - 1 : -1] == cells
