"""A scored slide's folder: its tiles and regions, also for QuPath, its pictures and summary."""

import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TextIO

import numpy as np

from pcir.batch.tables import Cell, csv_text
from pcir.calibration.slide_score import slide_score
from pcir.calibration.slide_verdict import slide_verdict
from pcir.imaging.heatmaps import HeatScale
from pcir.scorer import Scorer
from pcir.slides.annotations.outlines import ARTEFACT, FLAGGED, NOT_FLAGGED
from pcir.slides.readers import Box
from pcir.slides.results.pictures import ARTEFACT_COLOUR, draw_pictures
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
    ARTEFACT: (ARTEFACT_COLOUR, '"is_anomaly":0,"is_artefact":1'),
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
    with atomic_folder(folder) as new:
        if folder.exists():
            ours = {str(folder): FILES}
            shutil.copytree(folder, new, True, lambda at, _: ours.get(at, ()), dirs_exist_ok=True)
        for name in _EDITABLE:
            keep_if_edited(folder / name, [read_summary(folder).get("sha256", {}).get(name)], new)
        with (new / TABLE).open("w", encoding="utf-8", newline="") as table:
            _write_features(new / TILES, _each_tile(tiles, summary, table))
        _write_features(new / REGIONS, (feature for *_, feature in regions))
        heatmap, overlay = draw_pictures(mask, tiles, scale, summary)
        heatmap.save(new / HEATMAP, compress_level=1)
        overlay.save(new / OVERLAY)
        summary["sha256"] = {name: file_digest(new / name) for name in _EDITABLE}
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
    boxes = shapely.box(*tiles.grid.edges(flagged))
    centres, regions = shapely.STRtree(shapely.centroid(boxes)), []
    for outline in shapely.get_parts(shapely.simplify(shapely.union_all(boxes), 0)):
        scores = tiles.scores.flat[flagged[centres.query(outline, "contains")]].tolist()
        corners = shapely.get_coordinates(outline.convex_hull) * mm
        # Lesions are measured by the longest straight line across them.
        length = round(float(np.linalg.norm(corners[:, None] - corners, axis=2).max()), 4)
        sizes = {"length_mm": length, "area_mm2": round(outline.area * mm.prod(), 6)}
        measured = json.dumps({"tiles": len(scores), **sizes, "max_score": max(scores)}).strip("{}")
        feature = _feature("annotation", shapely.to_geojson(outline), FLAGGED, measured)
        regions.append((length, max(scores), feature))
    return sorted(regions, reverse=True)


def _feature(kind: str, outline: str, name: str, measurements: str) -> str:
    """The text is put together here, as `json` would take as long as the model does for a tile."""
    (red, green, blue), verdict = _CLASSES[name]
    return (
        f'{{"type":"Feature","geometry":{outline},"properties":{{"objectType":"{kind}",'
        f'"classification":{{"name":"{name}","color":[{red},{green},{blue}]}},'
        f'"measurements":{{{measurements},{verdict}}}}}}}'
    )
