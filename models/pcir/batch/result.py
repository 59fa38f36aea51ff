"""What a whole run comes to, site by site, and how its caller sees that."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pcir.batch.tables import read_table
from pcir.batch.work import Entry
from pcir.data.urls import Location
from pcir.display import Tabular, TextTable
from pcir.drift import BatchDrift, DriftReport, Monitor
from pcir.drift.messages import report_lines
from pcir.imaging.decode import NO_SUCH_FILE

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True)
class SiteSummary:
    """One site's patches by status. `flagged` counts among the `ok` ones."""

    ok: int = 0
    background: int = 0
    rejected: int = 0
    flagged: int = 0
    resized: int = 0
    calibrated: bool
    drift: DriftReport


@dataclass(frozen=True)
class BatchSummary:
    """A finished run. `resumed` counts the rows that an interrupted run had already scored."""

    rows: int
    resumed: int
    sites: dict[str, SiteSummary]


class Totals:
    """Takes every entry in input order, so that a resumed run sums up as an unbroken one does."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._drift = BatchDrift(monitor)
        self._rejected: Entry | None = None  # The first whose file exists, or else the first.

    def add(self, entry: Entry) -> Entry:
        """Count one row, add it to its site's drift, and pass it on."""
        counts = self._counts[entry.site]
        counts[entry.status] += 1
        if entry.status == "rejected":
            if not self._rejected or self._rejected.message == NO_SUCH_FILE != entry.message:
                self._rejected = entry
            return entry
        if entry.is_anomaly:
            counts["flagged"] += 1
        if entry.message and entry.message.startswith("resized"):
            counts["resized"] += 1
        self._drift.add(
            entry.site, entry.slide, entry.observation, patient=entry.patient, name=entry.path
        )
        return entry

    def why_all_rejected(self) -> str | None:
        """If every row was rejected, say so with one of the causes."""
        if not self._rejected or any(own.keys() - {"rejected"} for own in self._counts.values()):
            return None
        example = f"{self._rejected.path}: {self._rejected.message}"
        return f"Not one of DATA's patches can be scored. For instance, {example}"

    def sites(self) -> dict[str, SiteSummary]:
        """Sum up each site."""
        return {
            site: SiteSummary(
                **counts, calibrated=site in self._monitor.sites, drift=self._drift.report(site)
            )
            for site, counts in sorted(self._counts.items())
        }


@dataclass(frozen=True)
class ScoredTable(BatchSummary, Tabular):
    """The table that `pcir.score` wrote to `out`, with each site's counts and drift report.

    `skipped` counts the files in DATA that were not taken as patches, by reason.
    """

    out: Location
    model: str
    revision: str
    skipped: dict[str, int]

    def to_pandas(self) -> "DataFrame":
        """Read the table, with names exactly as DATA gave them."""
        with self.out.open("rb") as file:
            return read_table(file, self.out.suffix)

    def tables(self) -> dict[str, TextTable]:
        """Return each site's counts and drift state."""
        rows = [["site", "ok", "background", "rejected", "flagged", "calibrated", "drift"]]
        for name, site in self.sites.items():
            share = f" ({site.flagged / site.ok:.1%})" if site.ok else ""
            causes = f" ({', '.join(site.drift.causes)})" if site.drift.causes else ""
            counts = [f"{count:,}" for count in (site.ok, site.background, site.rejected)]
            own = "yes" if site.calibrated else "no"
            rows.append([name, *counts, f"{site.flagged:,}{share}", own, site.drift.state + causes])
        return {"": rows}

    def notes(self) -> list[str]:
        """Return drift's figures, what was written, and what was resized or left out."""
        sites = self.sites.values()
        resumed = f", {self.resumed:,} of them from an interrupted run" if self.resumed else ""
        noun = "row" if self.rows == 1 else "rows"
        notes = [
            *(line for site in sites for line in report_lines(site.drift)),
            f"Wrote {self.rows:,} {noun} to {self.out}{resumed}, by revision {self.revision}.",
            *(f"Passed over, as {why}: {count:,}." for why, count in self.skipped.items() if count),
        ]
        if resized := sum(site.resized for site in sites):
            notes.append(f"Patches resized to the model's input: {resized:,}.")
        if any(site.rejected for site in sites):
            notes.append('The column "message" says why each rejected patch could not be scored.')
        if not all(site.calibrated for site in sites):
            notes.append(
                "At a site that is not calibrated, the false-positive rate may not hold. "
                "Name a known site with --site, or add one with `pcir calibrate`."
            )
        return notes
