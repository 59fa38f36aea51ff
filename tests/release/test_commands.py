"""Each command, flag and setting that release 0.1.0 documented."""

import json
import subprocess
import sys
from importlib.metadata import metadata

import pyarrow.parquet
import pytest

import pcir
from tests.release.compatibility import assert_fields_kept, assert_values_kept
from tests.release.inputs import SITE, read_table, stored_json
from tests.release.programs import PCIR, run

LAYOUT = ["--layout", "site/slide/label", "--split", "all"]
DETECTORS = ["region-knn", "stfpm", "reverse-distillation", "cfa", "mean-shift", "csi", "red-panda"]
PRESETS = ["camelyon17-cfa"] + [
    f"{data}-{detector}"
    for data in ("camelyon17", "mnist", "fashion-mnist")
    for detector in DETECTORS
    if detector not in ("region-knn", "cfa")
]
EXPERIMENTS = """
    camelyon17-two camelyon17-three waterbirds mnist fashion-mnist mnist-weights
    fashion-mnist-weights mnist-encoders fashion-mnist-encoders leave-one-site-out stain-shift"""
NUMERIC_SETTINGS = """
    port workers threads false-alarm-rate max-request-mib max-request-patches max-request-megapixels
    max-side max-sites max-queue-mib max-queue-patches max-queue-requests max-upload-seconds
    max-stall-seconds job-lease-seconds max-jobs max-ended-jobs max-job-mib max-job-files"""

# These are too slow to run, or need a GPU or a cluster. Each gets as far as its absent input.
SLOW_COMMANDS = [
    "demo --data absent --out demo",
    "export absent --to tensorrt --out out",
    "score absent patches --out out.csv --ray local",
    *(f"score absent patches --out out.csv --runtime {name}" for name in ("cuda", "tensorrt")),
    "train absent --out out --detector region-knn --pcir-weight auto --known-anomalies 4"
    " --max-patches 100 --epochs 1 --batch-size 8 --optimizer sgd --learning-rate 0.01"
    " --backbone resnet18 --weights given --input-size 64 --mpp 1 --false-alarm-rate 0.1 --seed 1"
    " --device cpu --precision bf16 --processes 2 --workers 1 --checkpoint-minutes 0"
    " --preset mnist-stfpm --config options.yaml --layout site --split train",
    *(f"train absent --out out --detector {name}" for name in DETECTORS),
    *(f"train absent --out out --preset {name}" for name in PRESETS),
    "experiment stain-shift absent --out out --validation absent --budget paper --detectors cfa,csi"
    " --pcir-weights 1,10 --seeds 0,1 --control --retry-failed --max-tested 9 --max-patches 99"
    " --epochs 1 --input-size 64 --pretraining-steps 9 --backbone resnet18 --weights given"
    " --device cpu --layout site",
    *(f"experiment {name} absent --out out" for name in EXPERIMENTS.split()),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bundle(released):
    return released / "toy-fp32"


@pytest.fixture
def folder(labelled):
    return labelled.parent / "labelled"


@pytest.mark.parametrize("command", [[PCIR], [sys.executable, "-m", "pcir_cli"]])
def test_version(command):
    found = subprocess.check_output([*command, "--version"], text=True)
    assert found == f"pcir {pcir.__version__}\n"


def test_extras():
    extras = {"cpu", "gpu", "train", "int8", "tensorrt", "slides", "s3", "ray", "postgres"}
    assert extras <= set(metadata("pcir").get_all("Provides-Extra"))


@pytest.mark.parametrize("command", SLOW_COMMANDS)
def test_a_slow_command_accepts_its_flags(command, tmp_path):
    (tmp_path / "options.yaml").write_text("epochs: 5\n")
    (tmp_path / "given").touch()
    error = run(*command.split(), status=2).stderr
    assert "absent" in error
    assert "Usage:" not in error


@pytest.mark.parametrize("setting", NUMERIC_SETTINGS.split())
def test_a_server_setting_is_read_from_its_variable(setting, monkeypatch):
    variable = f"PCIR_{setting.upper().replace('-', '_')}"
    monkeypatch.setenv(variable, "-1")
    error = run("serve", "absent", status=2).stderr
    assert variable in error or f"--{setting}" in error


def test_inspect(bundle):
    described = stored_json("expected/toy-fp32.json")["describe"]
    assert_values_kept(described, json.loads(run("inspect", bundle, "--json").stdout))
    assert described["model"] in run("inspect", bundle).stdout


def test_doctor(bundle):
    findings = json.loads(run("doctor", bundle, "--json").stdout)
    assert_fields_kept(stored_json("expected/doctor.json"), findings)
    usable = {finding["name"]: finding["usable"] for finding in findings}
    assert usable.keys() >= {"cpu", "cuda", "tensorrt"}
    assert usable["cpu"]
    assert "cpu" in run("doctor").stdout


def test_score(bundle, folder, tmp_path):
    run(
        *("score", bundle, folder, "--out", "scores.parquet", "--site", "Leiden", *LAYOUT),
        *("--heatmaps", "maps", "--false-alarm-rate", 0.2, "--runtime", "cpu", "--work", "work"),
    )
    rows = pyarrow.parquet.read_table("scores.parquet").to_pylist()
    columns = "path site slide status score p_value is_anomaly calibrated message heatmap"
    assert list(rows[0])[:10] == columns.split()
    assert len(rows) == 80
    for row in rows:
        assert (row["site"], row["is_anomaly"]) == ("leiden", row["p_value"] <= 0.2)
        assert (tmp_path / "maps" / row["heatmap"]).is_file()


def test_score_takes_one_image(bundle, released, tmp_path):
    run("score", bundle, released / "patches/glass.png", "--out", "scores.csv")
    (row,) = read_table(tmp_path / "scores.csv")
    assert (row["status"], row["is_anomaly"], row["calibrated"]) == ("background", "false", "false")


def test_evaluate(bundle, folder, tmp_path):
    table = run(
        *("evaluate", bundle, folder, "--report", "report.html", "--site", "leiden", *LAYOUT),
        *("--false-alarm-rate", 0.2, "--runtime", "cpu"),
    ).stdout
    assert "leiden" in table
    assert "AUROC" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_calibrate(bundle, folder):
    run(
        *("calibrate", bundle, folder, "--site", SITE, "--out", "calibrated", *LAYOUT),
        *("--max-patches", 24, "--runtime", "cpu"),
    )
    assert pcir.load("calibrated").describe()["sites"][SITE]["patches"] == 24


def test_export(bundle, folder):
    run("export", bundle, "--to", "int8", "--data", folder, "--out", "int8", *LAYOUT)
    assert pcir.load("int8").describe()["precision"] == "int8"


def test_tile(released, tmp_path):
    run(
        *("tile", released / "slides/first.tiff", "--out", "tiles", "--mpp", 2, "--site", "leiden"),
        *("--tile-size", 48, "--max-tiles", 1, "--slide-mpp", 2),
    )
    (row,) = read_table(tmp_path / "tiles/manifest.csv")
    assert row.keys() >= {"path", "site", "slide", "x", "y"}
    (record,) = released.glob("tiles/*/slide.json")
    today = tmp_path / "tiles" / row["slide"] / "slide.json"
    assert_fields_kept(json.loads(record.read_bytes()), json.loads(today.read_bytes()))


def test_slide(bundle, released, tmp_path):
    run(
        *("slide", bundle, *released.glob("slides/*.tiff"), "--out", "results", "--site", SITE),
        *(
            "--slide-mpp",
            2,
            "--model-mpp",
            2,
            "--force",
            "--false-alarm-rate",
            0.2,
            "--runtime",
            "cpu",
        ),
    )
    summaries = [json.loads(file.read_bytes()) for file in tmp_path.glob("results/*/summary.json")]
    assert [(s["tiles"], s["false_alarm_rate"]) for s in summaries] == [(2, 0.2)] * 2
