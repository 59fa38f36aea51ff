"""Whether the memory of `pcir slide` grows with the slide, in each container.

    python -m benchmarks.slide_memory BUNDLE [--sides 25000 100000] [--tissue 0.02]

Each slide is a generated pyramid at 0.25 µm per pixel, with a fixed share of synthetic tissue, and
is scored at 1 µm in a process of its own. Linux only.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import pcir
from pcir.slides import score_slides
from tests.models.slides.pyramids import tissue, write_aperio, write_dicom, write_pyramid

PIECE = 1536
CONTAINERS = {
    "slide.tiff": write_pyramid,
    "slide.svs": write_aperio,
    "slide.ome.tif": partial(write_pyramid, ome=True),
    "dicom": partial(write_dicom, padded=True),
}


def write_slide(path, side, share):
    places = list(product(range(0, side - PIECE, PIECE), repeat=2))
    chosen = random.Random(0).sample(places, max(1, round(share * (side / PIECE) ** 2)))
    pieces = dict.fromkeys(chosen, tissue(8, 8, zoom=4))
    return CONTAINERS[path.name](path, (side, side), pieces, mpp=0.25, downsamples=(1, 4, 16, 64))


def measure(bundle, path):
    scorer = pcir.load(bundle, threads=1)
    [entry] = score_slides(scorer, path, path.with_name("out"), model_mpp=1).entries
    # `ru_maxrss` would include the parent's peak.
    [peak_kb] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return entry.tiles, int(peak_kb) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--sides", type=int, nargs="+", default=[25_000, 100_000])
    parser.add_argument("--tissue", type=float, default=0.02)
    options = parser.parse_args()

    print("container      side (px)    tiles  peak MB  of first")
    for name in CONTAINERS:
        first = None
        for side in options.sides:
            with tempfile.TemporaryDirectory() as folder:
                path = write_slide(Path(folder, name), side, options.tissue)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    tiles, peak = pool.apply(measure, (options.bundle, path))
            first = first or peak
            print(f"{name:14} {side:9,} {tiles:8,} {peak:8.0f} {peak / first:9.2f}", flush=True)


if __name__ == "__main__":
    main()
