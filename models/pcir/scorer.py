"""The one scorer behind Python calls, evaluation, REST and jobs."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.bundle import Bundle, refuse_chance, reopening
from pcir.data import Images, OneOrEach, Row, read_row, rows_of
from pcir.drift.monitor import Monitor
from pcir.errors import BundleError, ImageError, InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.imaging.patches import Patch
from pcir.imaging.tissue import stain_focus_and_background
from pcir.parallel import batched
from pcir.results import Result, Results
from pcir.runtimes import Runtime, open_runtime

log = logging.getLogger(__name__)

_PIXELS_AT_ONCE = 128 * 96**2  # With fewer, each call's own cost is a twentieth of a fast run.


class Prepared(NamedTuple):
    """A decoded patch, or why there is none, with what its caller said and asked."""

    row: Row
    patch: Patch | ImageError
    heatmap: bool = False


class Scored(NamedTuple):
    """A result, and for a patch of tissue what it adds to drift."""

    result: Result
    observation: NDArray[np.floating] | None = None


# `Scorer.assess`, or a stand-in with which the server lets live requests go first.
Assess = Callable[[Sequence[Prepared]], Sequence[Scored]]


class Scorer:
    """Scores patches with one bundle; safe to share between threads. `pcir.load` makes one.

    `score`, `embed` and `describe` are the public methods. The others are the stages of `score`,
    apart so that the server and the batch engine can run them on different threads.
    """

    def __init__(
        self, bundle: Bundle, runtime: Runtime, false_alarm_rate: float | None = None
    ) -> None:
        if runtime.side != bundle.metadata.input_size:
            raise BundleError(
                f"{bundle.path} is damaged: its graph takes {runtime.side} px, and its index says "
                f"{bundle.metadata.input_size}."
            )
        if false_alarm_rate is None:
            false_alarm_rate = bundle.metadata.false_alarm_rate
        bundle = bundle.with_metadata(false_alarm_rate=false_alarm_rate)
        self.bundle = replace(bundle, calibration=bundle.calibration.at_rate(false_alarm_rate))
        self.runtime = runtime
        self.false_alarm_rate = false_alarm_rate
        # How many patches a thread of a long run takes at once: whole batches of the runtime's.
        step = runtime.max_batch
        self.bulk_size = step * max(1, _PIXELS_AT_ONCE // (step * runtime.side**2))

    @cached_property
    def monitor(self) -> Monitor:
        """The drift monitor of the bundle's sites."""
        return Monitor(self.bundle.calibration, self.bundle.model, self.false_alarm_rate)

    def score(
        self,
        images: Images,
        site: OneOrEach = None,
        *,
        slide: OneOrEach = None,
        heatmap: bool = False,
    ) -> Results:
        """Give one result for each image, in order.

        An image that cannot be read, or is not a patch at the model's scale, gives a `rejected`
        result and not an exception.

        `images` are paths, encoded files, PIL images, uint8 arrays or tensors with channels first
        or last, a stack of those, or a DataFrame with a manifest's columns. `site` and `slide` are
        one for all the images, or one for each. `heatmap` adds each one's map of raw scores.
        """
        rows = rows_of(images, site, slide)
        return Results(scored.result for _, scored in self.stream(rows, heatmap=heatmap))

    def embed(self, images: Images) -> NDArray[np.float32]:
        """Give the detector's embedding of each image, as N×D. `images` is as for `score`.

        An image that `score` would reject gets a row of NaN, and a warning says why.
        """
        if not self.bundle.metadata.has_embedding:
            raise InputError(f"{self.bundle.path} was imported from a graph with no embedding.")
        return self.embed_rows(rows_of(images))

    def embed_rows(self, rows: Iterable[Row]) -> NDArray[np.float32]:
        """Embed rows, which unlike bare images have their scale and shape."""
        width = len(self.bundle.calibration.fourier.frequencies)
        parts = [np.empty((0, width), np.float32)]
        for batch in batched(map(self.prepare, rows), self.runtime.max_batch):
            parts.append(np.full((len(batch), width), np.nan, np.float32))
            if readable := _readable(batch):
                pixels = np.array([patch.pixels for patch in readable.values()])
                parts[-1][list(readable)] = self.runtime.run(pixels).embedding
            for item in batch:
                if isinstance(item.patch, ImageError):
                    log.warning("Image %s has no embedding: %s.", item.row.path, item.patch)
        return np.concatenate(parts)

    def describe(self) -> dict[str, Any]:
        """Return what `pcir inspect` prints."""
        return self.bundle.describe()

    def stream(
        self, rows: Iterable[Row], *, heatmap: bool = False
    ) -> Iterator[tuple[Prepared, Scored]]:
        """Score rows in order, holding one batch at a time."""
        prepared = (self.prepare(row, heatmap=heatmap) for row in rows)
        for batch in batched(prepared, self.runtime.max_batch):
            yield from zip(batch, self.assess(batch), strict=True)

    def prepare(self, row: Row, *, heatmap: bool = False, max_side: int = MAX_SIDE) -> Prepared:
        """Decode a row's image to the model's size, unless its shape or its scale is wrong."""
        model = self.bundle.metadata
        patch = read_row(
            row, model.input_size, mpp=model.mpp, patch_size=model.patch_size, max_side=max_side
        )
        return Prepared(row, patch, heatmap)

    def assess(self, batch: Sequence[Prepared]) -> list[Scored]:
        """Run at most `runtime.max_batch` patches, of any sites, through graph and calibration."""
        readable = _readable(batch)
        scored = self._predict([batch[i] for i in readable], list(readable.values()))
        return [
            next(scored) if index in readable else self._rejected(item.row, item.patch)
            for index, item in enumerate(batch)
        ]

    def _predict(self, items: Sequence[Prepared], patches: Sequence[Patch]) -> Iterator[Scored]:
        """All arithmetic is done on the whole batch, and only the results are built one by one."""
        pixels, calibration = np.array([patch.pixels for patch in patches]), self.bundle.calibration
        scores, embeddings, maps = self.runtime.run(pixels)
        statistics, is_glass = stain_focus_and_background(pixels, calibration.fourier.grid)
        sites, p_values = np.array([item.row.site for item in items]), np.empty(len(items))
        for site in set(sites.tolist()):
            p_values[sites == site] = calibration.of(site).p_values(scores[sites == site])
        flagged = (p_values <= self.false_alarm_rate) & ~is_glass
        features = calibration.fourier.drift_features(statistics, embeddings)
        observations = np.concatenate([features, flagged[:, None]], axis=1)
        columns = (column.tolist() for column in (scores, p_values, flagged, is_glass))
        for index, (score, p_value, is_anomaly, glass) in enumerate(zip(*columns, strict=True)):
            row, _, wants_heatmap = items[index]
            if not math.isfinite(score):
                yield self._rejected(row, f"the model gave a score of {score}")
                continue
            result = Result(
                name=row.path,
                site=row.site,
                slide=row.slide,
                calibrated=row.site in calibration.sites,
                status="background" if glass else "ok",
                score=score,
                p_value=p_value,
                is_anomaly=is_anomaly,
                message=patches[index].message,
                heatmap=maps[index].tolist() if wants_heatmap and maps is not None else None,
            )
            yield Scored(result, None if glass else observations[index])

    def _rejected(self, row: Row, why: object) -> Scored:
        known: dict[str, Any] = {"name": row.path, "site": row.site, "slide": row.slide}
        is_own = row.site in self.bundle.calibration.sites
        return Scored(Result(**known, calibrated=is_own, status="rejected", message=str(why)))


def as_scorer(
    bundle: str | os.PathLike[str] | Scorer,
    runtime: str,
    rate: float | None,
    *,
    threads: int | None = None,
    force: bool = False,
) -> Scorer:
    """Open a bundle as `pcir.load` does, or give a `Scorer` this false-positive rate."""

    def scorer_of(opened: Bundle) -> Scorer:
        if not force:
            refuse_chance(opened, bundle)
        return Scorer(opened, open_runtime(opened, runtime, threads), rate)

    if not isinstance(bundle, Scorer):
        return reopening(bundle, scorer_of)
    if runtime not in ("auto", bundle.runtime.name):
        raise InputError(
            f"The Scorer runs on {bundle.runtime.name}, not {runtime}. Pass the bundle's folder."
        )
    return bundle if rate is None else Scorer(bundle.bundle, bundle.runtime, rate)


def _readable(batch: Sequence[Prepared]) -> dict[int, Patch]:
    return {index: item.patch for index, item in enumerate(batch) if isinstance(item.patch, Patch)}
