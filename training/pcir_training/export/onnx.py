"""The whole scorer as one ONNX graph, refused unless ONNX Runtime agrees with torch."""

import logging
import warnings
from collections.abc import Callable

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from pcir.errors import InputError, PcirError
from pcir.runtimes import Outputs, Runtime
from pcir.runtimes.onnx import CpuRuntime
from pcir_training.data.loaders import as_images
from pcir_training.detectors.base import Detector

# Of each output's standard deviation over tissue. Rounding stays far below this.
TOLERANCE = 0.01


class WholeScorer(nn.Module):
    """Maps N×H×W×3 bytes to the score, the embedding and any heat map."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Take uint8 pixels, and give the detector's outputs in FP32."""
        outputs = self.detector(as_images(pixels))
        return tuple(output.float() for output in outputs if output is not None)


def export_onnx(detector: Detector, tissue: Tensor) -> bytes:
    """Return the detector's graph, having checked it on `tissue`, a few real patches as bytes."""
    scorer = WholeScorer(detector).cpu().eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        names = Outputs._fields[: len(scorer(tissue[:2]))]
        try:
            program = torch.onnx.export(
                scorer,
                (tissue[:2],),
                input_names=["pixels"],
                output_names=names,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"{type(detector).__name__}.forward cannot be exported: {cause} It must not "
                "branch on values or on the batch's size."
            ) from error
    assert program is not None
    # Stack traces would put this machine's paths in the graph, and so in the model's hash.
    ClearMetadataAndDocStringPass()(program.model)
    graph: bytes = program.model_proto.SerializeToString()
    with torch.no_grad():
        check_parity(
            lambda pixels: Outputs(*(x.numpy() for x in scorer(torch.tensor(pixels)))),
            CpuRuntime(graph),
            tissue,
        )
    return graph


def check_parity(
    in_torch: Callable[[NDArray[np.uint8]], Outputs], runtime: Runtime, tissue: Tensor
) -> None:
    """Refuse a graph that differs from torch on tissue, white or black, at any of three batches."""
    extremes = torch.stack([torch.full_like(tissue[0], level) for level in (0, 255)])
    pixels = torch.cat([extremes, tissue])
    expected = [output for output in in_torch(pixels.numpy()) if output is not None]
    if not expected[0][len(extremes) :].std() > 0:
        raise PcirError("The model gives every patch the same score, or none. Nothing was written.")
    for size in (1, 3, runtime.max_batch):
        parts = [runtime.run(batch.numpy()) for batch in pixels.split(size)]
        for index, wanted in enumerate(expected):
            found = np.concatenate([part[index] for part in parts])
            allowed = TOLERANCE * wanted[len(extremes) :].std() + 1e-4 * np.abs(wanted)
            if not (np.abs(found - wanted) <= allowed).all():
                raise PcirError(
                    f"The exported {Outputs._fields[index]} differs from torch's by "
                    f"{np.abs(found - wanted).max():.3g} in batches of {size}. Nothing was written."
                )


def export_weights(detector: Detector) -> bytes:
    """Return the detector's state as a safetensors file."""
    state = {
        name: value.cpu().contiguous().clone() for name, value in detector.state_dict().items()
    }
    return safetensors.torch.save(state)
