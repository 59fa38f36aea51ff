"""The former home of `CpuRuntime`."""

from pcir.runtimes.onnx import CpuRuntime

__all__ = ["CpuRuntime"]
