"""What one worker process holds while it serves."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass

import numpy as np

import pcir
from pcir.data import Row
from pcir_serving import metrics
from pcir_serving.admission import Capacity
from pcir_serving.batching import Batcher
from pcir_serving.drift import DriftTracker
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store
from pcir_serving.state.windows import Windows


@dataclass(frozen=True)
class Deployment:
    """All that depends on the bundle. A request takes one and keeps to it."""

    scorer: pcir.Scorer
    batcher: Batcher
    drift: DriftTracker


@dataclass
class Worker:
    settings: Settings
    store: Store
    capacity: Capacity
    patches: metrics.PatchCounter
    deployment: Deployment


@asynccontextmanager
async def open_worker(settings: Settings) -> AsyncIterator[Worker]:
    with closing(Store(settings.state)) as store:
        async with deploy(load_scorer(settings), store, settings) as deployment:
            patches = metrics.PatchCounter(settings.max_sites)
            with metrics.WORKERS.track_inprogress():
                yield Worker(settings, store, Capacity(settings), patches, deployment)


@asynccontextmanager
async def deploy(
    scorer: pcir.Scorer, store: Store, settings: Settings
) -> AsyncIterator[Deployment]:
    """On leaving, what is queued is scored, and then what is buffered is stored."""
    async with AsyncExitStack() as stack:
        drift = DriftTracker(Windows(store, scorer.monitor, settings.max_sites))
        stack.push_async_callback(drift.close)
        batcher = Batcher(scorer, settings.max_side)
        stack.push_async_callback(batcher.close)
        yield Deployment(scorer, batcher, drift)


def load_scorer(settings: Settings) -> pcir.Scorer:
    """Warmed up, as a runtime's first calls are slow, and may be where it fails."""
    scorer = pcir.load(
        settings.bundle,
        runtime=settings.runtime,
        false_alarm_rate=settings.false_alarm_rate,
        threads=settings.threads or _share_of_cores(settings.workers),
    )
    side = scorer.bundle.metadata.input_size
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    patch = scorer.prepare(Row("warm-up", noise))
    for size in (scorer.runtime.max_batch, 1):
        result = scorer.assess([patch] * size)[0].result
        if result.status == "rejected":
            raise pcir.BundleError(f"{settings.bundle} fails on a test patch: {result.message}.")
    return scorer


def _share_of_cores(workers: int) -> int | None:
    if workers == 1:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // workers)
