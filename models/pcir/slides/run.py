"""From slides to a worklist. A bad slide stops no other, and a stopped run resumes."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from threading import Event
from typing import Any

from pcir.batch.engine import Cancelled
from pcir.batch.output import check_folder
from pcir.batch.provenance import recipe
from pcir.data import Declared, describe_skipped
from pcir.drift import BatchDrift, RunningSum
from pcir.errors import InputError, PcirError
from pcir.scorer import Assess, Scorer, as_scorer
from pcir.slides import resolution
from pcir.slides.results import folder as results
from pcir.slides.results import worklist
from pcir.slides.results.records import Record, folder_name
from pcir.slides.results.worklist import Worklist, WorklistEntry
from pcir.slides.score import score_tiles
from pcir.slides.sources import CheckPath, SlideList, Slides, SlideSource, list_slides
from pcir.slides.tiling.tissue_mask import find_tissue
from pcir.slides.workers import map_slides
from pcir.storage import changed_inputs, recover_folder, refuse_overwrite, write_record, writer_lock

# A slide's entry, what it adds to drift unless it failed, and whether an earlier run scored it.
_Outcome = tuple[WorklistEntry, RunningSum | None, bool]
# These may change without a slide being scored again.
_LISTING = ("path", "file", "patient", "label", "annotations")


def score_slides(
    bundle: str | os.PathLike[str] | Scorer,
    slides: Slides | SlideList,
    out: str | os.PathLike[str],
    *,
    site: str | None = None,
    slide_mpp: float | None = None,
    model_mpp: float | None = None,
    min_age: float = 0,
    false_alarm_rate: float | None = None,
    runtime: str = "auto",
    ray: str | None = None,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
    cancel: Event | None = None,
    assess: Assess | None = None,
    check_path: CheckPath | None = None,
    on_slide: Callable[[WorklistEntry, RunningSum | None], None] | None = None,
    **reading: Any,
) -> Worklist:
    """Score whole slides into a folder of results for each, and `worklist.csv`.

    A slide that cannot be read is an entry of quality `failed`, and no exception. One whose
    results are already there, from the same contents, model and options, is not scored again.

    The keywords up to `force` are the options of `pcir slide`. So are those in `reading`, which say
    how to read `slides`: `layout`, `columns`, `encoding`, `slide_folder` and `annotations`.

    Args:
        progress: Called with the slides that are done, and the total.
        cancel: Set it from any thread, and the run raises `Cancelled` within a few batches.
        assess: Takes the place of `Scorer.assess`. It is called for one batch at a time.
        check_path: Called with each path before it is opened. It refuses one by an `InputError`.
        on_slide: Called as each slide ends, with what it adds to drift, or None if it failed.
    """
    resolution.check_mpp(slide_mpp, "--slide-mpp")
    scorer = as_scorer(bundle, "cpu" if ray else runtime, false_alarm_rate, threads=1, force=force)
    mpp, out = resolution.model_mpp(scorer.bundle, model_mpp, force=force), Path(out).absolute()
    if not isinstance(slides, SlideList):
        declared, sites = Declared(**reading), scorer.bundle.calibration.sites
        slides = list_slides(
            slides, declared, site=site, mpp=slide_mpp, sites=sites, check_path=check_path
        )
    check_folder(out)
    worklist.read_worklist(out)  # A newer format is refused before any slide is scored.
    for name in (worklist.TABLE, worklist.RECORD):
        refuse_overwrite(out / name, slides.files)
    sources, archived, waiting = _sort_out([*slides.slides, *slides.unlisted], out, min_age)

    run = _Run(out, mpp, assess, cancel, check_path)
    if ray is None:  # A caller's hooks cannot go to other processes.
        processes = 1 if assess or cancel or check_path else None
        outcomes = map_slides(scorer, run.score_or_fail, sources, processes)
    else:
        outcomes = _Run(out, mpp).on_ray(ray, runtime, scorer, sources)
    done: list[_Outcome] = []
    report = progress or (lambda done, total: None)
    report(0, len(sources))
    with closing(outcomes):
        for entry, sums, is_resumed in outcomes:
            if on_slide:
                on_slide(entry, sums)
            done.append((entry, sums, is_resumed))
            report(len(done), len(sources))
            run.check_cancelled()
    drift, seen, revision = BatchDrift(scorer.monitor), set(), scorer.bundle.revision
    # In a fixed order, so that a resumed or distributed run sums up as any other does.
    for entry, sums, _ in sorted(done, key=lambda one: (one[0].file, one[0].slide)):
        if sums is not None:
            seen.add(entry.site)
            drift.add_slide(entry.site, entry.slide, sums, patient=entry.patient)
    found = Worklist(
        entries=worklist.ranked([*(entry for entry, *_ in done), *archived], revision),
        resumed=sum(is_resumed for *_, is_resumed in done) + len(archived),
        drift={site: drift.report(site) for site in sorted(seen)},
        waiting=waiting,
        remarks=[f"In SLIDES, {note}." for note in slides.notes + describe_skipped(slides.skipped)],
    )
    if any(row.revision != revision for row in worklist.write_worklist(out, found, revision)):
        found.remarks.append(f"{worklist.TABLE} ranks the slides of other revisions apart, below.")
    return found


def _sort_out(
    listed: Sequence[SlideSource], out: Path, min_age: float
) -> tuple[list[SlideSource], list[WorklistEntry], list[str]]:
    """Return the slides to open, the results of those that were archived, and the newest paths."""
    sources, archived, waiting = [], [], []
    earlier: dict[object, list[WorklistEntry]] = {}
    for entry in worklist.scored_slides(out):
        own_id = None if entry.slide == entry.folder else entry.slide
        # A source may also name a folder that is now empty, or give only a name to look for.
        for place in {entry.slide, entry.path, Path(entry.file), *Path(entry.file).parents}:
            earlier.setdefault((own_id, place), []).append(entry)
    for source in listed:
        place = source.path if source.problem else source.file
        if not os.path.isfile(source.file) and (kept := earlier.get((source.slide, place))):  # noqa: PTH113
            archived += kept
        elif source.is_being_written(min_age):
            waiting.append(source.path)
        elif not (min_age and source.file.is_dir()):  # A scanner's folder is empty on some nights.
            sources.append(source)
    return sources, archived, waiting


@dataclass(frozen=True)
class _Run:
    out: Path
    mpp: float
    assess: Assess | None = None
    cancel: Event | None = None
    check_path: CheckPath | None = None

    def check_cancelled(self) -> None:
        if self.cancel and self.cancel.is_set():
            raise Cancelled("The run was cancelled.")

    def on_ray(
        self, address: str, runtime: str, scorer: Scorer, sources: Sequence[SlideSource]
    ) -> Generator[_Outcome]:
        from pcir.batch.ray import connect

        with connect(address, runtime) as cluster:
            for outcome in cluster.map(scorer, self.score_or_fail, sources):
                if (folder := outcome[0].folder) and not (self.out / folder).exists():
                    raise PcirError(
                        f"A Ray worker's results are not in {self.out} here. Every node needs the "
                        "slides and --out at the same paths."
                    )
                yield outcome

    def score_or_fail(self, scorer: Scorer, source: SlideSource) -> _Outcome:
        stamp = source.stamp()
        known: Record = {
            "path": source.path,
            "file": str(source.file),
            "patient": source.patient,
            "label": source.diagnosis or None,
            "annotations": source.annotations and str(source.annotations),
            "site": source.site,
            "model": scorer.bundle.model,
            "revision": scorer.bundle.revision,
            "modified_ns": stamp and stamp[1],
        }
        try:
            summary, is_resumed = self._score(scorer, source, known)
        except InputError as error:
            known |= {"slide": source.slide or source.file.stem, "quality": "failed", **_finished()}
            # Whatever the reader made of half a file is not the cause.
            changed = f"{source.file} changed while it was read. Run again once it is whole."
            known["message"] = str(error) if source.stamp() == stamp else changed
            return WorklistEntry.from_json(known), None, False
        sums = RunningSum.from_json(summary["drift_sums"])
        # A slide with no tissue counts as one of bare glass.
        sums = sums if sums.count else RunningSum(background=1)
        return WorklistEntry.from_json(summary), sums, is_resumed

    def _score(self, scorer: Scorer, source: SlideSource, known: Record) -> tuple[Record, bool]:
        """Return the slide's summary, and whether an earlier run made it."""
        files, metadata = [source.file, *filter(None, [source.annotations])], scorer.bundle.metadata
        if self.check_path:  # Again, as hours may have passed since the slides were listed.
            for path in files:
                self.check_path(path)
        with source.open(metadata.icc, metadata.input_size, self.mpp) as (grid, annotations):
            folder = self.out / folder_name(slide := grid.slide, source.slide)
            if not folder.exists():
                twins = self.out.glob(f"[!.]*-{slide.fingerprint}")
                folder = next((twin for twin in twins if _was_renamed(source, twin)), folder)
            # Scoring depends only on regions and exclusions.
            is_limited = any(one.is_region or one.is_exclusion for one in annotations.outlines)
            inputs = {
                "format_version": results.FORMAT_VERSION,
                "slide": (name := source.slide or folder.name),
                "folder": folder.name,
                **slide.describe(),
                **known,
                "annotations_sha256": annotations.digest if is_limited else None,
                "model_mpp": self.mpp,
                **recipe(scorer, scorer.runtime.name, heatmaps=True),
            }
            with writer_lock(folder):  # Another run waits here, and then finds the slide done.
                recover_folder(folder)
                earlier = results.read_summary(folder)
                summary = earlier | {key: known[key] for key in _LISTING}
                needed = (folder / file for file in results.FILES if file != results.HEATMAP)
                if not changed_inputs(summary, inputs) and all(map(Path.exists, needed)):
                    if summary != earlier:
                        write_record(folder / results.SUMMARY, summary)
                    return summary, True
                for file in results.FILES:
                    refuse_overwrite(folder / file, files)
                allowed = annotations.allowed_tiles(grid)
                mask = find_tissue(grid, self.check_cancelled)
                hooks: Record = {"assess": self.assess, "check_cancelled": self.check_cancelled}
                tiles = score_tiles(scorer, mask, allowed, source.site, slide=name, **hooks)
                slide.check_unchanged()
                inputs |= _finished()
                return results.write_results(folder, scorer, mask, tiles, inputs), False


def _finished() -> Record:
    return {"finished": datetime.now(UTC).isoformat(timespec="seconds")}


def _was_renamed(source: SlideSource, folder: Path) -> bool:
    """Tell whether a folder of the same contents is this slide's, and not a copy's."""
    summary = results.read_summary(folder)
    file = Path(summary.get("file", source.file))
    is_same = bool(source.slide) or file == source.file or not file.exists()
    return is_same and summary.get("slide") == (source.slide or folder.name)
