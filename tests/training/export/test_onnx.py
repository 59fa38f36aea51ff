import pytest
import torch

from pcir.errors import PcirError
from pcir.precision.parity import pixels_of
from pcir.sites.fit import measure
from pcir_training.export import torch_runtime
from pcir_training.export.onnx import export_onnx
from pcir_training.export.torch_runtime import TorchRuntime, runtime_on
from pcir_training.options import resolve_options
from pcir_training.pipeline import train_bundle
from tests.training import tiny

ROWS = tiny.rows(slides=8, normal=6)


class OtherWhenExported(tiny.Tiny):
    def forward(self, images):
        scores = super().forward(images)
        return scores._replace(score=scores.score * (1.1 if torch.compiler.is_exporting() else 1))


class DependsOnItsBatch(tiny.Tiny):
    def forward(self, images):
        scores = super().forward(images)
        return scores._replace(score=scores.score - scores.score.mean())


class Constant(tiny.Tiny):
    def forward(self, images):
        scores = super().forward(images)
        return scores._replace(score=scores.score.clamp(min=1000))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (OtherWhenExported, "exported score differs from torch's"),
        (DependsOnItsBatch, "differs from torch's .* in batches of 1"),
        (Constant, "every patch the same score"),
    ],
)
def test_a_wrong_export_is_refused_and_nothing_is_written(monkeypatch, tmp_path, kind, message):
    tiny.register(monkeypatch, kind)
    with pytest.raises(PcirError, match=message):
        train_bundle(tiny.dataset(ROWS), tmp_path / "out", resolve_options({"detector": "tiny"}))
    assert not (tmp_path / "out").exists()


def test_torch_measures_for_a_gpu_what_the_graph_does_or_is_refused(monkeypatch):
    detector, tissue = tiny.seeded(), torch.tensor(pixels_of(ROWS[:8], tiny.SIDE))
    graph = export_onnx(detector, tissue)
    monkeypatch.setattr(torch_runtime, "TorchRuntime", lambda *a: TorchRuntime(*a[:2], tiny.CPU))
    runtimes = [runtime_on(torch.device(name), detector, graph, tissue) for name in ("cpu", "cuda")]
    assert [runtime.name for runtime in runtimes] == ["cpu", "torch"]
    exported, in_torch = (measure(runtime, ROWS, tiny.SIDE).scores for runtime in runtimes)
    assert in_torch == pytest.approx(exported, rel=1e-4)
    with pytest.raises(PcirError, match="differs from torch's"):
        runtime_on(torch.device("cuda"), tiny.Tiny(), graph, tissue)
