import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import pcir
from pcir.bundle import CARD, GRAPH, open_bundle
from pcir.data import Dataset, open_data
from pcir.precision import quantize as quantising
from pcir.precision.int8 import carry_over, export_int8, refit
from pcir.precision.parity import Paired, run_both
from pcir.runtimes.onnx import CpuRuntime
from pcir.sites.fit import measure
from tests import commands
from tests.toy import SIDE, toy_graph

WITHOUT_TORCH = """
import sys, scipy.stats  # Which trips over a module that is blocked in this way.
sys.modules.update(torch=None, sympy=None, onnxscript=None, onnx_ir=None)
from pcir_cli.main import main
main()
"""


@pytest.fixture(scope="module")
def bundle(toy_bundle):
    return open_bundle(toy_bundle)


@pytest.fixture(scope="module")
def rows(synthetic_manifest):
    return list(open_data(synthetic_manifest))


@pytest.fixture(scope="module")
def normals(bundle, rows):
    return measure(CpuRuntime(bundle.read(GRAPH)), [row for row in rows if not row.label], SIDE)


@pytest.fixture(scope="module")
def quantised(bundle, synthetic_manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("int8") / "bundle"
    arguments = ["export", bundle.path, "--to", "int8", "--data", synthetic_manifest, "--out", out]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], check=True)
    return open_bundle(out)


def dataset(rows):
    return Dataset("Test rows", lambda: iter(rows))


def stem_graph(side):
    """A ResNet's first layer and a residual block."""
    graph = parser.parse_graph(f"""
        stem (uint8[N, {side}, {side}, 3] pixels)
            => (float[N] score, float[N, 8, H, W] embedding) {{
            floats = Cast<to = 1>(pixels)
            planes = Transpose<perm = [0, 3, 1, 2]>(floats)
            edges = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(planes, first)
            active = Relu(edges)
            deeper = Conv<pads = [1, 1, 1, 1]>(active, second)
            embedding = Add(deeper, active)
            score = ReduceMean<axes = [1, 2, 3], keepdims = 0>(embedding)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"first": (8, 3, 7, 7), "second": (8, 8, 3, 3)}.items():
        graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, "f"), name))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()


@pytest.mark.parametrize("side", [16, 17])
def test_the_trunk_is_quantised_with_weights_that_cannot_saturate(side):
    pixels = np.random.default_rng(0).integers(0, 256, (9, side, side, 3), np.uint8)
    graph = quantising.quantise(stem_graph(side), pixels)
    wanted, found = (CpuRuntime(g).run(pixels).embedding for g in (stem_graph(side), graph))
    assert np.std(found - wanted) < 0.03 * wanted.std()

    stored = onnx.load_from_string(graph).graph.initializer
    weights = [numpy_helper.to_array(tensor) for tensor in stored if len(tensor.dims) == 4]
    assert [(w.dtype, np.abs(w).max()) for w in weights] == [(np.int8, 64)] * 2
    assert ((8, 12, 4, 4) in [w.shape for w in weights]) == (side == 16)


def test_weights_that_a_branch_shares_with_a_convolution_are_kept():
    model = onnx.load_from_string(stem_graph(16))
    branch = parser.parse_graph("b () => (float[8, 8, 3, 3] copy) { copy = Identity(second) }")
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "always"))
    branches = {"then_branch": branch, "else_branch": branch}
    model.graph.node.append(helper.make_node("If", ["always"], ["heatmap"], **branches))
    model.graph.output.append(helper.make_tensor_value_info("heatmap", 1, [8, 8, 3, 3]))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    graph = quantising.quantise(model.SerializeToString(), pixels)
    wanted = numpy_helper.to_array(model.graph.initializer[1])
    np.testing.assert_array_equal(CpuRuntime(graph).run(pixels).heatmap, wanted)


def test_rounding_errors_cancel_within_each_kernel():
    weights = np.random.default_rng(0).standard_normal((16, 8, 3, 3), np.float32)
    step = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / 64
    errors = (quantising.round_in_balance(weights) - weights) / step
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=(2, 3))).max() < 0.501
    assert not quantising.round_in_balance(np.zeros_like(weights)).any()


def test_the_export_is_a_new_model_that_flags_as_many(bundle, quantised, rows):
    assert quantised.model != bundle.model
    assert quantised.metadata.precision == "int8"
    assert quantised.metadata.parity.rank_correlation > 0.95
    assert "That check was of the FP32 model" in quantised.read(CARD).decode()
    assert quantised.calibration.sites.keys() == bundle.calibration.sites.keys()
    for site, profile in quantised.calibration.sites.items():
        images = [row.image for row in rows if row.site == site and not row.label]
        results = pcir.load(quantised.path).score(images, site)
        assert sum(result.is_anomaly for result in results) in (8, 9, 10)  # Of 192.
        assert profile.digest != bundle.calibration.sites[site].digest


def test_the_same_input_gives_the_same_model(bundle, quantised, rows, tmp_path):
    assert export_int8(bundle, dataset(rows), tmp_path / "again").model == quantised.model


def test_a_site_that_data_lacks_keeps_its_calibration(bundle, rows, tmp_path):
    own = [row for row in rows if row.site == "synthetic-a"]
    written = export_int8(bundle, dataset(own), tmp_path / "one")
    images = [row.image for row in rows if row.site == "synthetic-b" and not row.label]
    results = pcir.load(written.path).score(images, "synthetic-b")
    assert results[0].calibrated
    assert 7 <= sum(result.is_anomaly for result in results) <= 11  # Of 192.


def test_a_loss_of_auroc_is_refused(bundle, rows, tmp_path, monkeypatch):
    def blunter(*arguments):
        paired = run_both(*arguments)
        paired.after.scores[np.flatnonzero(paired.anomalous)[:2]] = np.median(paired.after.scores)
        return paired

    monkeypatch.setattr("pcir.precision.parity.run_both", blunter)
    with pytest.raises(pcir.PcirError, match=r"AUROC.*Nothing was written.*--force"):
        export_int8(bundle, dataset(rows), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert export_int8(bundle, dataset(rows), tmp_path / "out", force=True).path.exists()


def test_fitted_patches_do_not_pull_the_threshold_down():
    rng = np.random.default_rng(0)

    def quantise(scores):
        return 1.2 * scores + 0.3 + rng.normal(0, 0.1, len(scores))

    held_out, fresh = rng.normal(5, 1, (2, 20000))
    data = np.concatenate([np.zeros(375), rng.normal(5, 1, 125)])
    threshold = np.quantile(carry_over(held_out, data, quantise(data)), 0.95)
    assert (quantise(fresh) > threshold).mean() == pytest.approx(0.05, abs=0.01)


def test_drift_references_follow_the_embedding(bundle, normals):
    moved = replace(normals, embeddings=normals.embeddings * 1.3)
    before = bundle.calibration
    after = refit(before, Paired(normals, moved, np.zeros(len(normals), bool)))
    views = after.fourier.drift_features(moved.stain_and_focus, moved.embeddings)
    for site, profile in after.sites.items():
        wanted = views[moved.sites == site].mean(axis=0)
        assert np.abs(before.sites[site].reference.mean - wanted).max() > 0.01
        np.testing.assert_allclose(profile.reference.mean, wanted, atol=1e-5)
        np.testing.assert_allclose(after.training[site].mean, wanted, atol=1e-5)
    np.testing.assert_allclose(after.pooled.reference.mean, views.mean(axis=0), atol=1e-5)


def test_data_that_says_nothing_about_the_threshold_is_refused(bundle, normals):
    low = normals[normals.scores < np.median(normals.scores)]
    with pytest.raises(pcir.InputError, match="not fitted on"):
        refit(bundle.calibration, Paired(low, low, np.zeros(len(low), bool)))


def test_a_graph_that_fails_the_gate_leaves_the_destination(bundle, quantised, rows, monkeypatch):
    model = onnx.load_from_string(toy_graph())
    model.graph.node[-1].output[0] = "upright"
    model.graph.node.append(helper.make_node("Neg", ["upright"], ["score"]))
    monkeypatch.setattr(quantising, "quantise", lambda *_: model.SerializeToString())
    with pytest.raises(pcir.PcirError, match=r"rank correlation -1.000.*Nothing was written"):
        export_int8(bundle, dataset(rows), quantised.path)
    assert open_bundle(quantised.path).model == quantised.model


def test_refusals(bundle, quantised, rows, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(pcir.InputError, match="quantised already"):
        export_int8(quantised, dataset(rows), out)
    with pytest.raises(pcir.InputError, match="would be lost"):
        export_int8(bundle, dataset(rows), bundle.path)
    with pytest.raises(pcir.InputError, match="has 0 readable normal"):
        export_int8(bundle, dataset([row for row in rows if row.label]), out)
    done = commands.pcir("export", bundle.path, "--to", "int8", "--out", out, status=2)
    assert "needs --data" in done.stderr
    assert not out.exists()


@pytest.mark.system
def test_on_real_tissue_the_auroc_and_the_false_alarm_rate_hold(real_data, tmp_path):
    train, fp32, int8 = real_data / "pcam/train.csv", tmp_path / "fp32", tmp_path / "int8"
    commands.pcir("train", train, "--out", fp32, "--max-patches", 1000)
    commands.pcir("export", fp32, "--to", "int8", "--data", train, "--out", int8)
    before, after = (
        json.loads(commands.pcir("evaluate", b, real_data / "pcam/valid.csv", "--json").stdout)
        for b in (fp32, int8)
    )
    for site, figures in before["sites"].items():
        for name in ("auroc", "false_alarm_rate"):
            assert after["sites"][site][name] == pytest.approx(figures[name], abs=0.01)
