"""From chunks to parts in this process, with decoding ahead of inference."""

import io
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import chain

from pcir.batch.chunks import REMOTE_THREADS, Chunk, fingerprint
from pcir.batch.shards import Entry, pack
from pcir.data import Row
from pcir.data.urls import RemoteStoreError
from pcir.errors import ImageError, PcirError
from pcir.imaging.heatmaps import heat_range, overlay
from pcir.imaging.patches import Patch
from pcir.parallel import available_cores, batched, map_ahead
from pcir.scorer import Prepared, Scored, Scorer

Assess = Callable[[Sequence[Prepared]], Sequence[Scored]]

# Decoding is a fraction of inference, and spare threads only fight over the interpreter's lock.
_LOCAL_THREADS = min(4, max(1, available_cores() // 4))


def score_chunks(
    scorer: Scorer, chunks: Iterable[Chunk], *, heatmaps: bool, assess: Assess, lanes: int
) -> Generator[tuple[str, bytes]]:
    """Each chunk's name and part, in order. `lanes` calls of `assess` may run at once."""
    remaining = iter(chunks)
    if (first := next(remaining, None)) is None:
        return
    begun: deque[Chunk] = deque()
    scale = lru_cache(partial(heat_range, scorer))

    def batches() -> Iterator[list[tuple[Row, str]]]:
        for chunk in chain([first], remaining):
            begun.append(chunk)
            yield from batched(zip(chunk.rows, chunk.stamps, strict=True), scorer.runtime.max_batch)

    def decode(batch: Sequence[tuple[Row, str]]) -> list[Prepared]:
        return [_checked(scorer.prepare(row, heatmap=heatmaps), seen) for row, seen in batch]

    def judge(batch: Sequence[Prepared]) -> list[Entry]:
        return [
            Entry(scored.result, scored.observation, _picture(item, scored, scale))
            for item, scored in zip(batch, assess(batch), strict=True)
        ]

    readers = REMOTE_THREADS if first.is_remote else _LOCAL_THREADS
    with (
        closing(map_ahead(decode, batches(), readers)) as decoded,
        closing(map_ahead(judge, decoded, lanes)) as judged,
    ):
        entries: list[Entry] = []
        for batch in judged:
            entries += batch
            if len(entries) == len(begun[0].rows):
                yield begun.popleft().name, pack(entries)
                entries = []


def _checked(item: Prepared, seen: str) -> Prepared:
    """A patch is rejected for its own faults. A store or a mount that fails stops the run."""
    if isinstance(item.patch, ImageError):
        if isinstance(cause := item.patch.__cause__, RemoteStoreError):
            raise cause
        if fingerprint(item.row.image) != seen:
            raise PcirError(
                f"{item.row.path} changed while it was being scored, or this machine cannot see "
                f"it ({item.patch}). On a cluster, every node needs DATA at the same path."
            )
    return item


def _picture(
    item: Prepared, scored: Scored, scale: Callable[[str], tuple[float, float]]
) -> bytes | None:
    if scored.result.heatmap is None or not isinstance(item.patch, Patch):
        return None
    png = io.BytesIO()
    picture = overlay(item.patch.pixels, scored.result.heatmap, *scale(item.row.site))
    picture.save(png, "PNG", compress_level=1)
    return png.getvalue()
