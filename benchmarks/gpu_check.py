"""Trains, exports, checks and benchmarks every runtime on this machine, on generated data.

    python benchmarks/gpu_check.py --out gpu-check.json

It needs no network: the backbone's weights are random, so it shows that the paths run and agree,
and nothing about accuracy. Each step ends as one of:

    ok       It ran.
    refused  The parity gate turned an export down, which is the gate's job.
    skipped  A package or an earlier step's bundle is missing, or --minutes would be overrun.
    FAILED   Anything else. The exit status is then 1.

The record names the GPU and the libraries' versions, and is rewritten after each step.
"""

import argparse
import json
import logging
import platform
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import numpy as np

import pcir
from pcir.bundle import open_bundle
from pcir.data import open_data
from pcir.doctor import check_installation
from pcir.imaging.synthetic import write_synthetic
from pcir.precision.parity import ParityError, draw_tissue, pixels_of
from pcir.provenance import SCORING, library_versions
from pcir.runtimes import Runtime
from pcir.runtimes.onnx import find_gpu, installed
from pcir.storage import write_file
from pcir_training import export_tensorrt, train
from pcir_training.detectors import DEFAULT_DETECTOR, DETECTORS, registered

TRAINING = ("torch", "lightning", "timm", "onnxscript", "onnxruntime")
LIBRARIES = (*SCORING, "torch", "lightning", "timm", "tensorrt")
SERVED = (DEFAULT_DETECTOR, "fast")  # These go first, and are also timed on the CPU and served.
ALTERNATING = (1, 7, 64, 3, 33)  # Batch sizes, as a server under mixed load would see them.
# A step is not begun with fewer seconds left than this.
STEP_SECONDS, ENGINE_SECONDS = 30, 120


class SkippedError(Exception):
    """A step cannot run on this machine."""


def need(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SkippedError(f"{', '.join(missing)} not installed")


@dataclass(frozen=True)
class DetectorCheck:
    """The steps for one detector. Each returns what it found."""

    detector: str
    folder: Path
    manifest: Path
    device: str
    seconds: float

    def steps(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield f"train on {self.device}", self.train
        yield "cuda", partial(self.measure, "fp32", "cuda")
        yield "export int8", self.quantise
        if self.detector in SERVED:
            yield "cpu", partial(self.measure, "fp32", "cpu")
            yield "cpu int8", partial(self.measure, "int8", "cpu")
            yield f"serve {self.device}", partial(self.serve, "fp32", self.device)

    def engine_steps(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield "export tensorrt", self.compile
        yield "tensorrt", partial(self.measure, "fp16", "tensorrt")
        if self.detector == DEFAULT_DETECTOR:
            yield "serve tensorrt", partial(self.serve, "fp16", "tensorrt")

    def bundle(self, precision: str, runtime: str = "cpu") -> Path:
        if runtime == "cuda" and not installed("onnxruntime-gpu"):
            raise SkippedError("onnxruntime-gpu not installed")
        if not (self.folder / precision).exists():
            raise SkippedError(f"there is no {precision} bundle")
        return self.folder / precision

    def train(self) -> str:
        need(*TRAINING)
        try:
            registered(self.detector).load()
        except ModuleNotFoundError as error:
            raise SkippedError(f"{error.name} not installed") from error
        import safetensors.torch
        import timm
        import torch

        torch.manual_seed(1)
        network = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
        self.folder.mkdir()
        safetensors.torch.save_file(network.state_dict(), weights := self.folder / "w.safetensors")
        options = {"detector": self.detector, "weights": weights, "device": self.device}
        out = train(self.manifest, self.folder / "fp32", input_size=96, epochs=1, **options)
        precision = open_bundle(out).metadata.options["precision"]
        return f"trained in {precision} and calibrated, and ONNX Runtime agrees with torch"

    def quantise(self) -> str:
        out = pcir.export(self.bundle("fp32"), self.manifest, self.folder / "int8").path
        return str(open_bundle(out).metadata.parity)

    def compile(self) -> str:
        need("torch_tensorrt")
        out = export_tensorrt(self.bundle("fp32"), self.manifest, self.folder / "fp16")
        return str(open_bundle(out).metadata.engine)

    def measure(self, precision: str, name: str) -> str:
        scorer = pcir.load(self.bundle(precision, name), runtime=name)
        bundle, runtime = scorer.bundle, scorer.runtime
        rows = draw_tissue(open_data(self.manifest), bundle)
        if name == "cuda":  # The exports have been through the gate already.
            from pcir_training.export.tensorrt import check_engine

            try:
                check_engine(bundle, runtime, rows)
            except ParityError as error:  # The same graph in the same precision has no excuse.
                raise AssertionError(f"cuda differs from cpu. {error}") from error
        batch = pixels_of(rows[: runtime.max_batch], runtime.side)
        mixed = [batch[:size] for size in ALTERNATING]
        alone, one, two, alternating = (
            throughput(runtime, batches, callers, self.seconds)
            for batches, callers in (([batch[:1]], 1), ([batch], 1), ([batch], 2), (mixed, 1))
        )
        return (
            f"{1000 / alone:.2f} ms for one patch; in batches of {len(batch)}, {one:,.0f} patches "
            f"a second from one caller and {two:,.0f} from two; {alternating:,.0f} in batches that "
            f"alternate between {', '.join(str(len(pixels)) for pixels in mixed)}"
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
        np.testing.assert_allclose(served, expected, rtol=1e-3, atol=1e-3)
        return "the server's score is the scorer's"


def in_order(checks: list[DetectorCheck]) -> Iterator[tuple[DetectorCheck, str, Callable[[], str]]]:
    """Put the served detectors first, and slow engines after each group, as time may run out."""
    for served in (True, False):
        group = [check for check in checks if (check.detector in SERVED) == served]
        yield from ((check, *step) for check in group for step in check.steps())
        yield from ((check, *step) for check in group for step in check.engine_steps())


def throughput(runtime: Runtime, batches: list[np.ndarray], callers: int, seconds: float) -> float:
    """Return the patches scored in a second, going round `batches`."""

    def call(_: int) -> int:
        done, turns = 0, cycle(batches)
        while time.perf_counter() < start + seconds:
            done += len(runtime.run(next(turns)).score)
        return done

    runtime.run(batches[0])
    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(call, range(callers))) / (time.perf_counter() - start)


def attempt(step: Callable[[], str]) -> tuple[str, str]:
    """Run a step, and return its outcome and what it said."""
    try:
        return "ok", step()
    except SkippedError as reason:
        return "skipped", str(reason)
    except ParityError as refusal:
        return "refused", str(refusal)
    except Exception as error:  # noqa: BLE001 - Time on a GPU is dear, so the other steps go on.
        traceback.print_exc()
        return "FAILED", f"{type(error).__name__}: {error}"


def describe_machine() -> dict[str, object]:
    try:
        gpu = find_gpu()
    except pcir.PcirError:
        gpu = None
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "gpu": gpu,
        "python": platform.python_version(),
        "versions": library_versions(LIBRARIES),
        "doctor": {finding.name: finding.detail for finding in check_installation()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--detectors", nargs="+", choices=DETECTORS, default=list(DETECTORS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="to train on")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--minutes", type=float, default=8, help="for the whole check")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the record")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    deadline = time.monotonic() + 60 * arguments.minutes
    machine, steps = describe_machine(), []
    print(json.dumps(machine, indent=2))
    with tempfile.TemporaryDirectory(prefix="pcir-gpu-check-") as folder:
        hospitals = ["synthetic-a", "synthetic-b"]
        manifest = write_synthetic(
            Path(folder, "data.csv"), hospitals, slides=20, normal=7, anomalous=1
        )
        checks = [
            DetectorCheck(name, Path(folder, name), manifest, arguments.device, arguments.seconds)
            for name in dict.fromkeys(arguments.detectors)
        ]
        for check, name, step in in_order(checks):
            started = time.monotonic()
            needed = ENGINE_SECONDS if name == "export tensorrt" else STEP_SECONDS
            in_time = started + needed < deadline
            outcome, detail = attempt(step) if in_time else ("skipped", "out of time")
            print(f"{check.detector:21} {name:16} {outcome:8} {detail}", flush=True)
            found = {"detector": check.detector, "step": name, "outcome": outcome, "detail": detail}
            steps.append(found | {"seconds": round(time.monotonic() - started, 1)})
            write_file(arguments.out, json.dumps(machine | {"steps": steps}, indent=2).encode())
    outcomes = Counter(step["outcome"] for step in steps)
    print(", ".join(f"{outcomes[kind]} {kind}" for kind in ("ok", "refused", "skipped", "FAILED")))
    sys.exit(outcomes["FAILED"] > 0)


if __name__ == "__main__":
    main()
