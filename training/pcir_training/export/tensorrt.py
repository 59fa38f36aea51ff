"""Compiles a bundle's whole scorer into one TensorRT engine, with its networks in FP16.

The engine is a cache beside the graph: the model's hash and its calibration stay as they are.
"""

import logging
from collections.abc import Iterator
from itertools import pairwise
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pcir.bundle import GRAPH, Bundle, check_destination, refuse_lost_sites, write_bundle
from pcir.bundle.metadata import Engine, Parity
from pcir.data import Dataset, Row
from pcir.errors import InputError, PcirError
from pcir.imaging.synthetic import HOSPITALS, synthetic_patch
from pcir.precision.parity import draw_tissue, enforce_parity, flagged, run_both
from pcir.runtimes import Outputs, Runtime
from pcir.runtimes.onnx import CpuRuntime, import_onnxruntime
from pcir.runtimes.tensorrt import ENGINE, TensorRtRuntime, find_target
from pcir_training.detectors.base import Detector
from pcir_training.export.onnx import WholeScorer
from pcir_training.export.restore import restore_detector
from pcir_training.nn.backbones import Trunk
from pcir_training.nn.memory_bank import Bank

log = logging.getLogger(__name__)

MAX_BATCH = 256
BATCH_PIXELS = 64 * 224**2  # Bounds the GPU memory that an engine keeps for its largest batch.
SYNTHETIC_PATCHES = 300

_BUILDER_LOG = "torch_tensorrt [TensorRT Conversion Context]"


def export_tensorrt(
    bundle: Bundle, data: Dataset | None, out: Path, *, force: bool = False
) -> Bundle:
    """Write the bundle with an engine for this GPU, if the engine passes the parity gate."""
    metadata, side = bundle.metadata, bundle.metadata.input_size
    if metadata.precision != "fp32":
        raise InputError(f"{bundle.path} is quantised for the CPU. Export from the FP32 bundle.")
    check_destination(out)
    if not force:
        refuse_lost_sites(out, bundle.calibration.sites)
    import_onnxruntime()  # For the comparison, which comes only after minutes of building.
    gpu, tensorrt = find_target()
    rows = None if data is None else draw_tissue(data, bundle)

    log.info("Building an FP16 engine for %s with TensorRT %s. This takes minutes.", gpu, tensorrt)
    max_batch = min(max(BATCH_PIXELS // side**2, 4), MAX_BATCH)
    program = half_program(restore_detector(bundle).cuda(), side, max_batch)
    engine = _compile(program, side, max_batch)
    parity = check_engine(bundle, TensorRtRuntime(engine), rows)

    record = Engine(gpu=gpu, tensorrt=tensorrt, max_batch=max_batch, parity=parity)
    metadata = metadata.model_copy(update={"engine": record})
    contents = bundle.contents() | {ENGINE: engine}
    return write_bundle(out, metadata, bundle.calibration, contents, force=force)


def half_program(detector: Detector, side: int, max_batch: int) -> ExportedProgram:
    """Export `detector`, converting its networks to FP16. TensorRT follows the graph's types.

    Normalisations and a bank's distances stay in FP32: a distance is a small difference of large
    sums, and the 1e-12 that guards a division is zero in FP16.
    """
    scorer = WholeScorer(detector).eval()
    device = next(detector.parameters()).device
    example = torch.zeros(2, side, side, 3, dtype=torch.uint8, device=device)
    _fold_batch_norms(detector)
    called: set[nn.Module] = set()
    hook = nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module))
    with hook, torch.no_grad():
        scorer(example)
    networks = set(_networks(detector, called))
    # A layer can have two parents, as in anomalib's STFPM, and must be cast only by the outer one.
    inner = {part for network in networks for part in network.modules() if part is not network}
    for network in networks - inner:
        network.half()
        network.register_forward_pre_hook(lambda _, inputs: _cast(inputs, torch.float16))
        network.register_forward_hook(lambda _, __, outputs: _cast(outputs, torch.float32))
    batch = torch.export.Dim.DYNAMIC(min=1, max=max_batch)
    with torch.no_grad():
        program = torch.export.export(scorer, (example,), dynamic_shapes=({0: batch},))
    _pad_for_ceil_mode(program)
    return program


def _fold_batch_norms(detector: Detector) -> None:
    """Fold each affine-free batch norm into its convolution, as TensorRT expects a scale."""
    for layers in [module for module in detector.modules() if isinstance(module, nn.Sequential)]:
        for index, (conv, norm) in enumerate(pairwise(list(layers))):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and not norm.affine:
                layers[index], layers[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()


def _pad_for_ceil_mode(program: ExportedProgram) -> None:
    """Replace each max pool's `ceil_mode`, which torch-tensorrt cannot convert, with padding."""
    graph, aten = program.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
        if node.args[4:] != ([1, 1], True):  # Its dilation and ceil_mode.
            continue
        maps, kernel, stride, padding = node.args[:4]
        before, after = maps.meta["val"], node.meta["val"]
        reach = (after.shape[-1] - 1) * (stride or kernel)[-1] + kernel[-1] - 2 * padding[-1]
        if (short := reach - before.shape[-1]) > 0:
            margin = ([0, short, 0, short], torch.finfo(before.dtype).min)
            with graph.inserting_before(node):
                maps = graph.call_function(aten.constant_pad_nd.default, (maps, *margin))
            count, channels, height, width = before.shape
            padded = before.new_empty(count, channels, height + short, width + short)
            maps.meta = node.meta | {"val": padded}
        node.args = (maps, kernel, stride, padding)
    program.graph_module.recompile()


def _networks(parent: nn.Module, called: set[nn.Module]) -> Iterator[nn.Module]:
    """Find the outermost modules that the scorer calls which are convolutions or transformers."""
    for module in parent.children():
        parts = list(module.modules())
        if module not in called or any(isinstance(part, Trunk | Bank) for part in parts):
            yield from _networks(module, called)
        elif any(isinstance(part, nn.Conv2d) for part in parts):
            yield module


def _cast(values: Any, dtype: torch.dtype) -> Any:
    if isinstance(values, Tensor):
        return values.to(dtype)
    if isinstance(values, dict):
        return {name: _cast(value, dtype) for name, value in values.items()}
    return type(values)(_cast(value, dtype) for value in values)


def check_engine(bundle: Bundle, engine: Runtime, rows: list[Row] | None) -> Parity:
    """Put an engine through the parity gate, at the FP32 thresholds that it keeps."""
    reference, rate = CpuRuntime(bundle.read(GRAPH)), bundle.metadata.false_alarm_rate
    if rows is not None:
        paired = run_both(reference, engine, rows).unfitted(bundle.calibration)
        before, after = (
            flagged(m, bundle.calibration, rate) for m in (paired.before, paired.after)
        )
        return enforce_parity(paired, before == after, "fp16", "patches of DATA")
    log.warning("The engine is checked on synthetic patches only. Add --data to use your own.")
    paired = run_both(reference, engine, _synthetic_rows(engine.side))
    # The bundle's thresholds may flag all of these or none, and any engine would agree on that.
    threshold = np.quantile(paired.before.scores, 1 - rate)
    agreed = (paired.before.scores > threshold) == (paired.after.scores > threshold)
    return enforce_parity(paired, agreed, "fp16", "synthetic patches")


def _compile(program: ExportedProgram, side: int, max_batch: int) -> bytes:
    """Build one raw engine. torch-tensorrt's files are pickles, and may leave parts to torch."""
    import torch_tensorrt

    least, usual, most = ((size, side, side, 3) for size in (1, min(64, max_batch), max_batch))
    pixels = torch_tensorrt.Input(
        min_shape=least, opt_shape=usual, max_shape=most, dtype=torch.uint8
    )
    # A failed build raises a bare assertion, and gives its reason only to this log.
    reasons = BufferingHandler(capacity=1000)
    reasons.setLevel(logging.ERROR)
    logging.getLogger(_BUILDER_LOG).addHandler(reasons)
    with TemporaryDirectory(prefix="pcir-tensorrt-") as folder:
        try:
            engine: bytes = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
                program,
                arg_inputs=[pixels],
                arg_input_binding_names=("pixels",),
                output_binding_names=Outputs._fields[: len(program.graph_signature.user_outputs)],
                require_full_compilation=True,
                disable_tf32=True,  # With it, the FP32 part is no more exact than the rest.
                timing_cache_path=f"{folder}/timings",  # The default is shared by all users.
            )
        except (RuntimeError, AssertionError) as error:
            told = [record.getMessage() for record in reasons.buffer[:3]]
            cause = " ".join(" ".join([*told, str(error.__cause__ or error)]).split())[:600]
            raise PcirError(
                f"TensorRT could not compile this model: {cause or 'it gave no reason'}. Nothing "
                "was written. The cuda runtime needs no export."
            ) from error
        finally:
            logging.getLogger(_BUILDER_LOG).removeHandler(reasons)
    return bytes(engine)


def _synthetic_rows(side: int) -> list[Row]:
    rng, stains = np.random.default_rng(0), list(HOSPITALS.values())
    drawn = min(side, 96)  # Larger ones are slow to draw, and are resized like any other.
    return [
        Row(str(n), synthetic_patch(rng, anomalous=n % 2 == 1, stain=stains[n % 3], side=drawn))
        for n in range(SYNTHETIC_PATCHES)
    ]
