"""What changes in a process that does nothing but serve."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pcir_serving.monitoring.logs import log_to_stderr
from pcir_serving.settings import Settings


@contextmanager
def dedicated(settings: Settings) -> Iterator[None]:
    """Take over the process's log and tune its interpreter. It stops if its supervisor dies."""
    log_to_stderr(settings.log_format)
    # A thread that has finished a batch would leave its core idle for 5 ms, waiting for the GIL.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # Each full collection would walk every imported module, and stall requests.
    watch = asyncio.create_task(_stop_with_supervisor())
    try:
        yield
    finally:
        watch.cancel()


async def _stop_with_supervisor() -> None:
    """The workers of a supervisor that was killed would otherwise hold its port for ever."""
    parent = multiprocessing.parent_process()  # None under `bentoml serve`.
    supervisor = parent.pid if parent else os.getppid()
    while os.getppid() == supervisor:
        await asyncio.sleep(1)
    signal.raise_signal(signal.SIGTERM)
