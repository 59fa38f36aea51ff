"""A scored slide's pictures: heat over the thumbnail, with a legend and a scale bar."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pcir.imaging.heatmaps import HeatScale, tinted
from pcir.slides.results.qupath import ARTEFACT_COLOUR
from pcir.slides.tiling.tissue_mask import TissueMask

_ARTEFACT = (*ARTEFACT_COLOUR, 170)
_LEGEND_WIDTH = 720  # At the smallest text. A narrower thumbnail gets a margin.


def tile_colours(
    flagged_scores: NDArray[np.float32], is_artefact: NDArray[np.bool_], scale: HeatScale
) -> NDArray[np.uint8]:
    """Return RGBA for each tile of a grid, whose scores are NaN unless the tile is flagged."""
    colours = scale.colours(np.maximum(flagged_scores, scale.low))
    colours[is_artefact] = _ARTEFACT
    return colours


def draw_heatmap(
    mask: TissueMask,
    flagged_scores: NDArray[np.float32],
    is_artefact: NDArray[np.bool_],
    scale: HeatScale,
    caption: str,
) -> Image.Image:
    """Draw the thumbnail under the tiles' colours, with the legend in a strip below it."""
    grid, thumbnail = mask.grid, mask.thumbnail
    # The highest where tiles share a pixel, so that one flagged tile stays visible.
    scores, artefacts, repeats = flagged_scores, is_artefact, []
    for axis, tile in enumerate([grid.height, grid.width]):
        pixels = thumbnail.size[1 - axis]
        starts = (np.arange(grid.shape[axis]) * tile / mask.thumbnail_scale).astype(int)
        starts, firsts = np.unique(starts.clip(max=pixels - 1), return_index=True)
        scores = np.fmax.reduceat(scores, firsts, axis)
        artefacts = np.logical_or.reduceat(artefacts, firsts, axis)
        repeats.append(np.diff(starts, append=pixels))
    colours = tile_colours(scores, artefacts & np.isnan(scores), scale)
    tint = Image.fromarray(colours.repeat(repeats[1], 1).repeat(repeats[0], 0))

    width = max(thumbnail.width, _LEGEND_WIDTH)
    legend = _legend(width, scale, grid.slide.mpp[0] * mask.thumbnail_scale, caption)
    picture = Image.new("RGB", (width, thumbnail.height + legend.height), "white")
    picture.paste(tinted(thumbnail, tint))
    picture.paste(legend, (0, thumbnail.height))
    return picture


def _legend(width: int, scale: HeatScale, mpp: float, caption: str) -> Image.Image:
    unit = width // 60
    legend = Image.new("RGB", (width, 7 * unit), "white")
    draw = ImageDraw.Draw(legend)
    font = ImageFont.load_default(unit)
    top, bottom, below = unit, 2 * unit + unit // 2, 3 * unit

    def write(x: float, y: float, text: str, anchor: str = "la") -> None:
        draw.text((x, y), text, "black", font, anchor)

    draw.line((0, 0, width, 0), "black")
    draw.rectangle((unit, top, 7 * unit, bottom), "white", "grey")
    write(unit, below, "Not flagged")
    ramp = scale.colours(np.linspace(scale.low, scale.high, 19 * unit))[None, :, :3]
    legend.paste(Image.fromarray(ramp.repeat(bottom - top + 1, 0)), (9 * unit, top))
    write(9 * unit, below, f"Flagged, score {scale.low:.3g}")
    write(28 * unit, below, f"{scale.high:.3g} or more", "ra")
    draw.rectangle((30 * unit, top, 39 * unit, bottom), ARTEFACT_COLOUR)
    write(30 * unit, below, "Ink or out of focus")

    microns = _round_length(16 * unit * mpp)
    right = width - unit
    draw.rectangle((right - round(microns / mpp), bottom - unit // 2, right - 1, bottom), "black")
    write(right, below, f"{microns / 1000:g} mm", "ra")
    write(unit, 5 * unit, caption)
    return legend


def _round_length(limit: float) -> float:
    """The largest of 1, 2 or 5 times a power of ten within the limit."""
    power = 10.0 ** math.floor(math.log10(limit))
    return max(step * power for step in (1, 2, 5) if step * power <= limit)
