"""What a whole run comes to, site by site."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from pcir.batch.shards import Entry
from pcir.drift import BatchDrift, DriftReport, Monitor
from pcir.drift.messages import report_lines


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

    def add(self, entry: Entry, patient: str | None = None) -> None:
        """Count one row, and add it to its site's drift."""
        result = entry.result
        counts = self._counts[result.site]
        counts[result.status] += 1
        if result.status == "rejected":
            return
        if result.is_anomaly:
            counts["flagged"] += 1
        if result.message and result.message.startswith("resized"):
            counts["resized"] += 1
        self._drift.add(
            result.site, result.slide, entry.observation, patient=patient, name=result.name
        )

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
