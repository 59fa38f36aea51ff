"""Adds a site to a bundle. The graph is not touched, so the model's hash stays the same."""

import logging
from pathlib import Path

from pcir.bundle import Bundle, check_destination, write_bundle
from pcir.calibration.fit import measure, require_patches, warn_of_thin_calibration, with_site
from pcir.data import Dataset, Row
from pcir.data.sampling import balanced_order
from pcir.data.sites import DEFAULT_SITE, site_name
from pcir.errors import InputError
from pcir.progress import track
from pcir.scorer import Scorer

log = logging.getLogger(__name__)


def calibrate_site(
    scorer: Scorer, data: Dataset, site: str, out: Path, *, max_patches: int
) -> Bundle:
    check_destination(out)
    if not site.strip():
        raise InputError("--site is empty. Name the hospital or scanner that DATA is from.")
    bundle, site, rate = scorer.bundle, site_name(site), scorer.false_alarm_rate
    log.info("%s", data.description)
    rows = _rows_of(site, list(data))
    normal = [row for row in rows if not row.label]
    log.info(
        "%d normal rows (%d of them unlabelled); %d anomalous rows are left out.",
        *(len(normal), sum(row.label is None for row in rows), len(rows) - len(normal)),
    )
    if site in bundle.metadata.data.sites:
        log.warning(
            "%s is a training site. Patches that it was fitted on score too low: use others.",
            site,
        )
    chosen = track(balanced_order(normal)[:max_patches], "Calibrating")
    normals = measure(scorer.runtime, chosen, bundle.metadata.input_size)
    require_patches(len(normals), rate, f"The data of {site}")

    calibration = with_site(bundle.calibration, site, normals)
    before, after = bundle.calibration.of(site), calibration.of(site)
    log.info(
        "%s: threshold %.5g from %d patches, in place of %.5g, which flagged %.1f%% of them.",
        *(site, after.threshold(rate), len(normals), before.threshold(rate)),
        100 * (normals.scores > before.threshold(rate)).mean(),
    )
    warn_of_thin_calibration(site, after)
    return write_bundle(out, bundle.metadata, calibration, bundle.contents())


def _rows_of(site: str, rows: list[Row]) -> list[Row]:
    """The rows that name the site, or else those that name none."""
    for wanted in (site, DEFAULT_SITE):
        if chosen := [row for row in rows if row.site == wanted]:
            return chosen
    found = sorted({row.site for row in rows})
    if len(found) == 1:
        log.warning('DATA calls its site "%s". It is calibrated as "%s".', found[0], site)
        return rows
    raise InputError(
        f'DATA has no rows of site "{site}". Its sites are: {", ".join(found)}. Name one of them, '
        "or, if those are slide folders, add --layout slide."
    )
