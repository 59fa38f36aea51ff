"""From slides to a worklist. A bad slide stops no other, and a stopped run resumes."""

import json
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from pcir.batch.engine import Cancelled
from pcir.batch.output import check_folder
from pcir.batch.provenance import recipe
from pcir.bundle import open_bundle
from pcir.drift import BatchDrift, RunningSum
from pcir.errors import InputError, PcirError
from pcir.runtimes import open_runtime
from pcir.scorer import Assess, Scorer
from pcir.slides import resolution
from pcir.slides.annotations import read_annotations
from pcir.slides.manifest import CheckPath, SlideSource
from pcir.slides.readers import open_slide
from pcir.slides.results.folder import (
    FILES,
    FORMAT_VERSION,
    HEATMAP,
    Summary,
    read_summary,
    write_results,
)
from pcir.slides.results.worklist import (
    RECORD,
    TABLE,
    Worklist,
    WorklistEntry,
    by_suspicion,
    read_record,
    write_worklist,
)
from pcir.slides.score import score_tiles
from pcir.slides.sources import Slides, list_slides
from pcir.slides.tiling.grid import Grid
from pcir.slides.tiling.tissue_mask import find_tissue
from pcir.storage import recover_folder, refuse_overwrite, writer_lock


class _Outcome(NamedTuple):
    """One slide's entry, and what it adds to drift unless it failed."""

    entry: WorklistEntry
    sums: RunningSum | None = None
    is_resumed: bool = False


@dataclass(frozen=True)
class _Settings:
    out: Path
    mpp: float
    assess: Assess | None = None
    cancel: Event | None = None
    check_path: CheckPath | None = None

    def check_cancelled(self) -> None:
        if self.cancel and self.cancel.is_set():
            raise Cancelled("The run was cancelled.")


def score_slides(
    bundle: str | os.PathLike[str] | Scorer,
    slides: Slides,
    out: str | os.PathLike[str],
    *,
    site: str | None = None,
    slide_mpp: float | None = None,
    model_mpp: float | None = None,
    false_alarm_rate: float | None = None,
    runtime: str = "auto",
    ray: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    cancel: Event | None = None,
    assess: Assess | None = None,
    check_path: CheckPath | None = None,
    on_slide: Callable[[WorklistEntry, RunningSum], None] | None = None,
) -> Worklist:
    """Score whole slides into a folder of results for each, and `worklist.csv`.

    A slide that cannot be read is an entry of quality `failed`, and no exception. Slides whose
    results are already there, from the same file, model and options, are not scored again.

    Args:
        bundle: The folder that `pcir train` wrote, or a loaded model.
        slides: Files, folders and slide manifests, or a data frame with a manifest's columns.
        out: The folder for the results.
        site: Every slide's, whatever a manifest says.
        slide_mpp: Every slide's µm per pixel, in place of what its file records.
        model_mpp: The µm per pixel of the model's input, in place of the bundle's.
        false_alarm_rate: Overrides the bundle's.
        runtime: What runs the graph.
        ray: "local" or a Ray cluster's address, to spread the slides over its workers.
        progress: Called with the slides that are done, and the total.
        cancel: Set it from any thread, and the run raises `Cancelled` within a few batches.
        assess: Takes the place of `Scorer.assess`. Called from one thread, a batch at a time.
        check_path: Called with each path before it is opened. It refuses one by an `InputError`.
        on_slide: Called for each newly scored slide, with what it adds to drift monitoring.
    """
    resolution.check_mpp(slide_mpp, "--slide-mpp")
    if isinstance(bundle, Scorer):
        rate = bundle.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
        is_same = rate == bundle.false_alarm_rate
        scorer = bundle if is_same else Scorer(bundle.bundle, bundle.runtime, rate)
    else:
        opened = open_bundle(bundle)
        scorer = Scorer(opened, open_runtime(opened, "cpu" if ray else runtime), false_alarm_rate)
    mpp, out = resolution.model_mpp(scorer.bundle, model_mpp), Path(out).absolute()
    listed = list_slides(slides, site=site, mpp=slide_mpp, check_path=check_path)
    check_folder(out)
    read_record(out)  # A newer format is refused before any slide is scored.
    for name in (TABLE, RECORD):
        refuse_overwrite(out / name, listed.files)

    settings = _Settings(out, mpp, assess, cancel, check_path)
    if ray is None:
        outcomes = (_score_or_fail(settings, scorer, source) for source in listed.slides)
    else:
        outcomes = _on_ray(ray, runtime, _Settings(out, mpp), scorer, listed.slides)
    done: list[_Outcome] = []
    report = progress or (lambda done, total: None)
    report(0, len(listed.slides))
    with closing(outcomes):
        for outcome in outcomes:
            if on_slide and outcome.sums is not None and not outcome.is_resumed:
                on_slide(outcome.entry, outcome.sums)
            done.append(outcome)
            report(len(done), len(listed.slides))
            settings.check_cancelled()
    worklist = _worklist(scorer, done)
    write_worklist(out, worklist)
    return worklist


def _on_ray(
    address: str, runtime: str, settings: _Settings, scorer: Scorer, sources: Sequence[SlideSource]
) -> Generator[_Outcome]:
    from pcir.batch.ray import connect

    with connect(address, runtime) as cluster:
        for outcome in cluster.map(scorer, partial(_score_or_fail, settings), sources):
            if (folder := outcome.entry.folder) and not (settings.out / folder).exists():
                raise PcirError(
                    f"A Ray worker's results are not in {settings.out} here. Every node needs "
                    "the slides and --out at the same paths."
                )
            yield outcome


def _worklist(scorer: Scorer, outcomes: Sequence[_Outcome]) -> Worklist:
    drift, sites = BatchDrift(scorer.monitor), set()
    # In a fixed order, so that a resumed or distributed run sums up as any other does.
    for entry, sums, _ in sorted(outcomes, key=lambda one: (one.entry.file, one.entry.slide)):
        if sums is not None:
            sites.add(entry.site)
            drift.add_slide(entry.site, entry.slide, sums, patient=entry.patient)
    return Worklist(
        entries=by_suspicion(outcome.entry for outcome in outcomes),
        resumed=sum(outcome.is_resumed for outcome in outcomes),
        drift={site: drift.report(site) for site in sorted(sites)},
    )


def _score_or_fail(settings: _Settings, scorer: Scorer, source: SlideSource) -> _Outcome:
    identity: dict[str, Any] = {
        "slide": source.slide or source.file.stem,
        "path": source.path,
        "file": str(source.file),
        "site": source.site,
        "patient": source.patient,
        "label": source.diagnosis or None,
        "model": scorer.bundle.model,
        "revision": scorer.bundle.revision,
    }
    try:
        summary, is_resumed = _score(settings, scorer, source, identity)
    except InputError as error:
        return _Outcome(WorklistEntry(**identity, quality="failed", message=str(error)))
    entry = WorklistEntry.from_json(summary | {"path": source.path})
    sums = RunningSum.from_json(summary["drift_sums"])
    # A slide with no tissue counts as one of bare glass.
    return _Outcome(entry, sums if sums.count else RunningSum(background=1), is_resumed)


def _score(
    settings: _Settings, scorer: Scorer, source: SlideSource, identity: dict[str, Any]
) -> tuple[Summary, bool]:
    """Return the slide's summary, and whether an earlier run made it."""
    if source.box is not None:
        raise InputError(f"{source.path} names one tile, not a slide.")
    if settings.check_path:  # Again, as hours may have passed since the slides were listed.
        for path in filter(None, [source.file, source.annotations]):
            settings.check_path(path)
    annotations = read_annotations(source.annotations)
    metadata = scorer.bundle.metadata
    with open_slide(source.file, source.mpp, metadata.icc) as slide:
        grid = Grid.over(slide, metadata.input_size, settings.mpp)
        folder = settings.out / slide.folder_name(source.slide)
        inputs = {
            **identity,
            "slide": source.slide or folder.name,
            "folder": folder.name,
            **slide.describe(),
            "modified_ns": slide.path.stat().st_mtime_ns,
            "annotations_sha256": annotations.digest,
            "model_mpp": settings.mpp,
            **recipe(scorer, scorer.runtime.name, heatmaps=True),
        }
        with writer_lock(folder):  # Another run waits here, and then finds the slide done.
            recover_folder(folder)
            earlier = read_summary(folder)
            has_tables = all((folder / name).exists() for name in FILES if name != HEATMAP)
            if has_tables and _is_done(earlier, inputs):
                return earlier, True
            for name in FILES:
                refuse_overwrite(folder / name, filter(None, [source.annotations, slide.path]))
            allowed = annotations.allowed_tiles(grid)
            mask = find_tissue(grid, settings.check_cancelled)
            tiles = score_tiles(
                scorer,
                mask,
                allowed,
                source.site,
                assess=settings.assess,
                check_cancelled=settings.check_cancelled,
            )
            return write_results(folder, scorer, mask, tiles, inputs), False


def _is_done(summary: Summary, inputs: dict[str, Any]) -> bool:
    wanted = json.loads(json.dumps(inputs)) | {"format_version": FORMAT_VERSION}
    return all(key in summary and summary[key] == value for key, value in wanted.items())
