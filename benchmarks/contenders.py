"""The models that the speed and fault benchmarks run, made once and kept in a work folder."""

import argparse
import csv
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx

import pcir
from pcir.bundle import GRAPH, write_bundle
from pcir.data import Row, open_data

PEER_PATCHES = 8  # Speed does not depend on the weights, so it is trained only enough to export.
MODELS = ("peer", "default", "fast", "fast-int8", "free")


@dataclass(frozen=True)
class Contenders:
    """Finds or makes each model.

    Attributes:
        data: A folder with train.csv and valid.csv, of 96×96 patches.
        work: Keeps a folder for each model. Delete one to have it made again.
        ready: Bundles to take as they are, by the model's name.
    """

    data: Path
    work: Path
    ready: Mapping[str, Path] = field(default_factory=dict)

    def model(self, name: str) -> Path:
        """Give the folder of one of `MODELS`."""
        out, train = self.ready.get(name, self.work / name).absolute(), self.data / "train.csv"
        if out.exists():
            return out
        self.work.mkdir(parents=True, exist_ok=True)
        match name:
            case "peer":
                self._train_peer(out)
            case "default":
                run_pcir("train", train, "--out", out, "--max-patches", 2000)
            case "fast":
                run_pcir("train", train, "--out", out, "--max-patches", 2000, "--preset", "fast")
            case "fast-int8":
                run_pcir("export", self.model("fast"), "--to=int8", "--data", train, "--out", out)
            case "free":
                write_free_model(self.model("default"), out)
        return out

    def valid(self) -> list[Row]:
        """Give the rows shuffled, so that any part has both hospitals and both labels."""
        rows = list(open_data(self.data.absolute() / "valid.csv"))
        random.Random(0).shuffle(rows)
        return rows

    def _train_peer(self, out: Path) -> None:
        script = Path(__file__).with_name("peer") / "train.py"
        with tempfile.TemporaryDirectory() as folder:
            for number, row in enumerate(islice(open_data(self.data / "train.csv"), PEER_PATCHES)):
                shutil.copyfile(row.image, Path(folder, f"{number}.jpg"))
            subprocess.run([sys.executable, script, folder, out, "1"], check=True)


def parser_for(description: str) -> argparse.ArgumentParser:
    """Make a parser with the arguments from which `Contenders` is made."""

    def ready(argument: str) -> tuple[str, Path]:
        name, _, folder = argument.partition("=")
        if name not in MODELS or not (folder and Path(folder).is_dir()):
            raise argparse.ArgumentTypeError(f"write NAME=FOLDER, with a name from {MODELS}")
        return name, Path(folder)

    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--bundle", type=ready, action="append", default=[], metavar="NAME=FOLDER")
    return parser


def write_free_model(source: Path, out: Path) -> None:
    """Copy a bundle, with a graph that costs nothing: it repeats one patch's real outputs."""
    scorer = pcir.load(source, runtime="cpu", threads=1)
    model = onnx.load_from_string(scorer.bundle.read(GRAPH))
    side = scorer.bundle.metadata.input_size
    noise = np.random.default_rng(0).integers(0, 256, (1, side, side, 3), np.uint8)
    nodes = [onnx.helper.make_node("Shape", ["pixels"], ["count"], end=1)]
    constants = []
    for output, value in zip(model.graph.output, scorer.runtime.run(noise), strict=False):
        one, rest, shape = (f"{output.name}.{part}" for part in ("one", "rest", "shape"))
        constants.append(onnx.numpy_helper.from_array(value, one))
        constants.append(onnx.numpy_helper.from_array(np.array(value.shape[1:], np.int64), rest))
        nodes.append(onnx.helper.make_node("Concat", ["count", rest], [shape], axis=0))
        nodes.append(onnx.helper.make_node("Expand", [one, shape], [output.name]))
    graph = onnx.helper.make_graph(nodes, "free", model.graph.input, model.graph.output, constants)
    model.graph.CopyFrom(graph)
    bundle = scorer.bundle
    write_bundle(out, bundle.metadata, bundle.calibration, {GRAPH: model.SerializeToString()})


def run_pcir(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pcir_cli", *map(str, arguments)], check=True)


def write_manifest(rows: Sequence[Row], count: int, path: Path) -> Path:
    """Write the rows, repeated to make up the count, with a new slide every 500."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "site", "slide"])
        for number, row in enumerate(islice(cycle(rows), count)):
            writer.writerow([row.image, row.site, number // 500])
    return path
