"""The memory and time of `pcir slide` on a very large slide, in each container.

    python -m benchmarks.slide_memory BUNDLE [--size 200000 100000] [--tissue 0.02 0.2]

Each slide is a generated pyramid at 0.25 µm per pixel, with these shares of synthetic tissue, and
is scored in a process of its own. Linux only.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

from pcir.slides import score_slides
from tests.models.slides.pyramids import tissue, write_aperio, write_dicom, write_pyramid

PIECE = 1536
CONTAINERS = {
    "slide.tiff": write_pyramid,
    "slide.svs": partial(write_aperio, stored=256),
    "slide.ome.tif": partial(write_pyramid, ome=True),
    "dicom": partial(write_dicom, padded=True),
}


def write_slide(path, size, share):
    places = list(product(*(range(0, side - PIECE, PIECE) for side in size)))
    pieces = dict.fromkeys(
        random.Random(0).sample(places, max(1, round(share * len(places)))), tissue(8, 8, zoom=4)
    )
    return CONTAINERS[path.name](path, size, pieces, mpp=0.25, downsamples=(1, 4, 16, 64))


def measure(bundle, path):
    out = path.with_name("out")
    [entry] = score_slides(bundle, path, out, model_mpp=1, force=True).entries
    # `ru_maxrss` would include the parent's peak.
    [peak_kb] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return entry.tiles, int(peak_kb) / 1024, time.process_time()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=[200_000, 100_000])
    parser.add_argument("--tissue", type=float, nargs="+", default=[0.02, 0.2])
    parser.add_argument("--containers", nargs="+", choices=CONTAINERS, default=list(CONTAINERS))
    options = parser.parse_args()

    print("| Container | Tiles | Peak memory, MB | CPU seconds |")
    for name, share in product(options.containers, options.tissue):
        with tempfile.TemporaryDirectory() as folder:
            path = write_slide(Path(folder, name), options.size, share)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                tiles, peak, seconds = pool.apply(measure, (options.bundle, path))
        print(f"| {name} | {tiles:,} | {peak:.0f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
