"""What `pcir tile` recorded of patches, and whether their scale suits a model."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from pcir.data.dataset import Facts, Row
from pcir.data.files import DEFAULT_LIMITS, Limits, read_json
from pcir.data.urls import Url, locate
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import MAX_SIDE, ImageSource, read_image
from pcir.imaging.patches import Patch, check_shape, read_patch

TILES_RECORD = "slide.json"  # `pcir tile` writes one beside each slide's tiles.
# Scanners at one nominal magnification differ by about 10%, as 0.226 and 0.25 µm do at 40×.
_TOLERANCE = 1.15


def row_maker(limits: Limits = DEFAULT_LIMITS) -> Callable[[str, ImageSource, Facts], Row]:
    """Return a function that makes a patch's row, from what DATA and a tile's record say of it."""
    first: Facts = {}

    @lru_cache(maxsize=4096)
    def record_in(folder: str | Url) -> Facts:
        record = read_json(locate(folder) / TILES_RECORD, limits)
        if not (record.get("tile_size") and isinstance(mpp := record.get("mpp"), int | float)):
            return {}
        if first.setdefault("icc", icc := record.get("icc", "ignore")) != icc:
            raise InputError(f"{folder} was cut with another --icc than the tiles before it.")
        return {"mpp": mpp} | {key: record.get(key) for key in ("diagnosis", "slide_label")}

    def make(path: str, image: ImageSource, said: Facts) -> Row:
        record = record_in(image.rpartition(os.sep)[0]) if isinstance(image, str) else {}
        # In a store, looking costs a request, so it is done only for a tile's own name.
        if isinstance(image, Url) and re.search(r"/\d+_\d+\.png$", image.address):
            record = record_in(image.parent)
        facts: Facts = said | {"slide": said.get("slide") or said.get("patient")}
        if record.get("mpp", 0) > 0:
            facts |= {"mpp": said.get("mpp") or record["mpp"], "is_tile": True}
        if "slide_label" in said and not said.get("label"):
            # Every patch of a normal slide is normal. Tiles that were labelled so for that reason
            # alone lose the label when the diagnosis is corrected or withdrawn.
            if (diagnosis := said["slide_label"]) is False:
                facts["label"] = False
            elif record.get("diagnosis" if diagnosis else "slide_label") is False:
                facts["label"] = None
        return Row(path, image, **facts)

    return make


def read_row(
    row: Row,
    side: int,
    *,
    mpp: float | None = None,
    patch_size: int | None = None,
    max_side: int = MAX_SIDE,
) -> Patch | ImageError:
    """Read a row's image for a model, or return the reason why the model cannot judge it.

    The model's input is `side` pixels at `mpp`, and its training patches had `patch_size` pixels
    before they were resized. Either of those two may be unknown.
    """

    def check(width: int, height: int) -> None:
        if row.mpp and mpp:
            check_shape(width, height, side=max(width, height))
            _check_span(row.mpp, max(width, height), mpp, side)
        elif not row.any_shape:
            check_shape(width, height, side=side, patch_size=patch_size)

    return read_patch(row.image, side, max_side=max_side, check=check)


def check_scale(rows: Iterable[Row], side: int, mpp: float | None) -> None:
    """Refuse DATA whose recorded field of view is not that of a model of `side` px at `mpp`."""
    if mpp is not None:
        for row, own, pixels in _examples(rows):
            _check_span(own, pixels, mpp, side, f"{row.path}: ")


def recorded_mpp(rows: Iterable[Row], given: float | None) -> float | None:
    """Return the scale to train at: DATA's own, which `given` must agree with, or else `given`."""
    if not (examples := _examples(rows)):
        return given
    first, usual, side = examples[0]
    for row, mpp, pixels in examples:
        if _differ(mpp * pixels, usual * side):
            raise InputError(
                f"DATA mixes scales: {first.path} is {side} px at {usual:g} µm per pixel, and "
                f"{row.path} is {pixels} px at {mpp:g}. Cut all slides with one --mpp."
            )
    if given is not None and _differ(given, usual):
        raise InputError(
            f"--mpp is {given:g}, but DATA records {usual:g} µm per pixel, as for {first.path}. "
            f"Leave out --mpp, or cut the tiles again with `pcir tile --mpp {given:g}`."
        )
    return usual


def _examples(rows: Iterable[Row]) -> list[tuple[Row, float, int]]:
    """Return a readable square patch, with its side, for each scale from the commonest."""
    examples, counts = {}, Counter[float]()
    for row, mpp in ((row, row.mpp) for row in rows if row.mpp):
        counts[mpp] += 1
        if mpp not in examples:
            with suppress(ImageError):
                height, width, _ = read_image(row.image).shape
                check_shape(width, height, side=max(width, height))
                examples[mpp] = row, mpp, max(width, height)
    return [examples[mpp] for mpp, _ in counts.most_common() if mpp in examples]


def _check_span(mpp: float, pixels: int, model_mpp: float, side: int, name: str = "") -> None:
    if _differ(mpp * pixels, model_mpp * side):
        raise ImageError(
            f"{name}the patch is at the wrong scale: it spans {mpp * pixels:.0f} µm ({pixels} px "
            f"at {mpp:g} µm per pixel), and the model's input spans {model_mpp * side:.0f} µm. "
            f"Cut tiles with `pcir tile --mpp {model_mpp:g} --tile-size {side}`"
        )


def _differ(one: float, other: float) -> bool:
    return max(one / other, other / one) > _TOLERANCE
