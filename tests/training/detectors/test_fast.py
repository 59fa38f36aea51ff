"""What is particular to the fast detector. The suite in test_detectors.py covers it too."""

import copy

import numpy as np
import onnx
import pytest
import torch

import pcir
import pcir_training
from pcir.bundle import GRAPH
from pcir.imaging.synthetic import synthetic_patch
from pcir_training.data.loaders import as_images
from pcir_training.detectors.fast import Fast
from pcir_training.nn.backbones import Backbone
from pcir_training.penalty import pcir_penalty


def test_pcir_hides_a_scanners_pattern_from_the_student():
    """The student never sees stain, so its sites have to differ in something else."""
    rng, sites = np.random.default_rng(0), torch.arange(16) % 2
    images = as_images(torch.tensor(np.stack([synthetic_patch(rng, side=32) for _ in sites])))
    images[1::2, :, ::4] *= 0.5
    torch.manual_seed(0)
    initial = Fast(Backbone("resnet18.tv_in1k", 32), 2).eval()
    with torch.no_grad():
        initial.begin([images])

    def last_penalties(weight):
        student, penalties = copy.deepcopy(initial).train(), []
        optimizer = student.optimizer("adamw", 1e-2, len(images))
        for _ in range(24):
            step = student.step(images, sites)
            penalties.append(pcir_penalty(step.representations[0], sites))
            (step.loss + weight * penalties[-1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return sum(penalties[-8:])

    assert last_penalties(30) < last_penalties(0) / 2


@pytest.mark.system
def test_the_preset_learns_its_teachers_head_and_leaves_the_teacher_out_of_the_graph(
    synthetic_manifest, tmp_path
):
    out = pcir_training.train(synthetic_manifest, tmp_path / "fast", preset="fast", min_steps=100)
    assert (out.metadata.detector, out.metadata.terms["head"] > 0) == ("fast", True)
    assert out.auroc > 0.9

    graph = onnx.load_from_string(pcir.load(out).bundle.read(GRAPH)).graph
    assert sum(node.op_type == "Conv" for node in graph.node) == 8
    assert graph.ByteSize() < 2**20

    pcir.export(out, synthetic_manifest, tmp_path / "int8")
    assert pcir.evaluate(tmp_path / "int8", synthetic_manifest, force=True).overall.auroc > 0.9
