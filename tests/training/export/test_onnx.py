import pytest
import torch

from pcir.errors import PcirError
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
