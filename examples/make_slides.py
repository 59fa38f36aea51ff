"""Draws small synthetic slides for the example. They are not real tissue."""

import json
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter

from pcir.imaging.synthetic import HOSPITALS, synthetic_patch

TILE, GRID = 96, 6
LESION = range(2, 4)  # Its rows and columns of tiles.


def make_slides(folder: Path) -> tuple[Path, Path]:
    """Return the manifest of two hospitals' archives, and a folder of three new slides."""
    rng = np.random.default_rng(0)
    rows = ["path,site,patient,label,annotations"]
    for site in ("synthetic-a", "synthetic-b"):
        for number in range(16):
            name, has_lesion = f"{site}-{number}", number < 4
            _write(folder / f"{name}.tiff", _draw(rng, site, has_lesion))
            if has_lesion:
                (folder / f"{name}.geojson").write_text(json.dumps(_outline_of_lesion()))
            diagnosis = f"tumour,{name}.geojson" if has_lesion else "normal,"
            rows.append(f"{name}.tiff,{site},{name},{diagnosis}")
    (folder / "archive.csv").write_text("\n".join(rows) + "\n")

    incoming = folder / "incoming"
    _write(incoming / "normal.tiff", _draw(rng, "synthetic-a", has_lesion=False))
    _write(incoming / "lesion.tiff", _draw(rng, "synthetic-a", has_lesion=True))
    blurred = gaussian_filter(_draw(rng, "synthetic-a", has_lesion=False), (3, 3, 0))
    _write(incoming / "out-of-focus.tiff", blurred)
    return folder / "archive.csv", incoming


def _draw(rng: np.random.Generator, site: str, has_lesion: bool) -> np.ndarray:
    stain = tuple(HOSPITALS[site] * rng.lognormal(0, 0.06, 2))
    pixels = np.full(((GRID + 2) * TILE, (GRID + 2) * TILE, 3), 245, np.uint8)
    for row in range(1, GRID + 1):
        for column in range(1, GRID + 1):
            anomalous = has_lesion and row in LESION and column in LESION
            patch = synthetic_patch(rng, anomalous=anomalous, stain=stain, subtle=True)
            pixels[row * TILE : (row + 1) * TILE, column * TILE : (column + 1) * TILE] = patch
    return pixels


def _write(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    one_micron = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, tile=(256, 256), compression="zlib", **one_micron)


def _outline_of_lesion() -> dict:
    """A QuPath annotation, as File > Export objects as GeoJSON writes it."""
    low, high = LESION.start * TILE, LESION.stop * TILE
    ring = [[low, low], [high, low], [high, high], [low, high], [low, low]]
    properties = {"objectType": "annotation", "classification": {"name": "Tumor"}}
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
