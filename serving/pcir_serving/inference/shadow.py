"""The shadow: a candidate model that scores a sample of live patches, and changes no answer.

It works on one thread, and only while no live patch is in flight. What does not fit its small
queue meanwhile is shed. Its tallies are Prometheus counters, so they add up across workers.
"""

import asyncio
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

import pcir
from pcir.bundle import Bundle
from pcir.data import Row
from pcir_serving.inference.batcher import Task
from pcir_serving.inference.deployments import Deployments
from pcir_serving.monitoring import metrics
from pcir_serving.settings import Settings

logger = logging.getLogger(__name__)

_MAX_PATCHES, _MAX_SIZE = 256, 16 * 2**20
_MAX_PIXELS = 1024 * 1024  # Decoding a larger image would hold up the next live request.
_FLAGGED_BY = {(1, 1): "both", (1, 0): "live", (0, 1): "shadow", (0, 0): "neither"}


class Shadow:
    """Make it, offer it patches and close it on the event loop."""

    def __init__(self, scorer: pcir.Scorer, live: Deployments, settings: Settings) -> None:
        self.scorer, self._live, self._settings = scorer, live, settings
        self._revision = scorer.bundle.revision
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shadow")
        self._queued: dict[asyncio.Future[None], int] = {}  # The bytes of each patch.

    def offer(
        self, revision: str, site_label: str, tasks: Sequence[Task], results: Sequence[pcir.Result]
    ) -> None:
        """Queue a random share of a request's tissue patches, with `revision`'s verdicts."""
        if revision == self._revision:
            return
        for task, result in zip(tasks, results, strict=True):
            if result.status != "ok" or random.random() >= self._settings.shadow_share:
                continue
            row, size = task.row, memoryview(task.row.image).nbytes  # type: ignore[arg-type]
            is_full = len(self._queued) >= _MAX_PATCHES
            if is_full or task.pixels > _MAX_PIXELS or sum(self._queued.values(), size) > _MAX_SIZE:
                metrics.SHADOW_SKIPPED.labels(revision, self._revision, "shed").inc()
                continue
            if isinstance(row.image, np.ndarray):  # A view would keep the request's whole body.
                row = replace(row, image=row.image.copy())
            work = self._thread.submit(self._compare, row, site_label, revision, result)
            self._queued[queued := asyncio.wrap_future(work)] = size
            queued.add_done_callback(self._queued.pop)

    def report(self, live: Bundle) -> dict[str, Any]:
        """Sum all workers' comparisons with this live revision. Reads files, so it blocks."""
        pair = {"revision": live.revision, "shadow_revision": self._revision}.items()
        verdicts: dict[str, Counter[str]] = defaultdict(Counter)
        skipped = {"shed": 0, "failed": 0}
        for name, labels, count, *_ in (it for each in metrics.collected() for it in each.samples):
            if name == "pcir_shadow_patches_total" and pair <= labels.items():
                verdicts[labels["site"]][labels["flagged_by"]] += int(count)
            elif name == "pcir_shadow_skipped_total" and pair <= labels.items():
                skipped[labels["reason"]] += int(count)
        sites = [
            {
                "site": site,
                "patches": flagged.total(),
                "agreement": (flagged["both"] + flagged["neither"]) / flagged.total(),
                "flag_rate": (flagged["both"] + flagged["live"]) / flagged.total(),
                "shadow_flag_rate": (flagged["both"] + flagged["shadow"]) / flagged.total(),
                "live_only": flagged["live"],
                "shadow_only": flagged["shadow"],
                "calibrated": site in live.calibration.sites,
                "shadow_calibrated": site in self.scorer.bundle.calibration.sites,
            }
            for site, flagged in sorted(verdicts.items())
            if flagged.total()
        ]
        return {"share": self._settings.shadow_share, **skipped, "sites": sites}

    async def close(self) -> None:
        """Stop, dropping what is queued."""
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)

    def _compare(self, row: Row, site_label: str, revision: str, live: pcir.Result) -> None:
        verdict = None
        try:
            self._live.current.batcher.idle.wait()
            prepared = self.scorer.prepare(row, max_side=self._settings.max_side)
            self._live.current.batcher.idle.wait()
            verdict = self.scorer.assess([prepared])[0].result.is_anomaly
        except Exception:
            logger.exception("The shadow failed on a patch.")
        if verdict is None:
            metrics.SHADOW_SKIPPED.labels(revision, self._revision, "failed").inc()
        else:
            flagged_by = _FLAGGED_BY[bool(live.is_anomaly), verdict]
            metrics.SHADOW_PATCHES.labels(site_label, revision, self._revision, flagged_by).inc()
