"""Trains, exports, checks and benchmarks every runtime on this machine, on generated data.

    python benchmarks/gpu_check.py [--detectors region-knn stfpm] [--device cuda] [--seconds 3]

It needs no network: the backbone's weights are random, so it shows that the paths run and agree,
and nothing about accuracy. A step that lacks a package is skipped, and named. The exit status is 1
if a step failed.
"""

import argparse
import logging
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import pcir
from pcir.bundle import open_bundle
from pcir.data import open_data
from pcir.doctor import examine
from pcir.imaging.synthetic import write_synthetic
from pcir.precision.int8 import export_int8
from pcir.precision.parity import draw_tissue, enforce_parity, flagged, pixels_of, run_both
from pcir.runtimes import Runtime
from pcir.runtimes.sessions import installed
from pcir_training import train
from pcir_training.detectors import DETECTORS, registered

TRAINING = ("torch", "lightning", "timm", "onnxscript", "onnxruntime")


class SkippedError(Exception):
    pass


def need(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SkippedError(f"{', '.join(missing)} not installed")


@dataclass(frozen=True)
class Trial:
    detector: str
    folder: Path
    manifest: Path
    seconds: float

    def steps(self, device: str) -> Iterator[tuple[str, Callable[[], str]]]:
        yield f"train on {device}", partial(self.train, device)
        yield "cpu", partial(self.measure, "fp32", "cpu")
        yield "export int8", self.quantise
        yield "cpu int8", partial(self.measure, "int8", "cpu")
        yield "cuda", partial(self.measure, "fp32", "cuda")
        yield "export tensorrt", self.compile
        yield "tensorrt", partial(self.measure, "fp16", "tensorrt")
        yield "serve cuda", partial(self.serve, "fp32", "cuda")
        yield "serve tensorrt", partial(self.serve, "fp16", "tensorrt")

    def bundle(self, precision: str, runtime: str = "cpu") -> Path:
        if runtime == "cuda" and not installed("onnxruntime-gpu"):
            raise SkippedError("onnxruntime-gpu not installed")
        if not (self.folder / precision).exists():
            raise SkippedError(f"there is no {precision} bundle")
        return self.folder / precision

    def train(self, device: str) -> str:
        need(*TRAINING)
        try:
            registered(self.detector).load()
        except ModuleNotFoundError as error:
            raise SkippedError(f"{error.name} not installed") from error
        import safetensors.torch
        import timm
        import torch

        torch.manual_seed(1)  # Not training's seed, whose own random weights it would refuse.
        network = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
        self.folder.mkdir()
        safetensors.torch.save_file(network.state_dict(), weights := self.folder / "w.safetensors")
        options = {"detector": self.detector, "weights": weights, "device": device, "epochs": 1}
        train(self.manifest, self.folder / "fp32", **options)
        return "exported, and ONNX Runtime agrees with torch"

    def quantise(self) -> str:
        source = open_bundle(self.bundle("fp32"))
        return str(
            export_int8(source, open_data(self.manifest), self.folder / "int8").metadata.parity
        )

    def compile(self) -> str:
        need("torch_tensorrt")
        from pcir_training.export.tensorrt import export_tensorrt

        source = open_bundle(self.bundle("fp32"))
        written = export_tensorrt(source, open_data(self.manifest), self.folder / "fp16")
        return str(written.metadata.engine)

    def measure(self, precision: str, name: str) -> str:
        scorer = pcir.load(self.bundle(precision, name), runtime=name)
        bundle, runtime = scorer.bundle, scorer.runtime
        rows = draw_tissue(open_data(self.manifest), bundle)
        if name == "cuda":  # The exports have been through the gate already.
            cpu = pcir.load(bundle.path, runtime="cpu").runtime
            paired = run_both(cpu, runtime, rows).unfitted(bundle.calibration)
            before, after = (
                flagged(patches, bundle.calibration, scorer.false_alarm_rate)
                for patches in (paired.before, paired.after)
            )
            enforce_parity(paired, before == after, "fp16", "generated patches")
        batch = pixels_of(rows[: runtime.max_batch], runtime.side)
        alone, one, two = (
            throughput(runtime, pixels, callers, self.seconds)
            for pixels, callers in ((batch[:1], 1), (batch, 1), (batch, 2))
        )
        return (
            f"{1000 / alone:.2f} ms for one patch; in batches of {len(batch)}, {one:,.0f} patches "
            f"a second from one caller and {two:,.0f} from two"
        )

    def serve(self, precision: str, name: str) -> str:
        bundle = self.bundle(precision, name)
        need("bentoml", "httpx")
        import httpx

        from pcir_cli.local_server import running_server

        patch = next(self.manifest.parent.rglob("*.png"))
        with running_server(bundle, "--runtime", name) as server:
            reply = httpx.post(
                f"{server.url}/v1/score", content=patch.read_bytes(), trust_env=False
            )
        served = reply.raise_for_status().json()["results"][0]["score"]
        expected = pcir.load(bundle, runtime=name).score([patch])[0].score
        np.testing.assert_allclose(served, expected, rtol=1e-3)
        return "the server's score is the scorer's"


def throughput(runtime: Runtime, pixels: np.ndarray, callers: int, seconds: float) -> float:
    def call(_: int) -> int:
        done = 0
        while time.perf_counter() < start + seconds:
            done += len(runtime.run(pixels).score)
        return done

    runtime.run(pixels)
    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(call, range(callers))) / (time.perf_counter() - start)


def attempt(step: Callable[[], str]) -> tuple[str, str]:
    try:
        return "ok", step()
    except SkippedError as reason:
        return "skipped", str(reason)
    except Exception as error:  # noqa: BLE001 - Time on a GPU is dear, so the other steps go on.
        traceback.print_exc()
        return "FAILED", f"{type(error).__name__}: {error}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--detectors", nargs="+", choices=DETECTORS, default=list(DETECTORS))
    parser.add_argument("--device", default="cuda", help="to train on")
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    for finding in examine():
        print(f"{finding.name}: {finding.detail}")
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="pcir-gpu-check-") as folder:
        hospitals = ["synthetic-a", "synthetic-b"]
        manifest = write_synthetic(
            Path(folder, "data.csv"), hospitals, slides=20, normal=7, anomalous=1
        )
        for detector in arguments.detectors:
            trial = Trial(detector, Path(folder, detector), manifest, arguments.seconds)
            for name, step in trial.steps(arguments.device):
                outcome, detail = attempt(step)
                outcomes.append(outcome)
                print(f"{detector:21} {name:16} {outcome:8} {detail}", flush=True)
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in ("ok", "skipped", "FAILED")))
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main()
