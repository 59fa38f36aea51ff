"""What one worker process holds while it serves."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass

from starlette.requests import Request

from pcir_serving.api.auth import Access
from pcir_serving.inference import reload
from pcir_serving.inference.admission import Capacity
from pcir_serving.inference.models import Deployments
from pcir_serving.jobs.queue import JobQueue
from pcir_serving.monitoring import metrics
from pcir_serving.monitoring.audit import AuditLog
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store


@dataclass(frozen=True)
class Worker:
    settings: Settings
    access: Access
    capacity: Capacity
    patches: metrics.PatchCounter
    audit: AuditLog | None
    deployments: Deployments
    jobs: JobQueue


@asynccontextmanager
async def open_worker(settings: Settings) -> AsyncIterator[Worker]:
    # Or a lane that has finished a batch leaves its core idle for 5 ms, waiting for the GIL.
    sys.setswitchinterval(0.0005)
    access = Access(settings)
    audit = AuditLog(settings.audit_log) if settings.audit_log else None
    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(Store(settings.state)))
        order, scorer = reload.register(settings)
        deployments = Deployments(scorer, store, settings)
        del scorer  # Or this frame would keep the first model in memory after a reload.
        stack.push_async_callback(deployments.close)
        jobs = JobQueue(store, deployments, settings, audit)
        stack.push_async_callback(jobs.close)
        orders = reload.follow_orders(order, settings, deployments.switch)
        stack.callback(asyncio.create_task(orders).cancel)
        stack.enter_context(metrics.WORKERS.track_inprogress())
        patches = metrics.PatchCounter(settings.max_sites)
        yield Worker(settings, access, Capacity(settings), patches, audit, deployments, jobs)


def worker_of(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker
