"""How `pcir score`'s memory and time grow with the number of rows.

    python benchmarks/batch_scaling.py BUNDLE DATA [--rows 20000 200000]

DATA's images are repeated to make up the rows, so they come from the page cache. The command is
timed from start to end, imports included. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from contenders import write_manifest

from pcir.data import Row, open_data


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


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


def scaling(bundle: str, rows: Sequence[Row], sizes: list[int], folder: Path) -> None:
    print(f"{'rows':>8} {'wall s':>8} {'CPU s':>8} {'peak MB':>8}")
    costs = []
    for count in sizes:
        manifest = write_manifest(rows, count, folder / f"{count}.csv")
        costs.append(cost := command_cost(bundle, manifest))
        print(f"{count:8} {cost.wall_s:8.1f} {cost.cpu_s:8.1f} {cost.peak_mb:8.0f}", flush=True)
    wall, cpu, peak = np.divide(costs[-1], costs[0])
    print(f"{sizes[-1] / sizes[0]:7.1f}× {wall:7.2f}× {cpu:7.2f}× {peak:7.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    options = parser.parse_args()
    rows = list(open_data(options.data, labels=False))
    with tempfile.TemporaryDirectory() as folder:
        scaling(options.bundle, rows, options.rows, Path(folder))


if __name__ == "__main__":
    main()
