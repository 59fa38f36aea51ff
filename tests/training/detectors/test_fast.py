"""What is particular to the fast detector. The suite in test_detectors.py covers it too."""

import onnx
import pytest

import pcir
import pcir_training
from pcir.bundle import GRAPH


@pytest.mark.system
def test_the_preset_learns_from_its_teacher_and_leaves_it_out_of_the_graph(
    synthetic_manifest, tmp_path
):
    out = pcir_training.train(synthetic_manifest, tmp_path / "fast", preset="fast", min_steps=200)
    bundle = pcir.load(out).bundle
    assert bundle.metadata.detector == "fast"
    assert bundle.metadata.check.auroc > 0.9

    graph = onnx.load_from_string(bundle.read(GRAPH)).graph
    assert sum(node.op_type == "Conv" for node in graph.node) == 6
    assert graph.ByteSize() < 2**20

    pcir.export(out, synthetic_manifest, tmp_path / "int8")
    assert pcir.evaluate(tmp_path / "int8", synthetic_manifest).overall.auroc > 0.9
