"""Which of a site's patches may set its threshold."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from pcir.bundle import refuse_chance
from pcir.bundle.fingerprints import pixel_hash
from pcir.calibration.screening import MIN_TILES, screen_slides
from pcir.data import Row, balanced_order, grouped
from pcir.imaging.patches import Patch
from pcir.imaging.tissue import is_background
from pcir.progress import track
from pcir.scorer import Scorer
from pcir.sites.fit import CannotCalibrate, Measurements, measure, slide_of

log = logging.getLogger(__name__)

SCREENED_TILES = 200  # Of each slide. A lesion that they miss is too small to move a threshold.


class Normals:
    """One site's normal rows, by their labels or, if none has one, by screening its slides.

    Attributes:
        left_out: The rows that were passed over, by reason.
        set_aside: The slides that screening took for tumour, or None if there was no screening.
    """

    def __init__(self, scorer: Scorer, rows: Sequence[Row], *, force: bool) -> None:
        self._scorer, self._force = scorer, force
        self._fitted_slides: set[str] = set()
        self.left_out: Counter[str] = Counter()
        self.set_aside: list[str] | None = None
        self.resized = 0
        random = [row for row in rows if force or not row.is_selected]
        unknown = [row for row in random if row.is_unknown]
        self.rows = [row for row in random if row.label is False]
        self.left_out += {"chosen by score": len(rows) - len(random)}
        if self.rows or not unknown or not all(row.is_tile and row.slide for row in unknown):
            self.left_out += {"unlabelled": len(unknown)}
        else:
            anomalous = {slide_of(row) for row in rows if row.label}
            self.rows = self._screen(
                rows[0].site, [r for r in unknown if slide_of(r) not in anomalous]
            )

    def measure(self, size: int) -> Measurements:
        """Score up to `size` distinct patches, from no slide that the model was fitted on."""
        found = measure(self._scorer.runtime, self._draw(size), self._scorer.runtime.side)
        seen = np.isin(found.slides, list(self._fitted_slides))
        self.left_out += {"on slides fitted in training": int(seen.sum())}
        self.rows = [row for row in self.rows if slide_of(row) not in self._fitted_slides]
        return found[~seen]

    def _draw(self, size: int) -> Iterator[Row]:
        """Yield decoded rows until there is enough tissue. Bare glass goes along, for drift."""
        fitted, seen = self._scorer.bundle.fitted_hashes() or frozenset(), set[bytes]()
        for row in track(balanced_order(self.rows), "Calibrating"):
            if len(seen) == size:
                return
            if slide_of(row) in self._fitted_slides:
                self.left_out["on slides fitted in training"] += 1
            elif not isinstance(patch := self._scorer.prepare(row).patch, Patch):
                log.warning("Skipped %s: %s", row.path, patch)
                self.left_out["unreadable"] += 1
            elif is_background(patch.pixels):
                self.left_out["background"] += 1
                yield replace(row, image=patch.pixels, mpp=None)
            elif (digest := pixel_hash(patch.pixels)) in fitted:
                self.left_out["fitted in training"] += 1
                if row.slide and not self._force:  # Its other patches score too low as well.
                    self._fitted_slides.add(slide_of(row))
            elif digest in seen:
                self.left_out["repeats"] += 1
            else:
                seen.add(digest)
                self.resized += patch.resized
                yield replace(row, image=patch.pixels, mpp=None)

    def _screen(self, site: str, rows: Sequence[Row]) -> list[Row]:
        bundle, slides, scores = self._scorer.bundle, [], []
        if not self._force:
            refuse_chance(bundle)
        for own in track(grouped(balanced_order(rows), slide_of), "Screening"):
            results = (scored.result for _, scored in self._scorer.stream(own[:SCREENED_TILES]))
            if len(tissue := [r.score for r in results if r.status == "ok"]) < MIN_TILES:
                self.left_out["on slides with too little tissue"] += len(own)
                continue
            slides.append(own)
            scores.append(np.array(tissue))
        sites = bundle.calibration.sites
        known = [sites[name] for name in bundle.calibration.training if name in sites]
        is_normal, doubt = screen_slides(scores, known or [bundle.calibration.pooled])
        if doubt and not self._force:
            raise CannotCalibrate(
                f"The normal slides of {site} cannot be told from the others: {doubt}. "
                "Give more slides, or their diagnoses in a manifest's column `label`. If none "
                "holds tumour, say so with --all-normal."
            )
        firsts = (own[0] for own in compress(slides, ~is_normal))
        self.set_aside = sorted("/".join(filter(None, (r.patient, r.slide))) for r in firsts)
        return [row for own in compress(slides, is_normal) for row in own]
