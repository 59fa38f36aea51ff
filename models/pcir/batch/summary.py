"""What a whole run comes to, site by site."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from pcir.batch.work import Entry
from pcir.drift import BatchDrift, DriftReport, Monitor
from pcir.drift.messages import report_lines
from pcir.imaging.decode import NO_SUCH_FILE


@dataclass(frozen=True, kw_only=True)
class SiteSummary:
    """One site's patches by status.

    Attributes:
        flagged: Counts among the `ok` patches.
        resized: Patches that were scored at another size than their own.
    """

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


def drift_lines(summary: BatchSummary) -> list[str]:
    """Write each site's drift for a terminal: its figures, its message and its bad slides."""
    return [line for site in summary.sites.values() for line in report_lines(site.drift)]
