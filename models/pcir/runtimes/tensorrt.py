"""A TensorRT engine, with torch for the GPU's memory and streams. Both load only when it opens."""

import shlex
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcir.bundle import Bundle
from pcir.bundle.metadata import Engine
from pcir.errors import BundleError, PcirError, require
from pcir.runtimes.base import Outputs
from pcir.runtimes.onnx import find_gpu

ENGINE = "scorer.engine"


class TensorRtRuntime:
    """Runs an engine on one stream and uploads on another, so that two callers overlap."""

    name = "tensorrt"

    def __init__(self, engine: bytes) -> None:
        import tensorrt
        import torch

        self._logger = tensorrt.Logger(tensorrt.Logger.ERROR)
        self._loader = tensorrt.Runtime(self._logger)  # Both must outlive the engine.
        self._uploads, self._work = torch.cuda.Stream(), torch.cuda.Stream()
        self._engine = self._loader.deserialize_cuda_engine(engine)
        self._context = self._engine and self._engine.create_execution_context()
        if self._context is None:
            raise PcirError("TensorRT could not load the engine: see its own message above.")
        self._lock = threading.Lock()  # A context holds one batch's shapes and addresses.
        names = set(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        self._outputs = [name for name in Outputs._fields if name in names]
        largest = self._engine.get_tensor_profile_shape("pixels", 0)[2]
        self.max_batch: int = largest[0]
        self.side: int = largest[1]

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Score N×H×W×3 patches."""
        import torch

        staged = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=True)
        staged.numpy()[:] = pixels
        with torch.cuda.stream(self._uploads):
            batch = staged.to("cuda", non_blocking=True)
            uploaded = self._uploads.record_event()
        with self._lock, torch.cuda.stream(self._work):
            self._work.wait_event(uploaded)
            results = [output.to("cpu", non_blocking=True) for output in self._enqueue(batch)]
            done = self._work.record_event()
        done.synchronize()
        return Outputs(*(result.numpy().copy() for result in results))  # Out of pinned memory.

    def _enqueue(self, batch: Any) -> list[Any]:
        import torch

        if not self._context.set_input_shape("pixels", tuple(batch.shape)):
            raise PcirError(f"The engine does not take a batch of shape {tuple(batch.shape)}.")
        shapes = [tuple(self._context.get_tensor_shape(name)) for name in self._outputs]
        outputs = [torch.empty(shape, dtype=torch.float32, device="cuda") for shape in shapes]
        for name, tensor in zip(["pixels", *self._outputs], [batch, *outputs], strict=True):
            self._context.set_tensor_address(name, tensor.data_ptr())
        if not self._context.execute_async_v3(self._work.cuda_stream):
            raise PcirError("TensorRT could not run the engine: see its own message above.")
        return outputs


def find_target() -> tuple[str, str]:
    """Return this machine's GPU and TensorRT version."""
    for module in ("tensorrt", "torch"):
        require(module, extra="tensorrt", purpose="TensorRT")
    gpu = find_gpu()
    try:
        import tensorrt
        import torch
    except (ImportError, OSError) as error:
        raise PcirError(
            f"TensorRT is installed and does not load: {error}. Install the extra again."
        ) from error
    if not torch.cuda.is_available():
        raise PcirError(
            f"torch {torch.__version__} cannot use the {gpu}. Install its CUDA build, or a newer "
            "NVIDIA driver."
        )
    return gpu, tensorrt.__version__


def open_tensorrt(bundle: Bundle) -> TensorRtRuntime:
    """Open the bundle's engine, if it was built for this machine."""
    if bundle.metadata.engine is None:
        raise BundleError(f"{bundle.path} has no TensorRT engine. {_how_to_build(bundle)}")
    check_target(bundle, bundle.metadata.engine, *find_target())
    engine = bundle.read(ENGINE)
    try:
        return TensorRtRuntime(engine)
    except PcirError as error:
        raise BundleError(f"{error} {_how_to_build(bundle)}") from error


def check_target(bundle: Bundle, built: Engine, gpu: str, tensorrt: str) -> None:
    """Refuse an engine that was built for another GPU or another TensorRT."""
    if (built.gpu, built.tensorrt) != (gpu, tensorrt):
        raise BundleError(
            f"The engine in {bundle.path} was built for {built.gpu} with TensorRT "
            f"{built.tensorrt}, and this is {gpu} with TensorRT {tensorrt}. {_how_to_build(bundle)}"
        )


def _how_to_build(bundle: Bundle) -> str:
    path = shlex.quote(str(bundle.path))
    return f"Build one on this machine: pcir export {path} --to tensorrt --out {path}"
