"""A scored slide's folder: its tiles, regions, pictures and summary."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np

from pcir.batch.tables import Cell, csv_text
from pcir.calibration.slide_score import slide_score
from pcir.calibration.slide_verdict import slide_verdict
from pcir.imaging.heatmaps import HeatScale
from pcir.scorer import Scorer
from pcir.slides.annotations.outlines import ARTEFACT, FLAGGED, NOT_FLAGGED
from pcir.slides.readers import Box
from pcir.slides.results import qupath
from pcir.slides.results.pictures import draw_pictures
from pcir.slides.results.records import Record, keep_if_edited
from pcir.slides.score import TileScores, TileState, quality_verdict
from pcir.slides.tiling.tissue_mask import TissueMask
from pcir.storage import atomic_folder, file_digest, read_record, write_record

FORMAT_VERSION = 3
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


def read_summary(folder: Path) -> Record:
    """Return the summary in a slide's folder, which is empty if there is none."""
    return read_record(folder / SUMMARY, FORMAT_VERSION)


def write_results(
    folder: Path, scorer: Scorer, mask: TissueMask, tiles: TileScores, inputs: Record
) -> Record:
    """Replace the results in a slide's folder in one step, and return their summary.

    It begins with `inputs`. The user's own files in the folder are kept, as are edits of ours.
    """
    regions, calibration = qupath.region_features(tiles), scorer.bundle.calibration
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
            table.writelines(_table_lines(tiles, summary))
        features = (
            qupath.tile_feature(edges, _STATES[state][2], score, p_value)
            for _, edges, state, score, p_value in _each_tile(tiles)
            if state in _STATES
        )
        qupath.write_features(new / TILES, features)
        qupath.write_features(new / REGIONS, (feature for *_, feature in regions))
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


def _each_tile(tiles: TileScores) -> Iterator[tuple[int, list[int], int, float, float]]:
    """The number, edges, state, score and p-value of each tile of tissue."""
    every = np.flatnonzero(tiles.states)
    for numbers in np.split(every, range(_TILES_AT_ONCE, len(every), _TILES_AT_ONCE)):
        results = (values.flat[numbers] for values in (tiles.states, tiles.scores, tiles.p_values))
        columns = [numbers, tiles.grid.edges(numbers).T, *results]
        yield from zip(*(column.tolist() for column in columns), strict=True)


def _table_lines(tiles: TileScores, summary: Record) -> Iterator[str]:
    @cache  # Quoting the same text for every tile would be most of the work.
    def text(*cells: Cell) -> str:
        return "".join(csv_text([], [cells])).strip("\r\n")

    slide, site, calibrated = summary["slide"], summary["site"], summary["calibrated"]
    yield ",".join((*Box._fields, *_COLUMNS)) + "\r\n"
    for number, (left, top, right, bottom), state, score, p_value in _each_tile(tiles):
        if state in _STATES:
            status, message, name = _STATES[state]
            verdict = text(name == FLAGGED, calibrated, message)
            result = f"{text(slide, site, status)},{score},{p_value},{verdict}"
        else:
            result = text(slide, site, "rejected", *[None] * 3, calibrated, tiles.messages[number])
        yield f"{left},{top},{right - left},{bottom - top},{result}\r\n"
