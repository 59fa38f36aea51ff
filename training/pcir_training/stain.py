"""Stain jitter on the training device: what another laboratory might have made of a patch."""

import torch
from torch import Tensor

from pcir.stain import MIX, UNMIX


def jitter_stain(images: Tensor, *, alike: bool = False, strength: float = 1.0) -> Tensor:
    """Scale and offset each dye at random: for each image, or `alike`, as one new site would."""
    with torch.autocast(images.device.type, enabled=False):
        mix, unmix = images.new_tensor(MIX), images.new_tensor(UNMIX)
        shape = (2, 1 if alike else len(images), 1, 1, 3)
        scale, offset = strength * (2 * torch.rand(shape, device=images.device) - 1)
        dyes = -torch.log((images.permute(0, 2, 3, 1) * 255 + 1) / 256) @ unmix
        dyes = dyes * torch.exp(0.35 * scale) + 0.04 * offset
        return ((256 * torch.exp(-dyes @ mix) - 1) / 255).clamp(0, 1).permute(0, 3, 1, 2)
