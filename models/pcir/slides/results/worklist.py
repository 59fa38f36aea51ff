"""The worklist: a row for each slide, the most suspicious first."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pcir.batch.tables import Cell, write_csv
from pcir.display import Tabular, TextTable, data_frame, number
from pcir.drift import DriftReport
from pcir.slides.results.records import file_digest, keep_if_edited, read_json, write_json
from pcir.slides.score import Quality
from pcir.storage import atomic_file, writer_lock

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
TABLE = "worklist.csv"
RECORD = "worklist.json"
_SHOWN_SLIDES = 50


@dataclass(frozen=True, kw_only=True)
class WorklistEntry:
    """One slide's outcome.

    Attributes:
        slide: The user's id, or else the file's name with a hash of its contents.
        path: As the user gave it. `file` is the absolute path of the file that was read.
        quality: An `unusable` slide has no slide score. A `failed` one could not be read.
        message: Why the quality is not `ok`.
        slide_score: Higher is more suspicious. A cluster of odd tiles counts most.
        p_value: The slide score's rank among the normal calibration slides, where known.
        tiles: Those whose status is `ok`, of which `flagged_share` are flagged.
        regions: Connected areas of flagged tiles.
        label: The diagnosis as a slide manifest gave it.
        folder: The name of the slide's folder of results.
    """

    slide: str
    path: str
    site: str
    model: str
    revision: str
    quality: Quality
    message: str | None = None
    slide_score: float | None = None
    p_value: float | None = None
    tiles: int | None = None
    flagged_share: float | None = None
    regions: int | None = None
    largest_region_mm: float | None = None
    patient: str | None = None
    label: str | None = None
    folder: str | None = None
    file: str

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Take an entry from a slide's summary, or from the worklist's record."""
        return cls(**{field.name: stored[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class Worklist(Tabular):
    """A finished run.

    Attributes:
        entries: One for each slide given, the most suspicious first, then those without a score.
        resumed: How many of them an earlier run had scored.
        drift: Each site's drift over these slides.
    """

    entries: list[WorklistEntry]
    resumed: int
    drift: dict[str, DriftReport]

    def to_pandas(self) -> "DataFrame":
        """Return a row for each slide, with the columns of `worklist.csv`."""
        return data_frame(map(asdict, self.entries))

    def tables(self) -> dict[str, TextTable]:
        """Return the first slides as a table."""
        header = [
            "slide",
            "quality",
            "slide score",
            "p",
            "tiles",
            "flagged",
            "regions",
            "largest mm",
        ]
        rows = [
            [
                *(entry.slide, entry.quality),
                *(number(entry.slide_score, ".2f"), number(entry.p_value)),
                *(number(entry.tiles, ","), number(entry.flagged_share, ".1%")),
                *(number(entry.regions, ","), number(entry.largest_region_mm, ".2f")),
            ]
            for entry in self.entries[:_SHOWN_SLIDES]
        ]
        return {"": [header, *rows]}

    def notes(self) -> list[str]:
        """Return why slides are of poor quality, and which sites are in drift or uncalibrated."""
        poor = [entry for entry in self.entries if entry.quality in ("warning", "unusable")]
        notes = [f"{e.slide}: {e.quality}. {e.message}" for e in poor[:_SHOWN_SLIDES]]
        if len(self.entries) > _SHOWN_SLIDES:
            notes.append(f"{TABLE} has all {len(self.entries):,} slides, with their quality.")
        for site, report in self.drift.items():
            if report.state == "drift":
                notes.append(f'Site "{site}" is in drift. {report.message}')
            elif not report.calibrated:
                notes.append(
                    f'Site "{site}" is not calibrated, so the false-alarm rate may not hold. '
                    "Name a known site with --site, or add one with `pcir calibrate`."
                )
        return notes


def by_suspicion(entries: Iterable[WorklistEntry]) -> list[WorklistEntry]:
    """Sort by falling slide score, with unusable and then failed slides last."""
    return sorted(
        entries,
        key=lambda e: (e.quality == "failed", e.slide_score is None, -(e.slide_score or 0), e.path),
    )


def write_worklist(out: Path, worklist: Worklist) -> None:
    """Write the table and its record, keeping the rows that other runs wrote for other slides."""
    with writer_lock(out / TABLE):
        earlier, record = read_record(out)
        entries = by_suspicion([*_still_current(earlier, worklist.entries, out), *worklist.entries])
        with atomic_file(out / TABLE) as table:
            write_csv(table, [field.name for field in fields(WorklistEntry)], map(_cells, entries))
            digest = file_digest(table)
            keep_if_edited(out / TABLE, [digest, *record.get("table_sha256", [])], out)
            reports = {site: asdict(report) for site, report in worklist.drift.items()}
            # Before the table, so that a kill between the two loses no other run's rows.
            write_json(
                out / RECORD,
                {
                    "format_version": FORMAT_VERSION,
                    "slides": list(map(asdict, entries)),
                    "drift": record.get("drift", {}) | reports,
                    "table_sha256": [digest, *record.get("table_sha256", [])[:3]],
                },
            )


def read_record(out: Path) -> tuple[list[WorklistEntry], dict[str, Any]]:
    """Return the entries and the record of any worklist in `out`."""
    record = read_json(out / RECORD, FORMAT_VERSION)
    with suppress(LookupError, TypeError):
        return list(map(WorklistEntry.from_json, record["slides"])), record
    return [], {}


def _cells(entry: WorklistEntry) -> list[Cell]:
    """A file's name may not be valid UTF-8."""
    return [
        cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell
        for cell in astuple(entry)
    ]


def _still_current(
    earlier: Iterable[WorklistEntry], new: Sequence[WorklistEntry], out: Path
) -> Iterable[WorklistEntry]:
    replaced = {entry.file for entry in new} | {entry.folder for entry in new if entry.folder}
    for entry in earlier:
        subject = out / entry.folder if entry.folder else Path(entry.file)
        if not replaced & {entry.file, entry.folder} and os.path.exists(subject):  # noqa: PTH110
            yield entry
