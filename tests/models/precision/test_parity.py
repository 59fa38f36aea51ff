from dataclasses import replace

import numpy as np
import pytest

from pcir import PcirError
from pcir.bundle import GRAPH, open_bundle
from pcir.data import Dataset, Row, open_data
from pcir.precision.parity import draw_tissue, enforce_parity, run_both
from pcir.runtimes.onnx import CpuRuntime
from tests.toy import SIDE


@pytest.fixture(scope="module")
def bundle(toy_bundle):
    return open_bundle(toy_bundle)


@pytest.fixture(scope="module")
def rows(synthetic_manifest):
    return list(open_data(synthetic_manifest))[:100]


class Spoilt(CpuRuntime):
    def __init__(self, bundle, spoil):
        super().__init__(bundle.read(GRAPH))
        self.spoil = spoil

    def run(self, pixels):
        outputs = super().run(pixels)
        self.spoil(pixels, outputs)
        return outputs


def compare(bundle, rows, spoil):
    return run_both(CpuRuntime(bundle.read(GRAPH)), Spoilt(bundle, spoil), rows)


@pytest.mark.parametrize("field", ["score", "embedding", "heatmap"])
@pytest.mark.parametrize(
    ("kind", "levels"), [("white", (255, 255)), ("black", (0, 0)), ("tissue", (1, 254))]
)
def test_a_value_that_is_not_finite_fails(bundle, rows, field, kind, levels):
    def spoil(pixels, outputs):
        if levels[0] <= pixels.mean() <= levels[1]:
            getattr(outputs, field)[-1] = np.nan

    with pytest.raises(PcirError, match=f"{field} is not finite on a {kind} patch"):
        compare(bundle, rows, spoil)


def test_one_score_for_all_fails(bundle, rows):
    paired = compare(bundle, rows, lambda _, outputs: outputs.score.fill(1))
    with pytest.raises(PcirError, match=r"rank correlation 0\.000"):
        enforce_parity(paired, np.ones(100, bool), "int8", "patches")


def test_fp16_is_held_to_more_verdicts_than_int8(bundle, rows):
    paired, agreed = compare(bundle, rows, lambda *_: None), np.arange(100) >= 3
    assert enforce_parity(paired, agreed, "int8", "patches").same_verdicts == 0.97
    with pytest.raises(PcirError, match=r"97\.0% of the same verdicts"):
        enforce_parity(paired, agreed, "fp16", "patches")


def test_patches_from_the_bank_are_not_ranked(bundle, rows):
    paired = compare(bundle, [row for row in rows if not row.label], lambda *_: None)
    paired.before.scores[:30] = 0
    assert len(paired.unfitted(bundle.calibration).before) == len(paired.before) - 30


def test_glass_and_unreadable_files_are_left_out(bundle, rows, caplog):
    others = [Row("broken", b"junk"), Row("glass", np.full((SIDE, SIDE, 3), 245, np.uint8))]
    drawn = draw_tissue(
        Dataset("Test rows", lambda: (replace(r, label=None) for r in rows + others)), bundle
    )
    assert {row.path for row in drawn} == {row.path for row in rows}
    assert "Skipped broken" in caplog.text
