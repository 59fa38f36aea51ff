"""The sites that a sweep of weights leaves out, made of rows that the final model is fitted on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pcir.data import Row
from pcir.errors import InputError
from pcir.imaging.decode import ImageSource, read_image, resize
from pcir.imaging.stain import restain
from pcir_training.data.splits import MIN_FITTED, Plan, groups, split_rows

MIN_REAL_SITES = 3  # With fewer, leaving one out leaves the penalty no pair of sites.
MIN_SCORED = 10
MAX_SCORED = 500
SIMULATED_SITE = "stain-simulated"

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class HeldOutSite:
    """One site left out.

    Attributes:
        plan: What to fit on, without that site.
        normals: Of that site, as are `anomalies`.
        familiar: Normal rows of the other sites that are not fitted on.
    """

    site: str
    plan: Plan
    normals: list[Row]
    anomalies: list[Row]
    familiar: list[Row]


@dataclass(frozen=True)
class _Altered:
    source: ImageSource
    alter: Callable[[Pixels], Pixels]

    def read(self) -> Pixels:
        return self.alter(read_image(self.source))


def altered(rows: Iterable[Row], alter: Callable[[Pixels], Pixels]) -> list[Row]:
    """Return the rows with `alter` applied to each image when it is read."""
    return [replace(row, image=_Altered(row.image, alter)) for row in rows]


def magnify_centre(pixels: Pixels) -> Pixels:
    """Make a synthetic lesion: the same stain, and nuclei twice the size in the middle."""
    reach = max(min(pixels.shape[:2]) // 6, 1)
    y, x = pixels.shape[0] // 2, pixels.shape[1] // 2
    centre = resize(pixels[y - reach : y + reach, x - reach : x + reach].copy(), 4 * reach)
    result = pixels.copy()
    result[y - 2 * reach : y + 2 * reach, x - 2 * reach : x + 2 * reach] = centre
    return result


def make_folds(plan: Plan, seed: int) -> list[HeldOutSite]:
    """Leave out each real site in turn or, if there are too few, one simulated site."""
    if len(plan.sites) >= MIN_REAL_SITES:
        return [_fold(plan, site, seed) for site in plan.sites]
    return [_fold(plan, None, seed)]


def _fold(plan: Plan, site: str | None, seed: int) -> HeldOutSite:
    own = [row for row in plan.fitted if row.site == site]
    patients = groups(own)
    others = [row for row in plan.fitted if row.site != site]
    fitted, familiar = _set_aside([r for r in others if r.group not in patients] or others, seed)

    scored = groups(own + familiar)
    known = [row for row in plan.known if row.site != site and row.group not in scored]
    seen, learnt = groups(fitted + known), set(map(id, known))
    anomalies = [
        row
        for row in plan.tuning + plan.known
        if site in (None, row.site) and row.group not in seen and id(row) not in learnt
    ]
    own, anomalies, familiar = own[:MAX_SCORED], anomalies[:MAX_SCORED], familiar[:MAX_SCORED]
    if site is None:
        simulate = partial(restain, haematoxylin=1.4, eosin=0.7)
        own, anomalies = altered(familiar, simulate), altered(anomalies, simulate)
    diagnosed = [row for row in plan.diagnosed if row.site != site and row.group not in scored]
    inner = replace(
        plan, fitted=fitted, known=known, diagnosed=diagnosed, held_out=[], unseen=[], validation=[]
    )
    return HeldOutSite(site or SIMULATED_SITE, inner, own, anomalies, familiar)


def _set_aside(rows: list[Row], seed: int) -> tuple[list[Row], list[Row]]:
    for whole_slides in (True, False):
        fitted, aside = split_rows(rows, MIN_SCORED, seed, whole_slides=whole_slides)
        if len(fitted) >= MIN_FITTED and len(aside) >= MIN_SCORED:
            return fitted, aside
    raise InputError(
        f"--pcir-weight auto has {len(rows)} patches for one of its fits, and needs over "
        f"{MIN_FITTED + MIN_SCORED}. Add patches, or give a weight."
    )
