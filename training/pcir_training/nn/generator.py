"""Red PANDA's generator: an image from a code, in the style of a site."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import group_norm, interpolate, leaky_relu

SIDE = 64
_WIDTHS = (128, 128, 64, 32, 16)  # At 4 px, and after each doubling.
_STYLE = 64
_SLOPE = 0.2


class _Doubling(nn.Module):
    """Upsample, convolve, then AdaIN: the style sets each channel's scale and offset."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.modulation = nn.Linear(_STYLE, 2 * outputs)

    def forward(self, maps: Tensor, style: Tensor) -> Tensor:
        maps = leaky_relu(self.convolution(interpolate(maps, scale_factor=2)), _SLOPE)
        scale, offset = self.modulation(style)[..., None, None].chunk(2, dim=1)
        adapted: Tensor = group_norm(maps, maps.shape[1]) * (1 + scale) + offset
        return adapted


class Generator(nn.Module):
    def __init__(self, code_width: int, site_count: int) -> None:
        super().__init__()
        self.styles = nn.Embedding(site_count, _STYLE)
        self.expand = nn.Sequential(
            nn.Linear(code_width, 256),
            nn.LeakyReLU(_SLOPE),
            nn.Linear(256, _WIDTHS[0] * 4 * 4),
            nn.LeakyReLU(_SLOPE),
            nn.Unflatten(1, (_WIDTHS[0], 4, 4)),
        )
        self.blocks = nn.ModuleList(_Doubling(*widths) for widths in pairwise(_WIDTHS))
        self.colour = nn.Sequential(nn.Conv2d(_WIDTHS[-1], 3, 3, padding=1), nn.Sigmoid())

    def forward(self, codes: Tensor, sites: Tensor) -> Tensor:  # N × 3 × 64 × 64
        maps, style = self.expand(codes), self.styles(sites)
        for block in self.blocks:
            maps = block(maps, style)
        images: Tensor = self.colour(maps)
        return images
