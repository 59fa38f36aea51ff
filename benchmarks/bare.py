"""What a server is measured against: its graph alone, on every core."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from load import now
from numpy.typing import NDArray
from peer.graph import Graph, planes_of

import pcir
from pcir.parallel import available_cores

BATCH = 16


def graph_timers(
    name: str, folder: Path, pixels: NDArray[np.uint8], seconds: float
) -> list[Callable[[], float]]:
    """Give two timers of patches a second: one call on all cores, and a call on each core."""
    cores, timers = available_cores(), []
    batches = np.split(pixels, len(pixels) // BATCH)
    for threads, callers in ((cores, 1), (1, cores)):
        if name == "peer":
            run, inputs = Graph(folder, threads).run, list(map(planes_of, batches))
        else:
            run, inputs = pcir.load(folder, runtime="cpu", threads=threads).runtime.run, batches
        run(inputs[0])
        timers.append(partial(_graph_rate, run, inputs, callers, seconds))
    return timers


def _graph_rate(
    run: Callable[..., Any], batches: Sequence[Any], callers: int, seconds: float
) -> float:
    with ThreadPoolExecutor(callers) as pool:
        return BATCH * sum(pool.map(lambda _: _rate(run, batches, seconds), range(callers)))


def _rate(work: Callable[..., Any], inputs: Sequence[Any], seconds: float) -> float:
    started, done, supply = now(), 0, cycle(inputs)
    while now() < started + seconds:
        work(next(supply))
        done += 1
    return done / (now() - started)
