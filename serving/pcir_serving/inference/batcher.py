"""Gathers the patches of concurrent requests into batches, and scores them off the event loop.

There is no timer. A free inference thread takes whatever is waiting, so a lone request starts at
once, and batches grow only because the model is busy. Requests take turns, one patch each, so a
small one is in the next batch however large the one before it.

Live requests have priority over jobs, which get only a small share of the time while any request
is in flight, so that they do not starve.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from threading import Condition, Event, Lock, Thread
from typing import NamedTuple

from pcir.data import Row
from pcir.parallel import INFERENCE_THREADS
from pcir.scorer import Prepared, Scored, Scorer
from pcir_serving.monitoring import metrics

logger = logging.getLogger(__name__)

# Decoding an image larger than this takes longer than scoring a batch, and much memory. Such
# images go one at a time and in batches of their own, which leaves a thread for everyone else.
_LARGE_PIXELS = 1024 * 1024
_QUIET_SECONDS = 5.0  # With no request for this long, jobs go in whole batches.
_JOBS_WAIT_SECONDS, _JOBS_TURN_SECONDS = 0.2, 0.01


class Task(NamedTuple):
    """One patch to decode and score, with the pixels that its file holds."""

    row: Row
    pixels: int
    heatmap: bool = False


@dataclass(eq=False)
class _Call:
    """One request's tasks. Inference threads advance `taken`; the event loop fills `scored`."""

    tasks: Sequence[Task]
    answer: asyncio.Future[list[Scored]]
    queued_at: float = field(default_factory=time.perf_counter)
    taken: int = 0
    scored: dict[int, Scored] = field(default_factory=dict)


class _Slot(NamedTuple):
    call: _Call
    position: int
    task: Task


class Batcher:
    """Batches requests for one scorer. Make it, call it and close it on the event loop.

    `Capacity` bounds what reaches it. Any thread may wait on `idle`, which is set while no live
    request is in flight.
    """

    def __init__(self, scorer: Scorer, max_side: int) -> None:
        self._scorer, self._max_side = scorer, max_side
        # Patches far larger than the model's make shorter batches, and so no longer a wait.
        native = scorer.runtime.max_batch * scorer.bundle.metadata.input_size**2
        self._batch_pixels = max(_LARGE_PIXELS, 4 * native)
        self._loop = asyncio.get_running_loop()
        self._changed = Condition()
        self._arrived: list[_Call] = []  # In this turn of the event loop.
        self._free_threads = 0
        self._waiting: deque[_Call] = deque()
        self._large_in_flight = False
        self._closing = False
        # The threads take turns on a GPU. On the CPU each has its own cores.
        self.runtime_lock = nullcontext() if scorer.runtime.name == "cpu" else Lock()
        self._calls = 0
        self.idle = Event()
        self.idle.set()
        self._last_call_at = self._jobs_turn_ends = -math.inf
        self._threads = [Thread(target=self._work, daemon=True) for _ in range(INFERENCE_THREADS)]
        for thread in self._threads:
            thread.start()

    async def score(self, tasks: Sequence[Task]) -> list[Scored]:
        """Queue one request's patches, and give their results in order."""
        call = _Call(tasks, self._loop.create_future())
        self._calls += 1
        self.idle.clear()
        if not self._arrived:
            self._loop.call_soon(self._hand_over)
        self._arrived.append(call)
        try:
            return await call.answer
        finally:
            self._calls -= 1
            self._last_call_at = time.monotonic()
            if not self._calls:
                self.idle.set()

    def give_way(self) -> None:
        """Block a job's thread until it may do its next piece of work."""
        if time.monotonic() > self._jobs_turn_ends and not self.idle.wait(_JOBS_WAIT_SECONDS):
            self._jobs_turn_ends = time.monotonic() + _JOBS_TURN_SECONDS

    def assess_in_background(self, batch: Sequence[Prepared]) -> list[Scored]:
        """Score a job's batch on the job's thread, in pieces, between live requests."""
        scored: list[Scored] = []
        while len(scored) < len(batch):
            self.give_way()
            is_quiet = not self._calls and time.monotonic() - self._last_call_at > _QUIET_SECONDS
            # On a GPU a batch takes little longer than a patch.
            size = len(batch) if is_quiet or self._scorer.runtime.name != "cpu" else 1
            with self.runtime_lock:
                scored += self._scorer.assess(batch[len(scored) : len(scored) + size])
        return scored

    async def close(self) -> None:
        """Score what is waiting, then stop."""
        self._hand_over()
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for thread in self._threads:
            await asyncio.to_thread(thread.join)

    def _hand_over(self) -> None:
        """Queue a turn's requests together, since each batch has a fixed cost in Python."""
        arrived, self._arrived = self._arrived, []
        with self._changed:
            self._waiting.extend(arrived)
            self._changed.notify(min(INFERENCE_THREADS, sum(len(call.tasks) for call in arrived)))

    def _work(self) -> None:
        while self._score_next_batch():
            pass

    def _score_next_batch(self) -> bool:
        with self._changed:
            while not (batch := self._take()):
                if self._closing:
                    return False
                self._free_threads += 1
                self._changed.wait()
                self._free_threads -= 1
        self._loop.call_soon_threadsafe(_deliver, batch, self._outcomes(batch))
        if batch[0].task.pixels > _LARGE_PIXELS:
            with self._changed:
                self._large_in_flight = False
        return True

    def _take(self) -> list[_Slot]:
        batch: list[_Slot] = []
        passed_over: list[_Call] = []
        room = self._batch_pixels
        size = self._scorer.runtime.max_batch
        if self._free_threads and self._scorer.runtime.name == "cpu":  # Leave the others a share.
            waiting = sum(len(call.tasks) - call.taken for call in self._waiting)
            size = min(size, math.ceil(waiting / (1 + self._free_threads)))
        while self._waiting and len(batch) < size and room > 0:
            call = self._waiting.popleft()
            if call.answer.done():  # Failed, or cancelled.
                continue
            slot = _Slot(call, call.taken, call.tasks[call.taken])
            is_large = slot.task.pixels > _LARGE_PIXELS
            if is_large and (batch or self._large_in_flight):
                passed_over.append(call)
                continue
            if call.taken == 0:
                metrics.QUEUE_SECONDS.observe(time.perf_counter() - call.queued_at)
            batch.append(slot)
            room -= slot.task.pixels
            call.taken += 1
            if call.taken < len(call.tasks):
                self._waiting.append(call)
            if is_large:
                self._large_in_flight = True
                break
        self._waiting.extendleft(reversed(passed_over))
        return batch

    def _outcomes(self, batch: Sequence[_Slot]) -> Sequence[Scored | Exception]:
        """A bad image is a result, not an error. Should one raise all the same, it fails alone."""
        try:
            return self._run([slot.task for slot in batch])
        except Exception as error:
            if len(batch) == 1:
                return [error]
            logger.warning("A batch failed, so its patches go one by one.", exc_info=True)
        return [outcome for slot in batch for outcome in self._outcomes([slot])]

    def _run(self, tasks: Sequence[Task]) -> list[Scored]:
        with metrics.DECODE_SECONDS.time():
            prepared = [
                self._scorer.prepare(task.row, heatmap=task.heatmap, max_side=self._max_side)
                for task in tasks
            ]
        metrics.BATCH_SIZE.observe(len(prepared))
        with self.runtime_lock, metrics.MODEL_SECONDS.time():
            return self._scorer.assess(prepared)


def _deliver(batch: Sequence[_Slot], outcomes: Sequence[Scored | Exception]) -> None:
    for (call, position, _), outcome in zip(batch, outcomes, strict=True):
        if call.answer.done():
            continue
        if isinstance(outcome, Exception):
            call.answer.set_exception(outcome)
            continue
        call.scored[position] = outcome
        if len(call.scored) == len(call.tasks):
            call.answer.set_result([call.scored[index] for index in range(len(call.tasks))])
