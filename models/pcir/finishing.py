"""How training and import both end: a calibrated graph is described, and written as a bundle."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from pcir.bundle import NEIGHBOURS, Bundle, write_bundle
from pcir.bundle.metadata import FORMAT_VERSION, Metadata
from pcir.bundle.neighbours import pack_neighbours
from pcir.calibration.conformal import Calibration, scores_needed
from pcir.data import Row, grouped
from pcir.imaging.decode import COLOUR_POLICY
from pcir.runtimes import Runtime
from pcir.scorer import Scorer
from pcir.sites.fit import slide_of
from pcir.slides import whole_slide_scores

log = logging.getLogger(__name__)


def finish_bundle(
    out: Path,
    runtime: Runtime,
    calibration: Calibration,
    contents: dict[str, bytes],
    *,
    held_out: list[Row],
    kept: list[Row],
    force: bool,
    **recorded: Any,
) -> Bundle:
    """Write a new model, whose `Metadata` is `recorded` with the `mpp` of its patches.

    The normal WSIs that gave `held_out` tiles are scored in full, so that later slides get a
    verdict by slide. The `kept` patches go into the bundle, to be shown as nearest normals.
    """
    side, mpp = runtime.side, recorded.pop("mpp")
    metadata = Metadata(
        format_version=FORMAT_VERSION,
        input_size=side,
        mpp=mpp and mpp * recorded["patch_size"] / side,
        has_heatmap=runtime.run(np.zeros((1, side, side, 3), np.uint8)).heatmap is not None,
        colour_policy=COLOUR_POLICY,
        **recorded,
    )
    check = metadata.check
    log.log(logging.INFO if check.verdict == "beats_baseline" else logging.WARNING, check.message)
    if kept:
        contents[NEIGHBOURS] = pack_neighbours(kept, side, lambda x: runtime.run(x).embedding)
    most = 2 * scores_needed(metadata.false_alarm_rate) + 1  # Each takes as long as a new slide.
    tiles = (row for row in held_out if row.position and row.slide_label is False)
    slides = [s for own in grouped(tiles, lambda r: r.site) for s in grouped(own, slide_of)[:most]]
    if slides:
        log.info("Scoring %d held-out normal slides in full.", len(slides))
    scorer = Scorer(Bundle(out, metadata, calibration), runtime)
    scores = whole_slide_scores(scorer, (row for slide in slides for row in slide))
    return write_bundle(out, metadata, calibration.with_slide_scores(scores), contents, force=force)
