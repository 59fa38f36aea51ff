"""The unit of work, a chunk of consecutive rows, and how chunks are scored in this process."""

import hashlib
import io
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from threading import Semaphore
from typing import NamedTuple

from pcir.batch.work import COLUMNS, Entry, pack
from pcir.data import Dataset, Row
from pcir.data.urls import Url
from pcir.errors import ImageError, PcirError
from pcir.imaging.decode import ImageSource, read_image
from pcir.imaging.heatmaps import HeatScale, draw_heat
from pcir.imaging.patches import Patch
from pcir.parallel import batched, map_ahead
from pcir.results import Result
from pcir.scorer import Assess, Prepared, Scorer
from pcir.storage import inputs_key

# Fixed, so that a patch has the same neighbours in its batch however a run is broken up.
CHUNK_ROWS = 256
REMOTE_THREADS = 16

_FACTS = attrgetter("path", "site", "slide", "patient", "mpp")  # All that a result takes of a row.
_CELLS = attrgetter("name", *COLUMNS[1:])
_TURN_SECONDS = 0.0004  # For each patch. A small one takes less, even on a core that is shared.


class Chunk(NamedTuple):
    """Rows that are scored and saved together, each with its image's fingerprint."""

    name: str
    rows: Sequence[Row]
    fingerprints: Sequence[str]


def chunks(dataset: Dataset) -> Iterator[Chunk]:
    """Cut a dataset into chunks, whose names are the same while their rows and images are."""
    for number, rows in enumerate(batched(dataset, CHUNK_ROWS)):
        each = partial(map_ahead, threads=REMOTE_THREADS) if _is_remote(rows) else map
        fingerprints = list(each(fingerprint, [row.image for row in rows]))
        key = inputs_key({"rows": list(map(_FACTS, rows)), "images": fingerprints})
        yield Chunk(f"{number:07d}-{key}", rows, fingerprints)


def fingerprint(image: ImageSource) -> str:
    """Return text that changes when the image does. A container gives it by its own method."""
    if isinstance(image, (str, os.PathLike)):
        try:
            found = os.stat(image)  # noqa: PTH116 - A Path costs more than the call.
        except (OSError, ValueError):
            return "absent"
        if stat.S_ISDIR(found.st_mode):  # Its times move with whatever is written in it.
            return "a folder"
        # `cp -p` and archives set the modification time back, but nothing sets the change time.
        return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    if hasattr(image, "fingerprint"):
        return str(image.fingerprint())
    try:
        pixels = read_image(image)
    except ImageError as error:
        return str(error)
    return f"{pixels.shape} {hashlib.sha256(pixels.tobytes()).hexdigest()}"


def score_chunks(
    scorer: Scorer,
    chunks: Iterable[Chunk],
    heatmaps: bool,
    threads: int = 1,
    assess: Assess | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> Generator[tuple[str, bytes]]:
    """Yield each chunk's name and shard, in order. `threads` batches may be assessed at once."""
    remaining = iter(chunks)
    if (first := next(remaining, None)) is None:
        return
    step = scorer.runtime.max_batch
    # A stand-in for `assess` shares the runtime, and takes one of its batches at a time.
    size = step if assess else scorer.bulk_size
    begun: deque[Chunk] = deque()
    inference, calibration = Semaphore(threads), scorer.bundle.calibration
    scale = cache(lambda site: HeatScale.of(calibration.of(site), scorer.false_alarm_rate))

    def batches() -> Iterator[Iterable[Prepared]]:
        for chunk in chain([first], remaining):
            begun.append(chunk)
            for batch in batched(zip(chunk.rows, chunk.fingerprints, strict=True), size):
                rest = (_checked(scorer.prepare(r, heatmap=heatmaps), seen) for r, seen in batch)
                # Threads that decode small patches together mostly pass Python's lock back and
                # forth, so this one does. Large and remote images outlast its turn.
                ready, until = [], time.monotonic() + (0 if assess else size * _TURN_SECONDS)
                while time.monotonic() < until and (item := next(rest, None)):
                    ready.append(item)
                yield chain(ready, rest)

    def picture(patch: Patch | ImageError, result: Result) -> bytes | None:
        if result.heatmap is None or not isinstance(patch, Patch):
            return None
        heat = result.heatmap, result.score, result.is_anomaly, scale(result.site)
        draw_heat(patch.pixels, *heat).save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()

    def score(batch: Iterable[Prepared]) -> list[Entry]:
        check_cancelled()
        prepared = list(batch)
        # A score's last digit depends on its neighbours, which a rejected patch must not shift.
        is_whole = all(isinstance(item.patch, Patch) for item in prepared)
        with inference:
            parts = batched(prepared, size if is_whole else step)
            assessed = [one for part in parts for one in (assess or scorer.assess)(part)]
        return [
            Entry._make((*_CELLS(result), row.patient, observation, picture(patch, result)))
            for (row, patch, _), (result, observation) in zip(prepared, assessed, strict=True)
        ]

    readers = max(threads, REMOTE_THREADS) if _is_remote(first.rows) else threads
    with closing(map_ahead(score, batches(), readers)) as scored:
        entries: list[Entry] = []
        for batch in scored:
            entries += batch
            if len(entries) == len(begun[0].rows):
                yield begun.popleft().name, pack(entries)
                entries = []


def score_chunk(scorer: Scorer, chunk: Chunk, *, heatmaps: bool) -> tuple[str, bytes]:
    """Return one chunk's name and shard. This is what a cluster's worker runs."""
    [shard] = score_chunks(scorer, [chunk], heatmaps)
    return shard


def _is_remote(rows: Sequence[Row]) -> bool:
    return any(isinstance(row.image, Url) for row in rows)


def _checked(item: Prepared, seen: str) -> Prepared:
    """A patch is rejected for its own faults. One that has changed or vanished stops the run."""
    if isinstance(item.patch, ImageError) and fingerprint(item.row.image) != seen:
        raise PcirError(
            f"{item.row.path} changed while it was being scored, or this machine cannot see "
            f"it ({item.patch}). On a cluster, every node needs DATA at the same path."
        )
    return item
