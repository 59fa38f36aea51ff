"""The whole scorer as one ONNX graph, refused unless ONNX Runtime agrees with torch."""

import logging
import warnings

import numpy as np
import safetensors.torch
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from pcir.errors import PcirError
from pcir.runtimes import Outputs
from pcir.runtimes.cpu import CpuRuntime
from pcir_training.data.loaders import as_images
from pcir_training.detectors.base import Detector

# Of the spread of each output over tissue. Rounding stays far below it; a wrong graph does not.
TOLERANCE = 0.01


class WholeScorer(nn.Module):
    """uint8 N×H×W×3 in; score, embedding and any map out."""

    def __init__(self, detector: Detector, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.detector = detector
        self.dtype = dtype

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        outputs = self.detector(as_images(pixels, self.dtype))
        return tuple(output.float() for output in outputs if output is not None)


def export_onnx(detector: Detector, tissue: Tensor) -> bytes:
    """`tissue` is a few real patches, as uint8, which the graph is checked on."""
    scorer = WholeScorer(detector).cpu().eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            scorer,
            (tissue[:2],),
            input_names=["pixels"],
            output_names=Outputs._fields[: len(scorer(tissue[:2]))],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    # Stack traces would put this machine's paths in the graph, and so in the model's hash.
    ClearMetadataAndDocStringPass()(program.model)
    graph: bytes = program.model_proto.SerializeToString()
    check_parity(scorer, graph, tissue)
    return graph


def check_parity(scorer: WholeScorer, graph: bytes, tissue: Tensor) -> None:
    runtime = CpuRuntime(graph)
    extremes = torch.stack([torch.full_like(tissue[0], level) for level in (0, 255)])
    pixels = torch.cat([extremes, tissue])
    with torch.no_grad():
        expected = [output.numpy() for output in scorer(pixels)]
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
    state = {
        name: value.cpu().contiguous().clone() for name, value in detector.state_dict().items()
    }
    return safetensors.torch.save(state)
