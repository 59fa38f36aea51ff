"""A trained detector as a runtime, so that a run on a GPU also calibrates and evaluates there."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pcir.runtimes import Outputs, Runtime
from pcir.runtimes.onnx import CpuRuntime
from pcir_training.detectors.base import Detector
from pcir_training.export.onnx import WholeScorer, check_parity


class TorchRuntime:
    """Runs a detector in torch, in FP32 as its graph does."""

    name = "torch"
    max_batch = 64

    def __init__(self, detector: Detector, side: int, device: torch.device) -> None:
        self.scorer = WholeScorer(detector).to(device).eval()
        self.side = side
        self.device = device

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Score N×H×W×3 patches."""
        # cuDNN's default, TF32, has ten bits of mantissa, and would move the thresholds.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = self.scorer(torch.tensor(pixels, device=self.device))
        return Outputs(*(output.cpu().numpy() for output in outputs))


def runtime_on(device: torch.device, detector: Detector, graph: bytes, tissue: Tensor) -> Runtime:
    """Return what gives `graph`'s outputs on `device`: itself, or torch, checked on `tissue`."""
    exported = CpuRuntime(graph)
    if device.type == "cpu":
        return exported
    runtime = TorchRuntime(detector, exported.side, device)
    check_parity(runtime.run, exported, tissue)
    return runtime
