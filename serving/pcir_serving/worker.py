"""What one worker process holds while it serves, and how it is set up for that."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import sys
from contextlib import AsyncExitStack, closing
from typing import cast

from starlette.requests import HTTPConnection

from pcir_serving.access import Access, Caller
from pcir_serving.inference.admission import Capacity
from pcir_serving.inference.deployments import Deployments, load_scorer
from pcir_serving.inference.shadow import Shadow
from pcir_serving.jobs.queue import JobQueue
from pcir_serving.monitoring import metrics
from pcir_serving.monitoring.audit import AuditLog
from pcir_serving.monitoring.logs import log_to_stderr
from pcir_serving.scratch import scratch_folder
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store, with_own_state

logger = logging.getLogger(__name__)


class Worker:
    """The models, queues and stores that routes use. Closing `stack` finishes their work."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.access, self.audit = Access(settings), AuditLog(settings.audit_log)
        self.settings = settings = with_own_state(settings)
        self.store = stack.enter_context(closing(Store(settings.state, has_keys=settings.has_keys)))
        scratch = stack.enter_context(scratch_folder())
        self.deployments = live = Deployments(settings, scratch, self.store)
        stack.push_async_callback(live.close)
        self.shadow: Shadow | None = None
        if settings.shadow and (copy := live.in_service.shadow):
            self.shadow = Shadow(load_scorer(settings, copy.folder, threads=1), live, settings)
            stack.push_async_callback(self.shadow.close)
        self.jobs = JobQueue(self.store, live, settings, self.audit)
        stack.push_async_callback(self.jobs.close)
        self.capacity = Capacity(settings, live.current.scorer.runtime.name)
        self.site_labels = metrics.SiteLabels(settings.max_sites)
        stack.enter_context(metrics.WORKERS.track_inprogress())
        logger.info("Worker %d is ready: %s.", os.getpid(), live.current)


def dedicate(settings: Settings) -> None:
    """Take over the process's log and tune its interpreter. It stops if its supervisor dies."""
    log_to_stderr(settings.log_format)
    # A thread that has finished a batch would leave its core idle for 5 ms, waiting for the GIL.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # Each full collection would walk every imported module, and stall requests.
    parent = multiprocessing.parent_process()  # None under `bentoml serve`.
    _stop_with(parent.pid if parent else os.getppid())


def _stop_with(supervisor: int | None) -> None:
    """The workers of a supervisor that was killed would otherwise hold its port for ever."""
    if os.getppid() == supervisor:
        asyncio.get_running_loop().call_later(1, _stop_with, supervisor)
    else:
        signal.raise_signal(signal.SIGTERM)


def worker_of(request: HTTPConnection) -> Worker:
    """Give the worker that is answering a request."""
    return cast(Worker, request.scope["pcir.worker"])


def caller_of(request: HTTPConnection) -> Caller:
    """Give the key that a request carried. A public route has none."""
    return cast(Caller, request.scope["pcir.caller"])
