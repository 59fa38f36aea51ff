"""A loaded model with its queue and its drift, and the change from one to the next."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import pcir
from pcir.data import Row
from pcir_serving.inference.batcher import Batcher
from pcir_serving.monitoring.drift import DriftTracker
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store
from pcir_serving.state.windows import Windows

logger = logging.getLogger(__name__)


class Deployment:
    """All that depends on the bundle. A request takes one and keeps to it."""

    def __init__(self, scorer: pcir.Scorer, store: Store, settings: Settings) -> None:
        self.scorer, self.revision, self.users = scorer, scorer.bundle.revision, 0
        windows = Windows(
            store,
            scorer.monitor,
            settings.max_sites,
            revision=self.revision,
            promised_rate=scorer.false_alarm_rate,
            slide_key=settings.slide_key,
            keep_ids=settings.keep_slide_ids,
        )
        self.batcher, self.drift = Batcher(scorer, settings.max_side), DriftTracker(windows)

    def __str__(self) -> str:
        """Name the model for the log."""
        model = f"{self.scorer.bundle.metadata.detector} {self.scorer.bundle.model:.12}"
        return f"{model} (revision {self.revision}) on {self.scorer.runtime.name}"

    async def close(self) -> None:
        """Wait until nobody uses it, score what is queued, and then store what is buffered."""
        while self.users:
            await asyncio.sleep(0.05)
        await self.batcher.close()
        await self.drift.close()


class Deployments:
    """Holds the deployment that new requests get, and earlier ones while they are in use."""

    def __init__(self, scorer: pcir.Scorer, store: Store, settings: Settings) -> None:
        self._deploy = partial(Deployment, store=store, settings=settings)
        self._closing: list[asyncio.Task[None]] = []
        self.current = self._deploy(scorer)

    @contextmanager
    def use(self) -> Iterator[Deployment]:
        """Give the current deployment, which stays open until the block ends."""
        deployment = self.current
        deployment.users += 1
        try:
            yield deployment
        finally:
            deployment.users -= 1

    def switch(self, scorer: pcir.Scorer) -> None:
        """Send new requests to another model, and close the old one in the background."""
        old, self.current = self.current, self._deploy(scorer)
        self._closing.append(asyncio.create_task(old.close()))
        logger.info("Now serving %s.", self.current)

    async def close(self) -> None:
        """Finish all work in flight, and stop."""
        await asyncio.gather(self.current.close(), *self._closing)


def load_scorer(settings: Settings, bundle: Path | str, threads: int | None = None) -> pcir.Scorer:
    """Load a bundle and warm it up, as a runtime's first calls are slow, and may fail."""
    scorer = pcir.load(
        bundle,
        runtime=settings.runtime,
        false_alarm_rate=settings.false_alarm_rate,
        threads=threads or settings.thread_count,
        force=True,  # The start and each change have their own refusal, and a shadow needs none.
    )
    side = scorer.bundle.metadata.input_size
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    patch = scorer.prepare(Row("warm-up", noise))
    for size in (scorer.runtime.max_batch, 1):
        result = scorer.assess([patch] * size)[0].result
        if result.status == "rejected":
            raise pcir.BundleError(f"{bundle} fails on a test patch: {result.message}.")
    return scorer
