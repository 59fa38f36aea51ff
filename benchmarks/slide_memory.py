"""Whether the memory of `pcir slide` grows with the slide.

    python -m benchmarks.slide_memory BUNDLE [--sides 12500 50000 100000] [--tissue 0.02]

Each slide is a generated pyramid at 0.25 µm a pixel, with a fixed share of synthetic tissue, and is
scored at 1 µm in a process of its own. Linux only.
"""

import argparse
import multiprocessing
import random
import tempfile
from itertools import product
from pathlib import Path

import pcir
from benchmarks.batch_scaling import Cost, cost_of
from pcir.slides.readers import open_slide
from pcir.slides.score import score_slide
from tests.models.slides.pyramids import tissue, write_pyramid

PIECE = 1536


def write_slide(path: Path, side: int, share: float) -> Path:
    places = list(product(range(0, side - PIECE, PIECE), repeat=2))
    chosen = random.Random(0).sample(places, max(1, round(share * (side / PIECE) ** 2)))
    pieces = dict.fromkeys(chosen, tissue(8, 8, zoom=4))
    return write_pyramid(path, (side, side), pieces, mpp=0.25, downsamples=(1, 4, 16, 64))


def measure(bundle: Path, path: Path) -> tuple[int, Cost]:
    scorer = pcir.load(bundle, threads=1)
    summaries = []
    with open_slide(path) as slide:
        cost = cost_of(
            lambda: summaries.append(score_slide(scorer, slide, path.parent, mpp=1, site="default"))
        )
    return summaries[0].tiles, cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--sides", type=int, nargs="+", default=[12_500, 50_000, 100_000])
    parser.add_argument("--tissue", type=float, default=0.02)
    options = parser.parse_args()

    print("side (px)    tiles  peak MB  of first  CPU s")
    first = None
    for side in options.sides:
        with tempfile.TemporaryDirectory() as folder:
            path = write_slide(Path(folder, "slide.tiff"), side, options.tissue)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                tiles, cost = pool.apply(measure, (options.bundle, path))
        first = first or cost.peak_mb
        ratio = cost.peak_mb / first
        print(f"{side:9,} {tiles:8,} {cost.peak_mb:8.0f} {ratio:9.2f} {cost.cpu_s:6.1f}")


if __name__ == "__main__":
    main()
