"""Keeps the store off the hot path: buffers observations, flushes them, and caches reports."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from pcir.drift.report import DriftReport
from pcir.drift.window import UNIT_PATCHES, WINDOW_SLIDES
from pcir.errors import PcirError
from pcir_serving.errors import StateUnavailable
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import DriftPoint
from pcir_serving.state.windows import Arrival, Windows

logger = logging.getLogger(__name__)
T = TypeVar("T")

_FLUSH_SECONDS = 0.4
_FRESH_SECONDS = 0.6  # Longer than a flush's period, so that steady traffic never waits for one.
_PATIENCE_SECONDS = 2.0  # After this long, the store counts as down until it next answers.
_MAX_BUFFERED = 8192  # Observations. Past it the oldest go, as they would leave a window first.
_HALF_A_WINDOW = WINDOW_SLIDES * UNIT_PATCHES // 2  # Of patches without slide ids.
_STORE_DOWN = "The state store cannot be used; the server's log says why. Scoring goes on."


class DriftTracker:
    """For the event loop only. The store's work is done on one thread, in the order asked."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="drift")
        self._buffer: deque[tuple[str, Arrival]] = deque()
        self._buffered = 0
        self._recent: dict[str, tuple[float, DriftReport]] = {}
        self._is_down = False
        self._closing = False
        self._wake = asyncio.Event()
        self._flushed = asyncio.Event()  # Set once all that is in the buffer now has been tried.
        self._flusher = asyncio.create_task(self._keep_flushing())

    async def record(
        self, site: str, slide: str | None, observations: Sequence[NDArray[np.floating]]
    ) -> DriftReport:
        """Add a request's observations, and report on its site. Never fails.

        A busy site gets the last flush's report. Any other waits for a flush, a few milliseconds,
        so that a lone caller sees its own patches counted. So does a request that is large enough
        to turn the report by itself.
        """
        arrival = Arrival(time.time(), slide, observations)
        self._buffer.append((site, arrival))
        self._buffered += _weight(arrival)
        if self._buffered > _MAX_BUFFERED / 2:
            self._relieve()
        if not self._is_fresh(site) or len(observations) >= _HALF_A_WINDOW:
            await self._flush_now()
        if self._is_down or site not in self._recent:
            return _unavailable(site)
        return self._recent[site][1]

    async def reports(self, site: str | None = None) -> list[DriftReport]:
        """From the store, so that every worker gives the same answer."""
        return await self._ask(lambda: self._windows.reports(site))

    async def points(self, site: str) -> list[DriftPoint] | None:
        return await self._ask(lambda: self._windows.points(site))

    async def empty(self, site: str) -> bool:
        """Whether the site had a window."""
        now = time.time()
        existed = await self._ask(lambda: self._windows.empty(site, now))
        if site in self._recent:
            self._recent[site] = -math.inf, self._recent[site][1]  # No longer fresh.
        return existed

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        await self._flusher
        self._thread.shutdown()

    def _is_fresh(self, site: str) -> bool:
        return site in self._recent and time.monotonic() - self._recent[site][0] < _FRESH_SECONDS

    def _relieve(self) -> None:
        if not self._is_down:
            self._wake.set()
        while self._buffered > _MAX_BUFFERED and len(self._buffer) > 1:
            _, oldest = self._buffer.popleft()
            self._buffered -= _weight(oldest)
            metrics.DRIFT_DROPPED.inc(len(oldest.observations))

    async def _ask(self, work: Callable[[], T]) -> T:
        if self._buffer:
            await self._flush_now()
        if not self._is_down:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    return await asyncio.wrap_future(self._thread.submit(work))
            except (PcirError, TimeoutError) as error:
                self._mark_down(error)
        raise StateUnavailable(_STORE_DOWN)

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
        is_last = False
        while not is_last:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await self._wake.wait()
            self._wake.clear()
            is_last = self._closing
            flushed, self._flushed = self._flushed, asyncio.Event()
            if self._buffer or self._is_down:  # An empty flush finds out whether it is back.
                await self._flush()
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
                exc_info=not isinstance(error, PcirError | TimeoutError),
            )
        self._is_down = True


def _unavailable(site: str) -> DriftReport:
    return DriftReport(site=site, state="unavailable", message=_STORE_DOWN)


def _weight(arrival: Arrival) -> int:
    """A request of bare glass has no observation, but takes room."""
    return len(arrival.observations) or 1
