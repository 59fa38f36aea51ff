"""anomalib's exported graph in ONNX Runtime, with the input that it expects."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
import onnxruntime


class Graph:
    def __init__(self, folder: Path, threads: int, spin: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
        self._session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )

    def run(self, planes: NDArray[np.float32]) -> NDArray[np.float32]:
        [scores] = self._session.run(["pred_score"], {"input": planes})
        return scores.ravel()


def planes_of(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """N×H×W×3 bytes as N×3×H×W, from 0 to 1."""
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 255
