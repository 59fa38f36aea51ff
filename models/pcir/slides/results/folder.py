"""A scored slide's folder: its tiles, regions, pictures and summary."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pcir.batch.tables import Cell, write_csv
from pcir.calibration.slide_score import slide_score
from pcir.imaging.heatmaps import HeatScale
from pcir.scorer import Scorer
from pcir.slides.readers import Box
from pcir.slides.results import qupath
from pcir.slides.results.pictures import draw_heatmap, tile_colours
from pcir.slides.results.ranking import rank_score, rank_share
from pcir.slides.results.records import file_digest, keep_if_edited, read_json, write_json
from pcir.slides.results.regions import Region, merge_tiles
from pcir.slides.score import TileScores, TileState, quality_verdict
from pcir.slides.tiling.tissue_mask import TissueMask
from pcir.storage import atomic_folder

FORMAT_VERSION = 2
TABLE, TILES, REGIONS = "tiles.csv", "tiles.geojson", "regions.geojson"
HEATMAP, OVERLAY, SUMMARY = "heatmap.png", "overlay.png", "summary.json"
FILES = (TABLE, TILES, REGIONS, HEATMAP, OVERLAY, SUMMARY)

_EDITABLE = (TABLE, TILES, REGIONS)
_COLUMNS = ("slide", "site", "status", "score", "p_value", "is_anomaly", "calibrated", "message")
_TOP_TILES = 24
# Each state's status, message and class in QuPath.
_STATES: dict[int, tuple[str, str | None, str]] = {
    TileState.NOT_FLAGGED: ("ok", None, qupath.NOT_FLAGGED),
    TileState.FLAGGED: ("ok", None, qupath.FLAGGED),
    TileState.INK: ("artefact", "ink", qupath.ARTEFACT),
    TileState.BLUR: ("artefact", "out of focus", qupath.ARTEFACT),
}

Summary = dict[str, Any]


def read_summary(folder: Path) -> Summary:
    """Return the summary in a slide's folder, which is empty if there is none."""
    return read_json(folder / SUMMARY, FORMAT_VERSION)


def write_results(
    folder: Path, scorer: Scorer, mask: TissueMask, tiles: TileScores, inputs: Mapping[str, Any]
) -> Summary:
    """Replace the results in a slide's folder in one step, and return their summary.

    Args:
        folder: The user's own files in it are kept, and so are their edits of ours.
        scorer: The model that scored the tiles.
        mask: With the slide's thumbnail.
        tiles: The scores.
        inputs: All that they depend on, with the slide's id and site.
    """
    grid, site = tiles.grid, inputs["site"]
    flagged = tiles.numbers(TileState.FLAGGED)
    regions = merge_tiles(grid, flagged, tiles.scores.flat[flagged])
    scale = HeatScale.of(scorer.bundle.calibration.of(site), scorer.false_alarm_rate)
    summary = {
        "format_version": FORMAT_VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        **inputs,
        **_findings(scorer, site, tiles, regions),
        "level": grid.level,
        "tile": {"width": grid.width, "height": grid.height},
        "glass": mask.glass.tolist(),
        "heat_range": [scale.low, scale.high],
        "heat_scale": scale.describe(),
        "drift_sums": tiles.sums.to_json(),
    }
    with atomic_folder(folder) as new:
        write_csv(new / TABLE, (*Box._fields, *_COLUMNS), _table_rows(tiles, summary))
        qupath.write_features(new / TILES, _tile_features(tiles))
        qupath.write_features(new / REGIONS, map(qupath.region_feature, regions))
        heat = np.where(tiles.states == TileState.FLAGGED, tiles.scores, np.float32("nan"))
        is_artefact = np.isin(tiles.states, (TileState.INK, TileState.BLUR))
        Image.fromarray(tile_colours(heat, is_artefact, scale)).save(new / OVERLAY)
        picture = draw_heatmap(mask, heat, is_artefact, scale, _caption(summary))
        picture.save(new / HEATMAP, compress_level=1)
        summary["sha256"] = {name: file_digest(new / name) for name in _EDITABLE}
        write_json(new / SUMMARY, summary)
        _keep_users_files(folder, new)
    return summary


def _findings(scorer: Scorer, site: str, tiles: TileScores, regions: list[Region]) -> Summary:
    calibration, counts = scorer.bundle.calibration.of(site), tiles.counts()
    check = scorer.monitor.check_slide(site, tiles.sums)
    verdict = quality_verdict(counts, check)
    scores, positions = tiles.usable()
    share = counts[TileState.FLAGGED] / len(scores) if len(scores) else None
    score = score_rank = share_rank = None
    if verdict.quality != "unusable":
        score = slide_score(scores, positions, calibration)
        score_rank = rank_score(score, positions, calibration)
    if share is not None:
        share_rank = rank_share(share, calibration, scorer.false_alarm_rate)
    return {
        **verdict._asdict(),
        "changes": list(map(asdict, check.changes)),
        "calibrated": site in scorer.bundle.calibration.sites,
        "slide_score": score,
        "p_value": score_rank and score_rank.p_value,
        "slide_rank": score_rank and asdict(score_rank),
        "tiles": len(scores),
        "artefacts": {"ink": counts[TileState.INK], "blur": counts[TileState.BLUR]},
        "rejected": counts[TileState.REJECTED],
        "flagged": counts[TileState.FLAGGED],
        "flagged_share": share,
        "rank": share_rank and asdict(share_rank),
        "regions": len(regions),
        "largest_region_mm": regions[0].length_mm if regions else 0.0,
        "top_tiles": _top_tiles(tiles),
    }


def _top_tiles(tiles: TileScores) -> list[dict[str, float]]:
    numbers = tiles.numbers(TileState.NOT_FLAGGED, TileState.FLAGGED)
    return [
        tiles.grid.box(number)._asdict()
        | {"score": tiles.scores.item(number), "p_value": tiles.p_values.item(number)}
        | {"is_anomaly": tiles.states.item(number) == TileState.FLAGGED}
        for number in numbers[np.argsort(-tiles.scores.flat[numbers], kind="stable")[:_TOP_TILES]]
    ]


def _table_rows(tiles: TileScores, summary: Summary) -> Iterator[list[Cell]]:
    slide, site, calibrated = summary["slide"], summary["site"], summary["calibrated"]
    for number in map(int, np.flatnonzero(tiles.states)):
        box, state = tiles.grid.box(number), tiles.states.item(number)
        if state == TileState.REJECTED:
            yield [*box, slide, site, "rejected", *[None] * 3, calibrated, tiles.messages[number]]
        else:
            status, message, _ = _STATES[state]
            score, p_value = tiles.scores.item(number), tiles.p_values.item(number)
            is_flagged = state == TileState.FLAGGED
            yield [*box, slide, site, status, score, p_value, is_flagged, calibrated, message]


def _tile_features(tiles: TileScores) -> Iterator[qupath.Feature]:
    for number in map(int, tiles.numbers(*map(TileState, _STATES))):
        name = _STATES[tiles.states.item(number)][2]
        score, p_value = tiles.scores.item(number), tiles.p_values.item(number)
        yield qupath.tile_feature(tiles.grid.box(number), name, score, p_value)


def _caption(summary: Summary) -> str:
    causes = f" ({', '.join(summary['causes'])})" if summary["causes"] else ""
    expected = f"Normal tissue has about {100 * summary['false_alarm_rate']:g}%"
    return (
        f"{summary['flagged']:,} of {summary['tiles']:,} tiles flagged. "
        f"{expected if summary['calibrated'] else 'The site is not calibrated'}. "
        f"Quality: {summary['quality']}{causes}."
    )


def _keep_users_files(folder: Path, new: Path) -> None:
    if not folder.exists():
        return
    earlier = read_summary(folder)
    shutil.copytree(
        folder,
        new,
        symlinks=True,
        ignore=lambda parent, _: FILES if Path(parent) == folder else (),
        dirs_exist_ok=True,
    )
    # Format 1 has no hashes, but it wrote the summary last.
    is_old = "sha256" not in earlier and (folder / SUMMARY).exists()
    for path in filter(Path.exists, (folder / name for name in _EDITABLE)):
        if not is_old or path.stat().st_mtime > (folder / SUMMARY).stat().st_mtime:
            keep_if_edited(path, [earlier.get("sha256", {}).get(path.name)], new)
