"""One run: score the chunks that have no shard yet, and write the table as the shards come in."""

import errno
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from threading import Event
from typing import TypeVar

from pcir.batch import output, provenance
from pcir.batch.chunks import CHUNK_ROWS, Chunk, chunks
from pcir.batch.ray import RayCluster
from pcir.batch.result import BatchSummary, Totals
from pcir.batch.scoring import score_chunk, score_chunks
from pcir.batch.tables import WRITERS, Cell
from pcir.batch.work import COLUMNS, Entry, Work, default_work, open_work
from pcir.data import Dataset, check_scale
from pcir.data.urls import Location, locate
from pcir.errors import InputError, PcirError
from pcir.imaging.decode import NO_SUCH_FILE
from pcir.parallel import available_cores
from pcir.scorer import Assess, Scorer
from pcir.storage import writer_lock

T = TypeVar("T")
OnProgress = Callable[[int, int], None]


class Cancelled(PcirError):
    """The run was asked to stop. Its work is kept, and the same call resumes it."""


class AllRejected(InputError):
    """No patch could be scored. The table of the reasons was written, and `summary` is its own."""

    summary: BatchSummary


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
    cluster: RayCluster | None = None,
) -> BatchSummary:
    """Write one row of results for each of the dataset's, resuming any interrupted run.

    The dataset is gone through twice: to score it, and to see that it stayed the same.

    Args:
        out: A .csv or .parquet file, by path or URL. Its provenance record goes beside it.
        work: A local folder for finished shards, emptied at the end. By default beside `out`.
        progress: Called on this thread with the rows that are saved, and the total.
        cancel: Set it from any thread, and the run raises `Cancelled` within a few batches.
        assess: Takes the place of `scorer.assess`. Called for one batch at a time.
    """
    target = locate(out)
    pictures = None if heatmaps is None else locate(heatmaps)
    if pictures and not scorer.bundle.metadata.has_heatmap:
        raise InputError(
            f"The detector {scorer.bundle.metadata.detector} scores whole patches and has no heat "
            "map. Leave out --heatmaps, or train one that has a map, such as the default."
        )
    output.check_output(target, dataset)
    if pictures:
        output.check_folder(pictures)
    runtime = cluster.runtime if cluster else scorer.runtime.name
    recipe = provenance.recipe(scorer, runtime, heatmaps=bool(pictures))
    # Two runs on one output may have different work folders.
    only_writer = writer_lock(target, wait=False) if isinstance(target, Path) else nullcontext()

    with (
        _full_disk_explained(target),
        only_writer,
        open_work(work or default_work(target), recipe, target) as saved,
    ):
        run = _Run(dataset, saved, progress or (lambda done, total: None), cancel or Event())
        unscored = (_checked(chunk, scorer, pictures) for chunk in run.unscored())
        shards: Generator[tuple[str, bytes]]
        if cluster:
            shards = cluster.map(scorer, partial(score_chunk, heatmaps=bool(pictures)), unscored)
        else:
            shards = score_chunks(
                scorer,
                unscored,
                heatmaps=bool(pictures),
                # One to spare keeps the cores busy while another waits for the interpreter.
                threads=1 if assess else available_cores() + 1,
                assess=assess,
                check_cancelled=lambda: run.unless_cancelled(None),
            )
        totals = Totals(scorer.monitor)
        with closing(shards), output.atomic_output(target, saved.folder) as table:
            rows = _cells(map(totals.add, run.entries(shards)), with_pictures=bool(pictures))
            WRITERS[target.suffix.casefold()](
                table, [*COLUMNS, *["heatmap"] * bool(pictures)], rows
            )
            run.check_unchanged()
            # A table of rejections is no answer to a wrong path, and replaces no other table.
            rejected = totals.why_all_rejected()
            if rejected and (rejected.endswith(NO_SUCH_FILE) or target.exists()):
                saved.clear()
                raise InputError(f"{rejected}. Nothing was written to {target}.")
            if pictures:
                names = map(run.unless_cancelled, run.sizes)
                output.write_pictures(
                    pictures, (entry for name in names for entry in saved.load(name))
                )
            summary = BatchSummary(run.done, run.resumed, totals.sites())
            record = provenance.record(table, scorer, recipe, dataset, list(run.sizes), summary)
            output.remove(output.record_of(target))  # It must never stand beside the new table.
        with output.atomic_output(output.record_of(target), saved.folder) as temporary:
            temporary.write_text(record)
        saved.clear()
    if rejected:
        error = AllRejected(f"{rejected}. {target} has the reason for each.")
        error.summary = summary
        raise error
    return summary


@dataclass
class _Run:
    """How far a run has come.

    Attributes:
        sizes: The rows in each chunk met so far, in order.
        unwritten: Those chunks that are not in the table yet.
        scoring: Those of them whose shards are awaited.
    """

    dataset: Dataset
    saved: Work
    progress: OnProgress
    cancel: Event
    sizes: dict[str, int] = field(default_factory=dict)
    unwritten: deque[str] = field(default_factory=deque)
    scoring: set[str] = field(default_factory=set)
    total: int = 0
    done: int = 0
    resumed: int = 0

    def unscored(self) -> Iterator[Chunk]:
        self.total = self.dataset.size or sum(1 for _ in map(self.unless_cancelled, self.dataset))
        self._advance(0)
        for chunk in map(self.unless_cancelled, chunks(self.dataset)):
            self.sizes[chunk.name] = len(chunk.rows)
            self.unwritten.append(chunk.name)
            if self.saved.has(chunk.name):
                self.resumed += len(chunk.rows)
                self._advance(len(chunk.rows))
            else:
                self.scoring.add(chunk.name)
                yield chunk

    def entries(self, shards: Iterable[tuple[str, bytes]]) -> Iterator[Entry]:
        """Save shards, which come in any order, and yield all the entries in DATA's order."""
        for name, shard in shards:
            self.saved.save(name, shard)
            self.scoring.remove(name)
            self._advance(self.unless_cancelled(self.sizes[name]))
            yield from self._ready()
        yield from self._ready()

    def check_unchanged(self) -> None:
        now = (chunk.name for chunk in map(self.unless_cancelled, chunks(self.dataset)))
        for number, (scored, found) in enumerate(zip_longest(self.sizes, now)):
            if scored != found:
                raise PcirError(
                    f"DATA changed while it was being scored, in or after row "
                    f"{number * CHUNK_ROWS + 1:,}, so no table was written. Once it has settled, "
                    "run the same command to score what changed."
                )

    def unless_cancelled(self, value: T) -> T:
        if self.cancel.is_set():
            raise Cancelled("The run was cancelled.")
        return value

    def _ready(self) -> Iterator[Entry]:
        while self.unwritten and self.unwritten[0] not in self.scoring:
            yield from self.saved.load(self.unless_cancelled(self.unwritten.popleft()))

    def _advance(self, rows: int) -> None:
        self.done += rows
        self.progress(self.done, self.total)


def _checked(chunk: Chunk, scorer: Scorer, pictures: Location | None) -> Chunk:
    """Refuse rows at the wrong scale or in the way of heat maps. Nothing is published by then."""
    check_scale(chunk.rows, scorer.bundle.metadata.input_size, scorer.bundle.metadata.mpp)
    if pictures:
        output.check_pictures(pictures, chunk.rows)
    return chunk


def _cells(entries: Iterable[Entry], *, with_pictures: bool) -> Iterator[Sequence[Cell]]:
    for number, entry in enumerate(entries, 1):
        cells = entry[:-3]
        yield (*cells, output.picture_name(number, entry)) if with_pictures else cells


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
