"""Experiments from end to end, on tiny files in their data sets' real layouts."""

import gzip
import struct
from itertools import product

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from pcir.bundle import open_bundle
from pcir.imaging.synthetic import synthetic_patch
from pcir_cli.main import app
from pcir_training.detectors import DETECTORS
from pcir_training.experiments.folds import Source
from pcir_training.experiments.results import read_run
from pcir_training.experiments.trials import EXPERIMENTS, plan_trials
from tests.training import tiny


def write_idx(folder):
    """Class k is a bar in row 2k + 4, of any length."""
    rng = np.random.default_rng(0)
    for part, count in {"train": 400, "t10k": 100}.items():
        classes = (np.arange(count) % 10).astype(np.uint8)
        images = np.zeros((count, 28, 28), np.uint8)
        for image, kind in zip(images, classes, strict=True):
            image[2 * kind + 4 : 2 * kind + 8, 4 : rng.integers(12, 25)] = 255
        for name, array in {"images-idx3": images, "labels-idx1": classes}.items():
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.data))
    return folder


def save_patch(path, rng, label):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(synthetic_patch(rng, anomalous=bool(label), side=32)).save(path)


def write_camelyon17(folder):
    rng, lines = (
        np.random.default_rng(0),
        [",patient,node,x_coord,y_coord,tumor,slide,center,split"],
    )
    for index, (centre, number, x) in enumerate(product(range(5), range(4), range(8))):
        patient, tumour, split = f"{20 * centre + number:03d}", int(x == 7), int(x >= 6)
        slide = f"patient_{patient}_node_1"
        save_patch(folder / f"patches/{slide}/patch_{slide}_x_{x}_y_0.png", rng, tumour)
        lines.append(f"{index},{patient},1,{x},0,{tumour},{index // 8},{centre},{split}")
    (folder / "metadata.csv").write_text("\n".join(lines))
    return folder


def write_waterbirds(folder):
    rng, lines = np.random.default_rng(0), ["img_id,img_filename,y,split,place,place_filename"]
    facts = [*product([0], [0], [0, 1], range(20)), *product([0, 1], [1, 2], [0, 1], range(2))]
    for index, (bird, split, place, _) in enumerate(facts):
        name = f"00{bird}.Bird/{index}.jpg"
        save_patch(folder / name, rng, bird)
        lines.append(f"{index},{name},{bird},{split},{place},/o/ocean/{index}.jpg")
    (folder / "metadata.csv").write_text("\n".join(lines))
    return folder


WRITERS = {"camelyon17": write_camelyon17, "waterbirds": write_waterbirds, "mnist": write_idx}
TINY = "--seeds 0 --epochs 1 --input-size 32 --max-patches 64 --device cpu"


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_has_runs_with_both_labels_to_test(name, tmp_path, synthetic_manifest):
    data = next((w(tmp_path) for kind, w in WRITERS.items() if kind in name), synthetic_manifest)
    trials = plan_trials(name, Source(str(data)), seeds=[0])
    assert {trial.options.detector for trial in trials} == DETECTORS.keys()
    assert {row.label for row in trials[0].fold.train} >= {False}
    assert all({row.label for row in test.rows} == {False, True} for test in trials[0].fold.tests)


@pytest.mark.system
@pytest.mark.parametrize("name", ["camelyon17-two", "mnist-encoders"])
def test_an_experiment_ends_in_bundles_a_table_and_plots(name, tmp_path, monkeypatch):
    tiny.register(monkeypatch)
    # The tiny detector has no backbone to pretrain.
    detector = "region-knn" if name.endswith("encoders") else "tiny"
    data = WRITERS[name.partition("-")[0]](tmp_path)
    out = tmp_path / "out"
    flags = [
        *TINY.split(),
        "--detectors",
        detector,
        "--pcir-weights",
        "1",
        "--pretraining-steps",
        "2",
    ]
    result = CliRunner().invoke(app, ["experiment", name, str(data), "--out", str(out), *flags])
    assert result.exit_code == 0, result.exception
    assert result.stdout == (out / "table.md").read_text()

    arms = ["baseline", "PCIR 1"] + ["IRM encoder", "LISA encoder"] * name.endswith("encoders")
    paths = list(out.glob("runs/*/*/result.json"))
    runs = [read_run(path) for path in paths]
    assert sorted(run.arm.name for run in runs) == sorted(arms)
    assert [run.failure for run in runs] == [None] * len(runs)
    assert all({bool(t.shifts) for t in run.tests.values()} == {False, True} for run in runs)
    assert len({open_bundle(path.with_name("bundle")).model for path in paths}) == len(runs)
    assert len(list(out.glob("plots/*/*.png"))) == 4
