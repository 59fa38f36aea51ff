"""`pcir score` beside the bare graph, and how its time and memory grow with the number of files.

    python benchmarks/batch_scaling.py BUNDLE DATA [--files 5000 50000] [--runs 3]

DATA's images are copied until there are enough files, so they come from the page cache. The command
is timed from start to end, imports included, and the graph just before and after it, with a caller
on each core. Each figure is the median of the runs. Linux only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np

import pcir
from pcir.data import open_data, rows_of
from pcir.parallel import available_cores

GRAPH_PATCHES = 16_384  # In a shorter run, both callers may share a core for much of the time.


def graph_seconds(scorer: pcir.Scorer, images: list[str]) -> np.ndarray:
    """Return the wall and CPU time that the graph alone takes for a patch."""
    rows = rows_of(images[: scorer.runtime.max_batch])
    batch = np.array([scorer.prepare(row).patch.pixels for row in rows])
    batches = [batch] * (GRAPH_PATCHES // len(batch))
    started = np.array([time.perf_counter(), time.process_time()])
    with ThreadPoolExecutor(available_cores()) as pool:
        list(pool.map(scorer.runtime.run, batches))
    return ([time.perf_counter(), time.process_time()] - started) / (len(batches) * len(batch))


def command_cost(bundle: str, manifest: Path) -> tuple[float, float, float]:
    """Run `pcir score`, and return its wall time, CPU time and peak memory in MB."""
    arguments = ["score", bundle, manifest, "--out", f"{manifest}.out.csv", "--runtime", "cpu"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "pcir_cli", *arguments], **quiet) as command:
        _, status, usage = os.wait4(command.pid, 0)
    if status:
        sys.exit(f"pcir {' '.join(map(str, arguments))} failed.")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--files", type=int, nargs="+", default=[5_000, 50_000])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    scorer = pcir.load(options.bundle, runtime="cpu", threads=1)
    rows = list(open_data(options.data, labels=False))
    images = [row.image for row in rows]
    print("| Files | Seconds | Of the graph's speed | The same by CPU time | Peak MB |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        lines = ["path,site,slide"]
        for number, row in zip(range(max(options.files)), cycle(rows)):
            name = f"{number}{Path(row.image).suffix}"
            shutil.copyfile(row.image, Path(folder, name))
            lines.append(f"{name},{row.site},{row.slide or ''}")
        for count in options.files:
            (manifest := Path(folder, "manifest.csv")).write_text("\n".join(lines[: count + 1]))
            runs, before = [], graph_seconds(scorer, images)
            for _ in range(options.runs):
                wall, cpu, peak = command_cost(options.bundle, manifest)
                after = graph_seconds(scorer, images)
                runs.append([wall, *(count * (before + after) / 2 / [wall, cpu]), peak])
                before = after
            wall, share, cpu_share, peak = np.median(runs, axis=0)
            print(f"| {count:,} | {wall:.1f} | {share:.2f} | {cpu_share:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
