"""Random views of a batch of images (N×3×H×W, 0 to 1), with a draw for each image.

All draws come from torch's global generator, so a run's seed and its checkpoints cover them.
"""

from collections.abc import Callable, Sequence

import torch
from kornia import augmentation
from torch import Tensor

Augmentation = Callable[[Tensor], Tensor]
Range = tuple[float, float]


def crop(side: int, area: Range) -> Augmentation:
    """Enlarge a random box with this share of the area, and an aspect of 3:4 to 4:3."""
    return in_turn(augmentation.RandomResizedCrop((side, side), area))


def blur(sigma: Range, probability: float = 1) -> Augmentation:
    """Blur by a Gaussian whose `sigma` is in pixels."""
    width = 2 * round(3 * sigma[1] + 0.5) + 1
    return in_turn(augmentation.RandomGaussianBlur(width, sigma, p=probability))


def colour_distortion() -> list[Augmentation]:
    """Return SimCLR's colour jitter at half strength, and its conversion to grey."""
    return [
        augmentation.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
        augmentation.RandomGrayscale(p=0.2),
    ]


def in_turn(*augmentations: Augmentation) -> Augmentation:
    """Apply each after the other, in full precision."""

    def apply(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            for each in augmentations:
                images = each(images)
        return images

    return apply


def one_of(augmentations: Sequence[Augmentation]) -> Augmentation:
    """Choose one for each image. kornia's containers choose one for the whole batch."""

    def apply(images: Tensor) -> Tensor:
        chosen = torch.randint(len(augmentations), (len(images),), device=images.device)
        candidates = torch.stack([in_turn(each)(images) for each in augmentations])
        return candidates[chosen, torch.arange(len(images), device=images.device)]

    return apply


def permute_tiles(images: Tensor) -> Tensor:
    """Swap each image's halves in all four ways (4N×3×H×W). The first N are left as they were."""
    down, across = images.shape[-2] // 2, images.shape[-1] // 2
    return torch.cat([images.roll((y, x), dims=(2, 3)) for y in (0, down) for x in (0, across)])
