"""`--detector module:Class`, with the example in the manual."""

import re
import sys
from pathlib import Path

import pytest
import torch

import pcir
from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir_training.detectors.base import Scores
from pcir_training.export.onnx import export_onnx
from pcir_training.options import resolve_options
from pcir_training.trainer.checkpoints import RunFolder
from tests import commands
from tests.serving.calls import answer, encode, post, serving
from tests.training.tiny import SIDE, Tiny

PAGE = Path(__file__).parents[3] / "docs" / "own-model.md"
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[-1]


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "deep_svdd.py").write_text(EXAMPLE)
    yield tmp_path / "deep_svdd.py"
    sys.modules.pop("deep_svdd", None)


@pytest.mark.system
def test_the_example_trains_and_is_served_without_its_code(module, synthetic_manifest, tmp_path):
    flags = ["--detector", "deep_svdd:DeepSvdd", "--max-patches", 160, "--device", "cpu"]
    trained = commands.pcir("train", synthetic_manifest, "--out", "model", *flags)
    assert re.search(r"Epoch 2 of 2: loss \S+, penalty 0\.\d*[1-9]", trained.stderr)
    module.write_text("raise SystemExit('The server imported the detector.')")
    pixels = read_image(next(iter(open_data(synthetic_manifest))).image)
    (expected,) = pcir.load("model", force=True).score([pixels])
    with serving(tmp_path / "model", "--force") as (_, client):
        (result,) = answer(post(client, encode(pixels)))["results"]
    assert result["score"] == pytest.approx(expected.score)


def test_its_defaults_apply_and_an_edit_starts_a_new_run(module):
    options = resolve_options({"detector": "deep_svdd:DeepSvdd"})
    assert (options.learning_rate, options.epochs, options.pcir_weight) == (1e-4, 2, 1)
    before = RunFolder.beside(Path("model"), options, "data").key
    module.write_text(EXAMPLE.replace("32", "16"))
    assert RunFolder.beside(Path("model"), options, "data").key != before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:Detector", "cannot be imported: No module named 'absent'"),
        ("deep_svdd:Absent", "has no attribute 'Absent'"),
        (":DeepSvdd", "name it as module:Class"),
        ("deep_svdd:Step", "not a subclass of pcir_training.Detector"),
        ("deep_svdd:Detector", "must define forward and step"),
    ],
)
def test_a_wrong_name_is_explained(module, name, message):
    with pytest.raises(pcir.InputError, match=message):
        resolve_options({"detector": name})


@pytest.mark.system
def test_a_forward_that_branches_on_values_is_explained():
    class Branching(Tiny):
        def forward(self, images):
            z, errors = self.code(images)
            return Scores(errors if errors.sum() > 1 else -errors, z)

    with pytest.raises(pcir.InputError, match=r"Branching\.forward cannot be exported"):
        export_onnx(Branching(), torch.zeros(4, SIDE, SIDE, 3, dtype=torch.uint8))
