"""Time, peak memory and bundle size of `pcir train`, as the data grows.

python benchmarks/training_cost.py DATA [PATCHES ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def cost(data, patches):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "bundle")
        command = ["train", data, "--out", out, "--max-patches", patches]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "pcir_cli", *command])
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"Training on {patches} patches failed.")
        size = sum(file.stat().st_size for file in out.iterdir())
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, size / 2**20


def main(data, *sizes):
    costs = {patches: cost(data, patches) for patches in sizes or ("2000", "9000")}
    measured = list(costs.values())
    costs["ratio"] = np.divide(measured[-1], measured[0])
    print("| Patches | Seconds | CPU seconds | Peak MB | Bundle MB |\n" + "|---" * 5 + "|")
    for name, figures in costs.items():
        print(f"| {name} |", " | ".join(f"{figure:.2f}" for figure in figures), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
