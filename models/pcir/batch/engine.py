"""One run: score the chunks that have no shard yet, then join all the shards into the output."""

import errno
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from threading import Event
from typing import Protocol, TypeVar

from pcir.batch import provenance
from pcir.batch.checkpoint import Checkpoint, default_work, open_checkpoint
from pcir.batch.chunks import CHUNK_ROWS, REMOTE_THREADS, Chunk, chunks
from pcir.batch.output import (
    atomic_output,
    check_folder,
    check_output,
    check_pictures,
    picture_name,
    record_of,
    remove,
    write_picture,
)
from pcir.batch.scoring import score_chunk, score_chunks
from pcir.batch.shards import FIELDS, Entry, unpack
from pcir.batch.summary import BatchSummary, Totals
from pcir.batch.tables import WRITERS, Cell
from pcir.data import Dataset, Row, check_scale
from pcir.data.urls import Location, Url, locate
from pcir.errors import InputError, PcirError
from pcir.parallel import available_cores, map_ahead
from pcir.scorer import Assess, Scorer
from pcir.storage import writer_lock

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

OnProgress = Callable[[int, int], None]

_MISSING = "no such file"


class Cancelled(PcirError):
    """The run was asked to stop. Its work is kept, and the same call resumes it."""


class Cluster(Protocol):
    """Other processes that do the scoring."""

    @property
    def runtime(self) -> str:
        """The name of the runtime that they all use."""

    def map(
        self, scorer: Scorer, function: Callable[[Scorer, T], U], items: Iterable[T]
    ) -> Generator[U]:
        """Yield `function(a worker's copy of scorer, item)` for each item, in any order."""


def score_dataset(
    scorer: Scorer,
    dataset: Dataset,
    out: str | Location,
    *,
    work: Path | None = None,
    heatmaps: str | Location | None = None,
    progress: OnProgress | None = None,
    cancel: Event | None = None,
    assess: Assess | None = None,
    cluster: Cluster | None = None,
) -> BatchSummary:
    """Write one row of results for each of the dataset's, resuming any interrupted run.

    Args:
        scorer: The model.
        dataset: Gone through twice: to score it, and to see that it stayed the same.
        out: A .csv or .parquet file, by path or URL. Its provenance record goes beside it.
        work: A local folder for finished shards, emptied at the end. By default beside `out`.
        heatmaps: A folder that gets a PNG for each scored patch.
        progress: Called on this thread with the rows that are saved, and the total.
        cancel: Set it from any thread, and the run raises `Cancelled` within a few batches.
        assess: Takes the place of `scorer.assess`. Called for one batch at a time.
        cluster: Scores in place of this process.
    """
    target = locate(out)
    pictures = None if heatmaps is None else locate(heatmaps)
    _check_destinations(scorer, dataset, target, pictures)
    runtime = cluster.runtime if cluster else scorer.runtime.name
    recipe = provenance.recipe(scorer, runtime, heatmaps=pictures is not None)
    # Two runs on one output may have different work folders.
    only_writer = writer_lock(target, wait=False) if isinstance(target, Path) else nullcontext()

    with (
        _full_disk_explained(target),
        only_writer,
        open_checkpoint(work or default_work(target), recipe) as saved,
    ):
        run = _Run(dataset, saved, progress or (lambda done, total: None), cancel or Event())
        unscored = (_checked(chunk, scorer, pictures) for chunk in run.unscored())
        if cluster:
            score = partial(score_chunk, heatmaps=pictures is not None)
            shards = cluster.map(scorer, score, unscored)
        else:
            shards = score_chunks(
                scorer,
                unscored,
                heatmaps=pictures is not None,
                assess=lambda batch: (assess or scorer.assess)(run.unless_cancelled(batch)),
                # One to spare keeps the cores busy while another waits for the interpreter.
                threads=1 if assess else available_cores() + 1,
            )
        with closing(shards):
            run.save(shards)
        run.refuse_if_nothing_scored(target)

        totals = Totals(scorer.monitor)
        columns = ["path", *FIELDS[1:], *(["heatmap"] if pictures else [])]
        with atomic_output(target, saved.folder) as table:
            WRITERS[target.suffix.casefold()](table, columns, _rows(run, totals, pictures))
            summary = BatchSummary(sum(run.sizes.values()), run.resumed, totals.sites())
            record = provenance.record(table, scorer, recipe, dataset, list(run.sizes), summary)
            remove(record_of(target))  # The old record must never stand beside the new table.
        with atomic_output(record_of(target), saved.folder) as temporary:
            temporary.write_text(record)
        saved.clear()
    return summary


@dataclass
class _Run:
    """How far a run has come. `sizes` has the rows in each chunk met so far, in order."""

    dataset: Dataset
    saved: Checkpoint
    progress: OnProgress
    cancel: Event
    sizes: dict[str, int] = field(default_factory=dict)
    total: int = 0
    done: int = 0
    resumed: int = 0

    def unscored(self) -> Iterator[Chunk]:
        self.total = self.dataset.size or sum(1 for _ in map(self.unless_cancelled, self.dataset))
        self._advance(0)
        for chunk in map(self.unless_cancelled, chunks(self.dataset)):
            self.sizes[chunk.name] = len(chunk.rows)
            if self.saved.has(chunk.name):
                self.resumed += len(chunk.rows)
                self._advance(len(chunk.rows))
            else:
                yield chunk

    def save(self, shards: Iterable[tuple[str, bytes]]) -> None:
        for name, shard in shards:
            self.saved.save(name, shard)
            self._advance(self.unless_cancelled(self.sizes[name]))

    def refuse_if_nothing_scored(self, out: Location) -> None:
        """A table of nothing but rejections is no answer to a wrong path, and replaces no other."""
        example = None
        for name in self.sizes:
            for result, *_ in unpack(self.saved.shard(name)):
                if result.status != "rejected":
                    return
                if example is None or example.message == _MISSING != result.message:
                    example = result
        if example is None:
            return
        cause = f"Not one of DATA's patches can be scored ({example.name}: {example.message})."
        if example.message == _MISSING or out.exists():
            self.saved.clear()
            raise InputError(f"{cause} Nothing was written to {out}.")
        log.warning("%s", cause)

    def entries(self) -> Iterator[tuple[Row, Entry]]:
        """Yield each row with its result, having checked that DATA is still what was scored."""
        now = map(self.unless_cancelled, chunks(self.dataset))
        for number, (name, chunk) in enumerate(zip_longest(self.sizes, now)):
            if chunk is None or chunk.name != name:
                raise PcirError(
                    f"DATA changed while it was being scored, in or after row "
                    f"{number * CHUNK_ROWS + 1:,}, so no table was written. Once it has settled, "
                    "run the same command to score what changed."
                )
            yield from zip(chunk.rows, unpack(self.saved.shard(name)), strict=True)

    def unless_cancelled(self, value: T) -> T:
        if self.cancel.is_set():
            raise Cancelled("The run was cancelled.")
        return value

    def _advance(self, rows: int) -> None:
        self.done += rows
        self.progress(self.done, self.total)


def _checked(chunk: Chunk, scorer: Scorer, pictures: Location | None) -> Chunk:
    """Refuse rows at the wrong scale or in the way of heat maps. Nothing is published by then."""
    check_scale(chunk.rows, scorer.bundle.metadata.input_size, scorer.bundle.metadata.mpp)
    if pictures is not None:
        check_pictures(pictures, chunk.rows)
    return chunk


def _rows(run: _Run, totals: Totals, pictures: Location | None) -> Iterator[Sequence[Cell]]:
    def entries() -> Iterator[Entry]:
        for row, entry in run.entries():
            totals.add(entry, patient=row.patient)
            yield entry

    if pictures is None:
        return (entry.result for entry in entries())

    def with_picture(numbered: tuple[int, Entry]) -> Sequence[Cell]:
        number, (result, _, picture) = numbered
        if picture is None:
            return (*result, None)
        name = picture_name(number, result.name)
        write_picture(pictures / name, picture)
        return (*result, name)

    if isinstance(pictures, Url):
        return map_ahead(with_picture, enumerate(entries(), 1), REMOTE_THREADS)
    return map(with_picture, enumerate(entries(), 1))


def _check_destinations(
    scorer: Scorer, dataset: Dataset, out: Location, pictures: Location | None
) -> None:
    metadata = scorer.bundle.metadata
    if pictures is not None and not metadata.has_heatmap:
        raise InputError(
            f"The detector {metadata.detector} scores whole patches and has no heat map. "
            "Leave out --heatmaps, or train one that has a map, such as the default."
        )
    check_output(out, dataset)
    if pictures is not None:
        check_folder(pictures)


@contextmanager
def _full_disk_explained(out: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise PcirError(
            f"{out} cannot be finished: {error.strerror}. What is scored so far is kept. "
            "Make room, and run the same command again."
        ) from error
