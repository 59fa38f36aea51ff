"""The whole `pcir slide` command beside a user's own script, TIAToolbox and the bare graph.

    python -m benchmarks.slide_speed BUNDLE MANIFEST [--tiles 24000] [--peer PYTHON] [--turns 1]

Each slide is an Aperio pyramid in JPEG, with levels of 1, 4 and 16. Its tissue is a mosaic of
MANIFEST's patches, on twice as much glass. Every contender but the bare graph is a new process,
timed from start to end. The script and TIAToolbox are told where the tissue is, check no quality
and write only scores. The rows of a graph that costs nothing show what would limit a GPU.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

import pcir
from benchmarks.contenders import write_free_model
from pcir.bundle import GRAPH
from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.parallel import available_cores
from tests.models.slides.pyramids import write_aperio

SCANS = {"40×": 0.2525, "20×": 0.499}
PERIOD = 4096  # The tissue repeats at this many pixels, so that few stored tiles need encoding.
HERE = Path(__file__).parent


def write_slide(path, images, tiles, step, mpp):
    """Return the left, top, right and bottom of the tissue, which is about `tiles` whole tiles."""
    count = math.ceil(PERIOD / step)
    patches = [
        Image.fromarray(read_image(image)).resize((step, step), Image.Resampling.LANCZOS)
        for image in images[: count**2]
    ]
    mosaic = np.vstack([np.hstack(patches[at : at + count]) for at in range(0, count**2, count)])
    side = math.isqrt(tiles) * step
    size = round(1.5 * side), 2 * side
    start = side // 4 // step * step
    parts, pieces = {}, {}
    for x, y in product(range(start, start + side, PERIOD), repeat=2):
        shape = min(PERIOD, start + side - y), min(PERIOD, start + side - x)
        pieces[x, y] = parts.setdefault(shape, mosaic[: shape[0], : shape[1]])
    write_aperio(path, size, pieces, mpp=mpp, downsamples=(1, 4, 16), stored=256)
    os.sync()  # Otherwise writing it out takes a core from whoever is being timed.
    return start, start, start + side, start + side


def timed(work):
    """Wall and CPU seconds, those of child processes included."""
    start = np.array([time.perf_counter(), sum(os.times()[:4])])
    work()
    return [time.perf_counter(), sum(os.times()[:4])] - start


def command(*words):
    """Something to time, which writes to a new place that is its last argument."""

    def run():
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [*map(str, words), f"{folder}/out"], capture_output=True, check=False
            )
        if done.returncode:
            sys.exit(done.stderr.decode())

    return run


def bare_graph(bundle, tiles):
    runtime = pcir.load(bundle, runtime="cpu", threads=1, force=True).runtime
    shape = runtime.max_batch, runtime.side, runtime.side, 3
    batches = [np.random.default_rng(0).integers(0, 256, shape, np.uint8)] * (tiles // shape[0])

    def run():
        with ThreadPoolExecutor(available_cores()) as pool:
            sum(1 for _ in pool.map(runtime.run, batches))

    return run


def contenders(bundle, slide, mpp, tissue, peer=None):
    told = bundle / GRAPH, slide, mpp, *tissue
    ours = "-m", "pcir_cli", "slide", bundle, slide, "--model-mpp", mpp, "--force", "--out"
    return {
        "script": command(sys.executable, HERE / "slide_script.py", *told),
        "pcir slide": command(sys.executable, *ours),
        **({"TIAToolbox": command(peer, HERE / "slide_peer.py", *told)} if peer else {}),
    }


def report(scan, graph, works, tiles, turns):
    """The contenders take turns, so that a busy spell slows them alike."""
    times = np.median([[timed(work) for work in works.values()] for _ in range(turns)], axis=0)
    for name, (wall, cpu), (to_wall, to_cpu) in zip(works, times, times[0] / times, strict=True):
        figures = f"{wall:.1f} | {tiles / wall:,.0f} | {to_wall:.2f} | {cpu:.1f} | {to_cpu:.2f}"
        print(f"| {scan} | {graph} | {name} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("manifest")
    parser.add_argument("--tiles", type=int, default=24_000)
    parser.add_argument("--peer", metavar="PYTHON", help="One that has TIAToolbox.")
    parser.add_argument("--turns", type=int, default=1)
    options = parser.parse_args()

    metadata = pcir.load(options.bundle, force=True).bundle.metadata
    mpp, tiles = metadata.mpp or 0.97, math.isqrt(options.tiles) ** 2
    images = [row.image for row in random.Random(0).sample(list(open_data(options.manifest)), 600)]
    print("| Scan | Graph | Contender | Seconds | Tiles/s | To the script | CPU seconds | By CPU |")
    with tempfile.TemporaryDirectory() as folder:
        slide, free = Path(folder, "slide.svs"), Path(folder, "free")
        write_free_model(options.bundle, free)
        for scan, scan_mpp in SCANS.items():
            step = round(metadata.input_size * mpp / scan_mpp)
            tissue = write_slide(slide, images, tiles, step, scan_mpp)
            works = contenders(options.bundle, slide, mpp, tissue, options.peer)
            works["bare graph"] = bare_graph(options.bundle, tiles)
            report(scan, "the bundle's", works, tiles, options.turns)
            works = contenders(free, slide, mpp, tissue)
            report(scan, "costs nothing", works, tiles, options.turns)


if __name__ == "__main__":
    main()
