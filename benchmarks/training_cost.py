"""Time and peak memory of `pcir train`: on 2,000 patches, and on 50 and 200 diagnosed slides.

    python benchmarks/training_cost.py MANIFEST

MANIFEST lists labelled patches of 96 px, such as pcam/train.csv. The slides are mosaics of them.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from detection import read_manifest

from pcir.imaging.decode import read_image

GRID, LESION = 8, 10  # A slide's side in tiles, and the tumour tiles of every second slide.


def write_slides(rows, count, folder):
    """Write mosaics at 1 µm per pixel, and return the table of their diagnoses."""
    normal, tumour = (rows.path[rows.label == n].sample(frac=1, random_state=0) for n in (0, 1))
    folder.mkdir()
    for n in range(count):
        paths = list(normal[n // 2 * GRID**2 :][: GRID**2])
        if n % 2:
            paths = [
                *tumour.sample(LESION, random_state=n),
                *normal.sample(GRID**2, random_state=n),
            ]
        tiles = np.reshape([read_image(path) for path in paths[: GRID**2]], (GRID, GRID, 96, 96, 3))
        scale = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
        tifffile.imwrite(folder / f"{n}.tif", np.hstack(np.hstack(tiles)), tile=(256, 256), **scale)
    table = pd.DataFrame({"slide_id": range(count), "label": np.arange(count) % 2})
    table.to_csv(folder / "diagnoses.csv", index=False)
    return folder / "diagnoses.csv"


def print_cost(name, *arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "pcir_cli", "train", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Training on {name} failed.")
    figures = time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"| {name} |", " | ".join(f"{figure:,.0f}" for figure in figures), "|", flush=True)


def main(manifest):
    print("| Data | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        print_cost("2,000 normal patches", manifest, f"--out={work}/model", "--max-patches=2000")
        for count in (50, 200):
            table = write_slides(read_manifest(Path(manifest)), count, Path(work, str(count)))
            where = f"--slide-folder={table.parent}", f"--out={table.parent}-model"
            print_cost(f"{count} slides", table, *where)


if __name__ == "__main__":
    main(*sys.argv[1:])
