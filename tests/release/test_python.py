"""Each Python call and argument that release 0.1.0 documented. The client's are with the server."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import pcir
import pcir_training
from tests.release.inputs import BACKBONE, SITE, patch, png, write_backbone_weights


@pytest.fixture(scope="module")
def scorer(released):
    return pcir.load(str(released / "toy-fp32"))


def test_paths_bytes_images_and_arrays_score_alike(scorer, released):
    path = released / "patches/normal-0.png"
    images = [path, str(path), png(patch(0)), Image.fromarray(patch(0)), patch(0)]
    results = scorer.score(images)
    assert isinstance(scorer, pcir.Scorer)
    assert all(isinstance(result, pcir.Result) for result in results)
    assert [result.name for result in results] == [path.name, path.name, "2", "3", "4"]
    assert [result.score for result in results] == pytest.approx([results[0].score] * 5)
    assert {(r.site, r.slide, r.calibrated, r.heatmap) for r in results} == {
        ("default", None, False, None)
    }


def test_score_takes_its_arguments_by_name(scorer):
    (result,) = scorer.score(images=[patch(0)], site=SITE.upper(), slide="007", heatmap=True)
    assert (result.site, result.slide, result.status) == (SITE, "007", "ok")
    assert (result.is_anomaly, result.calibrated, result.message) == (False, True, None)
    assert 0.05 < result.p_value <= 1
    assert [len(row) for row in result.heatmap] == [3, 3, 3]


def test_a_patch_of_another_size_is_resized(scorer):
    (result,) = scorer.score([patch(0).repeat(2, axis=0).repeat(2, axis=1)])
    assert result.status == "ok"
    assert "resized from 96×96" in result.message


def test_threads_can_share_a_scorer(scorer):
    batches = [[patch(number)] for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scorer.score, batches)) == list(map(scorer.score, batches))


def test_load_takes_its_arguments_by_name(released):
    scorer = pcir.load(bundle=released / "toy-fp32", runtime="cpu", false_alarm_rate=0.5, threads=1)
    results = scorer.score([patch(number) for number in range(7)], SITE)
    assert [r.is_anomaly for r in results] == [r.p_value <= 0.5 for r in results]
    assert any(r.is_anomaly and r.p_value > 0.05 for r in results)


def test_errors_keep_their_hierarchy(tmp_path):
    assert issubclass(pcir.BundleError, pcir.InputError)
    assert issubclass(pcir.InputError, pcir.PcirError)
    with pytest.raises(pcir.BundleError):
        pcir.load(tmp_path / "absent")


def test_train_takes_every_option(labelled, tmp_path):
    (tmp_path / "options.yaml").write_text("seed: 7\n")
    recorded = {
        "detector": "region-knn",
        "pcir_weight": 0.1,
        "known_anomalies": 4,
        "max_patches": 40,
        "epochs": 1,
        "batch_size": 8,
        "optimizer": "adamw",
        "learning_rate": 0.001,
        "backbone": BACKBONE,
        "input_size": 48,
    }
    bundle = pcir_training.train(
        data=str(labelled.parent / "labelled"),
        out=tmp_path / "model",
        **recorded,
        weights=write_backbone_weights(tmp_path / "backbone.safetensors"),
        mpp=0.5,
        false_alarm_rate=0.1,
        seed=3,
        device="cpu",
        precision="fp32",
        processes=1,
        workers=0,
        checkpoint_minutes=2,
        preset="camelyon17-stfpm",
        config=tmp_path / "options.yaml",
        layout="site/slide/label",
        split="all",
    )
    assert bundle == tmp_path / "model"
    files = {"bundle.json", "scorer.onnx", "calibration.safetensors", "weights.safetensors"}
    assert files | {"MODEL_CARD.md"} <= {file.name for file in bundle.iterdir()}
    assert (tmp_path / "model.run/tensorboard").is_dir()
    scorer = pcir.load(bundle)
    described = scorer.describe()
    assert recorded.items() <= described["options"].items()
    assert (described["mpp"], described["false_alarm_rate"], described["seed"]) == (0.5, 0.1, 3)
    assert scorer.score([patch(0)])[0].status == "ok"


def test_the_bentoml_service_keeps_its_import_path(released, tmp_path):
    program = (
        "from pcir_serving.service import Pcir; import bentoml;"
        "assert isinstance(Pcir, bentoml.Service); print(Pcir.name)"
    )
    environment = {"HOME": str(tmp_path), "PCIR_BUNDLE": str(released / "toy-fp32")}
    found = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert found.strip() == "pcir"
