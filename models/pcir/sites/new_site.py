"""Adding sites to a bundle. The graph is not touched, so only the revision changes."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from pcir.bundle.fingerprints import pixel_hash
from pcir.calibration.conformal import Calibration
from pcir.data import DEFAULT_SITE, Data, Dataset, Row, balanced_order, grouped, site_name, tables
from pcir.data.columns import header_score, heading_key
from pcir.display import Tabular, TextTable, data_frame
from pcir.errors import InputError
from pcir.imaging.patches import Patch
from pcir.imaging.tissue import is_background
from pcir.progress import progress_bar
from pcir.scorer import Scorer
from pcir.sites.fit import measure, require_patches, warn_of_thin_calibration, with_site

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SiteThreshold:
    """One site's new calibration.

    Attributes:
        patches, slides: The distinct normal patches that it rests on, and their slides, if known.
        flagged_before: The share of those patches above the previous threshold.
        resized: Those of them that had another size than the model's input.
        left_out: Normal rows that were read and not used, by reason.
    """

    patches: int
    slides: int
    threshold: float
    previous_threshold: float
    flagged_before: float
    resized: int
    left_out: dict[str, int]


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
        """Return what was resized or left out, and the new revision."""
        notes = []
        for site, own in self.sites.items():
            if own.left_out:
                notes.append(f"{site}: {_reasons(own.left_out)}")
            if own.resized:
                notes.append(f"{site}: {own.resized:,} resized to the model's input.")
        notes += [f"{site} was NOT calibrated. {why}" for site, why in self.failed.items()]
        return [*notes, f"Wrote {self.path}: revision {self.revision}, from {self.parent}."]


def select_sites(dataset: Dataset, site: str | None) -> Dataset:
    """Keep the rows that calibrate `site`, under that name, or else all the rows that name one."""
    found = sorted({row.site for row in dataset})
    if site is None:
        if found == [DEFAULT_SITE]:
            raise InputError("DATA names no site. Give --site NAME, or add a `site` column.")
        if DEFAULT_SITE in found:
            log.warning("The rows that name no site are left out.")
        return replace(
            dataset, rows=lambda: (r for r in dataset if r.site != DEFAULT_SITE), size=None
        )
    if not site.strip():
        raise InputError("--site is empty. Name the hospital or scanner that DATA is from.")
    wanted = next((name for name in (site_name(site), DEFAULT_SITE) if name in found), None)
    if wanted:
        return replace(
            dataset, rows=lambda: (r for r in dataset if r.site == wanted), size=None
        ).at(site)
    if len(found) > 1:
        raise InputError(
            f'DATA has no rows of site "{site_name(site)}". Its sites are: {", ".join(found)}. '
            "Name one of them, or, if those are slide folders, add --layout slide."
        )
    log.warning('DATA calls its site "%s". It is calibrated as "%s".', *found, site_name(site))
    return dataset.at(site)


def warn_of_selected_rows(data: Data, dataset: Dataset) -> None:
    """Warn if DATA is a manifest from `/v1/feedback` with normal patches that reviewers chose."""
    manifests = (file for file in dataset.files if file.suffix.casefold() in (".csv", ".xlsx"))
    saved = [tables.open_table(manifest, header_score) for manifest in manifests]
    for table in [tables.frame_table(data)] if isinstance(data, tables.DataFrame) else saved:
        headings = [heading_key(heading) for heading in table.header]
        if not {"path", "sampling"} <= set(headings):
            continue
        path, sampling = headings.index("path"), headings.index("sampling")
        records = (cells for _, cells in table.records([path, sampling]))
        selected = {
            cells[path]
            for cells in records
            if len(cells) > max(path, sampling) and cells[sampling] == "selected"
        }
        if count := sum(row.path in selected and not row.label for row in dataset):
            log.warning(
                '%d normal rows have the sampling "selected". Reviewers see mostly flagged '
                "patches, so these set the threshold too high, and anomalies will be missed. "
                'Calibrate on the "random" rows alone.',
                count,
            )


def calibrate_sites(
    scorer: Scorer, dataset: Dataset, max_patches: int
) -> tuple[Calibration, dict[str, SiteThreshold], dict[str, str]]:
    """Calibrate each of the dataset's sites that has enough normal patches, and at least one.

    Returns:
        The scorer's calibration with those sites, their figures, and why any other site failed.
    """
    calibration, rate = scorer.bundle.calibration, scorer.false_alarm_rate
    done, failed = {}, {}
    for rows in sorted(grouped(dataset, lambda row: row.site), key=lambda rows: rows[0].site):
        site = rows[0].site
        sample = _Sample(scorer, max_patches)
        chosen = sample.take(_normal_rows(scorer, rows))
        normals = measure(scorer.runtime, chosen, scorer.runtime.side)
        try:
            require_patches(len(normals), rate, f"The data of {site}")
        except InputError as error:
            failed[site] = (
                f"{error} It {_reasons(sample.left_out)}" if sample.left_out else str(error)
            )
            continue
        previous = calibration.of(site).threshold(rate)
        calibration = with_site(calibration, site, normals)
        warn_of_thin_calibration(site, calibration.of(site))
        done[site] = SiteThreshold(
            patches=len(normals),
            slides=calibration.of(site).slide_count,
            threshold=calibration.of(site).threshold(rate),
            previous_threshold=previous,
            flagged_before=float((normals.scores > previous).mean()),
            resized=sample.resized,
            left_out=dict(sample.left_out),
        )
    if not done:
        raise InputError("\n".join(failed.values()))
    if failed:
        log.warning("Left as they were, with too few normal patches: %s.", ", ".join(failed))
    return calibration, done, failed


def _normal_rows(scorer: Scorer, rows: Sequence[Row]) -> list[Row]:
    site, normal = rows[0].site, [row for row in rows if not row.label]
    log.info(
        "%s: %d normal rows (%d of them unlabelled); %d anomalous rows are left out.",
        *(site, len(normal), sum(row.label is None for row in rows), len(rows) - len(normal)),
    )
    if site in scorer.bundle.metadata.data.sites:
        log.warning(
            "%s is a training site. Slides that the model was fitted on score too low: use others.",
            site,
        )
    return balanced_order(normal)


class _Sample:
    """Draws a site's patches, leaving out those that were fitted on or are repeats."""

    def __init__(self, scorer: Scorer, size: int) -> None:
        self._scorer, self._size = scorer, size
        self.left_out: Counter[str] = Counter()
        self.resized = 0

    def take(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Yield decoded rows until there is enough tissue. Bare glass goes along, for drift."""
        fitted, seen = self._scorer.bundle.fitted_hashes() or frozenset(), set[bytes]()
        with progress_bar("Calibrating") as progress:
            for row in takewhile(lambda _: len(seen) < self._size, rows):
                patch = self._scorer.prepare(row).patch
                if not isinstance(patch, Patch):
                    log.warning("Skipped %s: %s", row.path, patch)
                    self.left_out["unreadable"] += 1
                    continue
                decoded = replace(row, image=patch.pixels, mpp=None)
                if is_background(patch.pixels):
                    self.left_out["background"] += 1
                    yield decoded
                elif (digest := pixel_hash(patch.pixels)) in fitted:
                    self.left_out["fitted in training"] += 1
                elif digest in seen:
                    self.left_out["repeats"] += 1
                else:
                    seen.add(digest)
                    self.resized += patch.resized
                    progress(len(seen), min(self._size, len(rows)))
                    yield decoded


def _reasons(left_out: dict[str, int]) -> str:
    counts = ", ".join(f"{reason} ({count:,})" for reason, count in left_out.items())
    return f"left out {counts}."
