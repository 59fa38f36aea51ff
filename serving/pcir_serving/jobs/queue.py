"""A worker's part in the jobs: it takes one at a time from the store, and keeps its lease."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

from pcir.batch import BatchSummary
from pcir.errors import PcirError
from pcir_serving.errors import Forbidden, StateUnavailable
from pcir_serving.inference.models import Deployments
from pcir_serving.jobs.files import JobFiles, sweep
from pcir_serving.jobs.run import Attempt
from pcir_serving.monitoring.audit import AuditLog
from pcir_serving.settings import Settings
from pcir_serving.state.jobs import JobTable, Lease
from pcir_serving.state.store import Store

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 1.0
_RENEW_SECONDS = 0.5  # Also how soon progress shows, and a cancellation is noticed.
_SWEEP_SECONDS = 30.0
_PATIENCE_SECONDS = 6.0


class JobQueue:
    """For the event loop only. `uploads` counts the archives that are arriving."""

    def __init__(
        self, store: Store, deployments: Deployments, settings: Settings, audit: AuditLog | None
    ) -> None:
        self.table = JobTable(store, settings)
        self.uploads = 0
        self._deployments = deployments
        self._settings = settings
        self._audit = audit
        # Threads of their own, so that a store that hangs takes none from scoring.
        self._store_threads = ThreadPoolExecutor(2, thread_name_prefix="job-store")
        self._job_thread = ThreadPoolExecutor(1, thread_name_prefix="job")
        self._wake = asyncio.Event()
        self._closing = False
        self._swept_at = -math.inf
        self._task = asyncio.create_task(self._keep_working()) if settings.job_files else None

    async def ask(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call one of `table`'s methods."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await asyncio.wrap_future(self._store_threads.submit(work, *args, **kwargs))
        except (PcirError, TimeoutError) as error:
            cause = str(error) or f"no answer in {_PATIENCE_SECONDS:g} s"
            raise StateUnavailable(f"The state store cannot be used ({cause}).") from None

    def files(self, job: str) -> JobFiles:
        return JobFiles(self._folder(), job)

    def wake(self) -> None:
        self._wake.set()

    async def close(self) -> None:
        """A job in hand is given back, with its work so far."""
        self._closing = True
        self.wake()
        if self._task:
            await self._task
        self._store_threads.shutdown(wait=False, cancel_futures=True)
        self._job_thread.shutdown()

    def _folder(self) -> Path:
        if self._settings.job_files is None:
            raise Forbidden(
                "This server takes no jobs: with its state in PostgreSQL, it needs a "
                "--job-folder that all replicas share."
            )
        return self._settings.job_files

    async def _keep_working(self) -> None:
        while not self._closing:
            self._wake.clear()
            try:
                await self._sweep_if_due()
                model = self._deployments.current.scorer.bundle.model
                if lease := await self.ask(self.table.claim, model):
                    await self._work_on(lease, model)
                    continue
            except StateUnavailable:
                pass
            except Exception:
                logger.exception("The queue of jobs failed, and is tried again.")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _POLL_SECONDS)

    async def _work_on(self, lease: Lease, model: str) -> None:
        outcome = None
        with self._deployments.use() as deployment:
            if deployment.scorer.bundle.model == model:  # Or a reload came during the claim.
                logger.info("Job %s is running.", lease.job)
                run = Attempt(lease, self.files(lease.job), deployment, self._settings, self._audit)
                running = asyncio.wrap_future(self._job_thread.submit(run.outcome))
                while (await asyncio.wait([running], timeout=_RENEW_SECONDS))[1]:
                    if self._closing or deployment is not self._deployments.current:
                        run.stop.set()
                    with suppress(StateUnavailable):  # The work goes on, and keeps its place.
                        if not await self.ask(self.table.renew, lease, run.done, run.total):
                            run.stop.set()
                outcome = running.result()
        await self._settle(lease, outcome)

    async def _settle(self, lease: Lease, outcome: BatchSummary | str | None) -> None:
        while True:
            try:
                await self.ask(self.table.settle, lease, outcome)
                break
            except StateUnavailable:
                if self._closing:
                    raise
                await asyncio.sleep(_POLL_SECONDS)
        job = await self.ask(self.table.find, lease.job)
        logger.info("Job %s is %s.", lease.job, job.state if job else "purged")
        await asyncio.to_thread(self.files(lease.job).tidy, job.state if job else None)

    async def _sweep_if_due(self) -> None:
        if time.monotonic() - self._swept_at > _SWEEP_SECONDS:
            states = await self.ask(self.table.states)
            await asyncio.wrap_future(self._job_thread.submit(sweep, self._folder(), states))
            self._swept_at = time.monotonic()
