"""Drift over a whole input, such as a manifest or a folder of slides."""

from functools import lru_cache, partial

from pcir.calibration.reference import Floats
from pcir.drift.monitor import Monitor
from pcir.drift.report import DriftReport
from pcir.drift.window import RunningSum, SlideId, Window, WindowSlide

# These bound memory: 8,192 slides a site, or 262,144 patches without slide ids.
WINDOW_SLIDES = 8192
MAX_SITES = 256

# The results beside a batch's summary name each slide, so the summary may too.
_identify = lru_cache(maxsize=1024)(lambda slide, patient: SlideId.of(slide, patient, keep=True))


class BatchDrift:
    """Takes each site's whole input as one window, and names its bad slides."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._windows: dict[str, Window] = {}
        self._unusable: dict[str, list[WindowSlide]] = {}

    def add(
        self,
        site: str,
        slide: str | None,
        observation: Floats | None,
        *,
        patient: str | None = None,
        name: str | None = None,
    ) -> None:
        """Add a tissue patch's observation, or None for a patch of bare glass."""
        if window := self._window(site):
            window.extend(_identify(slide, patient), [observation], name=name)

    def add_slide(
        self, site: str, slide: str, sums: RunningSum, *, patient: str | None = None
    ) -> None:
        """Add a whole slide."""
        if window := self._window(site):
            window.append(WindowSlide(_identify(slide, patient), sums))

    def report(self, site: str) -> DriftReport:
        """Judge all that a site has been given."""
        if (window := self._window(site)) is None:
            message = f"Only the first {MAX_SITES} sites of a run are monitored."
            return DriftReport(site=site, state="unavailable", message=message)
        whole = Window()
        whole.slides += [*self._unusable[site], *window.slides]
        return self._monitor.report(site, whole, finished=True)

    def _window(self, site: str) -> Window | None:
        has_room = len(self._windows) < MAX_SITES or site in self._monitor.sites
        if site not in self._windows and has_room:
            self._windows[site], self._unusable[site] = Window(WINDOW_SLIDES), []
            self._windows[site].on_leaving = partial(self._keep_if_unusable, site)
        return self._windows.get(site)

    def _keep_if_unusable(self, site: str, slide: WindowSlide) -> None:
        kept = self._unusable[site]
        if len(kept) < WINDOW_SLIDES and self._monitor.is_unusable(site, slide.sums):
            kept.append(slide)
