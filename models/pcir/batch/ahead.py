"""Threads that work ahead of their consumer, but only so far."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def map_ahead(function: Callable[[T], U], items: Iterable[T], threads: int) -> Generator[U]:
    """In order, like `Executor.map`, which would take in all the items at once."""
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


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
