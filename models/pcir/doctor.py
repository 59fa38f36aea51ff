"""What works on this machine, and how to fix what does not."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pcir.bundle import Bundle, open_bundle
from pcir.errors import PcirError, require
from pcir.parallel import available_cores
from pcir.runtimes import Runtime, open_runtime
from pcir.runtimes.onnx import CpuRuntime, find_gpu, import_onnxruntime, installed, open_cuda
from pcir.runtimes.tensorrt import find_target

# pixels → Cast → Conv → score and embedding, for 4 px. The convolution makes CUDA load cuDNN.
# It is spelt out because a base install has no `onnx` to build it with.
_PROBE = bytes.fromhex(
    "08093ad6010a260a06706978656c731209656d62656464696e672204436173742a090a02746f1801a001023a000a"
    "1d0a09656d62656464696e670a0177120573636f72652204436f6e763a001201702a1f0801080408010801100122"
    "100000803f0000803f0000803f0000803f4201775a210a06706978656c7312170a15080212110a0312014e0a0208"
    "040a0208040a02080362200a0573636f726512170a15080112110a0312014e0a0208010a0208040a02080362240a"
    "09656d62656464696e6712170a15080112110a0312014e0a0208040a0208040a02080342040a001011"
)

# What each further feature is called, its extra, and the modules that it needs.
_FEATURES = {
    "train": ("Training", "train", ["torch", "lightning", "timm", "anomalib", "onnxscript"]),
    "int8 export": ("Quantising", "int8", ["onnx"]),
    "tensorrt export": ("Building an engine", "tensorrt", ["torch_tensorrt", "timm"]),
    "slides": ("Reading slides", "slides", ["openslide"]),
    "ray": ("Scoring on a cluster", "ray", ["ray"]),
    "s3": ("Reading and writing S3", "s3", ["s3fs"]),
    "postgres": ("Keeping state in PostgreSQL", "postgres", ["psycopg"]),
}


@dataclass(frozen=True)
class Finding:
    """Whether a runtime or extra is usable, with its version or its fix."""

    name: str
    usable: bool
    detail: str


def check_installation(bundle: str | os.PathLike[str] | None = None) -> list[Finding]:
    """Try each runtime on a graph, the bundle's if one is given, and look for each extra."""
    opened = None if bundle is None else open_bundle(bundle)
    checks: dict[str, Callable[[], str]] = {
        "cpu": partial(_cpu, opened),
        "cuda": partial(_cuda, opened),
        "tensorrt": partial(_tensorrt, opened),
    }
    checks |= {name: partial(_feature, *needs) for name, needs in _FEATURES.items()}
    return [_finding(name, check) for name, check in checks.items()]


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except PcirError as error:
        return Finding(name, False, str(error))
    except Exception as error:  # noqa: BLE001 - A broken installation fails in any way at all.
        return Finding(name, False, f"{type(error).__name__}: {error} Install its extra again.")


def _cpu(bundle: Bundle | None) -> str:
    _try(open_runtime(bundle, "cpu") if bundle else CpuRuntime(_PROBE))
    found = f"ONNX Runtime {import_onnxruntime().__version__}, {available_cores()} cores."
    if installed("onnxruntime") and installed("onnxruntime-gpu"):
        found += " onnxruntime and onnxruntime-gpu share files: uninstall both, and install one."
    return found


def _cuda(bundle: Bundle | None) -> str:
    _try(open_runtime(bundle, "cuda") if bundle else open_cuda(_PROBE))
    return f"{find_gpu()}."


def _tensorrt(bundle: Bundle | None) -> str:
    if bundle:
        _try(open_runtime(bundle, "tensorrt"))
    return "{}, TensorRT {}.".format(*find_target())


def _feature(purpose: str, extra: str, modules: list[str]) -> str:
    for module in modules:
        require(module, extra=extra, purpose=purpose)
    return "Installed."


def _try(runtime: Runtime) -> None:
    grey = np.full((1, runtime.side, runtime.side, 3), 128, np.uint8)
    if not np.isfinite(runtime.run(grey).score).all():
        raise PcirError("It gives a score that is not finite. Export or train the bundle again.")
