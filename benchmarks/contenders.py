"""The models that the speed and fault benchmarks run, made once and kept in a work folder."""

import csv
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from pcir.data import Row, open_data

# Speed does not depend on the weights, so both STFPMs get the same, very short, training.
STFPM_PATCHES, STFPM_EPOCHS = 600, 2


@dataclass(frozen=True)
class Contenders:
    """`data` is a folder with train.csv and valid.csv, of 96×96 patches."""

    data: Path
    work: Path

    def model(self, name: str) -> Path:
        """The folder of `peer`, `stfpm`, `default` or `int8`. Delete it to have it made again."""
        out, train = self.work.absolute() / name, self.data / "train.csv"
        if out.exists():
            return out
        self.work.mkdir(parents=True, exist_ok=True)
        match name:
            case "peer":
                self._train_peer(out)
            case "stfpm":
                patches = STFPM_PATCHES * 4 // 3  # A quarter is held out for the threshold.
                short = ["--max-patches", patches, "--epochs", STFPM_EPOCHS]
                run_pcir("train", train, "--out", out, "--detector", "stfpm", *short)
            case "default":
                run_pcir("train", train, "--out", out, "--max-patches", 2000)
            case "int8":
                fp32 = self.model("default")
                run_pcir("export", fp32, "--to", "int8", "--data", train, "--out", out)
        return out

    def valid(self) -> list[Row]:
        """Shuffled, so that any part has both hospitals and both labels."""
        rows = list(open_data(self.data.absolute() / "valid.csv"))
        random.Random(0).shuffle(rows)
        return rows

    def _train_peer(self, out: Path) -> None:
        normal = [row for row in open_data(self.data / "train.csv") if not row.label]
        sites = sorted({row.site for row in normal})
        script = Path(__file__).with_name("peer") / "train.py"
        with tempfile.TemporaryDirectory() as folder:
            for site in sites:
                own = [row for row in normal if row.site == site]
                for row in random.Random(0).sample(own, STFPM_PATCHES // len(sites)):
                    shutil.copyfile(row.image, Path(folder, f"{site}-{Path(row.path).name}"))
            subprocess.run([sys.executable, script, folder, out, str(STFPM_EPOCHS)], check=True)


def run_pcir(*arguments: object) -> None:
    command = [sys.executable, "-m", "pcir_cli", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"pcir {arguments[0]} failed:\n{finished.stderr}")


def write_manifest(rows: Sequence[Row], count: int, path: Path) -> Path:
    """The rows are repeated to make up the count, with a new slide every 500."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "site", "slide"])
        for number, row in enumerate(islice(cycle(rows), count)):
            writer.writerow([row.image, row.site, number // 500])
    return path
