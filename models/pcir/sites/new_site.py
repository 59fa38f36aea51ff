"""Adding sites to a bundle. The graph is not touched, so only the revision changes."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from pcir.bundle import refuse_chance
from pcir.bundle.info import BundleInfo
from pcir.calibration.conformal import Calibration, scores_needed
from pcir.calibration.screening import MIN_TILES, screen_slides
from pcir.calibration.slide_score import slide_verdict
from pcir.data import DEFAULT_SITE, Dataset, Row, balanced_order, grouped, site_name
from pcir.display import Tabular, TextTable, data_frame
from pcir.errors import InputError
from pcir.progress import track
from pcir.scorer import Scorer
from pcir.sites import fit
from pcir.slides import whole_slide_scores

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

SCREENED_TILES = 200  # Of each slide. A lesion that they miss is too small to move a threshold.


@dataclass(frozen=True, kw_only=True)
class SiteThreshold:
    """One site's new calibration.

    Attributes:
        patches, slides: The distinct normal patches that it rests on, and their slides, if known.
        flagged_before: The share of those patches above the previous threshold.
        left_out: Rows that were not used, by reason.
        whole_slides: The slides diagnosed as normal, on which verdicts by slide rest.
        set_aside: If its slides had no diagnoses, those that may hold tumour. Otherwise None.
    """

    patches: int
    slides: int
    threshold: float
    previous_threshold: float
    flagged_before: float
    left_out: dict[str, int]
    whole_slides: int
    set_aside: list[str] | None


@dataclass(frozen=True, kw_only=True)
class CalibratedBundle(Tabular, BundleInfo):
    """The bundle that `pcir.calibrate` wrote, with its new `sites`, and why any others `failed`."""

    sites: dict[str, SiteThreshold]
    failed: dict[str, str]

    def to_pandas(self) -> "DataFrame":
        """Return a row for each site."""
        return data_frame(({"site": s} | asdict(own) for s, own in self.sites.items()), "site")

    def tables(self) -> dict[str, TextTable]:
        """Return each site's new threshold beside its previous one."""
        rows = [["Site", "Patches", "Slides", "Threshold", "Previous", "Which flagged"]]
        for site, own in self.sites.items():
            counts = f"{own.patches:,}", str(own.slides or "unknown")
            thresholds = f"{own.threshold:.5g}", f"{own.previous_threshold:.5g}"
            rows.append([site, *counts, *thresholds, f"{own.flagged_before:.1%}"])
        return {"": rows}

    def notes(self) -> list[str]:
        """Return what was left out or set aside, and the new revision."""
        notes = []
        for site, own in self.sites.items():
            if own.left_out:
                notes.append(f"{site}: {_reasons(own.left_out)}")
            if own.set_aside is not None:
                names = ", ".join(own.set_aside) or "none"
                notes.append(f"{site}: undiagnosed slides set aside as possible tumour: {names}.")
        return [*notes, f"Wrote {self.path}: revision {self.revision}, from {self.parent}."]


def select_sites(dataset: Dataset, site: str | None) -> dict[str, list[Row]]:
    """Return the rows that calibrate `site`, or else those of each named site."""
    found = {rows[0].site: rows for rows in grouped(dataset, lambda row: row.site)}
    if site is None or not site.strip():
        if site is not None or found.keys() == {DEFAULT_SITE}:
            raise InputError("No site is named. Give --site NAME, or add a `site` column.")
        if found.pop(DEFAULT_SITE, None):
            log.warning("The rows that name no site are left out.")
        return dict(sorted(found.items()))
    name = site_name(site)
    if not (rows := found.get(name) or found.get(DEFAULT_SITE)) and len(found) > 1:
        raise InputError(
            f'DATA has no rows of site "{name}". Its sites are: {", ".join(sorted(found))}. '
            "Name one of them, or, if those are slide folders, add --layout slide."
        )
    return {name: rows or list(dataset)}


def calibrate_sites(
    scorer: Scorer, sites: Mapping[str, list[Row]], max_patches: int, force: bool
) -> tuple[Calibration, dict[str, SiteThreshold], dict[str, str]]:
    """Return the calibration with at least one of these sites, their figures, and any failures."""
    done, failed = {}, {}
    for site, given in sites.items():
        rows = _as_site(given, site, scorer.bundle.calibration, force)
        try:
            scorer, done[site] = _calibrate_site(scorer, rows, max_patches, force)
        except fit.CannotCalibrate as error:
            failed[site] = str(error)
    if not done:
        raise InputError("\n".join(failed.values()))
    for site, why in failed.items():
        log.warning("%s was NOT calibrated. %s", site, why)
    return scorer.bundle.calibration, done, failed


def _as_site(rows: list[Row], site: str, known: Calibration, force: bool) -> list[Row]:
    """Rename the rows' site, unless that gives one of the bundle's sites another's tissue."""
    if (named := rows[0].site) not in (site, DEFAULT_SITE):
        if not force and site in {*known.sites, *known.training}:
            raise InputError(
                f'DATA is from site "{named}", so "{site}" would get another site\'s threshold. '
                f'Give --site "{named}", or correct DATA, or add --force if they are one site.'
            )
        log.warning('DATA calls its site "%s". It is calibrated as "%s".', named, site)
    return [replace(row, site=site) for row in rows]


def _calibrate_site(
    scorer: Scorer, rows: list[Row], max_patches: int, force: bool
) -> tuple[Scorer, SiteThreshold]:
    """Calibrate on the site's normal rows or, if none has a label, on what screening keeps."""
    site, rate, before = rows[0].site, scorer.false_alarm_rate, scorer.bundle.calibration
    random = [row for row in rows if force or not row.is_selected]
    unknown = [row for row in random if row.is_unknown]
    normal, set_aside = [row for row in random if row.label is False], None
    anomalous = len(random) - len(normal) - len(unknown)
    left_out = +Counter({"chosen by score": len(rows) - len(random), "anomalous": anomalous})
    if unknown and not normal and all(row.is_tile and row.slide for row in unknown):
        normal, set_aside = _screen(scorer, unknown, left_out, force)
    else:
        left_out += {"unlabelled": len(unknown)}
    patches, fitted_slides = _measure(scorer, normal, max_patches, left_out, force)
    advice = f" It {_reasons(left_out)}" if left_out else ""
    if len(random) < len(rows):
        advice += " Label a random sample, or add --force to use labels that were chosen."
    fit.require_patches(len(patches), rate, f"The data of {site}", advice)

    calibration = fit.with_site(before, site, patches)
    scorer = Scorer(replace(scorer.bundle, calibration=calibration), scorer.runtime)
    # Slides that screening kept were chosen by their scores, so they cannot promise a rate.
    whole = [r for r in normal if r.slide_label is False and fit.slide_of(r) not in fitted_slides]
    calibration = calibration.with_slide_scores(whole_slide_scores(scorer, whole))
    own, previous = calibration.of(site), before.of(site).threshold(rate)
    message = slide_verdict(0, calibration, site, rate).message
    if message and not force and not slide_verdict(0, before, site, rate).message:
        raise fit.CannotCalibrate(
            f"{site} would lose its verdicts by slide, which need {scores_needed(rate)} whole "
            f"slides that are diagnosed as normal. DATA has {len(own.slide_scores)}. Give more, or "
            "add --force."
        )
    fit.warn_of_thin_calibration(site, own)
    if message and (any(row.is_tile for row in rows) or len(before.of(site).slide_scores)):
        log.warning("%s", message)
    return Scorer(replace(scorer.bundle, calibration=calibration), scorer.runtime), SiteThreshold(
        patches=len(patches),
        slides=own.slide_count,
        threshold=own.threshold(rate),
        previous_threshold=previous,
        flagged_before=float((patches.scores > previous).mean()),
        left_out=dict(left_out),
        whole_slides=len(own.slide_scores),
        set_aside=set_aside,
    )


def _measure(
    scorer: Scorer, rows: list[Row], size: int, left_out: Counter[str], force: bool
) -> tuple[fit.Measurements, set[str]]:
    """Score up to `size` distinct patches, and name the slides left out as training data."""
    model, hashes = scorer.bundle.metadata, [own.hex() for own in scorer.bundle.fitted_hashes()]
    grid, mpp = scorer.bundle.calibration.fourier.grid, model.mpp
    read = partial(fit.measure, scorer.runtime, grid=grid, mpp=mpp, patch_size=model.patch_size)
    found, taken, order = read([], model.input_size), 0, balanced_order(rows)
    while True:
        is_fitted = np.isin(found.digests, hashes)
        # The other patches of such a slide score too low as well.
        slides = set() if force else set(found.slides[is_fitted].tolist()) - {""}
        unseen = found[~(is_fitted | np.isin(found.slides, list(slides)))]
        kept = unseen.distinct()
        if len(kept) >= size or taken == len(order):
            break
        more = order[taken : taken + max(size - len(kept), size // 4)]
        found, taken = found + read(track(more, "Calibrating"), model.input_size), taken + len(more)
    left_out += {
        "background or unreadable": taken - len(found),
        "fitted in training": len(found) - len(unseen),
        "repeats": len(unseen) - len(kept),
    }
    return kept[:size], slides


def _screen(
    scorer: Scorer, rows: list[Row], left_out: Counter[str], force: bool
) -> tuple[list[Row], list[str]]:
    """Return the rows of the slides that look normal, and the names of the other slides."""
    if not force:
        refuse_chance(scorer.bundle)
    slides, scores = [], []
    for own in track(grouped(balanced_order(rows), fit.slide_of), "Screening"):
        results = (scored.result for _, scored in scorer.stream(own[:SCREENED_TILES]))
        if len(tissue := [r.score for r in results if r.status == "ok"]) < MIN_TILES:
            left_out["on slides with too little tissue"] += len(own)
            continue
        slides.append(own)
        scores.append(np.array(tissue))
    is_normal, doubt = screen_slides(scores, scorer.bundle.calibration)
    if doubt and not force:
        raise fit.CannotCalibrate(
            f"The normal slides of {rows[0].site} cannot be told from the others: {doubt}. Give "
            "more slides, or their diagnoses in a manifest's column `label`. If none holds "
            "tumour, say so with --all-normal."
        )
    firsts = (own[0] for own in compress(slides, ~is_normal))
    set_aside = sorted("/".join(filter(None, (row.patient, row.slide))) for row in firsts)
    return [row for own in compress(slides, is_normal) for row in own], set_aside


def _reasons(left_out: Mapping[str, int]) -> str:
    counts = ", ".join(f"{reason} ({count:,})" for reason, count in left_out.items())
    return f"left out {counts}."
