"""Makes a bundle of an ONNX graph that pcir did not train. It needs no torch."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from pcir.api import Reading, StrPath
from pcir.bundle import GRAPH, check_destination, refuse_lost_sites
from pcir.bundle.info import BundleInfo
from pcir.bundle.metadata import DataCounts, SiteCounts
from pcir.calibration.conformal import scores_needed
from pcir.data import Declared, Row, balanced_order, grouped, recorded_mpp, select_split
from pcir.data.dataset import select_for_fitting
from pcir.errors import ImageError, InputError, require
from pcir.evaluation.baseline import check_against_baseline
from pcir.finishing import finish_bundle
from pcir.imaging.decode import read_image
from pcir.progress import track
from pcir.provenance import SCORING, library_versions
from pcir.runtimes.onnx import CpuRuntime
from pcir.sites.fit import fit_calibration, measure, read_tissue, slide_of
from pcir.slides import open_patches
from pcir.slides.sources import Slides

log = logging.getLogger(__name__)


def import_model(
    graph: StrPath,
    data: Slides,
    out: StrPath,
    *,
    scaling: str | None = None,
    output: str | None = None,
    class_index: int | None = None,
    embedding: str | None = None,
    keep_patches: int = 0,
    name: str | None = None,
    tissue: str | None = None,
    intended_use: str | None = None,
    mpp: float | None = None,
    tile_size: int | None = None,
    false_alarm_rate: float = 0.05,
    max_patches: int = 2000,
    force: bool = False,
    **reading: Unpack[Reading],
) -> BundleInfo:
    """Calibrate and check an ONNX graph on `data`, and write its bundle, as `pcir import` does.

    The graph gives each image a score that is higher for anomalies. It must not have been trained
    on `data`, whose training split is therefore left out unless `split` names it.
    """
    require("onnx", extra="int8", purpose="Importing a graph")
    from pcir.importing.graph import UserGraph

    scores_needed(false_alarm_rate)  # It refuses what is no rate.
    if not all(size > 0 for size in (mpp, tile_size, max_patches) if size is not None):
        raise InputError("--mpp, --tile-size and --max-patches must be above 0.")
    if keep_patches and not embedding:
        raise InputError("Nearest normal patches are found by an embedding. Add --embedding.")
    check_destination(out)
    own = UserGraph(Path(graph), scaling, output, class_index, embedding)
    declared = replace(Declared(**reading), split="all")  # Labels in any split count.
    dataset = open_patches(data, declared, mpp=mpp, tile_size=tile_size or own.side or 96)
    dataset = select_for_fitting(dataset, declared)
    dataset = select_split(dataset, reading.get("split"), default="rest")
    log.info("%s", dataset.description)
    # Rows that were chosen by their score would bias both the threshold and the check.
    rows = [row for row in dataset if not row.is_selected]
    normals = _draw([row for row in rows if row.label is False], max_patches)
    anomalies = _draw([row for row in rows if row.label], max_patches // 4)
    diagnosed = _draw([row for row in rows if row.label is None and row.slide_label], max_patches)
    by_site = grouped(normals, lambda row: row.site)
    if not force:
        refuse_lost_sites(out, (at[0].site for at in by_site))

    sides: list[int] = []
    for row in balanced_order(normals)[:32]:
        with suppress(ImageError):
            sides.append(min(read_image(row.image).shape[:2]))
    patch_size, mpp = mode(sides or [96]), recorded_mpp(dataset, mpp)
    side = own.side or patch_size
    sample = _pixels(anomalies[:8] + normals, side, 24)
    if not (len(sample) and normals):
        raise InputError("DATA has no normal patches of tissue, which the threshold needs.")
    runtime = CpuRuntime(wrapped := own.wrap(sample))
    for at in () if force else by_site:
        _refuse_training_data(runtime, at)
    held_out, unusual, by_slide = (
        measure(runtime, track(chosen, "Calibrating"), side, patch_size=patch_size)
        for chosen in (normals, anomalies, diagnosed)
    )
    calibration = fit_calibration(held_out, held_out[:0], unusual, false_alarm_rate)
    sites = {}
    for at in by_site:
        slides = {slide_of(row) for row in at if row.slide}
        sites[at[0].site] = SiteCounts(fitted=0, held_out=len(at), slides=len(slides))
    unknown = sum(row.is_unknown for row in rows)
    counts = DataCounts(normal=len(normals), anomalous=len(anomalies), unknown=unknown, sites=sites)
    bundle = finish_bundle(
        Path(out),
        runtime,
        calibration,
        {GRAPH: wrapped},
        held_out=normals,
        kept=balanced_order(normals)[:keep_patches],
        force=force,
        detector="imported",
        name=name,
        tissue=tissue,
        intended_use=intended_use,
        learnt_from=f"Not known: it was imported from {Path(graph).name}. These only calibrate it.",
        patch_size=patch_size,
        mpp=mpp,
        false_alarm_rate=false_alarm_rate,
        has_embedding=embedding is not None,
        options=own.settings,
        data=counts,
        check=check_against_baseline(held_out, unusual, by_slide, calibration, apart=True),
        versions=library_versions((*SCORING, "onnx")),
    )
    return BundleInfo.of(bundle)


def _draw(rows: list[Row], limit: int) -> list[Row]:
    """Take up to `limit` rows of each site, spread over its slides."""
    return [row for own in grouped(rows, lambda r: r.site) for row in balanced_order(own)[:limit]]


def _pixels(rows: list[Row], side: int, count: int) -> NDArray[np.uint8]:
    return np.array([patch.pixels for _, patch, _ in islice(read_tissue(rows, side), count)])


def _refuse_training_data(runtime: CpuRuntime, normals: list[Row]) -> None:
    """Tissue has no upright, so only a graph that knows a patch scores it higher upside down."""
    if len(pixels := _pixels(normals, runtime.side, 64)):
        own, turned = (runtime.run(x).score for x in (pixels, pixels[:, ::-1, ::-1].copy()))
        higher = int((turned > own + own.std() / 10).sum())
        if higher > len(own) / 2 + 2 * len(own) ** 0.5:  # Four standard errors, by the sign test.
            raise InputError(
                f"The graph seems to have been trained on the patches of {normals[0].site}: "
                f"{higher} of {len(own)} score higher upside down. Their threshold would flag far "
                "too much. Give other slides, or add --force if these images have an upright."
            )
