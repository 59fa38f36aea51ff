"""The levels of a DICOM whole-slide series, from its files' frames.

OpenSlide refuses focus stacks, takes a level's scale from its padded size, and shows YCbCr as RGB
where the header and the codestream disagree.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import encaps, uid

from pcir.errors import InputError
from pcir.slides.readers.codecs import decode_jpeg, decode_jpeg2000, from_ycbcr
from pcir.slides.readers.pyramid import Unsupported, infer_downsample
from pcir.slides.readers.stored import Level, StoredPyramid, sharpest

_SAME_PLACE_MM = 0.2  # The origins of one region's levels differ by up to a coarse pixel.


class _File:
    """One file of a level. `frames` has each frame's tile number, offset and length."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header = pydicom.dcmread(file, stop_before_pixels=True)
            syntax, count = header.file_meta.TransferSyntaxUID, int(header.get("NumberOfFrames", 1))
            file.seek(8 if syntax.is_implicit_VR else 12, 1)  # Past the tag of the pixels.
            if syntax.is_encapsulated:
                table = encaps.parse_basic_offsets(file)
                if extended := header.get("ExtendedOffsetTable"):
                    table = np.frombuffer(extended, "<i8").tolist()
                firsts = [file.tell() + at for at in table] or encaps.parse_fragments(file)[1]
                starts = np.array([*firsts, file.seek(0, 2)], np.int64)
            else:
                length = header.Rows * header.Columns * 3 * header.BitsAllocated // 8
                starts = file.tell() + np.arange(count + 1) * length
        if header.SamplesPerPixel != 3:
            raise Unsupported("its frames are grey, and only brightfield scans in colour are read")
        if len(starts) != count + 1 or (np.diff(starts) <= 0).any():
            raise InputError(f"{path} lacks frames, as when a file is cut short. Copy it again.")
        self.path, self.header = path, header
        self.size = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
        self.tile = int(header.Columns), int(header.Rows)
        down, across = -(-self.size[1] // self.tile[1]), -(-self.size[0] // self.tile[0])
        self.shape = down, across
        measures = _first(header, "SharedFunctionalGroupsSequence", "PixelMeasuresSequence")
        down_mm, across_mm = measures.get("PixelSpacing") or (0, 0)
        self.mpp = 1000 * float(across_mm), 1000 * float(down_mm)
        self.icc_profile = _first(header, "OpticalPathSequence").get("ICCProfile")
        corner = _first(header, "TotalPixelMatrixOriginSequence")
        self.origin = [float(corner.get(f"{x}OffsetInSlideCoordinateSystem", 0)) for x in "XY"]
        numbers = np.arange(count) + header.get("ConcatenationFrameOffsetNumber", 0)
        self.frames = np.stack([numbers % (across * down), starts[:-1], np.diff(starts)], axis=1)
        position = _first(header, "PerFrameFunctionalGroupsSequence", "PlanePositionSlideSequence")
        self.is_sparse = bool(position) and header.get("DimensionOrganizationType") != "TILED_FULL"
        if self.is_sparse:
            places = np.array(list(map(_place, header.PerFrameFunctionalGroupsSequence)))
            if (places[:, :2] % self.tile).any():
                raise Unsupported("its frames are not on a grid")
            columns, rows = (places[:, :2] // self.tile).T
            self.frames[:, 0] = rows * across + columns
            is_inside = (columns >= 0) & (columns < across) & (rows >= 0) & (rows < down)
            self.frames = self.frames[is_inside][places[is_inside, 2].argsort(kind="stable")]


def open_scans(paths: Sequence[Path]) -> list[StoredPyramid]:
    """Return each scanned region of a series, from the files of its levels."""
    # One level may be in several files: its focal planes, or the parts of a concatenation.
    levels = defaultdict(list)
    for file in sorted(map(_File, paths), key=lambda one: (round(one.mpp[0], 4), -one.size[0])):
        levels[file.size, tuple(np.round(file.origin, 1))].append(file)
    regions: dict[_File, dict[float, Level]] = {}
    for files in levels.values():
        for base, region in regions.items():
            if scale := _downsample(base, files[0]):
                region[scale] = region.get(scale) or _level(files)
                break
        else:
            if not regions or 0 < files[0].mpp[0] < 1.5 * next(iter(regions)).mpp[0]:
                regions[files[0]] = {1: _level(files)}
    return [
        StoredPyramid(region, base.mpp, base.icc_profile, is_sparse=base.is_sparse)
        for base, region in regions.items()
    ]


def _downsample(base: _File, level: _File) -> float | None:
    """How many times smaller `level` is, or None if it shows another region."""
    if math.dist(base.origin, level.origin) > _SAME_PLACE_MM:
        return None
    if not base.mpp[0] or (ratio := level.mpp[0] / base.mpp[0]) <= 1.01:
        return infer_downsample(base.size, level.size, level.tile)
    # Spacings are stored with few digits, and a small error adds up across a slide.
    return round(ratio) if abs(ratio - round(ratio)) < 0.005 * ratio else ratio


def _level(files: Sequence[_File]) -> Level:
    first, header = files[0], files[0].header
    frames = np.vstack([np.insert(file.frames, 1, n, axis=1) for n, file in enumerate(files)])
    frames = frames[frames[:, 0].argsort(kind="stable")]
    # The frames at one place are its focal planes, from the lowest.
    planes = np.arange(len(frames)) - frames[:, 0].searchsorted(frames[:, 0])
    indexes = np.zeros((planes.max() + 1, math.prod(first.shape), 3), np.int64)
    indexes[:, frames[planes == 0, 0]] = frames[planes == 0, 1:]  # Where a plane has no frame.
    indexes[planes, frames[:, 0]] = frames[:, 1:]
    level = partial(
        Level,
        [file.path for file in files],
        first.size,
        first.tile,
        decode=partial(_decode, header),
        is_jpeg=header.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit,
        is_raw=not header.file_meta.TransferSyntaxUID.is_encapsulated,
        bits=header.BitsStored if header.BitsAllocated > 8 else None,
    )
    return sharpest([level(index.reshape(1, *first.shape, 3)) for index in indexes])


def _decode(header: pydicom.Dataset, data: bytes, _: int, shrink: int) -> NDArray[Any]:
    syntax, colours = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
    data = b"".join(encaps.generate_fragments(data)) if syntax.is_encapsulated else data
    if syntax == uid.JPEGBaseline8Bit:
        return decode_jpeg(data, shrink, is_rgb=colours == "RGB")
    if syntax in uid.JPEG2000TransferSyntaxes:
        return decode_jpeg2000(data, is_ycbcr=colours in ("YBR_FULL", "YBR_ICT"))
    if syntax in uid.JPEGLSTransferSyntaxes and colours == "RGB":
        return imagecodecs.jpegls_decode(data)
    if syntax.is_encapsulated or colours not in ("RGB", "YBR_FULL"):
        raise Unsupported(f"there is no decoder for {colours} in {syntax.name}")
    samples = np.frombuffer(data, f"<u{header.BitsAllocated // 8}")
    samples = samples.reshape(3, -1).T if header.get("PlanarConfiguration") else samples
    pixels = samples.reshape(header.Rows, -1, 3)
    return pixels if colours == "RGB" else from_ycbcr(pixels)


def _place(frame: pydicom.Dataset) -> tuple[float, float, float]:
    """A frame's left and top edges in pixels, and its height above the glass."""
    at = frame.PlanePositionSlideSequence[0]
    x, y = at.ColumnPositionInTotalImagePixelMatrix, at.RowPositionInTotalImagePixelMatrix
    return x - 1, y - 1, float(at.get("ZOffsetInSlideCoordinateSystem") or 0)


def _first(dataset: Any, *sequences: str) -> Any:
    for sequence in sequences:
        dataset = (dataset.get(sequence) or [{}])[0]
    return dataset
