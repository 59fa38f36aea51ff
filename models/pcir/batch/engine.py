"""One run: score the chunks that have no part yet, then join all the parts into the output."""

import errno
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from threading import Event
from typing import Protocol, TypeVar

from pcir.batch import provenance
from pcir.batch.checkpoint import Work, default_work, open_work
from pcir.batch.chunks import CHUNK_ROWS, REMOTE_THREADS, Chunk, chunks
from pcir.batch.output import check_folder, check_output, picture_name, publishing, write_picture
from pcir.batch.scoring import Assess, score_chunk, score_chunks
from pcir.batch.shards import FIELDS, Entry, unpack
from pcir.batch.summary import BatchSummary, Totals
from pcir.batch.tables import WRITERS, Cell
from pcir.data import Dataset
from pcir.data.urls import Location, Url, locate
from pcir.errors import InputError, PcirError
from pcir.parallel import INFERENCE_THREADS, map_ahead
from pcir.scorer import Scorer

T = TypeVar("T")
U = TypeVar("U")

Progress = Callable[[int, int], None]


class Cancelled(PcirError):
    """The run was asked to stop. Its work is kept, and the same call resumes it."""


class Cluster(Protocol):
    """Other processes that do the scoring."""

    @property
    def runtime(self) -> str: ...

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
    progress: Progress | None = None,
    cancel: Event | None = None,
    assess: Assess | None = None,
    cluster: Cluster | None = None,
) -> BatchSummary:
    """Write one row of results for each of the dataset's, resuming any interrupted run.

    Args:
        scorer: The model.
        dataset: Gone through three times: to count, to score, and to see that it stayed the same.
        out: A .csv or .parquet file, by path or URL. Its provenance record goes beside it.
        work: A local folder for finished parts, emptied at the end. By default beside `out`.
        heatmaps: A folder that gets a PNG for each scored patch.
        progress: Called on this thread with the rows that are saved, and the total.
        cancel: Set it from any thread, and the run raises `Cancelled` within a few batches.
        assess: Takes the place of `scorer.assess`. Called from one thread, a batch at a time.
        cluster: Scores in place of this process.
    """
    target = locate(out)
    pictures = None if heatmaps is None else locate(heatmaps)
    _check_destinations(scorer, target, pictures)
    runtime = cluster.runtime if cluster else scorer.runtime.name
    recipe = provenance.recipe(scorer, runtime, heatmaps=pictures is not None)
    folder = work or default_work(target)

    with _full_disk_explained(target), open_work(folder, recipe) as saved:
        run = _Run(dataset, saved, progress or (lambda done, total: None), cancel or Event())
        if cluster:
            parts = cluster.map(
                scorer, partial(score_chunk, heatmaps=pictures is not None), run.unscored()
            )
        else:
            parts = score_chunks(
                scorer,
                run.unscored(),
                heatmaps=pictures is not None,
                assess=lambda batch: (assess or scorer.assess)(run.unless_cancelled(batch)),
                threads=1 if assess else INFERENCE_THREADS,
            )
        with closing(parts):
            run.save(parts)
        run.check_unchanged()

        totals = Totals(scorer.monitor)
        columns = ["path", *FIELDS[1:], *(["heatmap"] if pictures else [])]
        with publishing(target, folder) as (table, record):
            WRITERS[target.suffix.casefold()](table, columns, _rows(run, totals, pictures))
            summary = BatchSummary(run.total, run.resumed, totals.sites())
            made_by = {"bundle": str(scorer.bundle.path.absolute()), **recipe}
            names = list(run.sizes)
            record.write_text(
                provenance.record(table, made_by, dataset.description, names, summary)
            )
        saved.clear()
    return summary


@dataclass
class _Run:
    """How far a run has come. `sizes` has the rows in each chunk met so far, in order."""

    dataset: Dataset
    saved: Work
    progress: Progress
    cancel: Event
    sizes: dict[str, int] = field(default_factory=dict)
    total: int = 0
    done: int = 0
    resumed: int = 0

    def unscored(self) -> Iterator[Chunk]:
        self.total = sum(1 for _ in map(self.unless_cancelled, self.dataset))
        self._advance(0)
        for chunk in map(self.unless_cancelled, chunks(self.dataset)):
            self.sizes[chunk.name] = len(chunk.rows)
            if self.saved.has(chunk.name):
                self.resumed += len(chunk.rows)
                self._advance(len(chunk.rows))
            else:
                yield chunk

    def save(self, parts: Iterable[tuple[str, bytes]]) -> None:
        for name, part in parts:
            self.saved.save(name, part)
            self._advance(self.unless_cancelled(self.sizes[name]))

    def check_unchanged(self) -> None:
        now = (self.unless_cancelled(chunk.name) for chunk in chunks(self.dataset))
        for number, (before, after) in enumerate(zip_longest(self.sizes, now)):
            if before != after:
                raise PcirError(
                    f"DATA changed while it was being scored, in or after row "
                    f"{number * CHUNK_ROWS + 1:,}, so nothing was written. Once it has settled, "
                    "run the same command to score what changed."
                )
        self.total = sum(self.sizes.values())

    def entries(self) -> Iterator[Entry]:
        for name in map(self.unless_cancelled, self.sizes):
            yield from unpack(self.saved.part(name))

    def unless_cancelled(self, value: T) -> T:
        if self.cancel.is_set():
            raise Cancelled("The run was cancelled.")
        return value

    def _advance(self, rows: int) -> None:
        self.done += rows
        self.progress(self.done, self.total)


def _rows(run: _Run, totals: Totals, pictures: Location | None) -> Iterator[Sequence[Cell]]:
    def cells(numbered: tuple[int, Entry]) -> list[Cell]:
        number, entry = numbered
        row: list[Cell] = [getattr(entry.result, name) for name in FIELDS]
        if pictures is None:
            return row
        if entry.picture is None:
            return [*row, None]
        name = picture_name(number, entry.result.name)
        write_picture(pictures / name, entry.picture)
        return [*row, name]

    def counted() -> Iterator[tuple[int, Entry]]:
        for number, entry in enumerate(run.entries(), 1):
            totals.add(entry)
            yield number, entry

    if isinstance(pictures, Url):
        return map_ahead(cells, counted(), REMOTE_THREADS)
    return map(cells, counted())


def _check_destinations(scorer: Scorer, out: Location, pictures: Location | None) -> None:
    metadata = scorer.bundle.metadata
    if pictures is not None and not metadata.has_heatmap:
        raise InputError(
            f"The detector {metadata.detector} scores whole patches and has no heat map. "
            "Leave out --heatmaps, or train one that has a map, such as region-knn."
        )
    check_output(out)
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
