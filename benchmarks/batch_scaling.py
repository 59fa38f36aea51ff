"""How the batch engine's memory and time grow, and how near it comes to the bare runtime.

    python benchmarks/batch_scaling.py BUNDLE DATA [--rows 20000 200000] [--bare 2048]

DATA's images are repeated to make up the rows, so they come from the page cache. Linux only.
"""

import argparse
import csv
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import pcir
from pcir.batch import score_dataset
from pcir.data import open_data


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def cost_of(work: Callable[[], object]) -> Cost:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    # `ru_maxrss` would include the parent's peak.
    [peak_kb] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return Cost(wall, cpu, int(peak_kb) / 1024)


def write_manifest(data: str, rows: int, folder: Path) -> Path:
    """With a new slide every 500 rows."""
    manifest = folder / f"{rows}.csv"
    with manifest.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "site", "slide"])
        for number, row in enumerate(islice(cycle(open_data(data)), rows)):
            writer.writerow([row.image, row.site, number // 500])
    return manifest


def engine(scorer: pcir.Scorer, manifest: Path) -> Cost:
    out = manifest.with_suffix(".out.csv")
    return cost_of(lambda: score_dataset(scorer, open_data(manifest), out))


def fresh_engine(bundle: str, manifest: Path) -> Cost:
    return engine(pcir.load(bundle), manifest)


def scaling(bundle: str, data: str, sizes: list[int], folder: Path) -> None:
    print(f"{'rows':>8} {'wall s':>8} {'CPU s':>8} {'peak MB':>8}")
    costs = []
    for rows in sizes:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            cost = process.apply(fresh_engine, (bundle, write_manifest(data, rows, folder)))
        print(f"{rows:8} {cost.wall_s:8.1f} {cost.cpu_s:8.1f} {cost.peak_mb:8.0f}", flush=True)
        costs.append(cost)
    wall, cpu, peak = np.divide(costs[-1], costs[0])
    print(f"{sizes[-1] / sizes[0]:7.1f}× {wall:7.2f}× {cpu:7.2f}× {peak:7.2f}×")


def against_bare(bundle: str, data: str, rows: int, folder: Path) -> None:
    """Three turns each, alternating, so that both meet the same load on the machine."""
    scorer, manifest = pcir.load(bundle), write_manifest(data, rows, folder)
    pixels = np.stack([scorer.prepare(row).patch.pixels for row in open_data(manifest)])
    batches = np.split(pixels, range(scorer.runtime.max_batch, rows, scorer.runtime.max_batch))
    scorer.runtime.run(batches[0])
    walls, cpus = [], []
    for _ in range(3):
        bare = cost_of(lambda: [scorer.runtime.run(batch).score for batch in batches])
        whole = engine(scorer, manifest)
        walls.append(bare.wall_s / whole.wall_s)
        cpus.append(bare.cpu_s / whole.cpu_s)
        print(
            f"ms a patch, wall and CPU: bare {1e3 * bare.wall_s / rows:.2f} "
            f"{1e3 * bare.cpu_s / rows:.2f}, engine {1e3 * whole.wall_s / rows:.2f} "
            f"{1e3 * whole.cpu_s / rows:.2f}"
        )
    print(f"Of the bare runtime's speed: {median(walls):.2f} by wall, {median(cpus):.2f} by CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--bare", type=int, default=2048, help="Rows to compare on; 0 for none.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.rows:
            scaling(options.bundle, options.data, options.rows, Path(folder))
        if options.bare:
            against_bare(options.bundle, options.data, options.bare, Path(folder))


if __name__ == "__main__":
    main()
