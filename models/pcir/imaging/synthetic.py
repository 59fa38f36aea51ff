"""Synthetic H&E-like patches from three made-up hospitals, for the demo and for tests.

Normal patches hold small round nuclei in fibrous stroma; anomalous ones also hold a nest of large,
pale, irregular nuclei. They show that the software runs, and say nothing about real tissue.
"""

import csv
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from pcir.imaging.stain import render

# How strongly each hospital stains with haematoxylin and with eosin.
HOSPITALS = {"synthetic-a": (1.0, 1.0), "synthetic-b": (1.2, 0.8), "synthetic-c": (0.7, 1.4)}


def synthetic_patch(
    rng: np.random.Generator,
    *,
    anomalous: bool = False,
    stain: tuple[float, float] = (1.0, 1.0),
    side: int = 96,
    subtle: bool = False,
) -> NDArray[np.uint8]:
    """Draw one patch, with `stain` scaling its haematoxylin and its eosin.

    A `subtle` anomaly has fewer nuclei, so that its amount of stain does not give it away.
    """

    def texture(scale: float | tuple[float, float]) -> NDArray[np.float64]:
        noise = gaussian_filter(rng.standard_normal((side, side)), scale)
        return np.asarray(noise / noise.std())

    def nuclei(centres: NDArray[np.float64], radii: tuple[float, float]) -> NDArray[np.float64]:
        rows, columns = (centres.T[..., None] - np.arange(side)) / rng.uniform(
            *radii, (2, len(centres), 1)
        )
        nearest = (rows[:, :, None] ** 2 + columns[:, None, :] ** 2).min(axis=0)
        return np.asarray(np.clip(3 * (1.1 - nearest), 0, 1))

    thinning = 0.5 if anomalous and subtle else 1
    count = int(side * side / 96 * rng.uniform(0.5, 1.1) * thinning)
    haematoxylin = nuclei(rng.uniform(0, side, (count, 2)), (2.0, 3.0)) * (1 + 0.15 * texture(1))
    if anomalous:
        size = int(side * thinning / 6)
        nest = rng.uniform(0.35, 0.65, 2) * side + rng.normal(0, side / 7, (size, 2))
        large = nuclei(nest, (5.0, 9.0))
        haematoxylin += large * (0.75 + 0.25 * texture(0.6) - haematoxylin)
    fibres = texture((1, 5) if rng.random() < 0.5 else (5, 1))
    eosin = np.clip(0.42 + 0.1 * fibres + 0.08 * texture(10), 0, None)
    stains = [(0.12 + haematoxylin) * stain[0], eosin * stain[1], 0.01 * texture(0.5)]
    return render(np.stack(stains, axis=-1))


def write_synthetic(
    manifest: Path,
    hospitals: Iterable[str],
    *,
    slides: int,
    normal: int,
    anomalous: int = 0,
    side: int = 96,
    seed: int = 0,
    subtle: bool = False,
) -> Path:
    """Write a manifest and its patches: `slides` a hospital, with these counts on each slide."""
    rng = np.random.default_rng(seed)
    rows = []
    for site in hospitals:
        folder = Path(manifest.stem, site)
        (manifest.parent / folder).mkdir(parents=True, exist_ok=True)
        for number in range(slides):
            slide = f"{site}-{seed}-{number}"
            haematoxylin, eosin = HOSPITALS[site] * rng.lognormal(0, 0.06, 2)
            for index, label in enumerate([False] * normal + [True] * anomalous):
                path = folder / f"{slide}-{index}.png"
                patch = synthetic_patch(
                    rng, anomalous=label, stain=(haematoxylin, eosin), side=side, subtle=subtle
                )
                Image.fromarray(patch).save(manifest.parent / path, compress_level=1)
                rows.append((path.as_posix(), site, slide, int(label)))
    with manifest.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "site", "slide", "label"), *rows])
    return manifest
