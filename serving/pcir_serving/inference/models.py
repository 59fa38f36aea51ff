"""A loaded model with its queue and its drift, and the change from one to the next."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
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


@dataclass(frozen=True, eq=False)
class Deployment:
    """All that depends on the bundle. A request takes one and keeps to it."""

    scorer: pcir.Scorer
    batcher: Batcher
    drift: DriftTracker

    @cached_property
    def revision(self) -> str:
        """The bundle's revision, at the false-positive rate in force."""
        return self.scorer.bundle.revision


class Deployments:
    """Holds the deployment that new requests get, and earlier ones while they are in use."""

    def __init__(self, scorer: pcir.Scorer, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._users: Counter[Deployment] = Counter()
        self._retiring: set[asyncio.Task[None]] = set()
        self.current = self._deploy(scorer)

    @contextmanager
    def use(self) -> Iterator[Deployment]:
        """Give the current deployment, which stays open until the block ends."""
        deployment = self.current
        self._users[deployment] += 1
        try:
            yield deployment
        finally:
            self._users[deployment] -= 1

    def switch(self, scorer: pcir.Scorer) -> None:
        """Send new requests to another model, and retire the old one in the background."""
        old, self.current = self.current, self._deploy(scorer)
        task = asyncio.create_task(self._retire(old))
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
        logger.info("Now serving %s.", title(scorer))

    async def close(self) -> None:
        """Finish all work in flight, and stop."""
        await asyncio.gather(self._retire(self.current), *self._retiring)

    def _deploy(self, scorer: pcir.Scorer) -> Deployment:
        settings = self._settings
        windows = Windows(
            self._store,
            scorer.monitor,
            settings.max_sites,
            revision=scorer.bundle.revision,
            promised_rate=scorer.false_alarm_rate,
            slide_key=settings.slide_key,
            keep_ids=settings.keep_slide_ids,
        )
        return Deployment(scorer, Batcher(scorer, settings.max_side), DriftTracker(windows))

    async def _retire(self, deployment: Deployment) -> None:
        """What is queued is scored, and then what is buffered is stored."""
        while self._users[deployment]:
            await asyncio.sleep(0.05)
        del self._users[deployment]
        await deployment.batcher.close()
        await deployment.drift.close()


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


def title(scorer: pcir.Scorer) -> str:
    """Name a loaded model for the log."""
    bundle = scorer.bundle
    return (
        f"{bundle.metadata.detector} {bundle.model:.12} (revision {bundle.revision}) "
        f"on {scorer.runtime.name}"
    )
