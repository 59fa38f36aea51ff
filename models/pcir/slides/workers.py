"""Spreading slides over processes, so that Python's lock does not limit a large machine.

Each process has its own copy of the graph, and reads, scores and writes whole slides.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from typing import TypeVar

from pcir.bundle import Bundle
from pcir.errors import PcirError
from pcir.parallel import available_cores
from pcir.runtimes import open_runtime
from pcir.scorer import Scorer

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_CORES_EACH = 2  # One process keeps this many busy.
_MOST_ON_A_GPU = 4  # Each takes some of its memory.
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
    cores, left, runtime = available_cores(), deque(items), scorer.runtime.name
    limit = processes or min(cores // _CORES_EACH, cores if runtime == "cpu" else _MOST_ON_A_GPU)
    worthwhile = time.monotonic() + (0 if processes else _ALONE_SECONDS)
    while left and (min(limit, len(left)) < 2 or time.monotonic() < worthwhile):
        yield function(scorer, left.popleft())
    if not (processes := min(limit, len(left))):
        return
    from joblib.externals import loky  # Unlike multiprocessing, it needs no `__main__` guard.

    # A worker's `available_cores` is its share, and it draws no progress bar.
    share = {"LOKY_MAX_CPU_COUNT": str(-(-cores // processes)), "TTY_COMPATIBLE": "0"}
    start = {"initializer": _start, "initargs": (scorer.bundle, runtime), "env": share}
    pool = loky.ProcessPoolExecutor(processes, timeout=_IDLE_SECONDS, **start)
    try:
        for done in as_completed(pool.submit(_call, function, item) for item in left):
            yield done.result()
    except BrokenExecutor as error:
        raise PcirError(
            "A process that scores slides was killed, perhaps for lack of memory. The same command "
            "resumes the run, and LOKY_MAX_CPU_COUNT=2 keeps it to one process."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _start(bundle: Bundle, runtime: str) -> None:
    _worker["scorer"] = Scorer(bundle, open_runtime(bundle, runtime, threads=1))


def _call(function: Callable[[Scorer, Item], Answer], item: Item) -> Answer:
    return function(_worker["scorer"], item)
