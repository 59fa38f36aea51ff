"""ONNX Runtime on the CPU."""

import os

import numpy as np
from numpy.typing import NDArray

from pcir.errors import require
from pcir.runtimes.base import Outputs
from pcir.runtimes.cores import available_cores


class CpuRuntime:
    name = "cpu"
    max_batch = 16

    def __init__(self, graph: bytes, threads: int | None = None) -> None:
        require("onnxruntime", extra="cpu", purpose="Scoring")
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or available_cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.side: int = self._session.get_inputs()[0].shape[1]

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        return Outputs(*self._session.run(None, {"pixels": pixels}))
