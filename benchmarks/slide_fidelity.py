"""Whether pcir's quick way of cutting tiles finds what the careful way does, on real tissue.

    python -m benchmarks.slide_fidelity BUNDLE MANIFEST [--patches 3000] [--scans MPP ...]

MANIFEST's labelled patches are laid side by side, and stored as Aperio pyramids at the µm per pixel
of common scanners. The careful way is OpenSlide at full resolution and Pillow's Hamming filter.
Each site's threshold is set on its carefully cut normal tiles, so the last column is what a site
that was calibrated that way would get.
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import openslide
from sklearn.metrics import roc_auc_score

import pcir
from pcir.data import open_data
from pcir.imaging.decode import read_image, resize
from pcir.parallel import batched
from pcir.slides import open_slide
from pcir.slides.tiling.grid import Grid
from tests.models.slides.pyramids import careful_tile, write_scan

ACROSS = 10


def cut_both_ways(path, patches, mpp, scan_mpp):
    side = len(patches[0])
    picture = np.vstack([np.hstack(row) for row in batched(patches, ACROSS)])
    exact_mpp = round(side * mpp / scan_mpp) * scan_mpp / side  # So that a tile is a patch.
    write_scan(path, picture, exact_mpp, scan_mpp)
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        grid, numbers = Grid.over(slide, side, mpp), np.arange(len(patches))
        return [careful_tile(reference, grid.box(n), side) for n in numbers], grid.read(numbers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("manifest")
    parser.add_argument("--patches", type=int, default=3000)
    parser.add_argument("--scans", type=float, nargs="+", default=[0.2265, 0.2525, 0.263, 0.499])
    options = parser.parse_args()

    scorer = pcir.load(options.bundle, threads=1)
    side, mpp = scorer.bundle.metadata.input_size, scorer.bundle.metadata.mpp or 0.97
    rows = [row for row in open_data(options.manifest) if row.label is not None]
    rows = random.Random(0).sample(rows, min(options.patches, len(rows)) // ACROSS * ACROSS)
    labels, sites = np.array([row.label for row in rows]), np.array([row.site for row in rows])
    print("| Scan | Site | AUROC, careful | Quick | False positives, careful | Quick |")
    for scan_mpp in options.scans:
        scores = [], []
        with tempfile.TemporaryDirectory() as folder:
            for part in batched(rows, ACROSS**2):
                patches = [resize(read_image(row.image), side) for row in part]
                ways = cut_both_ways(Path(folder, "slide.svs"), patches, mpp, scan_mpp)
                for found, tiles in zip(scores, ways, strict=True):
                    found += [result.score for result in scorer.score(list(tiles))]
        for site in sorted(set(sites)):
            own, is_tumour = np.array(scores)[:, sites == site], labels[sites == site]
            threshold = np.quantile(own[0, ~is_tumour], 1 - scorer.false_alarm_rate)
            aurocs = [f"{roc_auc_score(is_tumour, way):.4f}" for way in own]
            rates = [f"{(way[~is_tumour] > threshold).mean():.1%}" for way in own]
            print("|", " | ".join([str(scan_mpp), site, *aurocs, *rates]), "|", flush=True)


if __name__ == "__main__":
    main()
