"""Runtimes: what runs a bundle's graph."""

from pcir.bundle import GRAPH, Bundle
from pcir.errors import InputError
from pcir.runtimes.base import Outputs, Runtime
from pcir.runtimes.cpu import CpuRuntime

__all__ = ["Outputs", "Runtime", "open_runtime"]


def open_runtime(bundle: Bundle, name: str = "auto", threads: int | None = None) -> Runtime:
    if name not in ("auto", "cpu"):
        raise InputError(f'There is no runtime "{name}". Use auto or cpu.')
    return CpuRuntime(bundle.read(GRAPH), threads)
