import pytest
import torch

from pcir_training.data import augment

SIDE = 24
RANDOM = {
    "crop": augment.crop(SIDE, (0.2, 1)),
    "blur": augment.blur((0.5, 2)),
    "colour": augment.in_turn(*augment.colour_distortion()),
    "one_of": augment.one_of([torch.sqrt, torch.square]),
}


@pytest.mark.parametrize("name", RANDOM)
def test_each_image_has_its_own_draw_and_the_seed_repeats_it_under_autocast(name):
    torch.manual_seed(0)
    copies = torch.rand(1, 3, SIDE, SIDE).repeat(16, 1, 1, 1)
    torch.manual_seed(1)
    changed = RANDOM[name](copies)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(RANDOM[name](copies), changed)
    assert changed.shape == copies.shape
    assert 0 <= changed.min() < changed.max() <= 1
    assert len(changed.unique(dim=0)) > 1


def test_a_crop_covers_the_share_of_the_area_asked_for():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 64).expand(64, 64)
    cropped = augment.crop(64, (0.25, 0.25))(torch.stack([ramp, ramp.T, ramp]).repeat(32, 1, 1, 1))
    width, height, _ = (cropped[..., -1, -1] - cropped[..., 0, 0]).T
    torch.testing.assert_close(width * height, torch.full((32,), 0.25), rtol=0.08, atol=0)
    assert cropped[:, 0, 0, 0].std() > 0.1


def test_tiles_are_permuted_in_four_ways_and_the_original_comes_first():
    permuted = augment.permute_tiles(torch.arange(4).view(1, 1, 2, 2))
    assert permuted.flatten(1).tolist() == [[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]]
