"""QuPath annotations, which label a slide's tiles, limit it to a region, or exclude a part."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.data.labels import Labels, meaning
from pcir.errors import InputError
from pcir.slides.annotations.outlines import ARTEFACT, FLAGGED, NOT_FLAGGED
from pcir.slides.tiling.grid import Grid, Numbers

log = logging.getLogger(__name__)

MAX_BYTES = 2**29
_REGION = frozenset({"region", "roi", "region of interest", "include", "tissue"})
_EXCLUDED = frozenset(
    {"ignore", "exclude", "excluded", "exclusion", "artefact", "artifact", "ink", "fold", "blur"}
)
_VERDICTS = {FLAGGED.casefold(): True, NOT_FLAGGED.casefold(): False}


class TileLabel(IntEnum):
    """What is known of a tile."""

    NORMAL = 0
    ANOMALOUS = 1
    UNLABELLED = 2  # Nothing is said of its slide, so training counts it as normal.
    UNKNOWN = 3  # It may be anomalous, so training leaves it out.

    @property
    def value_for_row(self) -> bool | None:
        """True, False or None, as `Row.label` has it."""
        return bool(self) if self <= TileLabel.ANOMALOUS else None


class Shape(NamedTuple):
    """An annotation. `is_prediction` marks a class that `pcir slide` gave and nobody changed."""

    name: str
    geometry: Any
    is_prediction: bool

    @property
    def is_region(self) -> bool:
        """Whether only the tiles inside count."""
        return self.name.casefold().removesuffix("*") in _REGION

    @property
    def is_exclusion(self) -> bool:
        """Whether the tiles inside are left out. QuPath ignores classes that end in an asterisk."""
        is_ignored = self.name.endswith("*") or self.name.casefold() in _EXCLUDED
        return is_ignored and not self.is_region and not self.is_prediction


@dataclass(frozen=True)
class Annotations:
    """A slide's annotations, in full-resolution pixels from the corner of its bounds.

    Attributes:
        marks: The classes of its points, lines and cells, which label no tile.
    """

    path: Path | None = None
    shapes: Sequence[Shape] = ()
    digest: str | None = None
    marks: frozenset[str] = frozenset()

    def allowed_tiles(self, grid: Grid) -> NDArray[np.bool_]:
        """Return for each tile whether it is in a region, if there is one, and not excluded."""
        self._check_on_slide(grid)
        regions = [shape for shape in self.shapes if shape.is_region]
        in_region = np.full(grid.shape, float(not regions), np.float32)
        excluded = np.zeros(grid.shape, np.float32)
        exclusions = [shape for shape in self.shapes if shape.is_exclusion]
        for shapes, covered in ((regions, in_region), (exclusions, excluded)):
            for shape in shapes:
                numbers, share = _cover(grid, shape.geometry)
                covered.flat[numbers] += share
        return (in_region >= 0.5) & (excluded <= 0.1)

    def label_tiles(
        self, grid: Grid, diagnosis: bool | None, labels: Labels
    ) -> tuple[NDArray[np.int8], bool | None]:
        """Return each tile's `TileLabel`, and whether the slide is anomalous."""
        labelled = list(self._labelled(labels))
        if any(label for _, label in labelled):
            if diagnosis is False:
                raise InputError(
                    f"{self.path} marks anomalous tissue, and its slide is labelled normal. "
                    "Correct one of them."
                )
            diagnosis = True
        if diagnosis is None and any(meaning(n) and not labels.is_named(n) for n in self.marks):
            diagnosis = True
        unannotated = {True: TileLabel.UNKNOWN, False: TileLabel.NORMAL, None: TileLabel.UNLABELLED}
        tiles = np.full(grid.shape[0] * grid.shape[1], unannotated[diagnosis], np.int8)
        if diagnosis is None:  # A flag that the reviewer left standing may well be right.
            for shape in self.shapes:
                if shape.is_prediction and _VERDICTS.get(shape.name.casefold()):
                    tiles[_cover(grid, shape.geometry)[0]] = TileLabel.UNKNOWN
        is_touched = np.zeros(tiles.shape, bool)  # By tissue that is not known to be normal.
        # Where annotations nest, the smaller one says more.
        for geometry, label in sorted(labelled, key=lambda pair: -pair[0].area):
            numbers, share = _cover(grid, geometry)
            if label is False:
                is_clear = (share > 0.99) | ((share >= 0.5) & ~is_touched[numbers])
                tiles[numbers[share >= 0.5]] = TileLabel.UNKNOWN
                tiles[numbers[is_clear]] = TileLabel.NORMAL
                continue
            is_touched[numbers] = True
            tiles[numbers[tiles[numbers] != TileLabel.ANOMALOUS]] = TileLabel.UNKNOWN
            if label:  # Half of the tile, or half of a lesion that is smaller than a tile.
                whole = min(1, geometry.area / (grid.width * grid.height))
                tiles[numbers[share >= 0.5 * whole]] = TileLabel.ANOMALOUS
        return tiles.reshape(grid.shape), diagnosis

    def _labelled(self, labels: Labels) -> Iterator[tuple[Any, bool | None]]:
        left: Counter[str] = Counter()
        for shape in self.shapes:
            if shape.is_region or shape.is_exclusion or shape.name.casefold() in _EXCLUDED:
                continue
            if shape.is_prediction and not labels.is_named(NOT_FLAGGED):
                left["predictions"] += 1
            elif shape.name.casefold() in _VERDICTS:
                yield shape.geometry, _VERDICTS[shape.name.casefold()]
            else:
                left["unclassified"] += not shape.name
                try:
                    label = read_label(shape.name, labels)
                except InputError:
                    raise InputError(
                        f'{self.path}: class "{shape.name[:80]}" is neither normal nor anomalous. '
                        "Use Tumor, Normal, Region* or Ignore*, or name the normal classes with "
                        "--normal."
                    ) from None
                yield shape.geometry, label
        if left["predictions"]:
            log.warning(
                "%s: %d objects still have the class that the model gave them, and are not taken "
                'as labels. If all were reviewed, add --normal "%s".',
                *(self.path, left["predictions"], NOT_FLAGGED),
            )
        if left["unclassified"]:
            log.warning(
                "%s: %d annotations have no class, so their tiles have no label.",
                *(self.path, left["unclassified"]),
            )

    def _check_on_slide(self, grid: Grid) -> None:
        import shapely

        width, height = grid.slide.bounds[2:]
        geometries = [shape.geometry for shape in self.shapes]
        if outside := int(
            (~shapely.intersects(shapely.box(0, 0, width, height), geometries)).sum()
        ):
            raise InputError(
                f"{self.path} has {outside} of its {len(geometries)} annotations outside the "
                f"{width}×{height} pixels of {grid.slide.path}. Are they another slide's?"
            )


def read_label(text: str, labels: Labels) -> bool | None:
    """Read a diagnosis or a class. `--normal` may name either, so usual words keep their sense."""
    is_class_number = text.isdecimal() and any(map(str.isdecimal, labels.normal))
    if not is_class_number and meaning(text) is False:
        return False
    return labels.parse(text)


def read_annotations(path: Path | None) -> Annotations:
    """Read GeoJSON in any of the forms that QuPath exports. With None, there are no annotations."""
    if path is None:
        return Annotations()
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise InputError(f"{path} is not a file of at most {MAX_BYTES:,} bytes.")
        data = path.read_bytes()
        contents = json.loads(data)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not GeoJSON in UTF-8 ({error}). In QuPath, use File > Export objects as "
            "GeoJSON, without compression."
        ) from error
    features = contents.get("features", [contents]) if isinstance(contents, dict) else contents
    shapes = []
    for number, feature in enumerate(features if isinstance(features, list) else [features], 1):
        try:
            shapes.append(_shape(feature))
        except Exception as error:  # shapely meets malformed coordinates with many types of error.
            raise InputError(
                f"{path}: object {number} is not a GeoJSON feature with a geometry ({error!r})."
            ) from error
    areas = [shape for shape in shapes if shape.geometry is not None]
    marks = frozenset(shape.name for shape in shapes if shape.geometry is None)
    return Annotations(path, areas, hashlib.sha256(data).hexdigest(), marks)


def _shape(feature: dict[str, Any]) -> Shape:
    """A feature's class and area. The geometry is None for a point, a line or a cell."""
    import shapely

    properties = feature.get("properties") or {}
    given = properties.get("classification") or ""
    if isinstance(given, dict):  # A derived class, such as "Tumor: Positive", goes by its first.
        given = given.get("name") or given["names"][0]
    name = given.partition(":")[0].strip()
    if properties.get("objectType") == "cell":
        return Shape(name, None, is_prediction=False)
    geometry = shapely.geometry.shape(feature["geometry"])
    if not np.isfinite(shapely.get_coordinates(geometry)).all():
        raise ValueError("a coordinate is not a number")
    if not geometry.is_valid:  # Outlines drawn by hand often cross themselves.
        geometry = shapely.make_valid(geometry)
    is_prediction = _is_prediction(name.casefold(), properties.get("measurements") or {})
    return Shape(name, geometry if geometry.area > 0 else None, is_prediction)


def _is_prediction(name: str, measurements: Any) -> bool:
    """Tell by its measurements whether an object still has the class that the model gave it."""
    if isinstance(measurements, list):  # Before QuPath 0.4.
        measurements = {entry["name"]: entry["value"] for entry in measurements}
    if "is_artefact" in measurements:
        return name == ARTEFACT.casefold()
    if "is_anomaly" in measurements:
        return _VERDICTS.get(name) == float(measurements["is_anomaly"])
    return name in _VERDICTS  # No change can be seen, and a missed tumour must not pass as normal.


def _cover(grid: Grid, geometry: Any) -> tuple[Numbers, NDArray[np.float64]]:
    """The tiles that a geometry overlaps, and the share of each that it covers."""
    import shapely

    left, top, right, bottom = geometry.bounds
    rows, columns = (
        # One more, as the last tile moves back to fit the slide.
        np.arange(max(0, int(low // size)), min(count, int(high // size) + 2))
        for low, high, size, count in [
            (top, bottom, grid.height, grid.shape[0]),
            (left, right, grid.width, grid.shape[1]),
        ]
    )
    numbers = (rows[:, None] * grid.shape[1] + columns).ravel()
    share = np.zeros(len(numbers))
    shapely.prepare(geometry)
    for start in range(0, len(numbers), 2**14):  # Each box is an object, of about 500 bytes.
        boxes = shapely.box(*grid.edges(numbers[start : start + 2**14]))
        part = shapely.contains(geometry, boxes).astype(float)
        edge = shapely.intersects(geometry, boxes) & (part == 0)
        part[edge] = shapely.area(shapely.intersection(boxes[edge], geometry))
        part[edge] /= grid.width * grid.height
        share[start : start + len(part)] = part
    return numbers[share > 0], share[share > 0]
