"""Using the CPU: how many cores there are, and threads that prefetch a bounded amount."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")
U = TypeVar("U")

# Batches scored at once. On the CPU each has its own cores, which beats sharing all of them.
INFERENCE_THREADS = 2


def available_cores() -> int:
    """Count the cores that this process can keep busy, within any container's CPU limit."""
    from joblib import cpu_count  # Its import is slow, and most callers never get here.

    return int(cpu_count())


def map_ahead(function: Callable[[T], U], items: Iterable[T], threads: int) -> Generator[U]:
    """Map over threads, in order. Unlike `Executor.map`, it reads only a few items ahead."""
    # glibc keeps freed memory up to twice the largest block that it has seen freed (mallopt(3)).
    # Otherwise each batch's arrays are faulted in again, which is a sixth of a fast model's run.
    np.empty(16 * 2**20, np.uint8)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="pcir-batch")
    started: deque[Future[U]] = deque()
    try:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > 2 * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def retry_npy(read: Callable[[], T]) -> T:
    """Read an array or its header, once more if another thread made the read fail."""
    try:
        return read()
    except SystemError:  # numpy parses headers with `ast`, which has a race before Python 3.11.8.
        return read()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Group items into lists of `size`; the last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
