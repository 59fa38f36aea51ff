"""Makes a bundle of an ONNX graph that pcir did not train. It needs no torch."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Unpack

import numpy as np

from pcir.api import Reading, StrPath
from pcir.bundle import (
    GRAPH,
    NEIGHBOURS,
    Bundle,
    check_destination,
    refuse_lost_sites,
    write_bundle,
)
from pcir.bundle.info import BundleInfo
from pcir.bundle.metadata import FORMAT_VERSION, DataCounts, Metadata, SiteCounts
from pcir.bundle.neighbours import pack_neighbours
from pcir.data import (
    Declared,
    Row,
    balanced_order,
    grouped,
    recorded_mpp,
    select_for_fitting,
    select_split,
)
from pcir.errors import ImageError, InputError, require
from pcir.evaluation.baseline import check_against_baseline
from pcir.imaging.decode import COLOUR_POLICY, read_image
from pcir.progress import track
from pcir.provenance import SCORING, library_versions
from pcir.runtimes.onnx import CpuRuntime
from pcir.scorer import Scorer
from pcir.sites.fit import fit_calibration, measure, read_tissue, warn_of_thin_calibration
from pcir.slides import open_patches, whole_slide_scores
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

    if not 0 < false_alarm_rate < 1:
        raise InputError(f"--false-alarm-rate is {false_alarm_rate}. Use one between 0 and 1.")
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
    if not force:
        refuse_lost_sites(out, {row.site for row in normals})

    patch_size, mpp = _usual_side(normals), recorded_mpp(dataset, mpp)
    side = own.side or patch_size
    sample = [patch.pixels for _, patch in islice(read_tissue(anomalies[:8] + normals, side), 24)]
    if not (sample and normals):
        raise InputError("DATA has no normal patches of tissue, which the threshold needs.")
    runtime = CpuRuntime(wrapped := own.wrap(np.stack(sample)))
    held_out, unusual, by_slide = (
        measure(runtime, track(chosen, "Calibrating"), side, patch_size=patch_size)
        for chosen in (normals, anomalies, diagnosed)
    )
    calibration = fit_calibration(held_out, held_out[:0], unusual, false_alarm_rate)
    for site, each in calibration.sites.items():
        warn_of_thin_calibration(site, each)
    sites = {
        own_rows[0].site: SiteCounts(
            fitted=0, held_out=len(own_rows), slides=len({r.slide for r in own_rows} - {None})
        )
        for own_rows in grouped(normals, lambda row: row.site)
    }
    metadata = Metadata(
        format_version=FORMAT_VERSION,
        detector="imported",
        name=name,
        tissue=tissue,
        intended_use=intended_use,
        learnt_from=f"It was trained outside pcir, and imported from {Path(graph).name}.",
        input_size=side,
        patch_size=patch_size,
        mpp=mpp and mpp * patch_size / side,  # Of the graph's own input.
        false_alarm_rate=false_alarm_rate,
        has_heatmap=runtime.run(sample[0][None]).heatmap is not None,
        has_embedding=embedding is not None,
        colour_policy=COLOUR_POLICY,
        seed=0,
        options=own.settings,
        data=DataCounts(
            normal=len(normals),
            unlabelled=0,
            anomalous=len(anomalies),
            unknown=sum(row.is_unknown for row in rows),
            sites=sites,
        ),
        check=check_against_baseline(held_out, unusual, by_slide, calibration, apart=True),
        versions=library_versions((*SCORING, "onnx")),
    )
    contents = {GRAPH: wrapped}
    if kept := balanced_order(normals)[:keep_patches]:
        contents[NEIGHBOURS] = pack_neighbours(kept, side, lambda x: runtime.run(x).embedding)
    scorer = Scorer(Bundle(Path(out), metadata, calibration), runtime)
    calibration = calibration.with_slide_scores(whole_slide_scores(scorer, normals))
    return BundleInfo.of(write_bundle(out, metadata, calibration, contents, force=force))


def _draw(rows: list[Row], limit: int) -> list[Row]:
    """Take up to `limit` rows of each site, spread over its slides."""
    sites = grouped(rows, lambda row: row.site)
    return [row for site in sites for row in balanced_order(site)[:limit]]


def _usual_side(rows: list[Row]) -> int:
    sides: list[int] = []
    for row in balanced_order(rows)[:32]:
        with suppress(ImageError):
            sides.append(min(read_image(row.image).shape[:2]))
    return mode(sides or [96])
