"""Which of a site's patches may set its threshold."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np

from pcir.bundle import refuse_chance
from pcir.calibration.screening import MIN_TILES, screen_slides
from pcir.data import Row, balanced_order, grouped
from pcir.progress import track
from pcir.scorer import Scorer
from pcir.sites.fit import CannotCalibrate, Measurements, measure, slide_of

SCREENED_TILES = 200  # Of each slide. A lesion that they miss is too small to move a threshold.


class Normals:
    """One site's normal rows, by their labels or, if none has one, by screening its slides.

    Attributes:
        left_out: The rows that were passed over, by reason.
        set_aside: The slides that screening took for tumour, or None if there was no screening.
    """

    def __init__(self, scorer: Scorer, rows: Sequence[Row], *, force: bool) -> None:
        self._scorer, self._force = scorer, force
        self.left_out: Counter[str] = Counter()
        self.set_aside: list[str] | None = None
        random = [row for row in rows if force or not row.is_selected]
        unknown = [row for row in random if row.is_unknown]
        self.rows = [row for row in random if row.label is False]
        self.left_out += {"chosen by score": len(rows) - len(random)}
        if self.rows or not unknown or not all(row.is_tile and row.slide for row in unknown):
            self.left_out += {"unlabelled": len(unknown)}
        else:
            self.rows = self._screen(unknown)

    def measure(self, size: int) -> Measurements:
        """Score up to `size` distinct patches, from no slide that the model was fitted on."""
        bundle, runtime = self._scorer.bundle, self._scorer.runtime
        hashes = [digest.hex() for digest in bundle.fitted_hashes() or ()]
        read = partial(
            measure,
            runtime,
            side=runtime.side,
            mpp=bundle.metadata.mpp,
            patch_size=bundle.metadata.patch_size,
        )
        found, taken, order = read([]), 0, balanced_order(self.rows)
        while True:
            is_fitted = np.isin(found.digests, hashes)
            # The other patches of such a slide score too low as well.
            slides = set() if self._force else set(found.slides[is_fitted].tolist()) - {""}
            unseen = found[~(is_fitted | np.isin(found.slides, list(slides)))]
            kept = unseen.distinct()
            if len(kept) >= size or taken == len(order):
                break
            more = order[taken : taken + max(size - len(kept), size // 4)]
            found, taken = found + read(track(more, "Calibrating")), taken + len(more)
        self.rows = [row for row in self.rows if slide_of(row) not in slides]
        self.left_out += {
            "background or unreadable": taken - len(found),
            "fitted in training": len(found) - len(unseen),
            "repeats": len(unseen) - len(kept),
        }
        return kept[:size]

    def _screen(self, rows: Sequence[Row]) -> list[Row]:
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
        is_normal, doubt = screen_slides(scores, bundle.calibration.trained_at())
        if doubt and not self._force:
            raise CannotCalibrate(
                f"The normal slides of {rows[0].site} cannot be told from the others: {doubt}. "
                "Give more slides, or their diagnoses in a manifest's column `label`. If none "
                "holds tumour, say so with --all-normal."
            )
        firsts = (own[0] for own in compress(slides, ~is_normal))
        self.set_aside = sorted("/".join(filter(None, (r.patient, r.slide))) for r in firsts)
        return [row for own in compress(slides, is_normal) for row in own]
