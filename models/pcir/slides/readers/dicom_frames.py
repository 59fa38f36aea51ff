"""The levels of a DICOM whole-slide series, from its files' frames.

OpenSlide refuses focus stacks, takes a level's scale from its padded size, and shows YCbCr as RGB
where the header and the codestream disagree.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import encaps, uid

from pcir.errors import InputError
from pcir.slides.readers.codecs import Jpeg, decode_jpeg2000, from_ycbcr
from pcir.slides.readers.pyramid import Size, Unsupported, infer_downsample
from pcir.slides.readers.stored import Decode, Level, StoredPyramid, sharpest
from pcir.slides.resolution import Mpp

_SAME_PLACE_MM = 0.2  # The origins of one region's levels differ by up to a coarse pixel.


@dataclass(frozen=True)
class _File:
    """`frames` has, for each frame, its stored tile's number, its offset and its length."""

    path: Path
    header: pydicom.Dataset
    size: Size
    tile: Size
    mpp: Mpp
    origin: tuple[float, float]
    frames: NDArray[np.int64]


def open_scans(paths: Sequence[Path]) -> list[StoredPyramid]:
    """Return each scanned region of a series, from the files of its levels."""
    # One level may be in several files: its focal planes, or the parts of a concatenation.
    levels = defaultdict(list)
    for file in sorted(map(_read, paths), key=lambda one: (round(one.mpp[0], 4), -one.size[0])):
        levels[file.size, tuple(np.round(file.origin, 1))].append(file)
    regions: list[dict[float, list[_File]]] = []
    for files in levels.values():
        for region in regions:
            if scale := _downsample(region[1][0], files[0]):
                region.setdefault(scale, files)
                break
        else:
            if not regions or 0 < files[0].mpp[0] < 1.5 * regions[0][1][0].mpp[0]:
                regions.append({1: files})
    return [
        StoredPyramid(
            {scale: _level(files) for scale, files in region.items()},
            base.mpp,
            _first(base.header, "OpticalPathSequence").get("ICCProfile"),
            is_sparse=_is_sparse(base.header),
        )
        for region in regions
        for base in region[1][:1]
    ]


def _downsample(base: _File, level: _File) -> float | None:
    """How many times smaller `level` is, or None if it shows another region."""
    if math.dist(base.origin, level.origin) > _SAME_PLACE_MM:
        return None
    if not base.mpp[0] or level.mpp[0] <= base.mpp[0] * 1.01:
        return infer_downsample(base.size, level.size, level.tile)
    ratio = level.mpp[0] / base.mpp[0]
    # Spacings are stored with few digits, and a small error adds up across a slide.
    return round(ratio) if abs(ratio - round(ratio)) < 0.005 * ratio else ratio


def _level(files: Sequence[_File]) -> Level:
    first, header = files[0], files[0].header
    if header.SamplesPerPixel != 3:
        raise Unsupported("its frames are grey, and only brightfield scans in colour are read")
    shape = -(-first.size[1] // first.tile[1]), -(-first.size[0] // first.tile[0])
    frames = np.vstack([np.insert(file.frames, 1, n, axis=1) for n, file in enumerate(files)])
    frames = frames[frames[:, 0].argsort(kind="stable")]
    # The frames at one place are its focal planes, from the lowest.
    planes = np.arange(len(frames)) - frames[:, 0].searchsorted(frames[:, 0])
    indexes = np.zeros((planes.max() + 1, math.prod(shape), 3), np.int64)
    indexes[:, frames[planes == 0, 0]] = frames[planes == 0, 1:]  # Where a plane has no frame.
    indexes[planes, frames[:, 0]] = frames[:, 1:]
    syntax = header.file_meta.TransferSyntaxUID
    shrunk = partial(_decoder, header)
    level = partial(
        Level,
        [file.path for file in files],
        first.size,
        first.tile,
        decode=shrunk(1),
        shrunk=shrunk if syntax == uid.JPEGBaseline8Bit else None,
        is_raw=not syntax.is_encapsulated,
        bits=header.BitsStored if header.BitsAllocated > 8 else None,
    )
    return sharpest([level(index.reshape(1, *shape, 3)) for index in indexes])


def _decoder(header: pydicom.Dataset, shrink: int) -> Decode:
    syntax, colours = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
    codec: Callable[[bytes], NDArray[Any]]
    if syntax == uid.JPEGBaseline8Bit:
        codec = Jpeg(None, colours == "RGB", shrink)
    elif syntax in uid.JPEG2000TransferSyntaxes:
        codec = partial(decode_jpeg2000, is_ycbcr=colours in ("YBR_FULL", "YBR_ICT"))
    elif syntax in uid.JPEGLSTransferSyntaxes and colours == "RGB":
        codec = imagecodecs.jpegls_decode
    elif not syntax.is_encapsulated and colours in ("RGB", "YBR_FULL"):
        return partial(_decode_native, header)
    else:
        raise Unsupported(f"there is no decoder for {colours} in {syntax.name}")
    return lambda data, _: codec(b"".join(encaps.generate_fragments(data)))


def _decode_native(header: pydicom.Dataset, data: bytes, _: int) -> NDArray[Any]:
    samples = np.frombuffer(data, f"<u{header.BitsAllocated // 8}")
    order = (3, -1) if header.get("PlanarConfiguration") else (-1, 3)
    pixels = samples.reshape(order).swapaxes(0, order.index(-1)).reshape(header.Rows, -1, 3)
    return pixels if header.PhotometricInterpretation == "RGB" else from_ycbcr(pixels)


def _read(path: Path) -> _File:
    with path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True)
        starts = _frame_starts(file, header)
    if len(starts) != int(header.get("NumberOfFrames", 1)) + 1 or (np.diff(starts) <= 0).any():
        raise InputError(f"{path} lacks frames, as when a file is cut short. Copy it again.")
    size = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
    tile = int(header.Columns), int(header.Rows)
    across, down = -(-size[0] // tile[0]), -(-size[1] // tile[1])
    frames = np.stack([np.arange(len(starts) - 1), starts[:-1], np.diff(starts)], axis=1)
    if _is_sparse(header):
        places = np.array(list(map(_place, header.PerFrameFunctionalGroupsSequence)))
        if (places[:, :2] % tile).any():
            raise Unsupported("its frames are not on a grid")
        columns, rows = (places[:, :2] // tile).T
        frames[:, 0] = rows * across + columns
        is_inside = (columns >= 0) & (columns < across) & (rows >= 0) & (rows < down)
        frames = frames[is_inside][places[is_inside, 2].argsort(kind="stable")]
    else:
        before = header.get("ConcatenationFrameOffsetNumber", 0)
        frames[:, 0] = (frames[:, 0] + before) % (across * down)
    measures = _first(_first(header, "SharedFunctionalGroupsSequence"), "PixelMeasuresSequence")
    down_mm, across_mm = measures.get("PixelSpacing") or (0, 0)
    corner = _first(header, "TotalPixelMatrixOriginSequence")
    x, y = (float(corner.get(f"{axis}OffsetInSlideCoordinateSystem", 0)) for axis in "XY")
    return _File(path, header, size, tile, (1000 * across_mm, 1000 * down_mm), (x, y), frames)


def _frame_starts(file: BinaryIO, header: pydicom.Dataset) -> NDArray[np.int64]:
    """Where each frame begins, and where the last one ends. `file` is at the pixels' tag."""
    syntax, count = header.file_meta.TransferSyntaxUID, int(header.get("NumberOfFrames", 1))
    file.seek(8 if syntax.is_implicit_VR else 12, 1)
    if not syntax.is_encapsulated:
        length = header.Rows * header.Columns * header.SamplesPerPixel * header.BitsAllocated // 8
        return np.asarray(file.tell() + np.arange(count + 1) * length)
    table = encaps.parse_basic_offsets(file)
    if extended := header.get("ExtendedOffsetTable"):
        table = np.frombuffer(extended, "<i8").tolist()
    starts = [file.tell() + offset for offset in table] or encaps.parse_fragments(file)[1]
    return np.array([*starts, file.seek(0, 2)], np.int64)


def _is_sparse(header: pydicom.Dataset) -> bool:
    frame = _first(header, "PerFrameFunctionalGroupsSequence")
    is_full = header.get("DimensionOrganizationType") == "TILED_FULL"
    return not is_full and "PlanePositionSlideSequence" in frame


def _place(frame: pydicom.Dataset) -> tuple[float, float, float]:
    """A frame's left and top edges in pixels, and its height above the glass."""
    position = frame.PlanePositionSlideSequence[0]
    return (
        position.ColumnPositionInTotalImagePixelMatrix - 1,
        position.RowPositionInTotalImagePixelMatrix - 1,
        float(position.get("ZOffsetInSlideCoordinateSystem") or 0),
    )


def _first(dataset: pydicom.Dataset, sequence: str) -> Any:
    return (dataset.get(sequence) or [pydicom.Dataset()])[0]
