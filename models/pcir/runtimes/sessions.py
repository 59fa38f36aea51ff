"""What the `cpu` and `cuda` runtimes share: finding ONNX Runtime, and opening a graph with it."""

import os
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pcir.errors import BundleError, require


def installed(distribution: str) -> str | None:
    """Its version, without importing it."""
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def import_onnxruntime() -> Any:
    require("onnxruntime", extra="cpu", purpose="Scoring")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
    import onnxruntime

    return onnxruntime


def open_session(graph: bytes, threads: int, provider: str, **settings: str) -> Any:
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
            f"{' '.join(str(error).split())[:400]} Try the version in `pcir inspect --json`."
        ) from error
