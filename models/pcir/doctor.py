"""What works on this machine, and how to fix what does not."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pcir.bundle import Bundle, open_bundle
from pcir.errors import PcirError, require
from pcir.parallel import available_cores
from pcir.runtimes import open_runtime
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
    findings = [_finding(name, _runtime, name, opened) for name in ("cpu", "cuda", "tensorrt")]
    return findings + [_finding(name, _feature, *needs) for name, needs in _FEATURES.items()]


def _finding(name: str, check: Callable[..., str], *given: object) -> Finding:
    try:
        return Finding(name, True, check(*given))
    except PcirError as error:
        return Finding(name, False, str(error))
    except Exception as error:  # noqa: BLE001 - A broken installation fails in any way at all.
        return Finding(name, False, f"{type(error).__name__}: {error} Install its extra again.")


def _runtime(name: str, bundle: Bundle | None) -> str:
    if bundle or name != "tensorrt":  # Only a bundle can have an engine to try.
        open_probe = open_cuda if name == "cuda" else CpuRuntime
        runtime = open_runtime(bundle, name) if bundle else open_probe(_PROBE)
        grey = np.full((1, runtime.side, runtime.side, 3), 128, np.uint8)
        if not np.isfinite(runtime.run(grey).score).all():
            raise PcirError("It gives a score that is not finite. Export or train the bundle anew.")
    if name != "cpu":
        return f"{find_gpu()}." if name == "cuda" else "{}, TensorRT {}.".format(*find_target())
    found = f"ONNX Runtime {import_onnxruntime().__version__}, {available_cores()} cores."
    if installed("onnxruntime") and installed("onnxruntime-gpu"):
        found += " onnxruntime and onnxruntime-gpu share files: uninstall both, and install one."
    return found


def _feature(purpose: str, extra: str, modules: list[str]) -> str:
    for module in modules:
        require(module, extra=extra, purpose=purpose)
    return "Installed."
