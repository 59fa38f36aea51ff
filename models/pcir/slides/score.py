"""From a slide to its tile table, heat map, GeoJSON and summary."""

import logging
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from pcir.batch.provenance import recipe
from pcir.batch.tables import Cell, write_csv
from pcir.data import Row
from pcir.imaging.heatmaps import heat_range, overlay
from pcir.parallel import batched
from pcir.progress import track
from pcir.results import Result
from pcir.scorer import Prepared, Scorer
from pcir.slides.drafts import drafting, write_json
from pcir.slides.qupath import feature_collection
from pcir.slides.ranking import Rank, rank
from pcir.slides.readers import Box, Slide
from pcir.slides.tiling import Grid
from pcir.slides.tissue_mask import Survey, shrunk, survey
from pcir.storage import atomic_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TABLE = "tiles.csv"
GEOJSON = "tiles.geojson"
HEATMAP = "heatmap.png"
SUMMARY = "summary.json"
_FIELDS = ("slide", "site", "status", "score", "p_value", "is_anomaly", "calibrated", "message")


@dataclass(frozen=True)
class SlideSummary:
    """One slide's outcome. `tiles` counts those of tissue that were scored."""

    slide: str
    site: str
    calibrated: bool
    tiles: int
    rejected: int
    flagged: int
    flagged_share: float | None
    rank: Rank | None


def score_slide(scorer: Scorer, slide: Slide, out: Path, *, mpp: float, site: str) -> SlideSummary:
    """Write the slide's results to `out / slide.name`, in place of any earlier ones."""
    grid = Grid.over(slide, scorer.bundle.metadata.input_size, mpp)
    with drafting(out, slide.fingerprint) as draft:
        surveyed = survey(grid)
        scale = heat_range(scorer, site)
        with closing(_score_tiles(scorer, grid, surveyed, site)) as tiles:
            verdicts = _write_tiles(tiles, surveyed, scale, draft)
        summary = _summarise(verdicts, scorer, slide, site)
        record = {
            "format_version": FORMAT_VERSION,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            **asdict(summary),
            **slide.describe(),
            "model_mpp": mpp,
            "level": grid.level,
            "heat_range": scale,
            **recipe(scorer, scorer.runtime.name, heatmaps=True),
        }
        write_json(draft / SUMMARY, record)
        _publish(draft, out / slide.name)
    if not verdicts:
        log.warning("%s has no stained tissue.", slide.path)
    if summary.rejected:
        log.warning("%s: %d tiles were rejected. %s says why.", slide.path, summary.rejected, TABLE)
    return summary


def _score_tiles(
    scorer: Scorer, grid: Grid, surveyed: Survey, site: str
) -> Generator[tuple[Box, Result]]:
    name = grid.slide.name
    stained = np.flatnonzero(surveyed.stained)
    with closing(grid.tissue(track(stained, name, len(stained)))) as tiles:
        for batch in batched(tiles, scorer.runtime.max_batch):
            prepared = [Prepared(Row(name, p.pixels, site, slide=name), p) for _, p in batch]
            for (box, _), scored in zip(batch, scorer.assess(prepared), strict=True):
                yield box, scored.result


def _write_tiles(
    tiles: Iterable[tuple[Box, Result]], surveyed: Survey, scale: tuple[float, float], folder: Path
) -> Counter[bool | None]:
    """Write the table, GeoJSON and heat map in one pass, and count each verdict."""
    thumbnail = np.asarray(surveyed.thumbnail)
    heat = np.full(thumbnail.shape[:2], np.nan, np.float32)
    verdicts: Counter[bool | None] = Counter()

    def rows() -> Iterator[list[Cell]]:
        with feature_collection(folder / GEOJSON) as add_feature:
            for box, result in tiles:
                verdicts[result.is_anomaly] += 1
                if result.score is not None:
                    add_feature(box, result)
                    x, y, width, height = shrunk(box, surveyed.shrink)
                    # The highest where tiles share a pixel, so that one odd tile stays visible.
                    covered = heat[y : y + height, x : x + width]
                    np.fmax(covered, result.score, out=covered)
                yield [*box, *(getattr(result, field) for field in _FIELDS)]

    write_csv(folder / TABLE, (*Box._fields, *_FIELDS), rows())
    overlay(thumbnail, heat, *scale).save(folder / HEATMAP, compress_level=1)
    return verdicts


def _summarise(
    verdicts: Counter[bool | None], scorer: Scorer, slide: Slide, site: str
) -> SlideSummary:
    calibration = scorer.bundle.calibration
    tiles = verdicts[True] + verdicts[False]
    share = verdicts[True] / tiles if tiles else None
    return SlideSummary(
        slide=slide.name,
        site=site,
        calibrated=site in calibration.sites,
        tiles=tiles,
        rejected=verdicts[None],
        flagged=verdicts[True],
        flagged_share=share,
        rank=None if share is None else rank(share, calibration.of(site), scorer.false_alarm_rate),
    )


def _publish(draft: Path, folder: Path) -> None:
    """File by file, so as to keep whatever else the user has put in the folder."""
    folder.mkdir(exist_ok=True)
    (folder / SUMMARY).unlink(missing_ok=True)  # It must never stand beside another run's files.
    for name in (TABLE, GEOJSON, HEATMAP, SUMMARY):
        with atomic_file(folder / name) as temporary:
            (draft / name).rename(temporary)
