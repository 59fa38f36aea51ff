"""What every detector in the registry must do. Each is trained twice, at a tiny size, for all.

Their exports are in tests/training/export, which makes one bundle of each.
"""

import copy
import logging
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from sklearn.metrics import roc_auc_score

from pcir.errors import InputError
from pcir.imaging.synthetic import HOSPITALS, synthetic_patch
from pcir_training.data.loaders import as_images
from pcir_training.detectors import DETECTORS
from pcir_training.detectors.base import Detector
from pcir_training.export.onnx import WholeScorer, export_weights
from pcir_training.nn.backbones import Backbone
from pcir_training.options import resolve_options
from pcir_training.penalty import pcir_penalty

SIDE = 32
BATCH = 8
STEPS = 16
INK = torch.tensor([20, 160, 60], dtype=torch.uint8)


def tissue(count, seed):
    """Normal patches as bytes, from two unlike hospitals in turn, with a lumen in the middle."""
    rng = np.random.default_rng(seed)
    stains = [HOSPITALS["synthetic-b"], HOSPITALS["synthetic-c"]] * (count // 2)
    pixels = np.stack([synthetic_patch(rng, stain=stain, side=SIDE) for stain in stains])
    pixels[:, 10:22, 10:22] = 240
    return torch.tensor(pixels)


FITTED, HELD_OUT = tissue(2 * BATCH, seed=0), tissue(16, seed=1)
NORMALS = as_images(FITTED).split(BATCH)
BANKED = [*NORMALS, as_images(tissue(64, seed=2))]


def step(detector, images):
    """The detector's loss and the unweighted penalty."""
    result = detector.step(images, torch.arange(len(images)) % 2)
    return result.loss, sum(pcir_penalty(z, result.sites) for z in result.representations)


@torch.no_grad()
def assess(detector):
    """`step` on all the fitted patches, with the same augmentations each time."""
    torch.manual_seed(1)
    return step(copy.deepcopy(detector).train(), as_images(FITTED))


def untrained(name, backbone="resnet18"):
    return DETECTORS[name].load()(Backbone(backbone, SIDE, restoring=True), 2)


def train(name, initial, weight):
    detector = copy.deepcopy(initial).train()
    options = resolve_options({"detector": name})
    optimizer = detector.optimizer(options.optimizer, options.learning_rate, BATCH)
    torch.manual_seed(2)
    for number in range(STEPS):
        loss, penalty = step(detector, NORMALS[number % len(NORMALS)])
        (loss + weight * penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        detector.eval().finish(BANKED, [])
    return detector


@dataclass(frozen=True)
class Runs:
    name: str
    initial: Detector
    baseline: Detector
    regularised: Detector


def run(name):
    torch.manual_seed(0)
    initial = DETECTORS[name].load()(Backbone("resnet18", SIDE), 2).eval()
    with torch.no_grad():
        initial.begin(NORMALS)
    # The losses differ by orders of magnitude, so the penalty is weighted to outweigh each alike.
    loss, penalty = assess(initial)
    weight = 3 * max(loss, 1) / penalty
    return Runs(name, initial, train(name, initial, 0), train(name, initial, weight))


@pytest.fixture(scope="module", params=DETECTORS)
def runs(request):
    return run(request.param)


@torch.no_grad()
def outputs(detector, pixels):
    return WholeScorer(detector)(pixels)


def test_the_loss_falls(runs):
    if runs.initial.has_closed_form:  # It starts at its least, and only the penalty moves it.
        assert assess(runs.initial)[0] < assess(runs.regularised)[0]
    else:
        assert assess(runs.baseline)[0] < 0.98 * assess(runs.initial)[0]


def test_pcir_lowers_the_mmd_between_sites(runs):
    if runs.name == "fast":
        pytest.skip("These sites differ in stain, which it cannot see. test_fast.py has others.")
    assert assess(runs.regularised)[1] < 0.95 * assess(runs.baseline)[1]


def test_frozen_parts_stay_frozen(runs):
    frozen = [
        name
        for name, module in runs.initial.named_modules()
        if {parameter.requires_grad for parameter in module.parameters()} == {False}
    ]
    assert bool(frozen) == (runs.name not in ("mean-shift", "csi"))  # Those train everything.
    for name in frozen:
        before, after = (d.get_submodule(name) for d in (runs.initial, runs.regularised))
        torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_an_easy_anomaly_scores_above_normal(runs):
    if runs.name == "csi":  # It learns layout. Ink raises the norm, which it takes for normality.
        anomalies = HELD_OUT.roll(SIDE // 2, dims=1)
    else:
        anomalies = HELD_OUT.clone()
        anomalies[:, torch.arange(SIDE) % 8 < 4] = INK
    scores = outputs(runs.baseline, torch.cat([HELD_OUT, anomalies]))[0]
    assert roc_auc_score([0] * len(HELD_OUT) + [1] * len(anomalies), scores) > 0.9


def test_a_score_does_not_depend_on_its_batch(runs):
    together = outputs(runs.baseline, HELD_OUT)
    alone = outputs(runs.baseline, HELD_OUT[5:6])
    torch.testing.assert_close(alone, tuple(x[5:6] for x in together), rtol=1e-3, atol=1e-4)


def test_weights_restore(runs):
    restored = untrained(runs.name).eval()
    restored.load_state_dict(safetensors.torch.load(export_weights(runs.regularised)))
    expected = outputs(runs.regularised, HELD_OUT[:4])
    torch.testing.assert_close(outputs(restored, HELD_OUT[:4]), expected)


def test_under_autocast_the_loss_holds_and_every_trained_weight_has_a_gradient(runs):
    detector, images = copy.deepcopy(runs.baseline).train(), NORMALS[0][:4]
    torch.manual_seed(3)
    expected, _ = step(detector, images)
    torch.manual_seed(3)
    with torch.autocast("cpu", torch.bfloat16):
        loss, penalty = step(detector, images)
    (loss + penalty).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=0.05, abs=0.01)
    for name, weight in detector.named_parameters():
        assert not weight.requires_grad or weight.grad is not None, name
        assert not weight.requires_grad or weight.grad.isfinite().all(), name


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        *((name, "resnet50") for name in DETECTORS),
        # These have the channels of ResNet18 and 50, so only a mirrored decoder tells them apart.
        ("reverse-distillation", "resnet34"),
        ("reverse-distillation", "wide_resnet50_2.tv_in1k"),
    ],
)
def test_the_larger_backbones_fit_and_the_embedding_stays_narrow(name, backbone, monkeypatch):
    # Drawing up to 170 million weights would be most of this test's time.
    monkeypatch.setattr(torch.nn.init, "kaiming_normal_", lambda weight, **_: weight)
    detector, images = untrained(name, backbone).eval(), NORMALS[0][:2]
    with torch.no_grad():
        detector.begin([images])
        assert step(detector, images)[0].isfinite()
        detector.finish([images], [])
        score, embedding, _ = detector(images)
    assert score.shape == (2,)
    assert embedding.shape[1] <= 512


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        ("stfpm", "vit_tiny_patch16_224"),
        ("reverse-distillation", "resnet26"),
    ],
)
def test_an_unsuitable_backbone_is_refused(name, backbone):
    with pytest.raises(InputError, match=f"{name} .* {backbone}.* Choose"):
        untrained(name, backbone)


@pytest.mark.parametrize(
    "backbone", ["convnext_atto", "swin_tiny_patch4_window7_224", "facebook/dinov2-small"]
)
@pytest.mark.parametrize("name", ["dense-knn", "region-knn", "mean-shift"])
def test_other_families_of_backbone_serve(name, backbone):
    detector, images = untrained(name, backbone).eval(), NORMALS[0][:2]
    with torch.no_grad():
        detector.begin([images])
        detector.finish([images], [])
        assert detector(images).score.isfinite().tolist() == [True, True]


def test_mean_shift_trains_its_weights_but_not_its_batch_statistics():
    detector = untrained("mean-shift").train()
    before = copy.deepcopy(dict(detector.named_buffers()))
    step(detector, NORMALS[0])
    assert all(weight.requires_grad for weight in detector.parameters())
    torch.testing.assert_close(dict(detector.named_buffers()), before, rtol=0, atol=0)


def test_csi_loads_no_weights_and_says_so(tmp_path, caplog):
    given = timm.create_model("resnet18").state_dict()
    given["conv1.weight"].fill_(7)
    safetensors.torch.save_file(given, tmp_path / "given.safetensors")
    with caplog.at_level(logging.WARNING):
        csi = DETECTORS["csi"].load()(Backbone("resnet18", SIDE, tmp_path / "given.safetensors"), 2)
    assert csi.trunk.network.conv1.weight.max() < 1
    assert "trains from scratch" in caplog.text


def test_csi_scores_by_the_nearest_cosine_times_the_norm():
    detector, images = untrained("csi").eval(), as_images(HELD_OUT)
    with torch.no_grad():
        detector.finish(NORMALS[:1], [])
        z, fitted = (detector.head(detector.pool(x)) for x in (images, NORMALS[0]))
        cosines = torch.cosine_similarity(z[:, None], fitted, dim=-1)
        torch.testing.assert_close(detector(images).score, -cosines.amax(dim=1) * z.norm(dim=1))
