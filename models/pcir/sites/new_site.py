"""Adding sites to a bundle. The graph is not touched, so only the revision changes."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pcir.calibration.conformal import Calibration
from pcir.calibration.slide_verdict import too_few_slides
from pcir.data import DEFAULT_SITE, Dataset, Row, grouped, site_name
from pcir.display import Tabular, TextTable, data_frame
from pcir.errors import InputError
from pcir.scorer import Scorer
from pcir.sites.fit import CannotCalibrate, require_patches, warn_of_thin_calibration, with_site
from pcir.sites.normals import Normals
from pcir.slides import whole_slide_scores

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SiteThreshold:
    """One site's new calibration.

    Attributes:
        patches, slides: The distinct normal patches that it rests on, and their slides, if known.
        flagged_before: The share of those patches above the previous threshold.
        left_out: Rows that were not used, by reason. Anomalous ones are not counted.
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
class CalibratedBundle(Tabular):
    """The bundle that `pcir.calibrate` wrote. It goes wherever a bundle's path does.

    Attributes:
        parent: The revision that it was made from.
        sites: The sites that this call calibrated.
        failed: Why each other site in DATA could not be.
    """

    path: Path
    model: str
    revision: str
    parent: str
    sites: dict[str, SiteThreshold]
    failed: dict[str, str]

    def __fspath__(self) -> str:
        return str(self.path)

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


def select_sites(dataset: Dataset, site: str | None) -> list[list[Row]]:
    """Return the rows that calibrate `site`, under that name, or else those of each named site."""
    found = {rows[0].site: rows for rows in grouped(dataset, lambda row: row.site)}
    if site is None or not site.strip():
        if site is not None or found.keys() == {DEFAULT_SITE}:
            raise InputError("No site is named. Give --site NAME, or add a `site` column.")
        if found.pop(DEFAULT_SITE, None):
            log.warning("The rows that name no site are left out.")
        return [found[name] for name in sorted(found)]
    name = site_name(site)
    if not (rows := found.get(name) or found.get(DEFAULT_SITE)):
        if len(found) > 1:
            raise InputError(
                f'DATA has no rows of site "{name}". Its sites are: {", ".join(sorted(found))}. '
                "Name one of them, or, if those are slide folders, add --layout slide."
            )
        log.warning('DATA calls its site "%s". It is calibrated as "%s".', *found, name)
    return [[replace(row, site=name) for row in rows or dataset]]


def calibrate_sites(
    scorer: Scorer, sites: Iterable[list[Row]], max_patches: int, *, force: bool = False
) -> tuple[Calibration, dict[str, SiteThreshold], dict[str, str]]:
    """Calibrate each site that has enough normal patches, and at least one.

    Returns:
        The scorer's calibration with those sites, their figures, and why any other site failed.
    """
    done, failed = {}, {}
    for rows in sites:
        try:
            scorer, done[rows[0].site] = _calibrate_site(scorer, rows, max_patches, force)
        except CannotCalibrate as error:
            failed[rows[0].site] = str(error)
    if not done:
        raise InputError("\n".join(failed.values()))
    for site, why in failed.items():
        log.warning("%s was NOT calibrated. %s", site, why)
    return scorer.bundle.calibration, done, failed


def _calibrate_site(
    scorer: Scorer, rows: list[Row], max_patches: int, force: bool
) -> tuple[Scorer, SiteThreshold]:
    site, rate, before = rows[0].site, scorer.false_alarm_rate, scorer.bundle.calibration
    chosen = Normals(scorer, rows, force=force)
    normals = chosen.measure(max_patches)
    left_out = f" It {_reasons(chosen.left_out)}" if chosen.left_out else ""
    if "chosen by score" in chosen.left_out:
        left_out += " Label a random sample, or add --force to use labels that were chosen."
    require_patches(len(normals), rate, f"The data of {site}", left_out)
    calibration = with_site(before, site, normals)
    scorer = Scorer(replace(scorer.bundle, calibration=calibration), scorer.runtime)
    # Slides that screening kept were chosen by their scores, so they cannot promise a rate.
    diagnosed = [row for row in chosen.rows if row.slide_label is False]
    calibration = calibration.with_slide_scores(whole_slide_scores(scorer, diagnosed))
    own, previous = calibration.of(site), before.of(site).threshold(rate)
    warn_of_thin_calibration(site, own)
    wants_verdicts = any(row.is_tile for row in rows) or len(before.of(site).slide_scores)
    if wants_verdicts and (message := too_few_slides(site, len(own.slide_scores), rate)):
        log.warning("%s", message)
    return Scorer(replace(scorer.bundle, calibration=calibration), scorer.runtime), SiteThreshold(
        patches=len(normals),
        slides=own.slide_count,
        threshold=own.threshold(rate),
        previous_threshold=previous,
        flagged_before=float((normals.scores > previous).mean()),
        left_out=dict(chosen.left_out),
        whole_slides=len(own.slide_scores),
        set_aside=chosen.set_aside,
    )


def _reasons(left_out: Mapping[str, int]) -> str:
    counts = ", ".join(f"{reason} ({count:,})" for reason, count in left_out.items())
    return f"left out {counts}."
