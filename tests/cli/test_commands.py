import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pcir import load
from pcir.data import open_data
from pcir.imaging.synthetic import write_synthetic
from tests.commands import pcir
from tests.toy import SIDE


@pytest.fixture(scope="module")
def new_hospital(tmp_path_factory):
    manifest = tmp_path_factory.mktemp("new") / "new.csv"
    return write_synthetic(manifest, ["synthetic-c"], slides=25, normal=8, anomalous=2, side=SIDE)


def test_evaluate_reports_what_the_library_scores(toy_bundle, new_hospital):
    manifest = new_hospital.with_name("with-a-gap.csv")
    manifest.write_text(new_hospital.read_text() + "missing.png,synthetic-c,x,0\n")
    done = pcir("evaluate", toy_bundle, manifest, "--json", "--false-alarm-rate", 0.2)
    figures = json.loads(done.stdout)["sites"]["synthetic-c"]

    rows = list(open_data(new_hospital))
    results = load(toy_bundle, false_alarm_rate=0.2).score([row.image for row in rows])
    labels, flagged = np.array([r.label for r in rows]), np.array([r.is_anomaly for r in results])
    assert figures["auroc"] == pytest.approx(roc_auc_score(labels, [r.score for r in results]))
    assert figures["false_alarm_rate"] == pytest.approx(flagged[~labels].mean())
    assert figures["sensitivity"] == pytest.approx(flagged[labels].mean())
    assert (figures["normal"], figures["anomalous"], figures["rejected"]) == (200, 50, 1)
    assert (figures["interval_basis"], figures["calibrated"]) == ("slides", False)
    assert "Skipped missing.png: no such file" in done.stderr


def test_a_model_that_loses_to_the_baseline_is_called_out(toy_bundle, new_hospital):
    swapped = new_hospital.with_name("swapped.csv")
    swapped.write_text(new_hospital.read_text().replace(",0\n", ",tumor\n").replace(",1\n", ",0\n"))
    said = pcir("evaluate", toy_bundle, swapped).stdout
    assert "does NOT beat the trivial baseline, and loses to it" in said


def test_calibrating_adds_a_site_and_changes_nothing_else(toy_bundle, new_hospital, tmp_path):
    out = tmp_path / "calibrated"
    done = pcir("calibrate", toy_bundle, new_hospital, "--site", "Synthetic-C", "--out", out)
    assert "left out anomalous (50)" in done.stderr

    before, after = load(toy_bundle), load(out)
    assert (out / "scorer.onnx").read_bytes() == (toy_bundle / "scorer.onnx").read_bytes()
    normals = [row.image for row in open_data(new_hospital) if not row.label]
    results = after.score(normals, "synthetic-c")
    assert all(result.calibrated for result in results)
    assert sum(result.is_anomaly for result in results) in (9, 10)
    for site in ("synthetic-a", "elsewhere"):
        assert after.score(normals[:5], site) == before.score(normals[:5], site)
        assert after.monitor.key(site) == before.monitor.key(site)
    assert after.monitor.key("synthetic-c") != before.monitor.key("synthetic-c")
    evaluated = pcir("evaluate", out, new_hospital, "--site", "synthetic-a", "--json").stdout
    assert list(json.loads(evaluated)["sites"]) == ["synthetic-a"]
    described = json.loads(pcir("inspect", out, "--json").stdout)
    assert described["sites"]["synthetic-c"]["slides"] == 25
    assert "| synthetic-c | 200 |" in pcir("inspect", out).stdout


def test_calibrating_takes_only_the_named_sites_rows(toy_bundle, synthetic_manifest, tmp_path):
    command = ["calibrate", toy_bundle, synthetic_manifest, "--out", tmp_path / "out", "--site"]
    assert "sites are: synthetic-a, synthetic-b" in pcir(*command, "other", status=2).stderr
    assert "at least 19" in pcir(*command, "synthetic-a", "--max-patches", 5, status=2).stderr
    assert "No site is named" in pcir(*command, "", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_mistakes_get_a_message_and_status_2(toy_bundle, new_hospital, tmp_path):
    unlabelled = new_hospital.with_name("unlabelled.csv")
    with new_hospital.open() as file:
        unlabelled.write_text("\n".join(row[0] for row in csv.reader(file)))
    for arguments, cause in [
        (["evaluate", toy_bundle, unlabelled], "Add a `label` column"),
        (["evaluate", toy_bundle, tmp_path / "absent.csv"], "absent.csv"),
        (["inspect", tmp_path], "has no bundle.json"),
    ]:
        assert cause in pcir(*arguments, status=2).stderr


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("pcir_cli.main", {"numpy", "pydantic", "pcir"}), ("pcir", {"torch", "bentoml", "sklearn"})],
)
def test_imports_stay_light(module, heavy):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not heavy & set(loaded)
