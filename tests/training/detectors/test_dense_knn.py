"""What is particular to dense-kNN. The suite in test_detectors.py covers it too."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from pcir_training.data.loaders import as_images
from pcir_training.detectors import dense
from pcir_training.detectors.dense import morphology, solidity
from pcir_training.detectors.dense_knn import DenseKnn
from pcir_training.nn.backbones import Backbone

SIDE = 48


def patches(count, seed, side=SIDE, **kind):
    rng = np.random.default_rng(seed)
    return np.stack([synthetic_patch(rng, side=side, **kind) for _ in range(count)])


def images(pixels):
    return as_images(torch.tensor(pixels))


def striped(pixels):
    """A kind of anomaly that no known one shows."""
    pixels = pixels.copy()
    pixels[:, np.arange(SIDE) % 6 < 3] //= 3
    return pixels


NORMAL, ANOMALOUS = patches(24, seed=0), patches(24, seed=1, anomalous=True)


@torch.no_grad()
def fitted(known, side=SIDE, count=96):
    torch.manual_seed(0)
    detector = DenseKnn(Backbone("resnet18", side), 1).eval()
    normals = images(patches(count, seed=2, side=side)).split(32)
    detector.begin(normals)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "HEAD_VIEWS", 96)
        anomalies = [images(patches(known, seed=3, anomalous=True))] if known else []
        detector.finish(normals, anomalies)
    return detector.requires_grad_(False)


@pytest.fixture(scope="module", params=[0, 12], ids=["normals only", "known anomalies"])
def detector(request):
    return fitted(request.param)


def auroc(detector, normal, anomalous):
    scores = detector(images(np.concatenate([normal, anomalous]))).score
    return roc_auc_score([0] * len(normal) + [1] * len(anomalous), scores)


def test_it_finds_anomalies_at_a_lab_with_another_stain(detector, request):
    if not request.node.callspec.params["detector"]:
        reason = "From normal patches alone, it reaches only 0.91 on these 48 px patches."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert auroc(detector, restain(NORMAL, 0.7, 1.4), restain(ANOMALOUS, 0.7, 1.4)) > 0.95


def test_it_finds_a_kind_of_anomaly_that_it_was_not_shown(detector):
    assert auroc(detector, NORMAL, striped(NORMAL)) > 0.95


def test_normal_scores_are_in_standard_deviations(detector):
    scores = detector(images(NORMAL)).score
    assert abs(scores.mean()) < 1
    assert 0.4 < scores.std() < 2


def test_the_head_counts_only_with_known_anomalies(detector, request):
    has_anomalies = request.node.callspec.params["detector"] > 0
    assert (detector.term_scales > 0).tolist() == [True, True, has_anomalies]


def test_the_map_points_at_the_anomaly_and_averages_to_the_score(detector):
    mixed = NORMAL.copy()
    mixed[:, :24, 24:] = ANOMALOUS[:, 12:36, 12:36]
    score, _, heat = detector(images(mixed))
    quadrants = heat.mean(dim=0).view(2, 3, 2, 3).mean(dim=(1, 3))
    assert quadrants.argmax() == 1
    torch.testing.assert_close(heat.mean(dim=(1, 2)), score)


@pytest.mark.parametrize(("side", "grid"), [(50, 7), (96, 12)])
def test_the_map_has_a_value_for_every_eight_pixels(side, grid):
    heat = fitted(0, side, count=8)(images(patches(1, seed=0, side=side))).heatmap
    assert heat.shape == (1, grid, grid)


def test_flat_patches_have_finite_scores(detector):
    flat = np.stack([np.full((SIDE, SIDE, 3), level, np.uint8) for level in (0, 128, 255)])
    assert all(output.isfinite().all() for output in detector(images(flat)))


def test_a_weaker_stain_hardly_changes_what_the_trunk_sees():
    before, after = (morphology(images(x)) for x in (NORMAL, restain(NORMAL, 0.7, 0.7)))
    assert (after - before).abs().mean() < 0.1 * before.abs().mean()


def test_solidity_rises_as_pale_spaces_fill():
    tissue = torch.full((2, 3, SIDE, SIDE), 0.4)
    tissue[0, :, :36] = tissue[1, :, :12] = 0.9
    hollow, solid = solidity(tissue).flatten()
    assert hollow < 0.45 < 0.55 < solid
