"""What another laboratory might have made of a patch, simulated on the training device."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pcir.imaging.stain import MIX, UNMIX

DYE_SCALE = 0.5  # Each dye is multiplied by up to exp(±0.5), from 0.61 to 1.65.
DYE_OFFSET = 0.06


def simulate_site(images: Tensor, *, alike: bool = False) -> Tensor:
    """Change the stain and the focus: differently for each image or, if `alike`, for all alike."""
    draws = 1 if alike else len(images)
    with torch.autocast(images.device.type, enabled=False):
        # Unmix into haematoxylin, eosin and a residual, scale and offset each, and mix again.
        scale, offset = images.new_empty(2, draws, 1, 1, 3).uniform_(-1, 1)
        dyes = -torch.log((images.permute(0, 2, 3, 1) * 255 + 1) / 256) @ images.new_tensor(UNMIX)
        dyes = dyes * torch.exp(DYE_SCALE * scale) + DYE_OFFSET * offset
        light = torch.exp(-dyes @ images.new_tensor(MIX))
        images = ((256 * light - 1) / 255).clamp(0, 1).permute(0, 3, 1, 2)
        # The focus is anything from a 3×3 blur to as much sharpening.
        blurred = avg_pool2d(pad(images, (1, 1, 1, 1), mode="replicate"), 3, stride=1)
        return images.lerp(blurred, images.new_empty(draws, 1, 1, 1).uniform_(-1, 1)).clamp(0, 1)


def random_view(images: Tensor, restained_share: float = 1) -> Tensor:
    """Turn and flip a batch, and show about this share of its images as from other sites."""
    orientation = int(torch.randint(8, ()))
    turned = (images.mT if orientation % 2 else images).rot90(orientation // 2, dims=(2, 3))
    restained = images.new_empty(len(images), 1, 1, 1).uniform_() < restained_share
    return torch.where(restained, simulate_site(turned), turned)
