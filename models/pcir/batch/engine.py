"""One run: score the chunks that have no shard yet, and write the table as the shards come in."""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from itertools import chain, zip_longest
from pathlib import Path
from threading import Event

from pcir.batch import output, provenance
from pcir.batch.chunks import CHUNK_ROWS, Chunk, chunks, score_chunk, score_chunks
from pcir.batch.ray import RayCluster
from pcir.batch.result import BatchSummary, Totals
from pcir.batch.tables import WRITERS
from pcir.batch.work import COLUMNS, Entry, Work, default_work, open_work
from pcir.data import Dataset, Row, check_scale
from pcir.data.urls import Location, locate
from pcir.errors import InputError, PcirError
from pcir.imaging.decode import NO_SUCH_FILE
from pcir.parallel import available_cores
from pcir.scorer import Assess, Scorer
from pcir.storage import writer_lock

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

    The arguments are `pcir.score`'s. `progress` is called on this thread with the rows that are
    saved and the total. Once any thread sets `cancel`, `Cancelled` is raised within a few batches.
    `assess` takes the place of `scorer.assess`, and is called for one batch at a time.
    """
    target, pictures = locate(out), None if heatmaps is None else locate(heatmaps)
    model, has_maps = scorer.bundle.metadata, pictures is not None
    if has_maps and not model.has_heatmap:
        raise InputError(
            f"The detector {model.detector} scores whole patches and has no heat map. Leave out "
            "--heatmaps, or train one that has a map, such as the default."
        )
    output.check_output(target, dataset)
    if pictures:
        output.check_folder(pictures)
        output.check_pictures(pictures, dataset)
    runtime = cluster.runtime if cluster else scorer.runtime.name
    recipe = provenance.recipe(scorer, runtime, heatmaps=has_maps)
    # Two runs on one output may have different work folders.
    only_writer = writer_lock(target, wait=False) if isinstance(target, Path) else nullcontext()
    work_folder = open_work(work or default_work(target), recipe, target)

    with _full_disk_explained(target), only_writer, work_folder as saved:
        run, totals = _Run(dataset, saved, progress, cancel), Totals(scorer.monitor)
        unscored = run.unscored(partial(check_scale, side=model.input_size, mpp=model.mpp))
        if cluster:
            shards = cluster.map(scorer, partial(score_chunk, heatmaps=has_maps), unscored)
        else:
            threads = 1 if assess else available_cores()
            shards = score_chunks(scorer, unscored, has_maps, threads, assess, run.check_cancelled)
        with closing(shards), output.atomic_output(target, saved.folder) as table:
            columns = [*COLUMNS, "heatmap"] if has_maps else COLUMNS
            rows = (
                (*entry[:-3], output.picture_name(number, entry)) if has_maps else entry[:-3]
                for number, entry in enumerate(map(totals.add, run.entries(shards)), 1)
            )
            WRITERS[target.suffix.casefold()](table, columns, rows)
            run.check_unchanged()
            # A table of rejections is no answer to a wrong path, and replaces no other table.
            rejected = totals.why_all_rejected()
            if rejected and (rejected.endswith(NO_SUCH_FILE) or target.exists()):
                saved.clear()
                raise InputError(f"{rejected}. Nothing was written to {target}.")
            if pictures:
                output.write_pictures(pictures, chain.from_iterable(map(run.load, run.names)))
            summary = BatchSummary(run.done, run.resumed, totals.sites())
            record = provenance.record(table, scorer, recipe, dataset, run.names, summary)
            output.record_of(target).unlink(missing_ok=True)  # It is not the new table's.
        with output.atomic_output(output.record_of(target), saved.folder) as temporary:
            temporary.write_text(record)
        saved.clear()
    if rejected:
        error = AllRejected(f"{rejected}. {target} has the reason for each.")
        error.summary = summary
        raise error
    return summary


class _Run:
    """How far a run has come. `names` are those of the chunks met so far, in order."""

    def __init__(
        self, dataset: Dataset, saved: Work, progress: OnProgress | None, cancel: Event | None
    ) -> None:
        self._dataset, self._saved, self._progress, self._cancel = dataset, saved, progress, cancel
        self._total, self.done, self.resumed = dataset.size or sum(1 for _ in dataset), 0, 0
        self.names: list[str] = []
        self._awaited: dict[str, int] = {}  # The number of rows in each chunk that is being scored.

    def unscored(self, check: Callable[[Iterable[Row]], None]) -> Iterator[Chunk]:
        self._advance(0)
        for chunk in chunks(self._dataset):
            self.check_cancelled()
            self.names.append(chunk.name)
            if self._saved.has(chunk.name):
                self.resumed += len(chunk.rows)
                self._advance(len(chunk.rows))
            else:
                check(chunk.rows)
                self._awaited[chunk.name] = len(chunk.rows)
                yield chunk

    def entries(self, shards: Iterable[tuple[str, bytes]]) -> Iterator[Entry]:
        """Save shards, which come in any order, and yield all the entries in DATA's order."""
        written = 0
        for name, shard in shards:
            import_module("scipy.special")  # The drift report needs it, when a core would idle.
            self._saved.save(name, shard)
            self._advance(self._awaited.pop(name))
            while written < len(self.names) and self.names[written] not in self._awaited:
                yield from self.load(self.names[written])
                written += 1
        yield from chain.from_iterable(map(self.load, self.names[written:]))

    def load(self, name: str) -> list[Entry]:
        self.check_cancelled()
        return self._saved.load(name)

    def check_unchanged(self) -> None:
        for number, (name, now) in enumerate(zip_longest(self.names, chunks(self._dataset))):
            self.check_cancelled()
            if not now or now.name != name:
                raise PcirError(
                    f"DATA changed while it was being scored, in or after row "
                    f"{number * CHUNK_ROWS + 1:,}, so no table was written. Once it has settled, "
                    "run the same command to score what changed."
                )

    def check_cancelled(self) -> None:
        if self._cancel and self._cancel.is_set():
            raise Cancelled("The run was cancelled.")

    def _advance(self, rows: int) -> None:
        self.done += rows
        if self._progress:
            self._progress(self.done, self._total)
        self.check_cancelled()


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
