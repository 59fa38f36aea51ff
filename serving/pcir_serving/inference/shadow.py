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

import numpy as np
from pydantic import BaseModel, Field

import pcir
from pcir.bundle import Bundle
from pcir.bundle.check import Check
from pcir.data import Row
from pcir_serving.inference.batcher import Task
from pcir_serving.inference.models import Deployments
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import ModelIdentity
from pcir_serving.settings import Settings

logger = logging.getLogger(__name__)

_MAX_PATCHES, _MAX_BYTES = 256, 16 * 2**20
_MAX_PIXELS = 1024 * 1024  # Decoding a larger image would hold up the next live request.
_FLAGGED_BY = {(1, 1): "both", (1, 0): "live", (0, 1): "shadow", (0, 0): "neither"}


class ShadowSite(BaseModel):
    """How the two models' verdicts compare on one site's sampled tissue patches."""

    site: str
    patches: int
    agreement: float = Field(description="The share with the same verdict from both.")
    flag_rate: float = Field(description="The share that the live model flagged.")
    shadow_flag_rate: float
    live_only: int = Field(description="Patches that only the live model flagged.")
    shadow_only: int
    calibrated: bool
    shadow_calibrated: bool


class ShadowReport(ModelIdentity):
    """The live model beside its shadow."""

    shadow: ModelIdentity
    check: Check = Field(description="The shadow's own validation.")
    is_live: bool = Field(description="Whether the shadow has been put in service.")
    lost_sites: list[str] = Field(default=[], description="Sites that a switch would uncalibrate.")
    refusal: str | None = Field(default=None, description="Why a switch needs `force`.")
    share: float = Field(description="The share of tissue patches that is sampled.")
    shed: int = Field(description="Sampled patches that were dropped, since live work came first.")
    failed: int = Field(description="Sampled patches that the shadow could not score.")
    sites: list[ShadowSite]


class Shadow:
    """Make it, offer it patches and close it on the event loop."""

    def __init__(self, scorer: pcir.Scorer, live: Deployments, settings: Settings) -> None:
        self.scorer = scorer
        self._live = live
        self._revision = scorer.bundle.revision
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shadow")
        self._queued: dict[asyncio.Future[None], int] = {}  # The bytes of each patch.
        self._bytes = 0

    def offer(
        self,
        revision: str,
        site_label: str,
        tasks: Sequence[Task],
        results: Sequence[pcir.Result],
    ) -> None:
        """Queue a random share of a request's tissue patches, with `revision`'s verdicts."""
        if revision == self._revision:
            return
        for task, result in zip(tasks, results, strict=True):
            if result.status != "ok" or random.random() >= self._settings.shadow_share:
                continue
            row, size = task.row, memoryview(task.row.image).nbytes  # type: ignore[arg-type]
            is_full = len(self._queued) >= _MAX_PATCHES or self._bytes + size > _MAX_BYTES
            if is_full or task.pixels > _MAX_PIXELS:
                metrics.SHADOW_SKIPPED.labels(revision, self._revision, "shed").inc()
                continue
            if isinstance(row.image, np.ndarray):  # A view would keep the request's whole body.
                row = replace(row, image=row.image.copy())
            work = self._thread.submit(self._compare, row, site_label, revision, result)
            self._queued[queued := asyncio.wrap_future(work)] = size
            self._bytes += size
            queued.add_done_callback(self._release)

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
            check=self.scorer.bundle.metadata.check,
            is_live=live.revision == self._revision,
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
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)

    def _release(self, queued: asyncio.Future[None]) -> None:
        self._bytes -= self._queued.pop(queued)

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
