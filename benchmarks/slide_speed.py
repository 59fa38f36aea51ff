"""How near `pcir slide` comes to the bare graph's tiles a second, on a JPEG pyramid.

    python -m benchmarks.slide_speed BUNDLE MANIFEST [--tiles 6400] [--zoom 1 2] [--turns 3]

The slide is a mosaic of MANIFEST's patches on as much glass again, scanned `--zoom` times finer
than the model's input. Finding tissue, quality checks and every output file are included, and
loading the model is not. The bare graph gets the same number of tiles from memory, in full batches
on as many threads.
"""

import argparse
import math
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

import pcir
from pcir.data import open_data
from pcir.imaging.decode import read_image, resize
from pcir.parallel import INFERENCE_THREADS
from pcir.slides import score_slides
from tests.models.slides.pyramids import write_aperio


def write_slide(path, patches, tiles, zoom, mpp):
    across, side = math.isqrt(tiles), zoom * len(patches[0])
    enlarged = [patch.repeat(zoom, 0).repeat(zoom, 1) for patch in patches]
    pieces = {
        (side * (n % across), side * (n // across)): enlarged[n % len(enlarged)]
        for n in range(across**2)
    }
    size = 2 * across * side, across * side
    return write_aperio(path, size, pieces, mpp=mpp / zoom, downsamples=(1, 4, 16))


def timed(work):
    """Wall and CPU seconds."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return [time.perf_counter(), time.process_time()] - start


def compare(scorer, path, patches, mpp):
    """Tiles a second, and the bare graph's wall and CPU time as shares of the slide's."""
    with tempfile.TemporaryDirectory() as out:
        whole = timed(lambda: score_slides(scorer, path, out, model_mpp=mpp))
        [table] = Path(out).glob("*/tiles.csv")
        tiles = len(table.read_text().splitlines()) - 1
    size = scorer.runtime.max_batch
    batches = [np.stack(patches[:size])] * (tiles // size)
    with ThreadPoolExecutor(INFERENCE_THREADS) as pool:
        bare = timed(lambda: [None for _ in pool.map(scorer.runtime.run, batches)])
    return tiles / whole[0], *(bare * tiles / (size * len(batches)) / whole)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("manifest")
    parser.add_argument("--tiles", type=int, default=6400)
    parser.add_argument("--zoom", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()

    scorer = pcir.load(options.bundle)
    side, mpp = scorer.bundle.metadata.input_size, scorer.bundle.metadata.mpp or 1.0
    rows = random.Random(0).sample(list(open_data(options.manifest)), 500)
    patches = [resize(read_image(row.image), side) for row in rows]
    print("zoom  tiles/s  of the bare graph's  by CPU time")
    for zoom in options.zoom:
        with tempfile.TemporaryDirectory() as folder:
            path = write_slide(Path(folder, "slide.svs"), patches, options.tiles, zoom, mpp)
            turns = [compare(scorer, path, patches, mpp) for _ in range(options.turns)]
        rate, wall, cpu = map(median, zip(*turns, strict=True))
        print(f"{zoom:4} {rate:8.0f} {wall:20.2f} {cpu:12.2f}", flush=True)


if __name__ == "__main__":
    main()
