"""Static INT8 for a graph's convolutions. Distances, banks and heads stay in FP32."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

from pcir.errors import InputError
from pcir.runtimes.onnx import import_onnxruntime

# Without VNNI, x86 adds pairs of products in 16 bits. 2 × 255 × 64 fits; 2 × 255 × 127 saturates.
WEIGHT_LIMIT = 64
_BETWEEN_CONVOLUTIONS = ("Relu", "Add", "MaxPool")
_BATCH = 8

Weights = NDArray[np.float32]  # Outputs × inputs × height × width


def quantise(graph: bytes, tissue: NDArray[np.uint8]) -> bytes:
    """Return the INT8 graph. `tissue` is N×H×W×3 patches, which set the activations' ranges."""
    import_onnxruntime()
    from onnxruntime import quantization

    model = onnx.load_from_string(graph)
    if not any(node.op_type == "Conv" for node in model.graph.node):
        raise InputError(
            "INT8 speeds up only convolutions that take whole batches, and this model has none. If "
            "it was imported with a fixed batch size, export it with a dynamic one."
        )
    _rewrite_convolutions(model.graph, side=tissue.shape[1])
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"  # The quantiser chooses by name.
    batches = ({"pixels": tissue[at : at + _BATCH]} for at in range(0, len(tissue), _BATCH))
    with TemporaryDirectory(prefix="pcir-int8-") as folder, ExitStack() as cleanup:
        # The quantiser gives its advice to the root logger, and so would configure that for us.
        logging.root.addHandler(sink := logging.NullHandler())
        cleanup.callback(logging.root.removeHandler, sink)
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_quantize=list(_trunk(model.graph)),
        )
        return target.read_bytes()


def round_in_balance(weights: Weights) -> Weights:
    """Round to each output's INT8 grid so that the errors within each kernel cancel.

    Neighbouring activations are alike, so it is a kernel's summed error that reaches its output.
    The weights nearest to a tie are rounded the other way, as in SQuant (Guo et al., 2022).
    """
    kernels = weights.reshape(*weights.shape[:2], -1)
    step = np.abs(kernels).max(axis=(1, 2), keepdims=True).clip(min=1e-30) / WEIGHT_LIMIT
    levels = np.rint(kernels / step)
    errors = levels - kernels / step
    excess = np.rint(errors.sum(axis=2, keepdims=True))
    ranks = (-errors * np.sign(excess)).argsort(axis=2).argsort(axis=2)
    levels -= np.sign(excess) * (ranks < np.abs(excess))
    return np.asarray(levels * step, np.float32).reshape(weights.shape)


def fold_stem(weights: Weights) -> Weights:
    """Rewrite a 7×7 kernel of stride 2 as a 4×4 one of stride 1, over 2×2 pixel blocks.

    ONNX Runtime's fast INT8 kernels need channels in fours. With three, a ResNet's first layer
    takes as long as its next two stages.
    """
    outputs, inputs = weights.shape[:2]
    blocks = np.pad(weights, [(0, 0), (0, 0), (1, 0), (1, 0)]).reshape(outputs, inputs, 4, 2, 4, 2)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(outputs, 4 * inputs, 4, 4)


def _rewrite_convolutions(graph: GraphProto, side: int) -> None:
    """Give each convolution new weights. The quantiser drops the old, unless others use them."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Conv" and node.input[1] in stored:
            weights = numpy_helper.to_array(stored[node.input[1]])
            node.input[1] = name = f"{node.output[0]}_weights"
            if _is_stem(node, weights) and side % 2 == 0:
                blocks = helper.make_node("SpaceToDepth", node.input[:1], [f"{name}_"], blocksize=2)
                inputs, weights = [*blocks.output, *node.input[1:]], fold_stem(weights)
                node.CopyFrom(helper.make_node("Conv", inputs, node.output, pads=[2, 2, 1, 1]))
                graph.node.insert(at, blocks)
            graph.initializer.append(numpy_helper.from_array(round_in_balance(weights), name))


def _is_stem(node: NodeProto, weights: Weights) -> bool:
    found = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    wanted = {"strides": [2, 2], "pads": [3, 3, 3, 3], "dilations": [1, 1], "group": 1}
    settings = {"dilations": [1, 1], "group": 1} | found
    return weights.shape[2:] == (7, 7) and all(settings.get(k) == v for k, v in wanted.items())


def _trunk(graph: GraphProto) -> Iterator[str]:
    """The convolutions and what joins them, so that activations stay in bytes all the way."""
    inside: set[str] = set()
    for node in graph.node:
        joins = node.op_type in _BETWEEN_CONVOLUTIONS and inside.issuperset(node.input)
        if node.op_type == "Conv" or joins:
            inside.update(node.output)
            yield node.name
