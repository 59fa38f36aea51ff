"""Weights, checkpoints and experiment results of each release still open.

No public call reads the first two on a CPU, so this file, alone in its folder, imports internals.
"""

import json

import pytest
import torch

import pcir
from pcir.bundle import open_bundle
from pcir_training.detectors import registered
from pcir_training.export.restore import restore_detector
from pcir_training.nn.backbones import Backbone
from pcir_training.trainer.checkpoints import RunFolder
from tests.release.inputs import (
    BACKBONE,
    RELEASES,
    TRAINED,
    patch,
    stored_json,
    write_backbone_weights,
)
from tests.release.programs import run

SHAPES = {release: stored_json("weights-keys.json", release) for release in RELEASES}


def blank_detector(name, backbone, side):
    return registered(name).load()(Backbone(backbone, side, restoring=True), 2)


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in SHAPES for name in SHAPES[r]])
def test_weights_with_the_released_keys_and_shapes_load(release, name):
    weights = {key: torch.ones(()).expand(shape) for key, shape in SHAPES[release][name].items()}
    outcome = blank_detector(name, "resnet18", 64).load_state_dict(weights)
    assert not outcome.missing_keys
    assert not outcome.unexpected_keys


def test_restored_weights_give_the_scores_of_the_released_graph(stored, release):
    detector = restore_detector(open_bundle(stored / TRAINED[release]))
    patches = [patch(100), patch(101), patch(100, anomalous=True)]
    images = torch.stack(list(map(torch.tensor, patches))).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        scores = detector(images).score.tolist()
    released = [
        result["score"] for result in stored_json(f"expected/{TRAINED[release]}.json", release)
    ]
    assert scores == pytest.approx(released, rel=1e-3)


def test_a_checkpoint_opens_and_fits_its_detector(stored, release):
    (file,) = (stored / "checkpoint").iterdir()
    state = RunFolder(file.parent, file.name.partition("-")[0]).load()
    assert state["done"] == 1
    detector = blank_detector(TRAINED[release], BACKBONE, 48)
    detector.load_state_dict(state["detector"])
    loaded = detector.state_dict()
    assert all(torch.equal(loaded[key], tensor) for key, tensor in state["detector"].items())
    assert state["optimizer"]["state"]


def test_an_experiment_reports_its_finished_runs_without_repeating_them(stored, labelled):
    out = stored / "experiment"
    results = sorted(out.glob("runs/*/*/result.json"))
    aurocs = []
    for file in results:
        result = json.loads(file.read_bytes())
        result["settings"]["pcir"] = pcir.__version__  # Runs of two versions are never mixed.
        file.write_text(json.dumps(result))
        aurocs += [f"{test['auroc']:.3f}" for test in result["tests"].values()]
    (out / "table.md").unlink()
    weights = write_backbone_weights(stored / "backbone.safetensors")
    run(
        *("experiment", "stain-shift", labelled, "--out", out, "--detectors", "mean-shift"),
        *("--seeds", 0, "--backbone", BACKBONE, "--weights", weights, "--epochs", 1),
        *("--input-size", 48, "--max-tested", 4, "--device", "cpu"),
    )
    assert not list(out.glob("runs/*/*/bundle"))
    table = (out / "table.md").read_text(encoding="utf-8")
    assert len(aurocs) == 8
    assert [auroc for auroc in aurocs if auroc not in table] == []
    assert {"shifts", "weights", "gain", "tsne"} <= {p.stem for p in out.glob("plots/*/*.png")}
