"""The loaded model with its queue and its drift, and the change to another without a pause.

The worker that is asked loads the new bundle first. If that works it publishes the change, and the
others follow. The state's database has no part in this, so a reload works while that is down.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import pcir
from pcir.bundle import Bundle, lost_sites, open_bundle
from pcir.data import Row
from pcir.storage import Busy, write_file
from pcir_serving import errors
from pcir_serving.inference.batcher import Batcher
from pcir_serving.inference.revisions import InService, Revisions
from pcir_serving.monitoring.drift import DriftTracker
from pcir_serving.scratch import is_running
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store
from pcir_serving.state.windows import Windows

logger = logging.getLogger(__name__)

_POLL_SECONDS, _RETRY_SECONDS, _PATIENCE_SECONDS = 0.2, 5, 600


class Deployment:
    """All that depends on the bundle. A request takes one and keeps to it."""

    def __init__(self, scorer: pcir.Scorer, store: Store, settings: Settings) -> None:
        self.scorer, self.revision, self.users = scorer, scorer.bundle.revision, 0
        self.batcher = Batcher(scorer, settings.max_side)
        self.drift = DriftTracker(Windows(store, scorer, settings))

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
    """One worker's model in service, and its part in changing that. For the event loop only."""

    def __init__(self, settings: Settings, scratch: Path, store: Store) -> None:
        self._settings, self._scratch, self._store = settings, scratch, store
        self._revisions, self._changing = Revisions(settings, scratch), asyncio.Lock()
        self._closing: list[asyncio.Task[None]] = []
        self._report("")  # From here on, a change waits for this worker.
        self.in_service = self._revisions.start()
        folder = self.in_service.live.folder
        self.current = Deployment(load_scorer(settings, folder), store, settings)
        self._report(folder.name)
        self._following = asyncio.create_task(self._follow())

    @contextmanager
    def use(self) -> Iterator[Deployment]:
        """Give the current deployment, which stays open until the block ends."""
        deployment = self.current
        deployment.users += 1
        try:
            yield deployment
        finally:
            deployment.users -= 1

    async def change(self, name: str, *, force: bool, keep_sites: bool) -> None:
        """Have every worker serve the bundle that a path or tag names."""
        is_reload = name == self._settings.bundle
        if not (is_reload or force or self._settings.job_files):
            raise errors.Conflict(
                "Replicas follow a change through the --job-folder that they share, and this "
                "server has none. With force, it changes alone."
            )
        try:
            async with self._changing:
                with self._revisions.lock(wait=False):
                    bundle = await asyncio.to_thread(open_bundle, name)
                    if refusal := self.refusal(bundle, force=force, keep_sites=keep_sites):
                        raise refusal
                    self._take(*await asyncio.to_thread(self._publish, bundle, is_reload))
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while any(
                    is_running(int(file.stem))
                    and file.read_text() != self.in_service.live.folder.name
                    for file in self._scratch.glob("*.serving")
                ):
                    await asyncio.sleep(_POLL_SECONDS / 4)
        except pcir.BundleError as error:
            raise errors.BadBundle(f"{error} The old model goes on serving.") from None
        except Busy:
            raise errors.Conflict("Another change of model is under way. Wait for it.") from None
        except TimeoutError:
            raise errors.Conflict("A worker still has the old model. See the log.") from None
        except OSError as error:
            raise errors.NoRoom(f"No copy of the bundle can be kept: {error.strerror}.") from None

    def refusal(
        self, bundle: Bundle, *, force: bool = False, keep_sites: bool = False
    ) -> errors.Problem | None:
        """Say all that speaks against putting a bundle in service, if anything does."""
        live = self.current.scorer.bundle
        lost = lost_sites(live, bundle.calibration.sites) if keep_sites or not force else []
        reasons = [loss_of(lost)] if lost else []
        if (check := bundle.metadata.check).at_chance and not force:
            reasons.append(f"It is no better than chance, with an AUROC of {check.auroc:.2f}.")
        text = " ".join([f"Revision {bundle.revision} is refused unless forced.", *reasons])
        kind = errors.CalibrationLost if lost else errors.NoBetterThanChance
        return kind(text) if reasons else None

    async def close(self) -> None:
        """Finish all work in flight, and stop."""
        self._following.cancel()
        await asyncio.gather(self.current.close(), *self._closing)

    async def _follow(self) -> None:
        """Take each model that another worker, or another replica, puts in service."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                async with self._changing:
                    wanted = await asyncio.to_thread(self._revisions.read)
                    if wanted and wanted != self.in_service:
                        loading = asyncio.to_thread(load_scorer, self._settings, wanted.live.folder)
                        self._take(wanted, await loading)
            except Exception:
                logger.exception("The model that was put in service failed to load here.")
                await asyncio.sleep(_RETRY_SECONDS)

    def _publish(self, bundle: Bundle, is_reload: bool) -> tuple[InService, pcir.Scorer]:
        old, copy = self._revisions.read() or self.in_service, self._revisions.copy(bundle)
        left = set() if is_reload else {*old.left, old.live.revision} - {copy.revision}
        try:
            scorer = load_scorer(self._settings, copy.folder)
            return self._revisions.publish(old, copy, left, old.shadow), scorer
        except pcir.PcirError as error:
            raise pcir.BundleError(str(error).replace(str(copy.folder), str(bundle.path))) from None
        finally:
            self._revisions.discard({copy.folder})

    def _take(self, in_service: InService, scorer: pcir.Scorer) -> None:
        """Send new requests to another model, and close the old one in the background."""
        old, self.current = self.current, Deployment(scorer, self._store, self._settings)
        self._closing.append(asyncio.create_task(old.close()))
        logger.info("Now serving %s.", self.current)
        self.in_service = in_service
        self._report(in_service.live.folder.name)

    def _report(self, copy: str) -> None:
        with suppress(OSError):  # A full disk must not stop a worker.
            write_file(self._scratch / f"{os.getpid()}.serving", copy.encode(), durable=False)


def loss_of(sites: list[str]) -> str:
    """Say what follows for the sites whose calibration a bundle lacks."""
    return (
        f"It lacks the calibration of {', '.join(map(repr, sites))}, so the false-positive rate is "
        "not assured there. `pcir calibrate` adds a site."
    )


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
