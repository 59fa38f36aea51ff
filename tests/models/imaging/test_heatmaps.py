import numpy as np
import pytest

import pcir
from pcir.imaging.heatmaps import RAMP, HeatScale, draw_heat

PIXELS = np.full((30, 60, 3), (200, 120, 190), np.uint8)
SCALE = HeatScale(1, 3)


def change(heatmap, score, is_flagged):
    picture = draw_heat(PIXELS, heatmap, score, is_flagged, SCALE)
    return np.abs(np.array(picture, int) - PIXELS).sum(axis=2)


def test_heat_starts_at_the_threshold(toy_bundle):
    calibration = pcir.load(toy_bundle).bundle.calibration.pooled
    scale = HeatScale.of(calibration, 0.05)
    scores = np.linspace(calibration.scores[0], 2 * calibration.scores[-1], 500)
    flagged = (calibration.p_values(scores) <= 0.05).tolist()
    assert (scale.colours(scores)[:, 3] > 0).tolist() == flagged


def test_colours_run_from_clear_through_the_ramp():
    colours = SCALE.colours([np.nan, 0.99, 1, 2, 3, 9]).tolist()
    assert colours == [[0] * 4, [0] * 4, *map(list, RAMP), list(RAMP[-1])]


def test_a_patch_that_is_not_flagged_is_clear():
    assert not change([[0, 50]], 0.9, False).any()


@pytest.mark.parametrize("offset", [-100, 0, 100])
def test_a_flagged_patch_is_hot_where_its_map_is_highest(offset):
    changed = change(np.array([[0.0, 2.0]]) + offset, 1.01, True)
    assert changed[:, 35:].min() > 150
    assert not changed[:, :25].any()
