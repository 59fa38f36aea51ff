"""Draws small synthetic slides for the example. They are not real tissue."""

from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter

from pcir.imaging.synthetic import synthetic_patch

TILE, GRID = 96, 6
LESION = range(2, 5)  # Its rows and columns of tiles.


def make_slides(folder: Path) -> tuple[Path, Path, Path]:
    """Return a table of diagnoses, the folder of its slides, and a folder of three new slides."""
    rng = np.random.default_rng(0)
    archive, incoming = folder / "archive", folder / "incoming"
    rows = ["slide_id,label"]
    for number, diagnosis in enumerate(["tumour"] * 12 + ["normal"] * 30):
        _write(archive / f"S-{number}.tiff", _draw(rng, has_lesion=diagnosis == "tumour"))
        rows.append(f"S-{number},{diagnosis}")
    (folder / "diagnoses.csv").write_text("\n".join(rows) + "\n")

    _write(incoming / "normal.tiff", _draw(rng, has_lesion=False))
    _write(incoming / "lesion.tiff", _draw(rng, has_lesion=True))
    _write(incoming / "out-of-focus.tiff", gaussian_filter(_draw(rng, has_lesion=False), (3, 3, 0)))
    return folder / "diagnoses.csv", archive, incoming


def _draw(rng: np.random.Generator, has_lesion: bool) -> np.ndarray:
    stain = tuple(rng.lognormal(0, 0.06, 2))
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
