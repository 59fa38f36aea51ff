"""The shadow: a candidate model that scores a sample of live patches, and changes no answer.

It works on one thread, and only while no live patch is in flight. What does not fit its small
queue meanwhile is shed. Its tallies are Prometheus counters, so they add up across workers.
"""

import asyncio
import logging
import random
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import pcir
from pcir.bundle import Bundle
from pcir.data import Row
from pcir_serving.inference.batcher import Task
from pcir_serving.inference.models import Deployments
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import ModelIdentity, ShadowReport, ShadowSite
from pcir_serving.settings import Settings

logger = logging.getLogger(__name__)

_MAX_PATCHES, _MAX_BYTES = 256, 16 * 2**20
_MAX_PIXELS = 1024 * 1024  # Decoding a larger image would hold up the next live request.
_FLAGGED_BY = {(1, 1): "both", (1, 0): "live", (0, 1): "shadow", (0, 0): "neither"}


class _Sample(NamedTuple):
    row: Row
    size: int
    site_label: str
    revision: str
    is_flagged: bool


class Shadow:
    """Make it, offer it patches and close it on the event loop."""

    def __init__(self, scorer: pcir.Scorer, live: Deployments, settings: Settings) -> None:
        self.scorer = scorer
        self._live = live
        self._revision = scorer.bundle.revision
        self._settings = settings
        self._queue: deque[_Sample] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="shadow", daemon=True)
        self._thread.start()

    def offer(
        self,
        revision: str,
        site_label: str,
        tasks: Sequence[Task],
        results: Sequence[pcir.Result],
    ) -> None:
        """Queue a random share of a request's tissue patches, with `revision`'s verdicts."""
        shed = 0
        for task, result in zip(tasks, results, strict=True):
            if result.status != "ok" or random.random() >= self._settings.shadow_share:
                continue
            row, size = task.row, memoryview(task.row.image).nbytes  # type: ignore[arg-type]
            is_full = len(self._queue) >= _MAX_PATCHES or self._bytes + size > _MAX_BYTES
            if is_full or task.pixels > _MAX_PIXELS:
                shed += 1
                continue
            if isinstance(row.image, np.ndarray):  # A view would keep the request's whole body.
                row = replace(row, image=row.image.copy())
            sample = _Sample(row, size, site_label, revision, bool(result.is_anomaly))
            with self._changed:
                self._queue.append(sample)
                self._bytes += size
                self._changed.notify()
        if shed:
            metrics.SHADOW_SKIPPED.labels(revision, self._revision, "shed").inc(shed)

    def report(self, live: Bundle) -> ShadowReport:
        """Sum all workers' comparisons with this live revision. Reads files, so it blocks."""
        pair = {"revision": live.revision, "shadow_revision": self._revision}
        verdicts: dict[str, Counter[str]] = defaultdict(Counter)
        for labels, count in metrics.totals("pcir_shadow_patches_total", **pair):
            verdicts[labels["site"]][labels["flagged_by"]] += count
        skipped = Counter[str]()
        for labels, count in metrics.totals("pcir_shadow_skipped_total", **pair):
            skipped[labels["reason"]] += count
        return ShadowReport(
            model=live.model,
            revision=live.revision,
            shadow=ModelIdentity(model=self.scorer.bundle.model, revision=self._revision),
            share=self._settings.shadow_share,
            shed=skipped["shed"],
            failed=skipped["failed"],
            sites=[
                ShadowSite(
                    site=site,
                    patches=flagged.total(),
                    agreement=(flagged["both"] + flagged["neither"]) / flagged.total(),
                    flag_rate=(flagged["both"] + flagged["live"]) / flagged.total(),
                    shadow_flag_rate=(flagged["both"] + flagged["shadow"]) / flagged.total(),
                    live_only=flagged["live"],
                    shadow_only=flagged["shadow"],
                    calibrated=site in live.calibration.sites,
                    shadow_calibrated=site in self.scorer.bundle.calibration.sites,
                )
                for site, flagged in sorted(verdicts.items())
                if flagged.total()
            ],
        )

    async def close(self) -> None:
        """Stop, dropping what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        while self._compare_next():
            pass

    def _compare_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            if self._closing:
                return False
            sample = self._queue.popleft()
            self._bytes -= sample.size
        pair = sample.revision, self._revision
        verdict = self._verdict(sample)
        if verdict is None:
            metrics.SHADOW_SKIPPED.labels(*pair, "failed").inc()
        else:
            flagged_by = _FLAGGED_BY[sample.is_flagged, verdict]
            metrics.SHADOW_PATCHES.labels(sample.site_label, *pair, flagged_by).inc()
        return True

    def _verdict(self, sample: _Sample) -> bool | None:
        try:
            self._live.current.batcher.idle.wait()
            prepared = self.scorer.prepare(sample.row, max_side=self._settings.max_side)
            self._live.current.batcher.idle.wait()
            return self.scorer.assess([prepared])[0].result.is_anomaly
        except Exception:
            logger.exception("The shadow failed on a patch.")
            return None
