"""Slides in real formats. Each distinct stored tile is encoded once, so huge ones are cheap."""

import zlib
from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np
import tifffile
from PIL import Image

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


def write_pyramid(path, size, pieces, *, mpp=1.0, downsamples=(1, 4), sparse=False):
    """Glass with `pieces` of tissue by (x, y). If `sparse`, empty tiles are left transparent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    resolution = {}
    if mpp is not None:
        per_cm = tuple(1e4 / np.broadcast_to(mpp, 2))
        resolution = {"resolution": per_cm, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        for scale in downsamples:
            _write_level(tiff, size, pieces, scale, sparse, subfiletype=scale > 1, **resolution)
    return path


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
        _write_level(tiff, (width, height), {(0, 0): pixels}, 1, sparse=False, **tags)
    return path


def damage(path):
    """Spoil the first full-resolution tile. The slide still opens, and its survey succeeds."""
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[0].dataoffsets[0]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 64)
    return path


def _write_level(tiff, size, pieces, scale, sparse, **tags):
    distinct = {id(pixels): pixels for pixels in pieces.values()}
    reduced = {key: Image.fromarray(pixels).reduce(scale) for key, pixels in distinct.items()}
    contents = defaultdict(tuple)
    for (x, y), pixels in pieces.items():
        x, y, piece = x // scale, y // scale, reduced[id(pixels)]
        rows = range(y // STORED, -(-(y + piece.height) // STORED))
        columns = range(x // STORED, -(-(x + piece.width) // STORED))
        for row, column in product(rows, columns):
            contents[row, column] += ((id(pixels), x - column * STORED, y - row * STORED),)

    @cache
    def encoded(placed):
        tile = Image.new("RGB", (STORED, STORED), (GLASS,) * 3)
        for key, x, y in placed:
            tile.paste(reduced[key], (x, y))
        return b"" if sparse and not placed else zlib.compress(tile.tobytes(), 1 if placed else 9)

    width, height = size[0] // scale, size[1] // scale
    places = product(range(-(-height // STORED)), range(-(-width // STORED)))
    tiff.write(
        (encoded(contents.get(place, ())) for place in places),
        shape=(height, width, 3),
        dtype=np.uint8,
        tile=(STORED, STORED),
        compression="zlib",
        photometric="rgb",
        metadata=None,
        **tags,
    )
