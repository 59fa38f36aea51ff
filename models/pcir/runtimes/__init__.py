"""Runtimes: what runs a bundle's graph."""

import logging

from pcir.bundle import GRAPH, Bundle
from pcir.errors import InputError, PcirError
from pcir.runtimes.base import Outputs, Runtime
from pcir.runtimes.onnx import CpuRuntime, installed, open_cuda
from pcir.runtimes.tensorrt import open_tensorrt

__all__ = ["RUNTIMES", "Outputs", "Runtime", "check_name", "open_runtime"]

log = logging.getLogger(__name__)

RUNTIMES = ("cpu", "cuda", "tensorrt")


def check_name(name: str) -> None:
    """Refuse a name that is no runtime's."""
    if name not in ("auto", *RUNTIMES):
        raise InputError(f'There is no runtime "{name}". Use auto, {", ".join(RUNTIMES)}.')


def open_runtime(bundle: Bundle, name: str = "auto", threads: int | None = None) -> Runtime:
    """Open the named runtime, and never another. `auto` takes the fastest that can start."""
    if threads is not None and threads < 1:
        raise InputError(f"The number of threads is {threads}. Use 1 or more.")
    check_name(name)
    if name == "auto":
        return _open_fastest(bundle, threads)
    if name == "cpu":
        return CpuRuntime(bundle.read(GRAPH), threads)
    try:
        if bundle.metadata.precision == "int8":
            raise InputError(
                f"{bundle.path} is quantised for the CPU. Use cpu, or the FP32 bundle that it was "
                "exported from."
            )
        return open_cuda(bundle.read(GRAPH)) if name == "cuda" else open_tensorrt(bundle)
    except PcirError as error:
        raise type(error)(f"The {name} runtime cannot start. {error}") from error


def _open_fastest(bundle: Bundle, threads: int | None) -> Runtime:
    """Only what somebody has set up is tried, so each failure deserves its warning."""
    is_int8 = bundle.metadata.precision == "int8"
    set_up = {"tensorrt": bundle.metadata.engine, "cuda": installed("onnxruntime-gpu")}
    tried = [name for name, evidence in set_up.items() if evidence and not is_int8]
    for name in tried:
        try:
            runtime = open_runtime(bundle, name)
        except PcirError as error:
            log.warning("%s", error)
        else:
            log.info("Runtime: %s.", name)
            return runtime
    runtime = open_runtime(bundle, "cpu", threads)
    reason = "no GPU runtime could start" if tried else "no GPU runtime is set up"
    log.info("Runtime: cpu, as %s.", "the graph is INT8" if is_int8 else reason)
    return runtime
