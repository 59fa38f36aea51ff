"""A scored slide's pictures: heat over the thumbnail, with a legend and a scale bar."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pcir.imaging.heatmaps import HeatScale, tinted
from pcir.slides.results.records import Record
from pcir.slides.score import TileScores, TileState
from pcir.slides.tiling.tissue_mask import TissueMask

ARTEFACT_COLOUR = (70, 110, 150)
_LEGEND_WIDTH = 720  # At the smallest text. A narrower thumbnail gets a margin.


def draw_pictures(
    mask: TissueMask, tiles: TileScores, scale: HeatScale, summary: Record
) -> tuple[Image.Image, Image.Image]:
    """Return the heat map with its legend below it, and the overlay, with a pixel for each tile."""

    def colours(heat: NDArray[np.float32]) -> NDArray[np.uint8]:
        found = scale.colours(np.maximum(heat, scale.low))
        found[np.isneginf(heat)] = (*ARTEFACT_COLOUR, 170)
        return found

    grid, thumbnail = mask.grid, mask.thumbnail
    heat = np.where(tiles.states == TileState.FLAGGED, tiles.scores, np.float32("nan"))
    heat[np.isin(tiles.states, (TileState.INK, TileState.BLUR))] = -np.inf
    overlay, repeats = Image.fromarray(colours(heat)), []
    # The highest shows where tiles share a pixel, so that one flagged tile stays visible.
    for axis, tile in enumerate([grid.height, grid.width]):
        pixels = thumbnail.size[1 - axis]
        starts = (np.arange(grid.shape[axis]) * tile / mask.thumbnail_scale).astype(int)
        starts, firsts = np.unique(starts.clip(max=pixels - 1), return_index=True)
        heat = np.fmax.reduceat(heat, firsts, axis)
        repeats.append(np.diff(starts, append=pixels))
    tint = Image.fromarray(colours(heat).repeat(repeats[1], 1).repeat(repeats[0], 0))
    width = max(thumbnail.width, _LEGEND_WIDTH)
    legend = _legend(width, scale, grid.slide.mpp[0] * mask.thumbnail_scale, summary)
    picture = Image.new("RGB", (width, thumbnail.height + legend.height), "white")
    picture.paste(tinted(thumbnail, tint))
    picture.paste(legend, (0, thumbnail.height))
    return picture, overlay


def _legend(width: int, scale: HeatScale, mpp: float, summary: Record) -> Image.Image:
    unit = width // 60
    legend = Image.new("RGB", (width, 7 * unit), "white")
    draw, font = ImageDraw.Draw(legend), ImageFont.load_default(unit)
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

    lengths = (step * 10**power for power in range(7) for step in (1, 2, 5))
    microns = max(length for length in lengths if length <= 16 * unit * mpp)
    right = width - unit
    draw.rectangle((right - round(microns / mpp), bottom - unit // 2, right - 1, bottom), "black")
    write(right, below, f"{microns / 1000:g} mm", "ra")
    flagged = f"{summary['flagged']:,} of {summary['tiles']:,} tiles flagged"
    usual = f"Normal tissue has about {100 * summary['false_alarm_rate']:g}%"
    usual = usual if summary["calibrated"] else "The site is not calibrated"
    causes = f" ({', '.join(summary['causes'])})" if summary["causes"] else ""
    write(unit, 5 * unit, f"{flagged}. {usual}. Quality: {summary['quality']}{causes}.")
    return legend
