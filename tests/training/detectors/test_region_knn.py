"""What is particular to region-kNN. The suite in test_detectors.py covers it too."""

import numpy as np
import pytest
import torch

import pcir
import pcir_training
from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.memory_bank import Bank, sample_rows
from tests.toy import SIDE


@pytest.fixture(scope="module")
def scorer(synthetic_manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("known") / "bundle"
    options = {"detector": "region-knn", "known_anomalies": 12, "max_patches": 160}
    return pcir.load(pcir_training.train(synthetic_manifest, out, pcir_weight=0, **options))


def test_known_anomalies_reach_the_exported_scorer(scorer, synthetic_manifest):
    described = scorer.describe()
    assert described["data"]["known_anomalies"] == 12
    assert described["check"]["auroc"] > 0.95
    # Squared distances between unit vectors stay under 4 and are mostly under 1: only the
    # classifier's evidence lifts a score past that.
    anomalous = [row.image for row in open_data(synthetic_manifest) if row.label]
    assert np.median([result.score for result in scorer.score(anomalous)]) > 2


def test_another_stain_moves_a_score_less_than_an_anomaly_does(scorer, synthetic_manifest):
    rows = list(open_data(synthetic_manifest))[:45]
    pixels = np.stack([read_image(row.image) for row in rows])
    labels = np.array([row.label for row in rows])
    before, after = (
        np.array([result.score for result in scorer.score(images)])
        for images in (pixels, restain(pixels, 0.7, 1.3))
    )
    assert np.abs(after - before).mean() < (before[labels].mean() - before[~labels].mean()) / 4


def test_the_map_points_at_the_anomaly_and_averages_to_the_score(scorer):
    rng = np.random.default_rng(0)
    patch, nest = (synthetic_patch(rng, anomalous=a, side=SIDE) for a in (False, True))
    patch[:16, 32:] = nest[16:32, 16:32]
    (result,) = scorer.score([patch], heatmap=True)
    assert np.argmax(result.heatmap) == 2
    assert np.mean(result.heatmap) == pytest.approx(result.score, rel=1e-5)


def test_extreme_inputs_keep_distinct_scores(scorer):
    noise = np.random.default_rng(0).integers(0, 256, (2, SIDE, SIDE, 3), np.uint8)
    flat = [np.full((SIDE, SIDE, 3), level, np.uint8) for level in (0, 255)]
    scores = [result.score for result in scorer.score([*noise, *flat])]
    assert np.isfinite(scores).all()
    assert len(set(scores)) == 4


def test_one_grey_channel_gives_what_three_did():
    trunk, grey = Backbone("resnet18", 32).trunk([2]).eval(), torch.randn(2, 1, 32, 32)
    expected = trunk(grey * trunk.standardise.std + trunk.standardise.mean)
    trunk.take_grey()
    torch.testing.assert_close(trunk(grey), expected, atol=1e-4, rtol=1e-4)


def test_the_bank_finds_the_nearest_of_a_bounded_uniform_sample():
    torch.manual_seed(0)
    assert sample_rows(torch.arange(10_000.0).split(64), 500).mean() == pytest.approx(5000, abs=400)
    bank, queries = Bank(50), torch.randn(7, 4)
    bank.fill(torch.randn(400, 4).split(32))
    assert len(bank) == 50
    nearest = torch.cdist(queries, bank.vectors).square().sort().values[:, :3]
    torch.testing.assert_close(bank(queries, 3), nearest)


@pytest.mark.system
def test_dinov2_trains_exports_and_sees_tumour(real_data, tmp_path):
    options = {"backbone": "facebook/dinov2-small", "max_patches": 300, "known_anomalies": 32}
    out = pcir_training.train(
        real_data / "pcam/train.csv", tmp_path / "b", pcir_weight=0, **options
    )
    assert pcir.load(out).describe()["check"]["auroc"] > 0.8
