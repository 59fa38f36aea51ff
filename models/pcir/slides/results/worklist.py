"""The worklist: a row for each slide, the most suspicious first."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from pcir.display import Tabular, TextTable, data_frame, number
from pcir.drift import DriftReport
from pcir.slides.results.folder import read_summary
from pcir.slides.results.records import ANY_SLIDE, Record, write_table
from pcir.slides.score import Quality
from pcir.storage import read_record, writer_lock

FORMAT_VERSION = 2
TABLE = "worklist.csv"
RECORD = "worklist.json"
_SHOWN_SLIDES = 50
_VERDICTS = {True: "flagged", False: "not flagged", None: number(None)}


@dataclass(frozen=True, kw_only=True)
class WorklistEntry:
    """One slide's row of the worklist. The manual's page on slides describes each field."""

    slide: str
    path: str
    site: str
    model: str
    revision: str
    quality: Quality
    message: str | None = None
    slide_score: float | None = None
    p_value: float | None = None
    is_anomaly: bool | None = None
    false_alarm_rate: float | None = None
    verdict_message: str | None = None
    tiles: int | None = None
    flagged_share: float | None = None
    regions: int | None = None
    largest_region_mm: float | None = None
    patient: str | None = None
    label: str | None = None
    scored_at: str | None = None
    folder: str | None = None
    file: str
    modified_ns: int | None = None

    @classmethod
    def from_json(cls, stored: Record) -> Self:
        """Take an entry from a slide's summary, or from the worklist's record."""
        stored = {"scored_at": stored.get("finished"), **stored}
        if stored.get("format_version") == 2:
            stored["verdict_message"] = "pcir 0.2.0 gave no verdict by slide. Score it again."
            if (stored.get("slide_rank") or {}).get("basis") != "whole slides":
                stored["p_value"] = None  # It was a rank among slides made up from patches.
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


@dataclass(frozen=True)
class Worklist(Tabular):
    """A finished run, with an entry for each slide given, the most suspicious first."""

    entries: list[WorklistEntry]
    resumed: int  # How many of them an earlier run had scored.
    drift: dict[str, DriftReport]  # Each site's, over these slides.
    waiting: list[str]  # The slides that may still be being written, and wait for the next run.
    remarks: list[str]  # What else there is to know, such as the files that were passed over.

    def to_pandas(self) -> Any:
        """Return a DataFrame with the columns of `worklist.csv`."""
        return data_frame(map(asdict, self.entries))

    def tables(self) -> dict[str, TextTable]:
        """Return the first slides as a table."""
        header = ["slide", "quality", "verdict", "slide score", "p"]
        header += ["tiles", "flagged", "regions", "largest mm"]
        rows = [
            [
                *(entry.slide, entry.quality, _VERDICTS[entry.is_anomaly]),
                *(number(entry.slide_score, ".2f"), number(entry.p_value)),
                *(number(entry.tiles, ","), number(entry.flagged_share, ".1%")),
                *(number(entry.regions, ","), number(entry.largest_region_mm, ".2f")),
            ]
            for entry in self.entries[:_SHOWN_SLIDES]
        ]
        return {"": [header, *rows]} if rows else {}

    def notes(self) -> list[str]:
        """Say why slides are of poor quality, have no verdict or were left, and what drifts."""
        poor = [entry for entry in self.entries if entry.quality in ("warning", "unusable")]
        notes = [f"{e.slide}: {e.quality}. {e.message}" for e in poor[:_SHOWN_SLIDES]]
        if len(self.entries) > _SHOWN_SLIDES:
            notes.append(f"{TABLE} has all {len(self.entries):,} slides, with their quality.")
        rates = {e.false_alarm_rate for e in self.entries if e.is_anomaly is not None}
        notes += [f"Verdicts are at a false-positive rate of {r:.1%} by slide." for r in rates]
        notes += dict.fromkeys(e.verdict_message for e in self.entries if e.verdict_message)
        for site, report in self.drift.items():
            if report.state == "drift":
                notes.append(f'Site "{site}" is in drift. {report.message}')
            elif not report.calibrated:
                notes.append(
                    f'Site "{site}" is not calibrated, so the false-positive rate may not hold. '
                    "Name a known site with --site, or add one with `pcir calibrate`."
                )
        notes += [f"{path} may still be being written, so it waits." for path in self.waiting]
        return notes + self.remarks


def ranked(entries: Iterable[WorklistEntry], revision: str) -> list[WorklistEntry]:
    """Sort by falling slide score, with unusable and then failed slides last.

    Scores of two revisions do not compare, so `revision` comes first and each other stays apart.
    """
    return sorted(
        entries,
        key=lambda e: (
            *(e.revision != revision, e.revision, e.quality == "failed"),
            *(e.slide_score is None, -(e.slide_score or 0), e.path, e.slide),
        ),
    )


def scored_slides(out: Path) -> list[WorklistEntry]:
    """Return the entry of each slide that has a folder of results in `out`."""
    entries = []
    for folder in sorted(out.glob(ANY_SLIDE)):
        # A copy that the user made of a folder is no second slide. Format 1 had no entries.
        if (summary := read_summary(folder)).get("folder") == folder.name:
            with suppress(TypeError):
                entries.append(WorklistEntry.from_json(summary))
    return entries


def read_worklist(out: Path) -> list[WorklistEntry]:
    """Return the rows of the worklist in `out`, in its order."""
    with suppress(LookupError, TypeError, AttributeError):
        rows = read_record(out / RECORD, FORMAT_VERSION)["slides"]
        return list(map(WorklistEntry.from_json, rows))
    return []


def write_worklist(out: Path, run: Worklist, revision: str) -> list[WorklistEntry]:
    """Write and return a row for each slide that has results in `out`, and each that failed."""
    with writer_lock(out / TABLE):
        earlier, scored = read_worklist(out), {entry.folder: entry for entry in scored_slides(out)}
        # Two files of one name and the same contents share a folder, and each has its row.
        entries = [entry for entry in run.entries if entry.folder in scored]
        paths = {entry.folder: entry.path for entry in earlier}  # Summaries of format 2 lack them.
        for folder in scored.keys() - {entry.folder for entry in entries}:
            entries.append(replace(scored[folder], path=paths.get(folder, scored[folder].path)))
        # A failure has no folder. It is listed until its file is scored, tried again or gone.
        tried, done = {e.file for e in run.entries}, {(e.file, e.modified_ns) for e in entries}
        earlier = [e for e in earlier if e.file not in tried and os.path.lexists(e.file)]
        failed = [entry for entry in [*run.entries, *earlier] if entry.quality == "failed"]
        entries += [entry for entry in failed if (entry.file, entry.modified_ns) not in done]
        entries = ranked(entries, revision)
        drift = read_record(out / RECORD, FORMAT_VERSION).get("drift", {})
        record = {
            "format_version": FORMAT_VERSION,
            "slides": list(map(vars, entries)),
            "drift": drift | {site: asdict(report) for site, report in run.drift.items()},
        }
        columns = [each.name for each in fields(WorklistEntry)]
        write_table(out / TABLE, columns, (list(vars(e).values()) for e in entries), record)
    return entries
