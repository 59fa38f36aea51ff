"""The public calls: one for each command that uses a model. The commands only print their results.

Progress and warnings go to the `pcir` logger. An argument that several calls share means the same
in each:

- `bundle`: a bundle's folder, or its tag or revision in the store. Calls that write no bundle also
  take a `Scorer`.
- `data`: a manifest, a folder, an image or a published data set, by path or URL, or a DataFrame
  with a manifest's columns. All but `score` also take slides.
- `site`: the site of every row, whatever `data` says.
- `model_mpp`: the µm per pixel of a model that does not record it, for reading slides.
- `runtime`: "auto", "cpu", "cuda" or "tensorrt".
- `false_alarm_rate`: overrides the bundle's.
- `report`: an HTML page to write, with plots and patches. It needs the `report` extra.
- `force`: goes past a refusal that protects the user.
"""

import logging
import math
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from pcir.batch import score_dataset
from pcir.batch.ray import connect
from pcir.batch.result import ScoredTable
from pcir.bundle import Bundle, check_destination, open_bundle, reopening, write_bundle
from pcir.bundle.info import BundleInfo
from pcir.bundle.neighbours import Neighbours
from pcir.data import (
    Columns,
    Data,
    Dataset,
    Declared,
    Images,
    Normal,
    OneOrEach,
    check_scale,
    open_data,
    rows_of,
    select_for_fitting,
    select_split,
)
from pcir.data.urls import locate
from pcir.errors import InputError
from pcir.evaluation.compare import Comparison, compare_rows
from pcir.evaluation.evaluate import Evaluation, summarise
from pcir.evaluation.explain import Explanations, explain_rows
from pcir.evaluation.outcomes import score_rows, without_biased_labels
from pcir.evaluation.report import check_report, report_comparison, report_evaluation
from pcir.precision.int8 import export_int8
from pcir.progress import progress_bar, track
from pcir.scorer import Scorer, as_scorer
from pcir.sites.new_site import CalibratedBundle, calibrate_sites, select_sites
from pcir.slides import is_slides, open_patches, resolution
from pcir.slides.patches import check_icc
from pcir.storage import writer_lock

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]


class Reading(TypedDict, total=False):
    """The keywords that say how to read labelled `data`. They are the commands' options."""

    layout: str | None
    columns: Columns
    encoding: str | None
    normal: Normal
    all_normal: bool
    split: str | None
    slide_folder: StrPath | None
    annotations: StrPath | None


def load(
    bundle: StrPath,
    *,
    runtime: str = "auto",
    false_alarm_rate: float | None = None,
    threads: int | None = None,
    force: bool = False,
) -> Scorer:
    """Open a bundle for scoring. One that its check found no better than chance needs `force`.

    On the CPU it runs on `threads` threads: by default, one for each core that it may use.
    """
    return as_scorer(bundle, runtime, false_alarm_rate, threads=threads, force=force)


def inspect(bundle: StrPath) -> BundleInfo:
    """Check every file of a bundle, and say what it holds. It needs no runtime."""
    return reopening(bundle, BundleInfo.of)


def score(
    bundle: StrPath | Scorer,
    data: Data,
    out: StrPath,
    *,
    site: str | None = None,
    heatmaps: StrPath | None = None,
    false_alarm_rate: float | None = None,
    runtime: str = "auto",
    layout: str | None = None,
    columns: Columns = None,
    encoding: str | None = None,
    split: str | None = None,
    work: StrPath | None = None,
    ray: str | None = None,
    force: bool = False,
) -> ScoredTable:
    """Score every row of `data` into `out`, a .csv or .parquet file by path or URL.

    If it is interrupted, the same call resumes from `work`, which is beside `out` by default.
    The folder `heatmaps` gets a PNG for each patch. `ray` is a Ray cluster to score on:
    "HOST:PORT", "auto" or "local". For results in memory, use `Scorer.score`.
    """
    declared = Declared(layout=layout, columns=columns, encoding=encoding)
    if heatmaps is not None and isinstance(data, str | os.PathLike):
        folder, source = (locate(os.fspath(path)).resolve() for path in (heatmaps, data))
        if Path(str(folder)).is_relative_to(str(source)):
            raise InputError(
                f"--heatmaps {folder} is inside DATA, where the pictures would be taken for "
                "patches. Choose a folder outside it."
            )
    # A batch to each core beats sharing every batch among them.
    scorer = as_scorer(
        bundle, runtime if ray is None else "cpu", false_alarm_rate, force=force, threads=1
    )
    dataset = open_data(data, declared, labels=False, sites=scorer.bundle.calibration.sites)
    dataset = select_split(dataset, split or "all", default="rest").at(site)
    check_icc(dataset, scorer.bundle.metadata.icc)
    log.info("%s", dataset.description)
    if runtime == "auto" and scorer.bundle.metadata.precision == "int8":
        runtime = "cpu"  # Also where the cluster has GPUs.
    workers = nullcontext() if ray is None else connect(ray, runtime)
    with workers as cluster, progress_bar("Scoring") as progress:
        summary = score_dataset(
            scorer,
            dataset,
            os.fspath(out),
            work=None if work is None else Path(work),
            heatmaps=None if heatmaps is None else os.fspath(heatmaps),
            progress=progress,
            cluster=cluster,
        )
    return ScoredTable(
        **vars(summary),
        out=locate(os.fspath(out)),
        model=scorer.bundle.model,
        revision=scorer.bundle.revision,
        skipped=dict(dataset.skipped),
    )


def explain(
    bundle: StrPath | Scorer,
    images: Images,
    site: OneOrEach = None,
    *,
    neighbours: int = 3,
    force: bool = False,
) -> Explanations:
    """Show each patch beside its heat map and the `neighbours` training patches most like it.

    The model must have been trained with `--keep-patches`. `images` is as for `Scorer.score`.
    """
    if neighbours < 1:
        raise InputError(f"neighbours is {neighbours}. Use 1 or more.")
    scorer = as_scorer(bundle, "auto", None, force=force)
    kept = Neighbours(scorer.bundle)
    return Explanations(explain_rows(scorer, rows_of(images, site), kept, neighbours))


def evaluate(
    bundle: StrPath | Scorer,
    data: Data,
    *,
    report: StrPath | None = None,
    site: str | None = None,
    model_mpp: float | None = None,
    false_alarm_rate: float | None = None,
    runtime: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Evaluation:
    """Measure a model on labelled patches or diagnosed slides, beside the colour baseline.

    By default, all but the training split is taken. Labels that were chosen by score, and those of
    slides that the model was fitted on, count only with `force`.
    """
    scorer, declared = as_scorer(bundle, runtime, false_alarm_rate, force=True), Declared(**reading)
    dataset = open_for_model(scorer.bundle, data, declared, model_mpp, to_test=True).at(site)
    if report is not None:
        check_report(Path(report), dataset)
    outcomes = score_rows(scorer, track(list(dataset), "Scoring"))
    outcomes = outcomes if force else without_biased_labels(outcomes)[0]
    evaluation = summarise(scorer, outcomes, dataset.skipped)
    if not ((total := evaluation.overall).normal or total.anomalous or total.slides):
        raise InputError(
            f"DATA has no readable, labelled patch ({total.unlabelled} have no label and "
            f"{total.rejected} cannot be read). {dataset.doubt or 'Add a `label` column.'}"
        )
    if report is not None:
        report_evaluation(Path(report), evaluation, scorer, _name_of(data))
    return evaluation


def compare(
    a: StrPath | Scorer,
    b: StrPath | Scorer,
    data: Data,
    *,
    report: StrPath | None = None,
    site: str | None = None,
    model_mpp: float | None = None,
    false_alarm_rate: float | None = None,
    runtime: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Comparison:
    """Measure the candidate `b` against `a`, the model in service, on the same patches or slides.

    Differences are B's figure minus A's. `data` is read as by `evaluate`, at A's scale. Without
    labels, only the verdicts are compared.
    """
    first, second = (as_scorer(bundle, runtime, false_alarm_rate, force=True) for bundle in (a, b))
    of_a, of_b, declared = first.bundle.metadata, second.bundle.metadata, Declared(**reading)
    if of_a.icc != of_b.icc and is_slides(data, of_a.input_size, declared=declared):
        raise InputError(
            f"A reads slides with --icc {of_a.icc} and B with --icc {of_b.icc}, so the same tiles "
            "cannot serve both. Run `pcir evaluate` on each."
        )
    dataset = open_for_model(first.bundle, data, declared, model_mpp, to_test=True).at(site)
    check_scale(dataset, of_b.input_size, of_b.mpp)
    check_icc(dataset, of_b.icc)
    if report is not None:
        check_report(Path(report), dataset)
    comparison = compare_rows(first, second, list(dataset), force=force)
    if report is not None:
        report_comparison(Path(report), comparison, first, second, _name_of(data))
    return comparison


def calibrate(
    bundle: StrPath,
    data: Data,
    out: StrPath,
    *,
    site: str | None = None,
    name: str | None = None,
    max_patches: int = 2000,
    model_mpp: float | None = None,
    runtime: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> CalibratedBundle:
    """Give `site`, or every site in `data`, its own threshold and drift reference.

    It takes up to `max_patches` normal patches of each, from the training split if there is one.
    Where a site has only undiagnosed slides, it finds the normal ones itself. The bundle keeps its
    other sites, and records any new `name` or `model_mpp`. `out` may be `bundle`, even while others
    calibrate it.
    """
    if max_patches < 1:
        raise InputError(f"max_patches is {max_patches}. Use 1 or more.")
    # Held from reading to writing, so that a second run starts from what the first one wrote.
    with writer_lock(check_destination(out)):
        loaded = load(bundle, runtime=runtime, force=True)
        source, contents = _at_mpp(loaded.bundle, model_mpp, force), loaded.bundle.contents()
        rows = select_sites(open_for_model(source, data, Declared(**reading)), site)
        scorer = Scorer(source, loaded.runtime)
        calibration, sites, failed = calibrate_sites(scorer, rows, max_patches, force)
        metadata = source.with_metadata(name=name or source.metadata.name).metadata
        written = write_bundle(out, metadata, calibration, contents, force=force)
        return CalibratedBundle.of(written, sites=sites, failed=failed)


def export(
    bundle: StrPath,
    data: Data,
    out: StrPath,
    *,
    to: Literal["int8"] = "int8",
    model_mpp: float | None = None,
    force: bool = False,
    **reading: Unpack[Reading],
) -> BundleInfo:
    """Quantise an FP32 bundle for the CPU, with every site's calibration.

    It is written only if it agrees with the original on `data`, such as the training data. With
    labels there, it may lose no more than 0.01 of AUROC without `force`.
    """
    if to != "int8":
        raise InputError(f'to is "{to}". Use "int8", or else pcir_training.export_tensorrt.')
    opened = _at_mpp(open_bundle(bundle), model_mpp, force)
    dataset = open_for_model(opened, data, Declared(**reading))
    return BundleInfo.of(export_int8(opened, dataset, Path(out), force=force))


def open_for_model(
    bundle: Bundle,
    data: Data,
    declared: Declared,
    model_mpp: float | None = None,
    *,
    to_test: bool = False,
) -> Dataset:
    """Open labelled data at a model's scale. Slides are sampled to fit on, and whole to test on."""
    side, icc, mpp = bundle.metadata.input_size, bundle.metadata.icc, bundle.metadata.mpp
    if is_slides(data, side, declared=declared):
        mpp = resolution.model_mpp(bundle, model_mpp)
    sites = bundle.calibration.sites
    dataset = open_patches(
        data, declared, mpp=mpp, tile_size=side, icc=icc, sites=sites, whole=to_test
    )
    if to_test:
        dataset = select_split(dataset, declared.split, default="rest")
    if declared.all_normal or not to_test:
        declared = replace(declared, split="all") if to_test else declared
        dataset = select_for_fitting(dataset, declared, can_screen=True)
    check_scale(dataset, side, mpp)
    log.info("%s", dataset.description)
    return dataset


def _at_mpp(bundle: Bundle, mpp: float | None, force: bool) -> Bundle:
    """Record `--model-mpp`, since a calibration holds only at the scale at which it was made."""
    resolution.check_mpp(mpp, "--model-mpp")
    recorded = bundle.metadata.mpp
    if mpp and recorded and not (force or math.isclose(mpp, recorded, rel_tol=0.02)):
        raise InputError(
            f"{bundle.path} records {recorded:g} µm per pixel, and --model-mpp is {mpp:g}. Leave "
            "out the option, or add --force to change the model's scale for every site."
        )
    return bundle.with_metadata(mpp=mpp or recorded)


def _name_of(data: Data) -> str:
    return locate(os.fspath(data)).name if isinstance(data, str | os.PathLike) else "a table"
