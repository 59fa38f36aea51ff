"""What one worker process holds while it serves."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from pcir_serving.access import Access, Caller
from pcir_serving.inference.admission import Capacity
from pcir_serving.inference.models import Deployments, load_scorer, title
from pcir_serving.inference.reload import Reloader
from pcir_serving.inference.shadow import Shadow
from pcir_serving.jobs.queue import JobQueue
from pcir_serving.monitoring import metrics
from pcir_serving.monitoring.audit import AuditLog
from pcir_serving.scratch import scratch_folder
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store, with_own_state

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Worker:
    """The models, queues and stores that a worker's routes use."""

    settings: Settings
    access: Access
    capacity: Capacity
    site_labels: metrics.SiteLabels
    audit: AuditLog
    store: Store
    deployments: Deployments
    reloader: Reloader
    shadow: Shadow | None
    jobs: JobQueue


@asynccontextmanager
async def open_worker(settings: Settings) -> AsyncIterator[Worker]:
    """Load the model and start all that serves it. Leaving finishes the work in flight."""
    access = Access(settings)
    settings = with_own_state(settings, has_keys=bool(access.keys))
    audit = AuditLog(settings.audit_log)
    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(Store(settings.state, has_keys=bool(access.keys))))
        reloader = Reloader(settings, stack.enter_context(scratch_folder(settings)), store)
        deployments, shadow = reloader.deployments, None
        stack.push_async_callback(deployments.close)
        if copy := reloader.in_service.shadow:
            candidate = load_scorer(settings, copy.folder, threads=1)
            shadow = Shadow(candidate, deployments, settings)
            stack.push_async_callback(shadow.close)
        jobs = JobQueue(store, deployments, settings, audit)
        stack.push_async_callback(jobs.close)
        stack.callback(asyncio.create_task(reloader.follow()).cancel)
        stack.enter_context(metrics.WORKERS.track_inprogress())
        logger.info("Worker %d is ready: %s.", os.getpid(), title(deployments.current.scorer))
        yield Worker(
            settings=settings,
            access=access,
            capacity=Capacity(settings, deployments.current.scorer.runtime.name),
            site_labels=metrics.SiteLabels(settings.max_sites),
            audit=audit,
            store=store,
            deployments=deployments,
            reloader=reloader,
            shadow=shadow,
            jobs=jobs,
        )


def worker_of(request: HTTPConnection) -> Worker:
    """Give the worker that is answering a request."""
    worker: Worker = request.scope["pcir.worker"]
    return worker


def caller_of(request: HTTPConnection) -> Caller:
    """Give the key that a request carried. A public route has none."""
    caller: Caller = request.scope["pcir.caller"]
    return caller
