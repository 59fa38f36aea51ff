"""Exports of trained bundles. On a CPU, torch runs the FP16 program that TensorRT would compile."""

import logging
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool2d

import pcir
from pcir.bundle import open_bundle, write_bundle
from pcir.data import open_data
from pcir.precision.int8 import export_int8
from pcir.precision.parity import draw_tissue, pixels_of
from pcir.runtimes import Outputs, open_runtime
from pcir_training import export_tensorrt, train
from pcir_training.detectors import DEFAULT_DETECTOR, DETECTORS
from pcir_training.detectors.base import Scores
from pcir_training.export import tensorrt
from pcir_training.export.onnx import WholeScorer
from pcir_training.export.restore import restore_detector
from pcir_training.nn.memory_bank import Bank
from tests import commands
from tests.models.slides.pyramids import tissue, write_pyramid
from tests.training import tiny

EVERY_DETECTOR = [
    pytest.param(name, marks=() if name == DEFAULT_DETECTOR else pytest.mark.system)
    for name in DETECTORS
]


@pytest.fixture(scope="module", params=EVERY_DETECTOR)
def bundle(request, synthetic_manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param) / "bundle"
    # At 32 px a ResNet's last map is one position, so no pooling averages out INT8's noise. Red
    # PANDA's scores spread so little that its rank correlation is then 0.93 to 0.96, by the seed.
    side = 64 if request.param == "red-panda" else 32
    small = {"input_size": side, "max_patches": 160, "epochs": 1, "batch_size": 8, "device": "cpu"}
    return open_bundle(train(synthetic_manifest, out, detector=request.param, **small))


@pytest.fixture(scope="module")
def rows(bundle, synthetic_manifest):
    return draw_tissue(open_data(synthetic_manifest), bundle)[
        :100
    ]  # So that one verdict is under 2%.


class HalfOnCpu:
    name, max_batch = "half", 8

    def __init__(self, bundle, bias=0.0):
        self.side = bundle.metadata.input_size
        self.module = tensorrt.half_program(restore_detector(bundle), self.side, 8).module()
        self.bias = bias

    @torch.no_grad()
    def run(self, pixels):
        score, *others = (output.numpy() for output in self.module(torch.tensor(pixels)))
        return Outputs(score + self.bias, *others)


@pytest.fixture(scope="module")
def half(bundle):
    return HalfOnCpu(bundle)


def test_the_restored_detector_is_the_graph(bundle, rows):
    pixels = pixels_of(rows[:16], bundle.metadata.input_size)  # Some are in the bank itself.
    with torch.no_grad():
        restored = WholeScorer(restore_detector(bundle))(torch.tensor(pixels))
    served = tuple(
        torch.tensor(x) for x in open_runtime(bundle, "cpu").run(pixels) if x is not None
    )
    torch.testing.assert_close(restored, served, rtol=1e-3, atol=2e-4)


def test_half_precision_holds_on_bare_glass(bundle, half, rows):
    pixels = pixels_of(rows[:5], half.side).copy()
    pixels[0] = 255
    for found, exact in zip(half.run(pixels), open_runtime(bundle, "cpu").run(pixels), strict=True):
        if exact is not None:
            np.testing.assert_allclose(found, exact, 0.02, 0.02 * max(np.abs(exact).max(), 1))


def test_no_tensor_has_queries_by_bank_by_channels(bundle, half):
    banks = [m for m in restore_detector(bundle).modules() if isinstance(m, Bank) and m]
    assert banks or bundle.metadata.detector in ("stfpm", "reverse-distillation")
    values = [node.meta.get("val") for node in half.module.graph.nodes]
    shapes = [value.shape for value in values if isinstance(value, torch.Tensor)]
    batched = [shape[1:] for shape in shapes if shape and isinstance(shape[0], torch.SymInt)]
    assert batched
    for bank in banks:
        assert len(bank) <= bank.capacity
        size, channels = bank.vectors.shape
        suspects = [shape for shape in batched if size in shape and channels in shape]
        assert all(shape.numel() < size * channels for shape in suspects)


def test_no_batch_norm_lacks_a_scale():
    class Normed(tiny.Tiny):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, affine=False))
            self.layers[1].running_mean += 1

        def forward(self, images):
            pooled = self.layers(images).mean(dim=(2, 3))
            return Scores(pooled.mean(dim=1), pooled)

    detector, pixels = Normed().eval(), torch.randint(256, (3, 8, 8, 3), dtype=torch.uint8)
    expected, program = WholeScorer(detector)(pixels), tensorrt.half_program(detector, 8, 8)
    assert not [node for node in program.graph.nodes if "batch_norm" in str(node.target)]
    torch.testing.assert_close(program.module()(pixels), expected, rtol=0, atol=0.01)


def test_half_precision_passes_the_gate(bundle, half, rows, caplog, monkeypatch):
    monkeypatch.setattr(tensorrt, "SYNTHETIC_PATCHES", 50)
    assert tensorrt.check_engine(bundle, half, rows).source == "patches of DATA"
    assert "synthetic patches only" not in caplog.text
    assert tensorrt.check_engine(bundle, half, None).source == "synthetic patches"
    assert "synthetic patches only" in caplog.text


def test_only_the_networks_are_in_half_precision(half):
    types = defaultdict(set)
    for node in half.module.graph.nodes:
        if node.op == "call_function" and isinstance(value := node.meta.get("val"), torch.Tensor):
            types[node.target.__name__.partition(".")[0]].add(value.dtype)
    assert torch.float16 in types["conv2d"]
    for operation in ("linalg_vector_norm", "matmul", "div", "sub", "square", "sqrt", "rsqrt"):
        assert torch.float16 not in types[operation], operation
    pools = (node for node in half.module.graph.nodes if "max_pool2d" in str(node.target))
    assert all(len(pool.args) <= 4 for pool in pools)
    assert types["linalg_vector_norm"] | types["square"] == {torch.float32}


@pytest.mark.parametrize("side", [32, 35])
def test_no_max_pool_keeps_the_ceil_mode_that_torch_tensorrt_refuses(side):
    class Pooled(tiny.Tiny):
        def forward(self, images):
            pooled = max_pool2d(-images, 2, ceil_mode=True).flatten(1)
            return Scores(pooled.mean(dim=1), pooled)

    program = tensorrt.half_program(Pooled(), side, 8).run_decompositions({})
    (pool,) = (node for node in program.graph.nodes if "max_pool2d" in str(node.target))
    assert len(pool.args) <= 4  # The fifth is the dilation, which it refuses too.
    pixels = torch.randint(256, (3, side, side, 3), dtype=torch.uint8)
    torch.testing.assert_close(program.module()(pixels), WholeScorer(Pooled())(pixels))


def test_a_failed_build_gives_the_builders_reason(monkeypatch):
    """The stand-in fails as torch-tensorrt's source does: it logs, and asserts with no message."""

    def build(*_, **__):
        builder_log = logging.getLogger("torch_tensorrt [TensorRT Conversion Context]")
        builder_log.error("Error Code 10: no implementation for node topk")
        raise AssertionError

    dynamo = SimpleNamespace(convert_exported_program_to_serialized_trt_engine=build)
    monkeypatch.setitem(sys.modules, "torch_tensorrt", SimpleNamespace(Input=dict, dynamo=dynamo))
    program = SimpleNamespace(graph_signature=SimpleNamespace(user_outputs=["score"]))
    with pytest.raises(pcir.PcirError, match=r"no implementation for node topk\. Nothing was"):
        tensorrt._compile(program, 32, 8)  # noqa: SLF001


def test_a_bias_that_keeps_the_ranks_fails_the_gate(bundle, half, monkeypatch):
    monkeypatch.setattr(half, "bias", 10 * bundle.calibration.pooled.scores.std())
    monkeypatch.setattr(tensorrt, "SYNTHETIC_PATCHES", 20)
    with pytest.raises(pcir.PcirError, match="Nothing was written"):
        tensorrt.check_engine(bundle, half, None)


def test_int8_passes_the_gate_on_the_training_data(bundle, synthetic_manifest, tmp_path):
    # After one epoch Red PANDA loses 0.014 of AUROC. Forcing leaves the rest of the gate in place.
    force = bundle.metadata.detector == "red-panda"
    written = export_int8(bundle, open_data(synthetic_manifest), tmp_path / "int8", force=force)
    assert written.calibration.sites.keys() == bundle.calibration.sites.keys()


def test_refusals(toy_bundle, tmp_path):
    toy, out = open_bundle(toy_bundle), tmp_path / "out"
    with pytest.raises(pcir.BundleError, match="without its weights"):
        restore_detector(toy)
    quantised = replace(toy, metadata=toy.metadata.model_copy(update={"precision": "int8"}))
    with pytest.raises(pcir.InputError, match="quantised for the CPU"):
        tensorrt.export_tensorrt(quantised, None, out)
    if not find_spec("torch_tensorrt"):
        done = commands.pcir("export", toy_bundle, "--to", "tensorrt", "--out", out, status=1)
        assert 'pip install ".[tensorrt]"' in done.stderr
    assert not out.exists()


def test_slides_are_not_tiled_at_a_guessed_scale(toy_bundle, tmp_path):
    toy = open_bundle(toy_bundle)
    unscaled = toy.metadata.model_copy(update={"mpp": None})
    write_bundle(tmp_path / "model", unscaled, toy.calibration, toy.contents())
    slide = write_pyramid(tmp_path / "slide.tiff", (400, 300), {(96, 48): tissue(4, 6)})
    with pytest.raises(pcir.InputError, match="model does not record its resolution"):
        export_tensorrt(tmp_path / "model", slide, tmp_path / "out")
    flags = ["--data", slide, "--out", tmp_path / "out", "--model-mpp", 0]
    for target in ("int8", "tensorrt"):
        done = commands.pcir("export", tmp_path / "model", "--to", target, *flags, status=2)
        assert "--model-mpp is 0" in done.stderr


def test_nothing_is_built_that_could_not_be_compared(toy_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("pcir.errors.find_spec", lambda module: None)
    with pytest.raises(pcir.PcirError, match='needs the "cpu" extra'):
        tensorrt.export_tensorrt(open_bundle(toy_bundle), None, tmp_path / "out")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.skipif(not find_spec("torch_tensorrt"), reason="no torch-tensorrt")
def test_an_engine_builds_and_scores_at_any_batch_size(bundle, rows, tmp_path):
    written = tensorrt.export_tensorrt(bundle, None, tmp_path / "engine")
    assert written.model == bundle.model
    engine, cpu = pcir.load(written.path, force=True).runtime, open_runtime(bundle, "cpu")
    assert engine.name == "tensorrt"
    pixels = pixels_of(rows, engine.side)
    batches = [pixels[np.arange(size) % len(pixels)] for size in (1, engine.max_batch, 3, 64)]
    with ThreadPoolExecutor(2) as pool:
        for batch, found in zip(batches, pool.map(engine.run, batches), strict=True):
            np.testing.assert_allclose(found.score, cpu.run(batch).score, rtol=0.02, atol=0.01)
