"""The one scorer behind Python calls, evaluation, REST and jobs."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pcir.bundle import Bundle
from pcir.data import Row
from pcir.data.sites import site_name
from pcir.drift import Monitor
from pcir.errors import BundleError, ImageError, InputError
from pcir.imaging.decode import MAX_SIDE, ImageSource
from pcir.imaging.patches import Patch, read_patch
from pcir.imaging.tissue import is_background, stain_and_focus
from pcir.results import Result
from pcir.runtimes import Runtime


class Prepared(NamedTuple):
    """A decoded patch, or why there is none, with what its caller said and asked."""

    row: Row
    patch: Patch | ImageError
    heatmap: bool = False


class Scored(NamedTuple):
    """A result, and for an `ok` patch what it adds to a drift `Window`."""

    result: Result
    observation: NDArray[np.floating] | None = None


class _Measured(NamedTuple):
    score: float
    is_background: bool
    view: NDArray[np.floating]
    heatmap: NDArray[np.float32] | None


class Scorer:
    """Scores patches with one bundle; safe to share between threads. `pcir.load` makes one.

    `score` and `describe` are the public methods. The others are the stages of `score`, apart
    so that the server and the batch engine can run them on different threads.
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
        bundle = replace(
            bundle,
            metadata=bundle.metadata.model_copy(update={"false_alarm_rate": false_alarm_rate}),
            calibration=bundle.calibration.at_rate(false_alarm_rate),
        )
        self.bundle = bundle
        self.runtime = runtime
        self.false_alarm_rate = false_alarm_rate
        self.monitor = Monitor(bundle.model, bundle.calibration, false_alarm_rate)

    def score(
        self,
        images: Iterable[ImageSource],
        site: str | None = None,
        *,
        slide: str | None = None,
        heatmap: bool = False,
    ) -> list[Result]:
        """One result for each path, encoded file, PIL image or uint8 array, in order.

        An image that cannot be read gives a `rejected` result, not an exception.
        """
        rows = (Row(name, image, site_name(site), slide=slide) for name, image in named(images))
        return [scored.result for _, scored in self.stream(rows, heatmap=heatmap)]

    def describe(self) -> dict[str, Any]:
        """What `pcir inspect` prints."""
        return self.bundle.describe()

    def stream(
        self, rows: Iterable[Row], *, heatmap: bool = False
    ) -> Iterator[tuple[Prepared, Scored]]:
        prepared = (self.prepare(row, heatmap=heatmap) for row in rows)
        while batch := list(islice(prepared, self.runtime.max_batch)):
            yield from zip(batch, self.assess(batch), strict=True)

    def prepare(self, row: Row, *, heatmap: bool = False, max_side: int = MAX_SIDE) -> Prepared:
        side = self.bundle.metadata.input_size
        return Prepared(row, read_patch(row.image, side, max_side=max_side), heatmap)

    def assess(self, batch: Sequence[Prepared]) -> list[Scored]:
        """Run at most `runtime.max_batch` patches, of any sites, through graph and calibration."""
        patches = [item.patch for item in batch if isinstance(item.patch, Patch)]
        measured = self._measure(patches)
        return [
            self._judge(item, item.patch, next(measured))
            if isinstance(item.patch, Patch)
            else Scored(self._result(item.row, status="rejected", message=str(item.patch)))
            for item in batch
        ]

    def _measure(self, patches: Sequence[Patch]) -> Iterator[_Measured]:
        pixels = np.stack([patch.pixels for patch in patches])
        scores, embeddings, maps = self.runtime.run(pixels)
        views = self.bundle.calibration.lens.view(stain_and_focus(pixels), embeddings)
        heatmaps = repeat(None) if maps is None else maps
        yield from map(_Measured, scores.tolist(), is_background(pixels).tolist(), views, heatmaps)

    def _judge(self, item: Prepared, patch: Patch, measured: _Measured) -> Scored:
        score, is_glass, view, heatmap = measured
        if not math.isfinite(score):
            message = f"the model gave a score of {score}"
            return Scored(self._result(item.row, status="rejected", message=message))
        p_value = self.bundle.calibration.of(item.row.site).p_value(score)
        is_anomaly = not is_glass and p_value <= self.false_alarm_rate
        result = self._result(
            item.row,
            status="background" if is_glass else "ok",
            score=score,
            p_value=p_value,
            is_anomaly=is_anomaly,
            message=patch.message,
            heatmap=heatmap.tolist() if item.heatmap and heatmap is not None else None,
        )
        return Scored(result, None if is_glass else np.append(view, is_anomaly))

    def _result(self, row: Row, **fields: Any) -> Result:
        calibrated = row.site in self.bundle.calibration.sites
        return Result(
            name=row.path, site=row.site, slide=row.slide, calibrated=calibrated, **fields
        )


def named(images: Iterable[ImageSource]) -> Iterator[tuple[str, ImageSource]]:
    """Each image with its file's name, or else its index."""
    # One H×W or H×W×C array would otherwise be scored row by row.
    is_one_array = isinstance(images, np.ndarray) and (
        images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
    )
    if is_one_array or isinstance(images, str | bytes | os.PathLike | Image):
        raise InputError("score() takes a sequence of images. For one, use score([image]).")
    for index, image in enumerate(images):
        yield Path(image).name if isinstance(image, str | os.PathLike) else str(index), image
