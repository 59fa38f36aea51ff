"""Keeps the store off the hot path: buffers observations, flushes them, and caches reports."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

import scipy.special  # noqa: F401 - The first report would load it, within its time limit.

from pcir.drift import DriftReport, RunningSum, Window
from pcir.drift.messages import explain
from pcir.drift.slide_check import MIN_PATCHES
from pcir.drift.window import RUN_PATCHES, WINDOW_SLIDES, SlideId
from pcir.errors import PcirError
from pcir.scorer import Scored
from pcir_serving.errors import StateUnavailable
from pcir_serving.monitoring import metrics
from pcir_serving.state.windows import Arrival, Observations, Windows

logger = logging.getLogger(__name__)
T = TypeVar("T")
Args = TypeVarTuple("Args")

_FLUSH_SECONDS = 0.4
_FRESH_SECONDS = 0.6  # Longer than a flush's period, so that steady traffic never waits for one.
_PATIENCE_SECONDS = 2.0  # After this long, the store counts as down until it next answers.
_MAX_BUFFERED = 8192  # Observations. Past it the oldest go, as they would leave a window first.
_HALF_A_WINDOW = WINDOW_SLIDES * RUN_PATCHES // 2  # Of patches without slide ids.
_ALARMED = ("drift", "unavailable")
_STORE_DOWN = "The state store cannot be used; the server's log says why. Scoring goes on."


class DriftTracker:
    """Feeds a model's windows from the event loop. One thread writes, so order is kept."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        windows.on_unusable = metrics.count_unusable_slide
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="drift")
        self._buffer: deque[tuple[str, Arrival]] = deque()
        self._buffered = 0
        self._recent: dict[str, tuple[float, DriftReport]] = {}
        self._is_down = False
        self._closing = False
        self._wake = asyncio.Event()
        self._flushed = asyncio.Event()  # Set once all that is in the buffer now has been tried.
        self._flusher = asyncio.create_task(self._keep_flushing())

    async def observe(
        self,
        site: str,
        slide: str | None,
        scored: Sequence[Scored],
        *,
        patient: str | None = None,
        monitor: bool = True,
    ) -> DriftReport:
        """Add a request's patches, and report on its site. Never fails.

        With `monitor` false the patches are a trial: they are judged alone, and nothing is kept.
        """
        observations = [seen for result, seen in scored if result.status != "rejected"]
        if monitor:
            return await self.record(site, slide, observations, patient=patient)
        trial = Window()
        trial.extend(SlideId.of(slide, patient, keep=True), observations)
        return await asyncio.to_thread(self._windows.monitor.report, site, trial, finished=True)

    async def record(
        self, site: str, slide: str | None, observations: Observations, patient: str | None = None
    ) -> DriftReport:
        """Add some patches' observations, or a whole slide's sum, and report on the site.

        A busy site gets the last flush's report. Any other waits for a flush, a few milliseconds,
        so that a lone caller sees its own patches counted. So does a request that can turn the
        report by itself.
        """
        arrival = Arrival(time.time(), slide, observations, patient)
        self._buffer.append((site, arrival))
        self._buffered += _weight(arrival)
        if self._buffered > _MAX_BUFFERED / 2:
            self._relieve()
        if not self._is_fresh(site) or self._may_turn_report(site, observations):
            await self._flush_now()
        if self._is_down or site not in self._recent:
            return DriftReport(site=site, state="unavailable", message=_STORE_DOWN)
        return self._recent[site][1]

    async def ask(self, work: Callable[[Windows, *Args], T], *args: *Args) -> T:
        """Run a method of the stored windows, once they have all that this worker holds."""
        if self._buffer:
            await self._flush_now()
        if not self._is_down:
            try:
                windows = self._windows
                return await windows.store.ask(work, windows, *args, seconds=_PATIENCE_SECONDS)
            except StateUnavailable as error:
                self._mark_down(error)
        raise StateUnavailable(_STORE_DOWN)

    async def empty(self, site: str) -> bool:
        """Empty a site's window, and say whether it had one."""
        existed = await self.ask(Windows.empty, site, time.time())
        if site in self._recent:
            self._recent[site] = -math.inf, self._recent[site][1]  # No longer fresh.
        return existed

    async def close(self) -> None:
        """Store what is buffered, and stop."""
        self._closing = True
        self._wake.set()
        await self._flusher
        self._thread.shutdown()

    def _is_fresh(self, site: str) -> bool:
        return site in self._recent and time.monotonic() - self._recent[site][0] < _FRESH_SECONDS

    def _may_turn_report(self, site: str, observations: Observations) -> bool:
        if isinstance(observations, RunningSum) or len(observations) >= _HALF_A_WINDOW:
            return True
        if len(observations) < MIN_PATCHES or self._recent[site][1].state in _ALARMED:
            return False
        return self._windows.monitor.is_unusable(site, RunningSum.of(observations))

    def _relieve(self) -> None:
        if not self._is_down:
            self._wake.set()
        while self._buffered > _MAX_BUFFERED and len(self._buffer) > 1:
            _, oldest = self._buffer.popleft()
            self._buffered -= _weight(oldest)
            lost = oldest.observations
            patches = lost.count + lost.background if isinstance(lost, RunningSum) else len(lost)
            metrics.DRIFT_DROPPED.inc(patches)

    async def _flush_now(self) -> None:
        if self._is_down:
            return
        self._wake.set()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._flushed.wait()
        except TimeoutError as error:
            self._mark_down(error)

    async def _keep_flushing(self) -> None:
        is_first, is_last = True, False
        while not is_last:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await self._wake.wait()
            self._wake.clear()
            is_last = self._closing
            flushed, self._flushed = self._flushed, asyncio.Event()
            # An empty flush records the revision, or finds out whether the state is back.
            if self._buffer or is_first or self._is_down:
                await self._flush()
            is_first = False
            flushed.set()

    async def _flush(self) -> None:
        taken, self._buffer = self._buffer, deque()
        weight, self._buffered = self._buffered, 0
        by_site: dict[str, list[Arrival]] = {}
        for site, arrival in taken:
            by_site.setdefault(site, []).append(arrival)
        try:
            with metrics.FLUSH_SECONDS.time():
                reports = await asyncio.wrap_future(self._thread.submit(self._windows.add, by_site))
        except Exception as error:  # noqa: BLE001 - Whatever it was, the next flush tries again.
            self._mark_down(error)
            self._buffer.extendleft(reversed(taken))
            self._buffered += weight
            self._relieve()
            return
        if self._is_down:
            logger.info("The state store is back.")
        self._is_down = False
        now = time.monotonic()
        self._recent = {site: kept for site, kept in self._recent.items() if self._is_fresh(site)}
        self._recent |= {report.site: (now, report) for report in reports}

    def _mark_down(self, error: Exception) -> None:
        if not self._is_down:
            logger.error(
                "Drift is unavailable until the state store is back: %s",
                str(error) or f"no answer in {_PATIENCE_SECONDS:g} s",
                exc_info=not isinstance(error, PcirError | StateUnavailable | TimeoutError),
            )
        self._is_down = True


def without_ids(report: DriftReport) -> DriftReport:
    """Name a report's slides only by their hashes, as a server that keeps no ids does."""
    if not any(slide.slide or slide.patient for slide in report.bad_slides):
        return report
    unnamed = [replace(slide, slide=None, patient=None) for slide in report.bad_slides]
    report = replace(report, bad_slides=unnamed)
    return replace(report, message=explain(report, finished=False))


def _weight(arrival: Arrival) -> int:
    """How many observations' room an arrival takes in the buffer."""
    return 1 if isinstance(arrival.observations, RunningSum) else len(arrival.observations) or 1
