"""The public calls: one for each command that uses a model. The commands only print their results.

Progress and warnings go to the `pcir` logger. An argument that several calls share means the same
in each:

- `bundle`: a bundle's folder. Calls that only score also take a `Scorer`.
- `data`: a manifest, a folder, an image or a published data set, by path or URL, or a DataFrame
  with a manifest's columns. `evaluate`, `compare` and `calibrate` also take slides.
- `site`: the site of every row, whatever `data` says.
- `normal`: the normal classes among `data`'s labels. The others are anomalous.
- `layout`: what a folder's levels are, such as "site/slide/label".
- `split`: the splits of `data` to take: names with commas between, or "all".
- `runtime`: "auto", "cpu", "cuda" or "tensorrt".
- `false_alarm_rate`: overrides the bundle's.
- `force`: goes past a refusal that protects the user.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pcir.batch import score_dataset
from pcir.batch.ray import connect
from pcir.batch.result import ScoredTable
from pcir.bundle import (
    Bundle,
    check_destination,
    open_bundle,
    refuse_chance,
    reopening,
    write_bundle,
)
from pcir.bundle.info import BundleInfo
from pcir.bundle.neighbours import Neighbours
from pcir.data import Data, Dataset, check_scale, open_data, rows_of, select_split
from pcir.data.open import Images, OneOrEach
from pcir.data.urls import locate
from pcir.errors import InputError
from pcir.evaluation.compare import Comparison, compare_rows
from pcir.evaluation.evaluate import Evaluation, summarise
from pcir.evaluation.explain import Explanations, explain_rows
from pcir.evaluation.outcomes import score_rows
from pcir.evaluation.report import check_report, comparison_page, evaluation_page, write_report
from pcir.precision.int8 import export_int8
from pcir.progress import progress_bar, track
from pcir.runtimes import open_runtime
from pcir.scorer import Scorer
from pcir.sites.new_site import (
    CalibratedBundle,
    calibrate_sites,
    select_sites,
    warn_of_selected_rows,
)
from pcir.slides import is_slides, open_patches, resolution, whole_slide_scores
from pcir.slides.patches import check_icc
from pcir.slides.sources import Slides
from pcir.storage import writer_lock

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Classes = str | Sequence[str] | None


def load(
    bundle: StrPath,
    *,
    runtime: str = "auto",
    false_alarm_rate: float | None = None,
    threads: int | None = None,
    force: bool = False,
) -> Scorer:
    """Open a bundle for scoring.

    Args:
        bundle: The folder that `pcir train` wrote.
        runtime: What runs the graph.
        false_alarm_rate: Overrides the bundle's.
        threads: For inference on the CPU. The default is every core that the process may use.
        force: Also open a model whose check found it no better than chance.
    """

    def scorer_of(opened: Bundle) -> Scorer:
        if not force:
            refuse_chance(opened)
        return Scorer(opened, open_runtime(opened, runtime, threads), false_alarm_rate)

    return reopening(bundle, scorer_of)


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
    split: str | None = None,
    work: StrPath | None = None,
    ray: str | None = None,
    force: bool = False,
) -> ScoredTable:
    """Score every row of `data` into a table. If it is interrupted, the same call resumes.

    For results in memory, use `Scorer.score`.

    Args:
        bundle: A bundle's folder, or a `Scorer`.
        data: The patches. Their labels are not read.
        out: A .csv or .parquet file, by path or URL.
        site: The site of every row.
        heatmaps: A folder that gets a PNG for each scored patch.
        false_alarm_rate: Overrides the bundle's.
        runtime: What runs the graph.
        layout: What a folder's levels are.
        split: By default, every row is taken.
        work: Where unfinished work is kept. By default, beside `out`.
        ray: Score on a Ray cluster: "HOST:PORT", "auto" or "local".
        force: Also use a model whose check found it no better than chance.
    """
    _refuse_heatmaps_among(data, heatmaps)
    # A batch to each core beats sharing every batch among them.
    scorer = _scorer(bundle, runtime if ray is None else "cpu", false_alarm_rate, force, threads=1)
    dataset = open_data(data, layout=layout, labels=False)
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
    """Show each patch beside its heat map and the normal training patches most like it.

    Args:
        bundle: A bundle that was trained with `--keep-patches`, or its `Scorer`.
        images: What `Scorer.score` takes.
        site: One for all the images, or one for each.
        neighbours: How many training patches to find for each.
        force: Also use a model whose check found it no better than chance.
    """
    if neighbours < 1:
        raise InputError(f"neighbours is {neighbours}. Use 1 or more.")
    scorer = _scorer(bundle, "auto", None, force)
    kept = Neighbours(scorer.bundle)
    return Explanations(explain_rows(scorer, rows_of(images, site), kept, neighbours))


def evaluate(
    bundle: StrPath | Scorer,
    data: Data,
    *,
    report: StrPath | None = None,
    site: str | None = None,
    normal: Classes = None,
    model_mpp: float | None = None,
    false_alarm_rate: float | None = None,
    runtime: str = "auto",
    layout: str | None = None,
    split: str | None = None,
) -> Evaluation:
    """Measure a model on labelled data, by site, slide and patient, beside the trivial baseline.

    Args:
        bundle: A bundle's folder, or a `Scorer`.
        data: Labelled patches or slides.
        report: Also write an HTML page with plots and patches. It needs the `report` extra.
        site: The site of every row.
        normal: The normal classes among the labels.
        model_mpp: For slides, the µm per pixel of a model that does not record it.
        false_alarm_rate: Overrides the bundle's.
        runtime: What runs the graph.
        layout: What a folder's levels are.
        split: By default, all but the training split is taken.
    """
    scorer = _scorer(bundle, runtime, false_alarm_rate, force=True)
    dataset = open_for(scorer.bundle, data, layout, normal, split, "rest", model_mpp).at(site)
    if report is not None:
        check_report(Path(report), dataset)
    outcomes = score_rows(scorer, track(list(dataset), "Scoring"))
    evaluation = summarise(scorer, outcomes, dataset.skipped)
    if report is not None:
        write_report(Path(report), evaluation_page(evaluation, scorer, _name_of(data)))
    return evaluation


def compare(
    a: StrPath | Scorer,
    b: StrPath | Scorer,
    data: Data,
    *,
    report: StrPath | None = None,
    site: str | None = None,
    normal: Classes = None,
    model_mpp: float | None = None,
    false_alarm_rate: float | None = None,
    runtime: str = "auto",
    layout: str | None = None,
    split: str | None = None,
) -> Comparison:
    """Measure two models on the same patches, by site, and list those on which they disagree.

    Args:
        a: The model in service. Slides are tiled at its scale.
        b: The candidate. Differences are B's figure minus A's.
        data: Patches or slides. Without labels, only the verdicts are compared.
        report: Also write an HTML page with plots and patches. It needs the `report` extra.
        site: The site of every row.
        normal: The normal classes among the labels.
        model_mpp: For slides, the µm per pixel of a model that does not record it.
        false_alarm_rate: Overrides both bundles'.
        runtime: What runs the graphs.
        layout: What a folder's levels are.
        split: By default, all but the training split is taken.
    """
    first, second = (_scorer(bundle, runtime, false_alarm_rate, force=True) for bundle in (a, b))
    of_a, of_b = first.bundle.metadata, second.bundle.metadata
    if of_a.icc != of_b.icc and is_slides(data, of_a.input_size):
        raise InputError(
            f"A reads slides with --icc {of_a.icc} and B with --icc {of_b.icc}, so the same tiles "
            "cannot serve both. Run `pcir evaluate` on each."
        )
    dataset = open_for(first.bundle, data, layout, normal, split, "rest", model_mpp).at(site)
    check_scale(dataset, of_b.input_size, of_b.mpp)
    check_icc(dataset, of_b.icc)
    if report is not None:
        check_report(Path(report), dataset)
    comparison = compare_rows(first, second, list(dataset))
    if report is not None:
        write_report(Path(report), comparison_page(comparison, first, second, _name_of(data)))
    return comparison


def calibrate(
    bundle: StrPath,
    data: Data,
    out: StrPath,
    *,
    site: str | None = None,
    name: str | None = None,
    max_patches: int = 2000,
    normal: Classes = None,
    model_mpp: float | None = None,
    runtime: str = "auto",
    layout: str | None = None,
    split: str | None = None,
) -> CalibratedBundle:
    """Give sites their own thresholds and drift references, from their own normal patches.

    Args:
        bundle: A bundle's folder. Its other sites are kept.
        data: Patches or slides. Unlabelled ones count as normal, and anomalous ones are left out.
        out: Where to write the bundle. It may be `bundle`, even while others calibrate it.
        site: The site to calibrate. By default, every site that `data` names.
        name: A new name for the model.
        max_patches: The most to use at each site, spread over slides. Repeats count once.
        normal: The normal classes among the labels.
        model_mpp: For slides, the µm per pixel of a model that does not record it.
        runtime: What runs the graph.
        layout: What a folder's levels are.
        split: By default, the training split is taken.
    """
    if max_patches < 1:
        raise InputError(f"max_patches is {max_patches}. Use 1 or more.")
    # Held from reading to writing, so that a second run starts from what the first one wrote.
    with writer_lock(check_destination(out)):
        scorer = load(bundle, runtime=runtime, force=True)
        source, contents = scorer.bundle, scorer.bundle.contents()
        dataset = open_for(source, data, layout, normal, split, "train", model_mpp)
        dataset = select_sites(dataset, site)
        warn_of_selected_rows(data, dataset)
        calibration, sites, failed = calibrate_sites(scorer, dataset, max_patches)
        recalibrated = Scorer(replace(source, calibration=calibration), scorer.runtime)
        slide_scores = whole_slide_scores(recalibrated, data, dataset, layout=layout)
        calibration = calibration.with_slide_scores({s: slide_scores.get(s, ()) for s in sites})
        metadata = source.metadata.model_copy(update={"name": name or source.metadata.name})
        written = write_bundle(out, metadata, calibration, contents)
    return CalibratedBundle(
        path=written.path,
        model=written.model,
        revision=written.revision,
        parent=source.revision,
        sites=sites,
        failed=failed,
    )


def export(
    bundle: StrPath,
    data: Data,
    out: StrPath,
    *,
    to: Literal["int8"] = "int8",
    normal: Classes = None,
    model_mpp: float | None = None,
    layout: str | None = None,
    split: str | None = None,
) -> BundleInfo:
    """Quantise a bundle for the CPU. The result is written only if it agrees with the original.

    Args:
        bundle: An FP32 bundle's folder.
        data: Normal patches of each site, such as the training data.
        out: Where to write the new bundle.
        to: The precision. A TensorRT engine is built by `pcir_training.export_tensorrt`.
        normal: The normal classes among the labels.
        model_mpp: For slides, the µm per pixel of a model that does not record it.
        layout: What a folder's levels are.
        split: By default, the training split is taken.
    """
    if to != "int8":
        raise InputError(
            f'to is "{to}". pcir.export makes "int8"; for TensorRT, use '
            "pcir_training.export_tensorrt."
        )
    opened = open_bundle(bundle)
    dataset = open_for(opened, data, layout, normal, split, "train", model_mpp)
    return BundleInfo.of(export_int8(opened, dataset, Path(out)))


def _scorer(
    bundle: StrPath | Scorer,
    runtime: str,
    rate: float | None,
    force: bool,
    threads: int | None = None,
) -> Scorer:
    if not isinstance(bundle, Scorer):
        return load(bundle, runtime=runtime, false_alarm_rate=rate, threads=threads, force=force)
    if runtime not in ("auto", bundle.runtime.name):
        raise InputError(
            f"The Scorer runs on {bundle.runtime.name}, not {runtime}. Pass the bundle's folder."
        )
    return bundle if rate is None else Scorer(bundle.bundle, bundle.runtime, rate)


def open_for(
    bundle: Bundle,
    data: Slides,
    layout: str | None,
    normal: Classes,
    split: str | None,
    default: Literal["train", "rest"],
    model_mpp: float | None = None,
) -> Dataset:
    """Open labelled data at a model's scale. Slides are sampled to fit on, and whole to test on."""
    model = bundle.metadata
    mpp = (
        resolution.model_mpp(bundle, model_mpp) if is_slides(data, model.input_size) else model.mpp
    )
    dataset = open_patches(
        data,
        mpp=mpp,
        tile_size=model.input_size,
        icc=model.icc,
        layout=layout,
        normal=normal,
        whole=default == "rest",
    )
    dataset = select_split(dataset, split, default=default)
    check_scale(dataset, model.input_size, mpp)
    log.info("%s", dataset.description)
    return dataset


def _name_of(data: Data) -> str:
    return locate(os.fspath(data)).name if isinstance(data, str | os.PathLike) else "a table"


def _refuse_heatmaps_among(data: Data, heatmaps: StrPath | None) -> None:
    if heatmaps is not None and isinstance(data, str | os.PathLike):
        folder, source = (locate(os.fspath(path)).resolve() for path in (heatmaps, data))
        if Path(str(folder)).is_relative_to(str(source)):
            raise InputError(
                f"--heatmaps {folder} is inside DATA, where the pictures would be taken for "
                "patches. Choose a folder outside it."
            )
