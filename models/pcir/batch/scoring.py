"""From chunks to shards in this process, a batch to a thread."""

import io
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from threading import Lock, Semaphore

import numpy as np

from pcir.batch.chunks import REMOTE_THREADS, Chunk, fingerprint, is_remote
from pcir.batch.work import COLUMNS, Entry, pack
from pcir.data import Row
from pcir.errors import ImageError, PcirError
from pcir.imaging.heatmaps import HeatScale, draw_heat
from pcir.imaging.patches import Patch
from pcir.parallel import batched, map_ahead
from pcir.scorer import Assess, Prepared, Scored, Scorer

_CELLS = attrgetter("name", *COLUMNS[1:])
_PIXELS_AT_ONCE = 64 * 96**2  # With fewer, numpy's cost for each call is a twentieth of a fast run.
_TURN_SECONDS = 0.01  # A batch of small patches is decoded in less than this.


def score_chunks(
    scorer: Scorer,
    chunks: Iterable[Chunk],
    *,
    heatmaps: bool,
    threads: int,
    assess: Assess | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> Generator[tuple[str, bytes]]:
    """Yield each chunk's name and shard, in order. `threads` batches may be assessed at once."""
    remaining = iter(chunks)
    if (first := next(remaining, None)) is None:
        return
    _keep_freed_memory()
    step = scorer.runtime.max_batch
    # A stand-in for `assess` shares the runtime, and takes one of its batches at a time.
    size = step * max(1, 0 if assess else _PIXELS_AT_ONCE // (step * scorer.runtime.side**2))
    begun: deque[Chunk] = deque()
    decoding, inference = Lock(), Semaphore(threads)

    def batches() -> Iterator[list[tuple[Row, str]]]:
        for chunk in chain([first], remaining):
            begun.append(chunk)
            rows = zip(chunk.rows, chunk.fingerprints, strict=True)
            yield from batched(rows, size)

    @lru_cache
    def scale(site: str) -> HeatScale:
        return HeatScale.of(scorer.bundle.calibration.of(site), scorer.false_alarm_rate)

    def score(batch: Sequence[tuple[Row, str]]) -> list[Entry]:
        check_cancelled()
        with _in_turn(decoding):
            prepared = [_checked(scorer.prepare(r, heatmap=heatmaps), seen) for r, seen in batch]
        # A score's last digit depends on its neighbours, which a rejected patch must not shift.
        is_whole = all(isinstance(item.patch, Patch) for item in prepared)
        with inference:
            parts = batched(prepared, size if is_whole else step)
            assessed = [one for part in parts for one in (assess or scorer.assess)(part)]
        return [
            Entry._make(
                (*_CELLS(one.result), item.row.patient, one.observation, _picture(item, one, scale))
            )
            for item, one in zip(prepared, assessed, strict=True)
        ]

    readers = max(threads, REMOTE_THREADS) if is_remote(first.rows) else threads
    with closing(map_ahead(score, batches(), readers)) as scored:
        entries: list[Entry] = []
        for batch in scored:
            entries += batch
            if len(entries) == len(begun[0].rows):
                yield begun.popleft().name, pack(entries)
                entries = []


def score_chunk(scorer: Scorer, chunk: Chunk, *, heatmaps: bool) -> tuple[str, bytes]:
    """Return one chunk's name and shard. This is what a cluster's worker runs."""
    [shard] = score_chunks(scorer, [chunk], heatmaps=heatmaps, threads=1)
    return shard


@contextmanager
def _in_turn(lock: Lock) -> Iterator[None]:
    """Wait briefly for the thread that is decoding, and then go ahead beside it.

    Threads that decode small patches together mostly pass the interpreter's lock back and forth.
    Large and remote images outlast the wait, and so are still read in parallel.
    """
    has_turn = lock.acquire(timeout=_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            lock.release()


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's arrays to the system, and faulting them in again.

    It keeps freed memory up to twice the largest block that it has seen freed (see mallopt(3)).
    With a fast model, those page faults are a sixth of a run.
    """
    np.empty(16 * 2**20, np.uint8)


def _checked(item: Prepared, seen: str) -> Prepared:
    """A patch is rejected for its own faults. One that has changed or vanished stops the run."""
    if isinstance(item.patch, ImageError) and fingerprint(item.row.image) != seen:
        raise PcirError(
            f"{item.row.path} changed while it was being scored, or this machine cannot see "
            f"it ({item.patch}). On a cluster, every node needs DATA at the same path."
        )
    return item


def _picture(item: Prepared, scored: Scored, scale: Callable[[str], HeatScale]) -> bytes | None:
    result = scored.result
    if result.heatmap is None or not isinstance(item.patch, Patch):
        return None
    picture = draw_heat(
        item.patch.pixels, result.heatmap, result.score, result.is_anomaly, scale(result.site)
    )
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=1)
    return png.getvalue()
