"""A scored slide's folder: its tiles and regions, also for QuPath, its pictures and summary."""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache, reduce
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pcir.batch.tables import Cell, csv_text
from pcir.calibration.slide_score import slide_score, slide_verdict
from pcir.imaging.heatmaps import HeatScale
from pcir.scorer import Scorer
from pcir.slides.annotations.outlines import ARTEFACT, FLAGGED, NOT_FLAGGED
from pcir.slides.readers import Box
from pcir.slides.results.records import Record, keep_if_edited
from pcir.slides.score import TileScores, TileState, quality_verdict
from pcir.slides.tiling.tissue_mask import TissueMask
from pcir.storage import atomic_folder, file_digest, read_record, write_record

FORMAT_VERSION, _GEOJSON_FORMAT = 3, 2
TABLE, TILES, REGIONS = "tiles.csv", "tiles.geojson", "regions.geojson"
HEATMAP, OVERLAY, SUMMARY = "heatmap.png", "overlay.png", "summary.json"
FILES = (TABLE, TILES, REGIONS, HEATMAP, OVERLAY, SUMMARY)

_EDITABLE = (TABLE, TILES, REGIONS)
_COLUMNS = ("slide", "site", "status", "score", "p_value", "is_anomaly", "calibrated", "message")
_TOP_TILES = 24
_TILES_AT_ONCE = 2**14
_ARTEFACT_COLOUR = (70, 110, 150)
_LEGEND_WIDTH = 720  # At the smallest text. A narrower thumbnail gets a margin.
# Each state's status, message and class in QuPath.
_STATES: dict[int, tuple[str, str | None, str]] = {
    TileState.NOT_FLAGGED: ("ok", None, NOT_FLAGGED),
    TileState.FLAGGED: ("ok", None, FLAGGED),
    TileState.INK: ("artefact", "ink", ARTEFACT),
    TileState.BLUR: ("artefact", "out of focus", ARTEFACT),
}
# QuPath's measurements are only numbers. These later show which classes were corrected.
_CLASSES = {
    FLAGGED: ((255, 140, 0), '"is_anomaly":1'),
    NOT_FLAGGED: ((160, 160, 160), '"is_anomaly":0'),
    ARTEFACT: (_ARTEFACT_COLOUR, '"is_anomaly":0,"is_artefact":1'),
}


def read_summary(folder: Path) -> Record:
    """Return the summary in a slide's folder, which is empty if there is none."""
    return read_record(folder / SUMMARY, FORMAT_VERSION)


def write_results(
    folder: Path, scorer: Scorer, mask: TissueMask, tiles: TileScores, inputs: Record
) -> Record:
    """Replace the results in a slide's folder in one step, and return their summary.

    It begins with `inputs`. The user's own files in the folder are kept, as are edits of ours.
    """
    regions, calibration = _regions(tiles), scorer.bundle.calibration
    scale = HeatScale.of(calibration.of(inputs["site"]), scorer.false_alarm_rate)
    summary = inputs | _findings(scorer, inputs["site"], tiles)
    summary |= {
        "regions": len(regions),
        "largest_region_mm": regions[0][0] if regions else 0.0,
        "glass": mask.glass.tolist(),
        "heat_scale": scale.describe(),
    }
    with atomic_folder(folder) as new, ThreadPoolExecutor(1) as pool:
        if folder.exists():
            ours = {str(folder): FILES}
            shutil.copytree(folder, new, True, lambda at, _: ours.get(at, ()), dirs_exist_ok=True)
        for name in _EDITABLE:
            keep_if_edited(folder / name, [read_summary(folder).get("sha256", {}).get(name)], new)
        # Little of the drawing needs Python's lock.
        drawing = pool.submit(_save_pictures, new, mask, tiles, scale, summary)
        with (new / TABLE).open("w", encoding="utf-8", newline="") as table:
            _write_features(new / TILES, _each_tile(tiles, summary, table))
        _write_features(new / REGIONS, (feature for *_, feature in regions))
        summary["sha256"] = {name: file_digest(new / name) for name in _EDITABLE}
        drawing.result()
        write_record(new / SUMMARY, summary)
    return summary


def _findings(scorer: Scorer, site: str, tiles: TileScores) -> Record:
    calibration, counts = scorer.bundle.calibration, tiles.counts()
    check = scorer.monitor.check_slide(site, tiles.sums)
    quality = quality_verdict(counts, check)
    scores, positions = tiles.usable()
    score = verdict = None
    if quality.quality != "unusable":
        score = slide_score(scores, positions, calibration.of(site))
        verdict = slide_verdict(score, calibration, site, scorer.false_alarm_rate)
    usable = tiles.numbers(TileState.NOT_FLAGGED, TileState.FLAGGED)
    return {
        **quality._asdict(),
        "changes": list(map(asdict, check.changes)),
        "calibrated": site in calibration.sites,
        "slide_score": score,
        "p_value": verdict and verdict.p_value,
        "is_anomaly": verdict and verdict.is_anomaly,
        "normal_slides": verdict and verdict.normal_slides,
        "verdict_message": verdict and verdict.message,
        "tiles": len(scores),
        "artefacts": {"ink": counts[TileState.INK], "blur": counts[TileState.BLUR]},
        "rejected": counts[TileState.REJECTED],
        "flagged": counts[TileState.FLAGGED],
        "flagged_share": counts[TileState.FLAGGED] / len(scores) if len(scores) else None,
        "top_tiles": [
            tiles.grid.box(number)._asdict()
            | {"score": tiles.scores.item(number), "p_value": tiles.p_values.item(number)}
            | {"is_anomaly": tiles.states.item(number) == TileState.FLAGGED}
            for number in usable[np.argsort(-scores, kind="stable")[:_TOP_TILES]]
        ],
        "level": tiles.grid.level,
        "tile": {"width": tiles.grid.width, "height": tiles.grid.height},
        "drift_sums": tiles.sums.to_json(),
    }


def _each_tile(tiles: TileScores, summary: Record, table: TextIO) -> Iterator[str]:
    """Write the row of each tile of tissue in `table`, and yield its feature if it has a score."""

    @cache  # Quoting the same text for every tile would be most of the work.
    def text(*cells: Cell) -> str:
        return "".join(csv_text([], [cells])).strip("\r\n")

    named, calibrated = (summary["slide"], summary["site"]), summary["calibrated"]
    table.write(",".join((*Box._fields, *_COLUMNS)) + "\r\n")
    every = np.flatnonzero(tiles.states)
    for numbers in np.array_split(every, len(every) // _TILES_AT_ONCE + 1):
        results = (values.flat[numbers] for values in (tiles.states, tiles.scores, tiles.p_values))
        columns = (column.tolist() for column in (numbers, tiles.grid.edges(numbers).T, *results))
        for number, (left, top, right, bottom), state, score, p_value in zip(*columns, strict=True):
            if state in _STATES:
                status, message, name = _STATES[state]
                verdict = text(name == FLAGGED, calibrated, message)
                result = f"{text(*named, status)},{score},{p_value},{verdict}"
                ring = f"[{left},{top}],[{right},{top}],[{right},{bottom}],[{left},{bottom}]"
                outline = f'{{"type":"Polygon","coordinates":[[{ring},[{left},{top}]]]}}'
                yield _feature("tile", outline, name, f'"score":{score},"p_value":{p_value}')
            else:
                result = text(*named, "rejected", *[None] * 3, calibrated, tiles.messages[number])
            table.write(f"{left},{top},{right - left},{bottom - top},{result}\r\n")


def _write_features(path: Path, features: Iterable[str]) -> None:
    """Write a FeatureCollection, a feature at a time."""
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type":"FeatureCollection","format_version":{_GEOJSON_FORMAT},"features":[')
        file.writelines((",\n" if at else "\n") + feature for at, feature in enumerate(features))
        file.write("\n]}\n")


def _regions(tiles: TileScores) -> list[tuple[float, float, str]]:
    """Merge flagged tiles that share an edge: each region's length, top score and annotation."""
    import shapely

    flagged, mm = tiles.numbers(TileState.FLAGGED), np.array(tiles.grid.slide.mpp) / 1000
    boxes = shapely.box(*(edges := tiles.grid.edges(flagged)))
    # Tiles on one lattice merge ten times as fast. The last row and column are off it, and overlap.
    lattices = edges[0] % tiles.grid.width * tiles.grid.height + edges[1] % tiles.grid.height
    merged = (shapely.coverage_union_all(boxes[lattices == one]) for one in np.unique(lattices))
    parts = shapely.get_parts(reduce(shapely.union, merged, shapely.MultiPolygon()))
    outlines = shapely.simplify(parts, 0)
    owners, members = shapely.STRtree(shapely.centroid(boxes)).query(outlines, "contains")
    tops = np.full(len(outlines), -np.inf)
    np.maximum.at(tops, owners, tiles.scores.flat[flagged[members]])
    # Each of shapely's calls has a cost of its own, so they are made for all regions at once.
    texts, hulls = shapely.to_geojson(outlines), shapely.convex_hull(outlines)
    points = shapely.get_coordinates(hulls) @ (mm * [1, 1j])
    corners = np.split(points, shapely.get_num_coordinates(hulls).cumsum())
    areas, regions = (shapely.area(outlines) * mm.prod()).round(6), []
    facts = (column.tolist() for column in (np.bincount(owners), areas, tops))
    for text, own, count, area, top in zip(texts, corners, *facts, strict=False):
        # Lesions are measured by the longest straight line across them.
        length = round(float(np.abs(own[:, None] - own).max()), 4)
        measured = f'"tiles":{count},"length_mm":{length},"area_mm2":{area},"max_score":{top}'
        regions.append((length, top, _feature("annotation", text, FLAGGED, measured)))
    return sorted(regions, reverse=True)


def _feature(kind: str, outline: str, name: str, measurements: str) -> str:
    """The text is put together here, as `json` would take as long as the model does for a tile."""
    (red, green, blue), verdict = _CLASSES[name]
    return (
        f'{{"type":"Feature","geometry":{outline},"properties":{{"objectType":"{kind}",'
        f'"classification":{{"name":"{name}","color":[{red},{green},{blue}]}},'
        f'"measurements":{{{measurements},{verdict}}}}}}}'
    )


def _save_pictures(
    folder: Path, mask: TissueMask, tiles: TileScores, scale: HeatScale, summary: Record
) -> None:
    """Save the heat map with its legend below it, and the overlay, with a pixel for each tile."""

    def colours(heat: NDArray[np.float32]) -> NDArray[np.uint8]:
        found = scale.colours(np.maximum(heat, scale.low))
        found[np.isneginf(heat)] = (*_ARTEFACT_COLOUR, 170)
        return found

    grid, thumbnail = mask.grid, mask.thumbnail
    heat = np.where(tiles.states == TileState.FLAGGED, tiles.scores, np.float32("nan"))
    heat[np.isin(tiles.states, (TileState.INK, TileState.BLUR))] = -np.inf
    Image.fromarray(colours(heat)).save(folder / OVERLAY)
    repeats = []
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
    picture.paste(thumbnail)
    picture.paste(tint, mask=tint)
    picture.paste(legend, (0, thumbnail.height))
    picture.save(folder / HEATMAP, compress_level=1)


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
    draw.rectangle((30 * unit, top, 39 * unit, bottom), _ARTEFACT_COLOUR)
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
