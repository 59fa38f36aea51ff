"""ONNX Runtime on an NVIDIA GPU, in FP32."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcir.errors import PcirError
from pcir.runtimes.base import Outputs
from pcir.runtimes.gpu import find_gpu
from pcir.runtimes.sessions import import_onnxruntime, installed, open_session

_PROVIDER = "CUDAExecutionProvider"
_CURE = 'To install CUDA and cuDNN, run: pip install "onnxruntime-gpu[cuda,cudnn]"'
_SETTINGS = {
    "use_tf32": "0",  # The thresholds were measured in FP32.
    "cudnn_conv_algo_search": "HEURISTIC",  # The default times every kernel at each batch size.
}


class CudaRuntime:
    """Callers copy to the GPU and one thread computes, so a copy overlaps the part before it."""

    name = "cuda"
    max_batch = 256
    part = 64

    def __init__(self, session: Any) -> None:
        self._session = session
        self._computer = ThreadPoolExecutor(1, thread_name_prefix="pcir-cuda")
        self.side: int = session.get_inputs()[0].shape[1]
        try:  # cuDNN may load only at the first convolution, long after the session has opened.
            self.run(np.zeros((1, self.side, self.side, 3), np.uint8))
        except Exception as error:  # ONNX Runtime's errors have no base of their own.
            cause = " ".join(str(error).split())[:400]
            raise PcirError(f"ONNX Runtime could not score on CUDA ({cause}). {_CURE}") from error

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        parts = [
            self._computer.submit(self._compute, self._upload(pixels[start : start + self.part]))
            for start in range(0, len(pixels), self.part)
        ]
        return Outputs(*map(np.concatenate, zip(*(part.result() for part in parts), strict=True)))

    def _upload(self, pixels: NDArray[np.uint8]) -> Any:
        binding = self._session.io_binding()
        binding.bind_cpu_input("pixels", np.ascontiguousarray(pixels))  # Binding makes the copy.
        for output in self._session.get_outputs():
            binding.bind_output(output.name, "cpu")
        return binding

    def _compute(self, binding: Any) -> Any:
        self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def open_cuda(graph: bytes) -> CudaRuntime:
    if not installed("onnxruntime-gpu"):
        raise PcirError(
            'CUDA needs the "gpu" extra in place of "cpu". In a clone of pcir, run: '
            'pip uninstall -y onnxruntime && pip install ".[gpu]"'
        )
    onnxruntime = import_onnxruntime()
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise PcirError(
            "onnxruntime has overwritten the files of onnxruntime-gpu. Run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    find_gpu()
    with redirect_stdout(io.StringIO()) as complaints:
        onnxruntime.preload_dlls()  # Finds the CUDA and cuDNN that pip installed.
    session = open_session(graph, 1, _PROVIDER, **_SETTINGS)
    if session.get_providers()[0] != _PROVIDER:  # A missing library gives a working CPU session.
        cause = complaints.getvalue().partition("\n")[0] or "see its own message above"
        raise PcirError(f"ONNX Runtime could not start CUDA ({cause}). {_CURE}")
    return CudaRuntime(session)
