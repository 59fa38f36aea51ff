"""Spreading slides over processes, so that Python's lock does not limit a large machine.

Each process reads, scores and writes whole slides. On the CPU it has its own copy of the graph. A
GPU stays with the first process, which runs the batches that the others send it.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pcir.bundle import GRAPH, Bundle
from pcir.errors import PcirError
from pcir.parallel import available_cores
from pcir.runtimes import Outputs, Runtime
from pcir.runtimes.onnx import CpuRuntime
from pcir.scorer import Scorer

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_CORES_EACH = 2  # One process keeps this many busy.
_ALONE_SECONDS = 3  # A run that is shorter than this gains nothing by starting processes.
_IDLE_SECONDS = 60  # Then a worker ends, as it must if the first process was killed.
_worker: dict[str, Scorer] = {}


def map_slides(
    scorer: Scorer,
    function: Callable[[Scorer, Item], Answer],
    items: Sequence[Item],
    processes: int | None = None,
) -> Generator[Answer]:
    """Yield `function(a process's copy of scorer, item)` for each item, in any order."""
    cores, left = available_cores(), deque(items)
    limit = processes or cores // _CORES_EACH
    worthwhile = time.monotonic() + (0 if processes else _ALONE_SECONDS)
    while left and (min(limit, len(left)) < 2 or time.monotonic() < worthwhile):
        yield function(scorer, left.popleft())
    if not (processes := min(limit, len(left))):
        return
    from joblib.externals import loky  # Unlike multiprocessing, it needs no `__main__` guard.

    # A worker's `available_cores` is its share, and it draws no progress bar.
    share = {"LOKY_MAX_CPU_COUNT": str(-(-cores // processes)), "TTY_COMPATIBLE": "0"}
    with _shared(scorer) as opener:
        start = {"initializer": _start, "initargs": (scorer.bundle, opener), "env": share}
        pool = loky.ProcessPoolExecutor(processes, timeout=_IDLE_SECONDS, **start)
        try:
            for done in as_completed(pool.submit(_call, function, item) for item in left):
                yield done.result()
        except BrokenExecutor as error:
            raise PcirError(
                "A process that scores slides was killed, perhaps for lack of memory. The same "
                "command resumes the run."
            ) from error
        finally:
            pool.shutdown(kill_workers=True)


def _start(bundle: Bundle, opener: Callable[[], Runtime]) -> None:
    _worker["scorer"] = Scorer(bundle, opener())


def _call(function: Callable[[Scorer, Item], Answer], item: Item) -> Answer:
    return function(_worker["scorer"], item)


@contextmanager
def _shared(scorer: Scorer) -> Iterator[Callable[[], Runtime]]:
    """Yield what gives a worker the scorer's runtime."""
    runtime, key = scorer.runtime, os.urandom(32)
    if runtime.name == "cpu":
        yield partial(CpuRuntime, scorer.bundle.read(GRAPH), 1)
        return
    with Listener(backlog=1024, authkey=key) as listener:  # A Unix socket, in a private folder.
        threading.Thread(target=_serve, args=(listener, runtime), daemon=True).start()
        shape = runtime.name, runtime.max_batch, runtime.side
        try:
            yield partial(_Remote, *shape, listener.address, key)
        finally:
            Client(listener.address).close()  # Hanging up without the key ends `_serve`.


def _serve(listener: Listener, runtime: Runtime) -> None:
    def answer(connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            while True:
                pixels = np.frombuffer(connection.recv_bytes(), np.uint8)
                try:
                    connection.send(runtime.run(pixels.reshape(-1, runtime.side, runtime.side, 3)))
                except Exception as error:  # noqa: BLE001 - The worker raises it.
                    connection.send(PcirError(f"The {runtime.name} runtime failed: {error}"))

    with suppress(EOFError, OSError):
        while True:
            threading.Thread(target=answer, args=(listener.accept(),), daemon=True).start()


@dataclass
class _Remote(threading.local):
    """The first process's runtime, as a worker sees it. Each thread has its own connection."""

    name: str
    max_batch: int
    side: int
    address: Any
    key: bytes

    def __post_init__(self) -> None:
        self._connection = Client(self.address, authkey=self.key)

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        self._connection.send_bytes(np.ravel(pixels).data)
        answer: Outputs | PcirError = self._connection.recv()
        if isinstance(answer, PcirError):
            raise answer
        return answer
