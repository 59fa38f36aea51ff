"""How `pcir score`'s memory and time grow, and how near it comes to the bare graph and decoder.

    python benchmarks/batch_scaling.py BUNDLE DATA [--rows 20000 200000] [--against 100000]

DATA's images are repeated to make up the rows, so they come from the page cache. The command is
timed from start to end, imports included. Linux only.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

import pcir
from pcir.data import Row, open_data
from pcir.parallel import available_cores


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def write_manifest(rows: Sequence[Row], count: int, folder: Path) -> Path:
    """Repeat the rows, with a new slide every 500."""
    manifest = folder / f"{count}.csv"
    with manifest.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "site", "slide"])
        for number, row in enumerate(islice(cycle(rows), count)):
            writer.writerow([row.image, row.site, number // 500])
    return manifest


def command_cost(bundle: str, manifest: Path) -> Cost:
    """Run `pcir score`. Its memory is the sampled sum over all its processes."""
    arguments = ["score", bundle, manifest, "--out", manifest.with_suffix(".out.csv")]
    started, cpu, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    with subprocess.Popen(
        [sys.executable, "-m", "pcir_cli", *arguments, "--runtime", "cpu"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as command:
        while command.returncode is None:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                process = psutil.Process(command.pid)
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                command.wait(0.25)
            command.poll()
    if command.returncode:
        sys.exit(f"pcir {' '.join(map(str, arguments))} failed.")
    return Cost(time.perf_counter() - started, sum(os.times()[2:4]) - cpu, peak / 2**20)


def decoding(bundle: str, paths: Sequence[str]) -> Callable[[], object]:
    return lambda: [np.asarray(Image.open(path).convert("RGB")) for path in paths]


def graph(bundle: str, paths: Sequence[str]) -> Callable[[], object]:
    scorer = pcir.load(bundle, runtime="cpu", threads=1)
    pixels = np.stack([scorer.prepare(Row(path, path)).patch.pixels for path in paths])
    batches = np.split(pixels, len(paths) // scorer.runtime.max_batch)
    return lambda: [scorer.runtime.run(batch) for batch in batches]


def one_core(kind: Callable, bundle: str, paths: Sequence[str], seconds: float) -> np.ndarray:
    """Return patches a second, by the clock and by CPU time."""
    work, patches = kind(bundle, paths), 0
    work()
    wall, cpu = time.perf_counter(), time.process_time()
    while time.perf_counter() - wall < seconds:
        work()
        patches += len(paths)
    return patches / np.array([time.perf_counter() - wall, time.process_time() - cpu])


def against_bare(bundle: str, rows: Sequence[Row], manifest: Path, count: int, turns: int) -> None:
    """Take turns, so that all three meet the same load. The bare two get a process a core."""
    cores, paths, shares = available_cores(), [row.image for row in islice(cycle(rows), 256)], []
    for _ in range(turns):
        with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
            graph_rate, decoding_rate = (
                sum(pool.map(one_core, *zip(*[(kind, bundle, paths, 3)] * cores, strict=True)))
                for kind in (graph, decoding)
            )
        cost = command_cost(bundle, manifest)
        rate = count / np.array([cost.wall_s, cost.cpu_s / cores])
        shares.append(rate / np.minimum(graph_rate, decoding_rate))
        for index, clock in enumerate(["wall", "CPU"]):
            print(
                f"Patches a second by {clock} time on {cores} cores: graph {graph_rate[index]:,.0f}"
                f", Pillow {decoding_rate[index]:,.0f}, pcir score {rate[index]:,.0f}"
            )
    wall, cpu = map(median, zip(*shares, strict=True))
    print(f"Of the lesser bare speed: {wall:.2f} by wall time, {cpu:.2f} by CPU time")


def scaling(bundle: str, rows: Sequence[Row], sizes: list[int], folder: Path) -> None:
    print(f"{'rows':>8} {'wall s':>8} {'CPU s':>8} {'peak MB':>8}")
    costs = []
    for count in sizes:
        costs.append(cost := command_cost(bundle, write_manifest(rows, count, folder)))
        print(f"{count:8} {cost.wall_s:8.1f} {cost.cpu_s:8.1f} {cost.peak_mb:8.0f}", flush=True)
    wall, cpu, peak = np.divide(costs[-1], costs[0])
    print(f"{sizes[-1] / sizes[0]:7.1f}× {wall:7.2f}× {cpu:7.2f}× {peak:7.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--against", type=int, default=100_000, help="Rows; 0 to leave it out.")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    rows = list(open_data(options.data, labels=False))
    with tempfile.TemporaryDirectory() as folder:
        if options.rows:
            scaling(options.bundle, rows, options.rows, Path(folder))
        if count := options.against:
            manifest = write_manifest(rows, count, Path(folder))
            against_bare(options.bundle, rows, manifest, count, options.turns)


if __name__ == "__main__":
    main()
