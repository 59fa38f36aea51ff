import numpy as np
import pytest

from pcir.imaging.tissue import (
    COARSE_GRID,
    FINE_GRID,
    STATISTICS,
    is_background,
    stain_and_focus,
    stain_focus_and_background,
)

PINK = (220, 120, 180)


def on_glass(share, side=96):
    pixels = np.full((side, side, 3), 240, np.uint8)
    pixels[:, : round(share * side)] = PINK
    return pixels


@pytest.mark.parametrize("measure", [is_background, stain_and_focus])
@pytest.mark.parametrize("side", [32, 96, 225])
def test_a_stack_gives_what_its_patches_give_alone(measure, side):
    noise = np.random.default_rng(0).integers(0, 256, (3, side, side, 3), np.uint8)
    stack = np.stack([*noise, on_glass(0, side), on_glass(0.5, side), 0 * noise[0]])
    assert np.isfinite(measure(stack)).all()
    assert np.allclose(measure(stack), [measure(patch) for patch in stack], atol=1e-5)


def test_a_sliver_of_tissue_is_not_background():
    patches = np.stack([on_glass(share) for share in (0, 1 / 24, 1)])
    assert is_background(patches).tolist() == [True, False, False]
    assert stain_focus_and_background(patches, COARSE_GRID)[1].tolist() == [True, False, False]


def test_the_statistics_keep_the_meaning_that_bundles_store():
    pixels = on_glass(0.5)
    pixels[::4, :48] = PINK[::-1]
    density = -np.log((np.array([PINK, PINK[::-1]]) + 1) / 256)
    # Green is flat. Red less blue drops by 80 in every fourth row of half the columns.
    slope, curvature, floor = 47 * 80 * 24, 93 * 80 * 24, 0.05 * 96 * 48
    expected = [
        *np.log(density.mean(axis=0) + 0.02),
        *np.log(density.std(axis=0)[:2] + 0.01),
        240 / 255,
        0,
        np.log((curvature + floor) / (slope + floor)),
        0,  # Red and blue vary alike, and green does not follow either.
        0,
        120 / 255,
    ]
    assert len(expected) == STATISTICS
    assert stain_and_focus(pixels, FINE_GRID) == pytest.approx(expected, rel=1e-4, abs=1e-4)
