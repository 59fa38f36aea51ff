from functools import partial

import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from pcir_training.data import augment

RANDOM = {
    "crop": partial(augment.crop, area=(0.2, 1)),
    "blur": partial(augment.blur, sigma=(0.02, 0.1)),
    "jitter_colour": augment.jitter_colour,
    "sometimes": partial(augment.sometimes, augmentation=augment.flip, probability=0.5),
    "one_of": partial(augment.one_of, augmentations=[augment.flip, augment.grey]),
}


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.rand(16, 3, 24, 24)


@pytest.mark.parametrize("name", RANDOM)
def test_each_image_has_its_own_draw_and_the_seed_repeats_it(name, images):
    copies = images[:1].expand_as(images)
    torch.manual_seed(1)
    changed = RANDOM[name](copies)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(RANDOM[name](copies), changed)
    assert changed.shape == images.shape
    assert 0 <= changed.min() < changed.max() <= 1
    assert len(changed.unique(dim=0)) > 1


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
@pytest.mark.parametrize("factor", [0.6, 1.4])
def test_colour_changes_agree_with_torchvision(name, factor, images):
    expected = getattr(reference, f"adjust_{name}")(images, factor)
    found = getattr(augment, name)(images, (factor, factor))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_a_third_of_a_turn_of_hue_takes_red_to_green(images):
    torch.testing.assert_close(augment.hue(images, (1 / 3, 1 / 3)), images.roll(1, dims=1))


def test_blur_agrees_with_torchvision_away_from_the_edges(images):
    found = augment.blur(images, (1 / 24, 1 / 24))
    expected = reference.gaussian_blur(images, [9, 9], [1.0, 1.0])
    inside = (..., slice(4, -4), slice(4, -4))
    torch.testing.assert_close(found[inside], expected[inside], rtol=0, atol=1e-3)


def test_a_crop_covers_the_share_of_the_area_asked_for():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 64).expand(64, 64)
    cropped = augment.crop(torch.stack([ramp, ramp.T, ramp]).expand(32, 3, 64, 64), (0.25, 0.25))
    width, height, _ = (cropped[..., -1, -1] - cropped[..., 0, 0]).T
    torch.testing.assert_close(width * height, torch.full((32,), 0.25), rtol=0.03, atol=0)
    assert cropped[:, 0, 0, 0].std() > 0.1


def test_tiles_are_permuted_in_four_ways_and_the_original_comes_first():
    permuted = augment.permute_tiles(torch.arange(4).view(1, 1, 2, 2))
    assert permuted.flatten(1).tolist() == [[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]]
