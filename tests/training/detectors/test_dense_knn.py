"""What is particular to dense-kNN. The suite in test_detectors.py covers it too."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from pcir.data import Row
from pcir.imaging.colour import colour_statistics
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from pcir_training.data.loaders import ImageBatches, as_images
from pcir_training.detectors.dense import colour_statistic, morphology
from pcir_training.detectors.dense_knn import DenseKnn
from pcir_training.detectors.dense_terms import NOVELTY_ALLOWANCE, Weights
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
def fitted(known, side=SIDE, count=64):
    torch.manual_seed(0)
    detector = DenseKnn(Backbone("resnet18.tv_in1k", side), 1).eval()
    normals = patches(count, seed=2, side=side)
    detector.begin(images(normals).split(32))
    if known:
        rows = [Row("", pixels, label=False) for pixels in normals]
        rows += [Row("", pixels, label=True) for pixels in patches(known, seed=3, anomalous=True)]
        detector.learn(ImageBatches(rows, side, torch.device("cpu"), "Learning"))
    detector.finish(images(normals).split(32), [])
    return detector.requires_grad_(False)


@pytest.fixture(scope="module")
def taught():
    return fitted(12)


@pytest.fixture(scope="module", params=["normals only", "known anomalies"])
def detector(request, taught):
    if request.param == "known anomalies":
        return taught
    plain = copy.deepcopy(taught)
    plain.weigh(Weights())
    return plain


def auroc(detector, normal, anomalous):
    scores = detector(images(np.concatenate([normal, anomalous]))).score
    return roc_auc_score([0] * len(normal) + [1] * len(anomalous), scores)


def test_it_finds_anomalies_at_a_lab_with_another_stain(detector):
    assert auroc(detector, restain(NORMAL, 0.7, 1.4), restain(ANOMALOUS, 0.7, 1.4)) > 0.95


def test_it_finds_a_kind_of_anomaly_that_it_was_not_shown(detector):
    assert auroc(detector, NORMAL, striped(NORMAL)) > 0.95


def test_normal_scores_are_in_standard_deviations(detector):
    scores = detector(images(NORMAL)).score
    assert abs(scores.mean()) < 1
    assert 0.4 < scores.std() < 2


def test_the_head_cannot_hide_a_novel_patch(taught):
    contrary = copy.deepcopy(taught)
    contrary.term_means[2] += 100 / contrary.term_scales[2]  # The head calls everything normal.
    batch = images(striped(NORMAL[:4]))
    novelty = contrary.standard_terms(batch, contrary.features(batch))[0].mean(dim=(1, 2))
    torch.testing.assert_close(
        contrary(batch).score, novelty - NOVELTY_ALLOWANCE, rtol=0, atol=1e-3
    )


def test_labels_leave_the_embedding_alone(detector, taught):
    batch = images(ANOMALOUS[:2])
    assert taught.named_weights().keys() >= {"novelty", "head"}
    assert torch.equal(detector(batch).embedding, taught(batch).embedding)


def test_the_weights_of_the_terms_are_restored(taught):
    coloured = copy.deepcopy(taught)
    coloured.weigh(Weights(1, 3, 2))
    coloured.finish([images(NORMAL)], [])
    restored = DenseKnn(Backbone("resnet18", SIDE, restoring=True), 1).eval()
    restored.load_state_dict(coloured.state_dict())
    batch = images(ANOMALOUS[:2])
    torch.testing.assert_close(restored(batch), coloured(batch))


def test_the_map_points_at_the_anomaly_and_averages_to_the_score(detector):
    mixed = NORMAL.copy()
    mixed[:, :24, 24:] = ANOMALOUS[:, 12:36, 12:36]
    score, _, heat = detector(images(mixed))
    quadrants = heat.mean(dim=0).view(2, 6, 2, 6).mean(dim=(1, 3))
    assert quadrants.argmax() == 1
    torch.testing.assert_close(heat.mean(dim=(1, 2)), score)


@pytest.mark.parametrize(("side", "grid"), [(32, 8), (50, 12), (98, 13)])
def test_small_patches_are_enlarged_and_the_map_has_a_value_for_every_eight_pixels(side, grid):
    heat = fitted(0, side, count=8)(images(patches(1, seed=0, side=side))).heatmap
    assert heat.shape == (1, grid, grid)


def test_flat_patches_have_finite_scores(detector):
    flat = np.stack([np.full((SIDE, SIDE, 3), level, np.uint8) for level in (0, 128, 255)])
    assert all(output.isfinite().all() for output in detector(images(flat)))


def test_a_weaker_stain_hardly_changes_what_the_trunk_sees():
    before, after = (morphology(images(x)) for x in (NORMAL, restain(NORMAL, 0.7, 0.7)))
    assert (after - before).abs().mean() < 0.1 * before.abs().mean()


def test_the_colour_terms_are_the_baselines_statistics():
    pixels = patches(4, seed=0, side=96)
    found = torch.stack([colour_statistic(images(pixels), n) for n in range(4)], dim=1)
    expected = colour_statistics(pixels) * [1, 1, 4 / 255, 4 / 255]
    assert found.numpy() == pytest.approx(expected, abs=1e-4)
