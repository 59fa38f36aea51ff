"""What a whole run comes to, site by site."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from pcir.batch.shards import Entry
from pcir.drift import DriftReport, Monitor, Window

# Windows are bounded so that memory is: 8,192 slides, or 262,144 patches without slide ids.
WINDOW_SLIDES = 8192
MAX_MONITORED_SITES = 256


@dataclass(frozen=True, kw_only=True)
class SiteSummary:
    """One site's patches by status. `flagged` counts among the `ok` ones."""

    ok: int = 0
    background: int = 0
    rejected: int = 0
    flagged: int = 0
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
        self._calibrated: dict[str, bool] = {}
        self._windows: dict[str, Window] = {}

    def add(self, entry: Entry) -> None:
        result = entry.result
        self._counts[result.site][result.status] += 1
        self._counts[result.site]["flagged"] += bool(result.is_anomaly)
        self._calibrated[result.site] = result.calibrated
        if result.site not in self._windows and len(self._windows) < MAX_MONITORED_SITES:
            self._windows[result.site] = Window(WINDOW_SLIDES)
        if entry.observation is not None and result.site in self._windows:
            self._windows[result.site].add(result.slide, entry.observation)

    def sites(self) -> dict[str, SiteSummary]:
        return {
            site: SiteSummary(**counts, calibrated=self._calibrated[site], drift=self._drift(site))
            for site, counts in sorted(self._counts.items())
        }

    def _drift(self, site: str) -> DriftReport:
        if site in self._windows:
            return self._monitor.report(site, self._windows[site])
        message = f"Only the first {MAX_MONITORED_SITES} sites of a run are monitored."
        return DriftReport(site=site, state="unavailable", message=message)
