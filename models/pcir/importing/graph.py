"""Wraps a user's ONNX graph in pcir's contract: bytes in; a score, an embedding and a map out."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import compose, helper, numpy_helper

from pcir.errors import InputError
from pcir.runtimes.onnx import CpuRuntime, open_session

MAX_MAP_SIDE = 64  # A heat map travels in every result that asks for one.
# Each is a mean and a standard deviation, of pixels between 0 and 1.
SCALINGS = {"0-1": "0/1", "0-255": f"0/{1 / 255}", "imagenet": ".485,.456,.406/.229,.224,.225"}

_USER = "user/"  # Keeps the names in the user's graph apart from those around it.
_FLOAT, _UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8
# Operators through which a clamp's ties reach the score.
_RESHAPING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose")
_KEEP_TIES = (*_RESHAPING, "Where", "Gather", "Slice", "Concat", "Max", "ReduceMax", "Relu")
_SHAPES = {"score": ["N"], "embedding": ["N", "D"], "heatmap": ["N", "H", "W"]}


class UserGraph:
    """A graph of one batch of square RGB images. Its `batch` or `side` is None if any will do."""

    def __init__(
        self,
        path: Path,
        scaling: str | None,
        output: str | None,
        column: int | None,
        embedding: str | None,
    ) -> None:
        self.path, self.column, self.embedding = path, column, embedding
        try:
            self.model = onnx.load(path, "protobuf")  # It refuses files outside the graph's folder.
            self.session = open_session(self.model.SerializeToString(), 1, "CPUExecutionProvider")
        except Exception as error:  # onnx, protobuf and the file system raise their own kinds.
            raise InputError(
                f"{path} is not an ONNX graph under 2 GB, with its weights in its folder and no "
                f"custom operators: {error.__cause__ or error}"
            ) from error
        inputs = {given.name: given.shape for given in self.session.get_inputs()}
        sizes = [n if isinstance(n, int) else None for shape in inputs.values() for n in shape]
        match sizes if len(inputs) == 1 else []:
            case [batch, 3, side, width] | [batch, side, width, 3] if side == width:
                self.batch, self.side = batch, side
                self.axes = [0, 3, 1, 2] if sizes[1] == 3 else [0, 1, 2, 3]
            case _:
                raise InputError(f"{path} takes {inputs}, and not one batch of square RGB images.")
        self.input = next(given for given in self.model.graph.input if given.name in inputs)
        self.dtype = self.input.type.tensor_type.elem_type
        self.outputs = names = [given.name for given in self.session.get_outputs()]
        is_anomalib = "pred_score" in names  # Its graphs normalise their own input.
        self.output = output or ("pred_score" if is_anomalib else "" if names[1:] else names[0])
        if {self.output, embedding} - {*names, None}:
            raise InputError(
                f"The outputs of {path} are {', '.join(names)}. Name the score with --output, and "
                "any embedding with --embedding."
            )
        scaling = scaling or ("0-255" if self.dtype == _UINT8 else "0-1" if is_anomalib else "")
        self.mean, self.std = _in_bytes(scaling)
        self.settings = {"scaling": scaling, "output": self.output, "class": column}
        # onnx would not rename the weights that a subgraph, such as a branch of an If, refers to.
        weights = {tensor.name: _USER + tensor.name for tensor in self.model.graph.initializer}
        self.renamed = compose.add_prefix_graph(self.model.graph, _USER, name_map=weights)

    def wrap(self, tissue: NDArray[np.uint8]) -> bytes:
        """Return pcir's graph for patches of the size of `tissue`, which it is tried on."""
        side = tissue.shape[1]
        noise = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (1, side, side, 3))
        probes = np.concatenate([tissue, noise, np.zeros_like(noise), np.full_like(noise, 255)])
        dtype = helper.tensor_dtype_to_np_dtype(self.dtype)
        images = np.zeros((self.batch or 1, side, side, 3), dtype).transpose(self.axes)
        try:
            outputs = self.session.run(None, {self.input.name: images})
        except Exception as error:  # ONNX Runtime's errors have no base of their own.
            raise InputError(f"{self.path} cannot score patches of {side} px: {error}") from error
        shapes = dict(zip(self.outputs, map(np.shape, outputs), strict=True))
        singly = self._build(side, shapes, scan=True)
        scores = CpuRuntime(singly).run(probes).score
        # A probability that rounds to 0 or 1 is not clamped, and no probe need reach a clamp.
        is_clamped = 0 <= scores.min() <= scores.max() <= 1 and self._ends_in_clamp(self.output)
        if is_clamped or len(set(scores)) <= 2:
            raise InputError(
                f"{self.path} clamps its scores to 0–1, or gives only a verdict, so unlike patches "
                "tie. Export the raw score. In anomalib, make the model with post_processor=False, "
                "or set model.post_processor = None before exporting."
            )
        # A graph that was traced on one image may fail on several, or mix them.
        with suppress(Exception):
            if self.batch is None:
                batched = self._build(side, shapes, scan=False)
                if np.allclose(CpuRuntime(batched).run(probes).score, scores, rtol=1e-5, atol=1e-5):
                    return batched
        return singly

    def _build(self, side: int, shapes: dict[str, tuple[int, ...]], *, scan: bool) -> bytes:
        """Put nodes before and after the user's. With `scan`, all run once for each patch."""
        # An output for one image may have no axis for the batch.
        widths = {name: math.prod(shape) // (self.batch or 1) for name, shape in shapes.items()}
        width = widths[self.output]
        if (self.column is None and width > 1) or not 0 <= (self.column or 0) < width:
            raise InputError(
                f"{self.output} has {width} values for each image. Name the anomalous class with "
                f"--class, from 0 to {width - 1}."
            )
        graph = helper.make_graph([], "imported", [], [], self.renamed.initializer)

        def node(kind: str, source: str, *constants: Any, to_name: str = "", **more: Any) -> str:
            name = to_name or f"pcir/{len(graph.node)}"
            names = [f"{name}/{number}" for number in range(len(constants))]
            arrays = map(np.asarray, constants)
            graph.initializer.extend(map(numpy_helper.from_array, arrays, names))
            graph.node.append(helper.make_node(kind, [source, *names], [name], **more))
            return name

        def read(output: str, *shape: int) -> str:
            return node("Cast", node("Reshape", _USER + output, [-1, *shape]), to=_FLOAT)

        images = node("Expand", "patch", [self.batch or 1, side, side, 3]) if scan else "pixels"
        images = node("Div", node("Sub", node("Cast", images, to=_FLOAT), self.mean), self.std)
        images = node("Transpose", images, perm=self.axes)
        node("Cast", images, to=self.dtype, to_name=_USER + self.input.name)
        graph.node.extend(self.renamed.node)
        found = {"score": node("Gather", read(self.output, width), self.column or 0, axis=1)}
        if self.embedding:
            found["embedding"] = read(self.embedding, widths[self.embedding])
        else:
            column = node("Reshape", found["score"], [-1, 1])
            found["embedding"] = node("Mul", column, np.float32(0))
        if len(grid := shapes.get("anomaly_map", ())[-2:]) == 2:
            cell = [math.ceil(size / MAX_MAP_SIDE) for size in grid]
            coarse = node("MaxPool", read("anomaly_map", 1, *grid), kernel_shape=cell, strides=cell)
            found["heatmap"] = node("Reshape", coarse, [-1, *np.floor_divide(grid, cell)])

        describe = helper.make_tensor_value_info
        if scan:
            graph.input.append(describe("patch", _UINT8, [side, side, 3]))
            firsts = [node("Gather", name, 0) for name in found.values()]
            graph.output.extend(describe(name, _FLOAT, None) for name in firsts)
            loop = helper.make_node("Scan", ["pixels"], list(found), body=graph, num_scan_inputs=1)
            graph = helper.make_graph([loop], "imported", [], [])
        else:
            graph.node.extend(helper.make_node("Identity", [x], [to]) for to, x in found.items())
        graph.input.append(describe("pixels", _UINT8, ["N", side, side, 3]))
        graph.output.extend(describe(name, _FLOAT, _SHAPES[name]) for name in found)
        kept = {"opset_imports": self.model.opset_import, "functions": self.model.functions}
        model = helper.make_model(graph, ir_version=max(self.model.ir_version, 4), **kept)
        return bytes(model.SerializeToString())

    def _ends_in_clamp(self, name: str) -> bool:
        node = next((node for node in self.model.graph.node if name in node.output), None)
        if node and node.op_type in _KEEP_TIES:
            return any(map(self._ends_in_clamp, node.input[node.op_type == "Where" :]))
        if node and node.op_type == "Clip":  # A floor alone, as under a distance, is no clamp.
            return any(node.input[2:]) or bool(node.attribute)
        return node is not None and node.op_type in ("Min", "HardSigmoid")


def _in_bytes(scaling: str) -> NDArray[np.float32]:
    """Return each channel's mean and standard deviation, for pixels between 0 and 255."""
    with suppress(ValueError):
        parts = (part.split(",") for part in SCALINGS.get(scaling, scaling).split("/"))
        mean, std = (255 * np.broadcast_to(np.array(part, float), 3) for part in parts)
        if np.isfinite(mean + std).all() and std.min() > 0:
            return np.array([mean, std], np.float32)
    raise InputError(
        f"Say how the graph's input is scaled: --scaling {', '.join(SCALINGS)}, or MEAN/STD such "
        "as 0.7,0.6,0.7/0.2,0.2,0.2."
    )
