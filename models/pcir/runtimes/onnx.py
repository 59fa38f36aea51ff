"""The `cpu` and `cuda` runtimes, which run a bundle's graph in ONNX Runtime."""

import ctypes
import io
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcir.errors import BundleError, PcirError, require
from pcir.parallel import available_cores
from pcir.provenance import library_versions
from pcir.runtimes.base import Outputs

CUDA_BATCH_SIZES = (1, 8, 64)

_CUDA = "CUDAExecutionProvider"
_CUDA_HINT = 'To install CUDA and cuDNN, run: pip install "onnxruntime-gpu[cuda,cudnn]"'
_CUDA_SETTINGS = {
    "use_tf32": "0",  # The thresholds were measured in FP32.
    "cudnn_conv_algo_search": "HEURISTIC",  # The default times every kernel, which slows the start.
}
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class CpuRuntime:
    """Runs an FP32 or INT8 graph on the CPU."""

    name = "cpu"
    max_batch = 16

    def __init__(self, graph: bytes, threads: int | None = None) -> None:
        self._session = open_session(graph, threads or available_cores(), "CPUExecutionProvider")
        self.side: int = self._session.get_inputs()[0].shape[1]

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Score N×H×W×3 patches, `max_batch` at a time, as more would not fit the CPU's cache."""
        starts = range(0, max(1, len(pixels)), self.max_batch)
        parts = [
            self._session.run(None, {"pixels": pixels[at:][: self.max_batch]}) for at in starts
        ]
        return Outputs(*(map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]))


class CudaRuntime:
    """Runs an FP32 graph on an NVIDIA GPU, in a few fixed batch sizes.

    A session rebuilds every convolution's plan when its input's shape changes, so each size has a
    session of its own, and batches are padded. Callers copy to the GPU and one thread computes,
    so that a copy overlaps the computation before it.
    """

    name = "cuda"
    max_batch = 256

    def __init__(self, sessions: Mapping[int, Any]) -> None:
        self._sessions = sessions
        self._inference = ThreadPoolExecutor(1, thread_name_prefix="pcir-cuda")
        self.side: int = sessions[max(sessions)].get_inputs()[0].shape[1]
        try:  # The warm-up is also where cuDNN first loads, long after the session has opened.
            for size in sessions:
                self.run(np.zeros((size, self.side, self.side, 3), np.uint8))
        except Exception as error:  # ONNX Runtime's errors have no base of their own.
            raise PcirError(
                f"ONNX Runtime could not score on CUDA ({_one_line(error)}). {_CUDA_HINT}"
            ) from error

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Score N×H×W×3 patches."""
        largest = max(self._sessions)
        chunks = [
            self._inference.submit(self._compute, *self._upload(pixels[start : start + largest]))
            for start in range(0, len(pixels), largest)
        ]
        outputs = zip(*(chunk.result() for chunk in chunks), strict=True)
        return Outputs(*(np.concatenate(output)[: len(pixels)] for output in outputs))

    def _upload(self, pixels: NDArray[np.uint8]) -> tuple[Any, Any]:
        size = min(size for size in self._sessions if size >= len(pixels))
        if size > len(pixels):
            pixels = np.pad(pixels, [(0, size - len(pixels)), (0, 0), (0, 0), (0, 0)])
        session = self._sessions[size]
        binding = session.io_binding()
        binding.bind_cpu_input("pixels", np.ascontiguousarray(pixels))  # Binding makes the copy.
        for output in session.get_outputs():
            binding.bind_output(output.name, "cpu")
        return session, binding

    def _compute(self, session: Any, binding: Any) -> Any:
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def open_cuda(graph: bytes) -> CudaRuntime:
    """Open `graph` on the first GPU, or say what is missing."""
    if not installed("onnxruntime-gpu"):
        raise PcirError(
            'CUDA needs the "gpu" extra in place of "cpu". In a clone of pcir, run: '
            'pip uninstall -y onnxruntime && pip install ".[gpu]"'
        )
    onnxruntime = import_onnxruntime()
    if _CUDA not in onnxruntime.get_available_providers():
        raise PcirError(
            "onnxruntime has overwritten the files of onnxruntime-gpu. Run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    find_gpu()
    with redirect_stdout(io.StringIO()) as complaints:
        onnxruntime.preload_dlls()  # Finds the CUDA and cuDNN that pip installed.
    sessions = {}
    for size in CUDA_BATCH_SIZES:
        sessions[size] = open_session(graph, 1, _CUDA, **_CUDA_SETTINGS)
        if sessions[size].get_providers()[0] != _CUDA:  # A missing library gives a CPU session.
            cause = complaints.getvalue().partition("\n")[0] or "see its own message above"
            raise PcirError(f"ONNX Runtime could not start CUDA ({cause}). {_CUDA_HINT}")
    return CudaRuntime(sessions)


def open_session(graph: bytes, threads: int, provider: str, **settings: str) -> Any:
    """Open `graph` on exactly this execution provider."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A thread that spins between batches takes its core from the decoding of the next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        # With the fallback, a provider that fails is replaced by the CPU, even in mid-run.
        return onnxruntime.InferenceSession(
            graph, options, [(provider, settings)], enable_fallback=0
        )
    except Exception as error:  # ONNX Runtime's errors have no base of their own.
        raise BundleError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load the graph on its {provider}: "
            f"{_one_line(error)} Try the version in `pcir inspect --json`."
        ) from error


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry off."""
    require("onnxruntime", extra="cpu", purpose="Scoring")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
    import onnxruntime

    return onnxruntime


def installed(distribution: str) -> str | None:
    """Return a distribution's version if it is installed, without importing it."""
    return library_versions((distribution,)).get(distribution)


def find_gpu() -> str:
    """Name the first GPU in CUDA_VISIBLE_DEVICES, by asking the driver, which needs no torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise PcirError(
            "There is no NVIDIA driver (libcuda.so.1). Install one, or start the container with "
            "--gpus all."
        ) from None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    _check_driver(driver.cuInit(0))
    _check_driver(driver.cuDeviceGet(ctypes.byref(device), 0))
    _check_driver(driver.cuDeviceGetName(name, len(name), device))
    major, minor = ctypes.c_int(), ctypes.c_int()
    for value, attribute in zip((major, minor), _CAPABILITY, strict=True):
        _check_driver(driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device))
    return f"{name.value.decode()} (compute capability {major.value}.{minor.value})"


def _check_driver(status: int) -> None:
    if status:
        fault = "finds no GPU" if status == _NO_DEVICE else f"fails with CUDA error {status}"
        raise PcirError(f"The NVIDIA driver {fault}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
