"""Augmentations of a whole batch (N×3×H×W, 0 to 1) on its device, with a draw for each image.

All draws come from torch's global generator, so a run's seed and its checkpoints cover them.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

Augmentation = Callable[[Tensor], Tensor]
Range = tuple[float, float]


def crop(images: Tensor, area: Range) -> Tensor:
    """A box with this share of the area and an aspect of 3:4 to 4:3, at the image's size."""
    count, _, height, width = images.shape
    share = _uniform(images, area)
    aspect = (4 / 3) ** _uniform(images, (-1, 1))

    def samples(extent: Tensor, size: int) -> Tensor:  # N × size, between −1 and 1
        extent = extent.sqrt().clamp(max=1)
        pixels = (2 * torch.arange(size, device=images.device) + 1) / size - 1
        return (extent * pixels + (1 - extent) * _uniform(images, (-1, 1))).view(count, size)

    x, y = samples(share * aspect, width), samples(share / aspect, height)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)


def flip(images: Tensor) -> Tensor:
    return images.flip(-1)


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.chunk(3, dim=1)
    return (red * 0.299 + green * 0.587 + blue * 0.114).expand_as(images)


def brightness(images: Tensor, factor: Range) -> Tensor:
    return (images * _uniform(images, factor)).clamp(0, 1)


def contrast(images: Tensor, factor: Range) -> Tensor:
    mean = grey(images).mean(dim=(1, 2, 3), keepdim=True)
    return torch.lerp(mean, images, _uniform(images, factor)).clamp(0, 1)


def saturation(images: Tensor, factor: Range) -> Tensor:
    return torch.lerp(grey(images), images, _uniform(images, factor)).clamp(0, 1)


def hue(images: Tensor, turns: Range) -> Tensor:
    """A rotation about the grey axis, which is close to HSV's and several times cheaper."""
    angle = 2 * math.pi * _uniform(images, turns)
    axis = images.mean(dim=1, keepdim=True)
    across = (images.roll(1, dims=1) - images.roll(-1, dims=1)) / math.sqrt(3)
    return (axis + angle.cos() * (images - axis) + angle.sin() * across).clamp(0, 1)


def jitter_colour(images: Tensor) -> Tensor:
    """SimCLR's jitter at half strength: (0.4, 0.4, 0.4, 0.1)."""
    for change in (brightness, contrast, saturation):
        images = change(images, (0.6, 1.4))
    return hue(images, (-0.1, 0.1))


def blur(images: Tensor, sigma: Range) -> Tensor:
    """Gaussian blur of square images. `sigma` is a share of the side."""
    side = images.shape[-1]
    pixels = torch.arange(side, device=images.device)
    spread = ((pixels[:, None] - pixels) / (side * _uniform(images, sigma))).square()
    # Cut off at four sigma: a CPU is very slow on the subnormal numbers further out.
    weights = (-spread / 2).masked_fill(spread > 16, -math.inf).softmax(dim=-1)
    with torch.autocast(images.device.type, enabled=False):
        return (weights @ images @ weights.mT).clamp(0, 1)


def permute_tiles(images: Tensor) -> Tensor:
    """The four ways to swap an image's halves (4N×3×H×W). The first N are left as they were."""
    down, across = images.shape[-2] // 2, images.shape[-1] // 2
    return torch.cat([images.roll((y, x), dims=(2, 3)) for y in (0, down) for x in (0, across)])


def sometimes(images: Tensor, augmentation: Augmentation, probability: float) -> Tensor:
    return torch.where(_uniform(images, (0, 1)) < probability, augmentation(images), images)


def one_of(images: Tensor, augmentations: Sequence[Augmentation]) -> Tensor:
    chosen = torch.randint(len(augmentations), (len(images),), device=images.device)
    candidates = torch.stack([augmentation(images) for augmentation in augmentations])
    return candidates[chosen, torch.arange(len(images), device=images.device)]


def _uniform(images: Tensor, between: Range) -> Tensor:
    return images.new_empty(len(images), 1, 1, 1).uniform_(*between)
