"""Slides in real formats. Each distinct stored tile is encoded once, so huge ones are cheap."""

import io
import zlib
from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np
import tifffile
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit, VLWholeSlideMicroscopyImageStorage

from pcir.imaging.synthetic import synthetic_patch

STORED = 512
GLASS = 243


@cache
def tissue(rows, columns, *, anomalous=(), zoom=1, seed=0):
    """Patches of 48 µm side by side, at `zoom` pixels a µm. `anomalous` holds (row, column)."""
    rng = np.random.default_rng(seed)
    patches = [
        [synthetic_patch(rng, anomalous=(r, c) in anomalous, side=48) for c in range(columns)]
        for r in range(rows)
    ]
    return np.vstack([np.hstack(row) for row in patches]).repeat(zoom, 0).repeat(zoom, 1)


def write_pyramid(
    path, size, pieces, *, mpp=1.0, downsamples=(1, 4), padded=False, ome=False, **options
):
    """A tiled TIFF of glass with `pieces` of tissue by (x, y). Options are `_write_level`'s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if mpp is not None and not ome:
        per_cm = tuple(1e4 / np.broadcast_to(mpp, 2))
        options |= {"resolution": per_cm, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path, ome=ome) as tiff:
        for scale in downsamples:
            tags = {"subfiletype": scale > 1, "padded": padded, **options}
            if ome and scale == 1:
                sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
                tags |= {"subifds": len(downsamples) - 1, "metadata": {"axes": "YXS", **sizes}}
            _write_level(tiff, size, pieces, scale, **tags)
    return path


def write_aperio(path, size, pieces, *, mpp=1.0, downsamples=(1, 4), **options):
    description = f"Aperio Image Library\n{size[0]}x{size[1]}|MPP = {mpp}"
    with tifffile.TiffWriter(path) as tiff:
        for scale in downsamples:
            _write_level(tiff, size, pieces, scale, jpeg=True, description=description, **options)
    return path


def write_scan(path, picture, picture_mpp, mpp):
    """A picture as an Aperio scanner would store it at `mpp`: JPEG, with levels of 1, 4 and 16."""
    size = [round(side * picture_mpp / mpp) for side in picture.shape[1::-1]]
    scan = np.asarray(Image.fromarray(picture).resize(size, Image.Resampling.LANCZOS))
    return write_aperio(path, size, {(0, 0): scan}, mpp=mpp, downsamples=(1, 4, 16), stored=256)


def careful_tile(slide, box, side):
    """A tile from an `OpenSlide`'s full resolution, with no short cut."""
    region = slide.read_region(box[:2], 0, box[2:]).convert("RGB")
    return np.asarray(region.resize((side, side), Image.Resampling.HAMMING))


def write_dicom(
    folder, size, pieces, *, mpp=1.0, downsamples=(1, 2, 4), padded=False, series=1, suffix=".dcm"
):
    """A series with a file for each level, the largest named last."""
    folder.mkdir(parents=True, exist_ok=True)
    for scale in downsamples:
        own_size, frames = _stored_tiles(size, pieces, scale, padded=padded, jpeg=True)
        path = folder / f"{series}-{100 - scale}{suffix}"
        write_instance(path, own_size, list(frames), mpp=mpp * scale, series=series)
    return folder


def write_instance(
    path, size, frames, *, mpp=1.0, series=1, syntax=JPEGBaseline8Bit, has_bot=True, **tags
):
    """One DICOM file of encoded frames. `tags` replace the usual ones."""
    spacing = dataset(PixelSpacing=[f"{mpp / 1000:.8f}"] * 2)
    level = dataset(
        ImageType=["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"],
        SOPClassUID=VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=f"2.25.{zlib.crc32(path.name.encode())}",
        SeriesInstanceUID=f"2.25.{series}",
        DimensionOrganizationType="TILED_FULL",
        PhotometricInterpretation="YBR_FULL_422",
        **{"SamplesPerPixel": 3, "PlanarConfiguration": 0, "PixelRepresentation": 0},
        **{"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7},
        **{"NumberOfFrames": len(frames), "Rows": STORED, "Columns": STORED},
        **{"TotalPixelMatrixColumns": size[0], "TotalPixelMatrixRows": size[1]},
        TotalPixelMatrixFocalPlanes=1,
        OpticalPathSequence=[dataset(OpticalPathIdentifier="1")],
        SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[spacing])],
    )
    level.update(tags)
    data = encapsulate(frames, has_bot=has_bot) if syntax.is_encapsulated else b"".join(frames)
    level.add_new("PixelData", "OB", data)
    level.file_meta = FileMetaDataset()
    level.file_meta.TransferSyntaxUID = syntax
    level.save_as(path, enforce_file_format=True)
    return path


def dataset(**tags):
    (made := Dataset()).update(tags)
    return made


def write_leica(path, size, corner, pixels):
    """A Leica slide of `size`, of which only `pixels` at `corner` were scanned."""
    height, width, _ = pixels.shape
    description = f"""<?xml version="1.0"?>
        <scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
        <collection sizeX="{size[0]}000" sizeY="{size[1]}000"><image>
          <pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
          <view sizeX="{width}000" sizeY="{height}000"
                offsetX="{corner[0]}000" offsetY="{corner[1]}000"/>
          <scanSettings>
            <objectiveSettings><objective>10</objective></objectiveSettings>
            <illuminationSettings><illuminationSource>brightfield</illuminationSource>
            </illuminationSettings>
          </scanSettings>
        </image></collection></scn>"""
    tags = {"description": description, "resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        _write_level(tiff, (width, height), {(0, 0): pixels}, 1, **tags)
    return path


def damage(path):
    """Spoil the first full-resolution tile. The slide still opens, and its tissue is found."""
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[0].dataoffsets[0]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 64)
    return path


def _write_level(
    tiff, size, pieces, scale, *, padded=False, jpeg=False, sparse=False, glass=GLASS, **tags
):
    side = tags.pop("stored", STORED)
    (width, height), tiles = _stored_tiles(
        size, pieces, scale, padded=padded, jpeg=jpeg, sparse=sparse, glass=glass, side=side
    )
    coding = {"compression": "jpeg", "subsampling": (2, 1)} if jpeg else {"compression": "zlib"}
    tiff.write(
        tiles,
        shape=(height, width, 3),
        dtype=np.uint8,
        tile=(side, side),
        photometric="rgb",
        **{"metadata": None, **coding, **tags},
    )


def _stored_tiles(size, pieces, scale, *, padded, jpeg, sparse=False, glass=GLASS, side=STORED):
    """A level's size, and its encoded tiles. If `sparse`, those with no tissue are left out."""
    distinct = {id(pixels): pixels for pixels in pieces.values()}
    reduced = {key: Image.fromarray(pixels).reduce(scale) for key, pixels in distinct.items()}
    contents = defaultdict(tuple)
    for (x, y), pixels in pieces.items():
        x, y, piece = x // scale, y // scale, reduced[id(pixels)]
        rows = range(y // side, -(-(y + piece.height) // side))
        columns = range(x // side, -(-(x + piece.width) // side))
        for row, column in product(rows, columns):
            contents[row, column] += ((id(pixels), x - column * side, y - row * side),)

    @cache
    def encoded(placed):
        if sparse and not placed:
            return b""
        tile = Image.new("RGB", (side, side), tuple(np.broadcast_to(glass, 3).tolist()))
        for key, x, y in placed:
            tile.paste(reduced[key], (x, y))
        if not jpeg:
            return zlib.compress(tile.tobytes(), 1 if placed else 9)
        tile.save(file := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:2")
        return file.getvalue()

    width, height = size[0] // scale, size[1] // scale
    across, down = -(-width // side), -(-height // side)
    tiles = (encoded(contents.get(place, ())) for place in product(range(down), range(across)))
    return ((across * side, down * side) if padded else (width, height)), tiles
