from types import SimpleNamespace

import numpy as np

from pcir.calibration.slide_score import slide_score

RNG = np.random.default_rng(0)
CALIBRATION = SimpleNamespace(scores=np.sort(RNG.standard_normal(400)))
NORMAL = RNG.standard_normal((30, 30))


def score(raised, by=2.5, tiles=np.s_[:, :]):
    scores = NORMAL.copy()
    scores[raised] += by
    positions = np.moveaxis(np.indices(scores.shape)[::-1], 0, -1)
    return slide_score(scores[tiles].ravel(), positions[tiles].reshape(-1, 2), CALIBRATION)


def test_a_cluster_counts_for_more_than_scattered_tiles_or_one_extreme_tile():
    cluster = score(np.s_[4:7, 4:7])
    assert cluster > score(np.s_[4:13:3, 4:13:3]) + 5
    assert cluster > score(np.s_[4, 4], by=1e6) + 5


def test_a_small_offset_of_the_whole_slide_is_not_a_lesion_and_a_large_one_is():
    assert score(np.s_[:], by=0.4) < score(np.s_[:0]) + 2 < score(np.s_[4:7, 4:7])
    assert score(np.s_[:]) > score(np.s_[4:7, 4:7])


def test_one_tile_has_a_score_with_or_without_its_position():
    assert score(np.s_[0, 0], tiles=np.s_[:1, :1]) > score(np.s_[:0], tiles=np.s_[:1, :1])
    assert slide_score([3], None, CALIBRATION) > slide_score([0], None, CALIBRATION)
