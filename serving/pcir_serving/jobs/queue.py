"""A worker's part in the jobs: it takes one at a time from the store, and keeps its lease."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event

from pcir.errors import PcirError
from pcir_serving.errors import Forbidden, StateUnavailable
from pcir_serving.inference.deployments import Deployment, Deployments
from pcir_serving.jobs.files import JobFiles, sweep
from pcir_serving.jobs.run import Attempt
from pcir_serving.jobs.schemas import Job, JobRequest
from pcir_serving.jobs.slides import list_missing, open_slides, remove_slides
from pcir_serving.jobs.table import JobTable, Lease, Outcome, Progress
from pcir_serving.monitoring.audit import AuditLog
from pcir_serving.settings import Settings
from pcir_serving.state.store import StateStoreError, Store
from pcir_serving.state.worklist import WorklistTable

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_RENEW_SECONDS = 0.5  # Also how soon progress shows, and a cancellation is noticed.
_CLEAN_SECONDS = 10.0


class JobQueue:
    """Queues jobs and runs them. It is for the event loop only."""

    def __init__(self, store: Store, live: Deployments, settings: Settings, audit: AuditLog):
        self._store, self._deployments, self._settings, self._audit = store, live, settings, audit
        self.uploads = 0  # How many are arriving now.
        self.table, self.worklist = JobTable(store, settings), WorklistTable(store)
        # These are few, so that panning over a slide cannot take every core.
        self.viewer_threads = ThreadPoolExecutor(2, thread_name_prefix="viewer")
        self._job_thread = ThreadPoolExecutor(1, thread_name_prefix="job")
        self._wake_worker, self._wake_cleaner = asyncio.Event(), asyncio.Event()
        self._closing = False
        loops = [
            (self._run_queued, self._wake_worker, _POLL_SECONDS),
            (self._clean, self._wake_cleaner, _CLEAN_SECONDS),
        ]
        loops = loops if self._settings.job_files else []
        self._tasks = [asyncio.create_task(self._repeat(*a)) for a in loops]

    def folder(self) -> Path:
        """Return the folder of all jobs' files."""
        if self._settings.job_files is None:
            raise Forbidden(
                "This server takes no jobs: with its state in PostgreSQL, it needs a "
                "--job-folder that all replicas share."
            )
        return self._settings.job_files

    def files(self, job: str) -> JobFiles:
        """Return a job's files."""
        return JobFiles(self.folder(), job)

    async def add(self, job: str, owner: str, request: JobRequest) -> Job:
        """Queue a job whose files are in place. If this raises, no job appears later."""
        withdrawn, bundle = Event(), self._deployments.current.scorer.bundle
        try:
            added = await self._store.ask(self.table.add, job, owner, request, bundle, withdrawn)
        except BaseException:
            withdrawn.set()
            raise
        self._wake_worker.set()
        return added

    async def cancel(self, job: str, *, purge: bool) -> Job | None:
        """Cancel a job that has not ended. `purge` also deletes any job's record and results."""
        files = self.files(job)
        if ended := await self._store.ask(partial(self.table.cancel, job, purge=purge)):
            await asyncio.to_thread(files.discard if purge else lambda: files.tidy(ended))
            self._wake_cleaner.set()
        return ended

    async def close(self) -> None:
        """Stop. A running job is given back, with its work so far."""
        self._closing = True
        self._wake_worker.set()
        self._wake_cleaner.set()
        await asyncio.gather(*self._tasks)
        self.viewer_threads.shutdown(wait=False, cancel_futures=True)
        self._job_thread.shutdown()

    async def _repeat(
        self, step: Callable[[], Awaitable[None]], wake: asyncio.Event, seconds: float
    ) -> None:
        while not self._closing:
            wake.clear()
            try:
                await step()
            except (StateUnavailable, StateStoreError):
                pass
            except Exception:
                logger.exception("The queue of jobs failed, and is tried again.")
            with suppress(TimeoutError):
                await asyncio.wait_for(wake.wait(), seconds)

    async def _run_queued(self) -> None:
        while not self._closing:
            with self._deployments.use() as deployment:
                lease = await self._store.ask(self.table.claim, deployment.scorer.bundle)
                if lease is None:
                    return
                logger.info("Job %s is running.", lease.job.id)
                progress, outcome = await self._run(lease, deployment)
            await self._settle(lease, progress, outcome)

    async def _run(self, lease: Lease, deployment: Deployment) -> tuple[Progress, Outcome]:
        """Run a job until it ends, or is cancelled, or the server stops or reloads."""
        files = self.files(lease.job.id)
        attempt = Attempt(lease, files, deployment, self._settings, self._audit, self.worklist)
        running = asyncio.wrap_future(self._job_thread.submit(attempt.run))
        while not (await asyncio.wait([running], timeout=_RENEW_SECONDS))[0]:
            if self._closing or deployment is not self._deployments.current:
                attempt.stop.set()
            with suppress(StateUnavailable):  # The work goes on, and keeps its place.
                if not await self._store.ask(self.table.renew, lease, attempt.progress):
                    attempt.stop.set()
        return attempt.progress, running.result()

    async def _settle(self, lease: Lease, progress: Progress, outcome: Outcome) -> None:
        while True:
            try:
                await self._store.ask(self.table.renew, lease, progress)
                await self._store.ask(self.table.settle, lease, outcome)
                break
            except StateUnavailable:
                if self._closing:
                    raise
                await asyncio.sleep(_POLL_SECONDS)
        job = await self._store.ask(self.table.find, lease.job.id)
        logger.info("Job %s is %s.", lease.job.id, job.state if job else "gone from the store")
        await asyncio.to_thread(self.files(lease.job.id).tidy, job)
        self._wake_cleaner.set()

    def _keep_worklist(self) -> None:
        for job in self.table.unlisted():
            try:
                list_missing(self.worklist, job, self.files(job.id))
                self.table.mark_listed(job.id)
            except (OSError, PcirError) as error:  # The job is kept, and is tried again.
                logger.warning("Job %s is not in the worklist: %s.", job.id, type(error).__name__)
        days = self._settings.keep_reviewed_days
        while days and (expired := self.worklist.expired(days)):
            remove_slides(self.worklist, self.folder(), expired)
            self._audit.append("expire", None, rows=expired)

    async def _clean(self) -> None:
        await asyncio.to_thread(open_slides.cache_clear)  # An open file keeps its room on the disk.
        await asyncio.to_thread(self._keep_worklist)
        for job in await self._store.ask(self.table.prune):
            await asyncio.to_thread(self.files(job).discard)
        jobs = await self._store.ask(partial(self.table.oldest_first, brief=True))
        await asyncio.to_thread(sweep, self.folder(), {job.id: job for job in jobs})
