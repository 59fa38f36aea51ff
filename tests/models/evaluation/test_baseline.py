import random
from dataclasses import replace

import numpy as np
import pytest

from pcir.data import open_data
from pcir.evaluation.baseline import baseline_verdict, best_baseline, check_against_baseline
from pcir.imaging.colour import colour_statistics
from pcir.imaging.patches import read_patch
from pcir.sites.fit import measure
from tests.toy import SIDE


@pytest.mark.parametrize(
    ("normal", "anomalous", "name"),
    [
        ((240, 200, 200), (240, 150, 150), "share of dark pixels"),
        ((230, 220, 210), (200, 220, 210), "share of red-absorbing pixels"),
        ((150, 140, 150), (150, 60, 150), "mean saturation"),
        ((150, 60, 100), (100, 60, 150), "mean of blue minus red"),
    ],
)
def test_the_statistic_that_separates_the_labels_is_chosen_and_named(normal, anomalous, name):
    pixels = np.array([np.full((8, 8, 3), colour, np.uint8) for colour in (normal, anomalous)])
    baseline = best_baseline(colour_statistics(pixels), np.array([False, True]))
    assert (baseline.name, baseline.auroc) == (name, 1)


def test_losing_is_told_from_winning_narrowly():
    assert baseline_verdict(0.80, 0.86, "x").startswith("does NOT beat the trivial baseline, and l")
    assert "by a clear margin" in baseline_verdict(0.87, 0.86, "x")
    assert "by a clear margin" in baseline_verdict(0.52, 0.30, "x")
    assert baseline_verdict(0.88, 0.86, "x").startswith("beats")


def test_on_breast_tissue_the_baseline_is_the_share_of_red_absorbing_pixels(real_data):
    rows = random.Random(0).sample(list(open_data(real_data / "idc/valid.csv")), 700)
    pixels = np.stack([read_patch(row.image, 50).pixels for row in rows])
    baseline = best_baseline(colour_statistics(pixels), np.array([row.label for row in rows]))
    assert baseline.name == "share of red-absorbing pixels"
    assert baseline.auroc == pytest.approx(0.86, abs=0.03)


def test_trainings_check_names_a_site_where_the_model_loses(scorer, synthetic_manifest):
    rows = list(open_data(synthetic_manifest))[::5]
    normals, anomalies = (
        measure(scorer.runtime, [row for row in rows if row.label is label] * 3, SIDE)
        for label in (False, True)
    )
    scores = np.where(anomalies.sites == "synthetic-b", -1, 1).astype(np.float32)
    check = check_against_baseline(normals, replace(anomalies, scores=scores), apart=True)
    assert check.baseline in check.message
    assert "At synthetic-b it loses, with 0.00 against" in check.message
    assert "At synthetic-a" not in check.message
    assert check.at_chance


def test_with_diagnoses_alone_the_check_ranks_slides(scorer, synthetic_manifest):
    rows = list(open_data(synthetic_manifest))[: 9 * 16]
    normals = measure(scorer.runtime, [row for row in rows[:72] if not row.label], SIDE)
    diagnosed = measure(scorer.runtime, rows[72:], SIDE)
    diagnosed.scores[::3] += 10

    def check(tiles):
        calibration = scorer.bundle.calibration
        return check_against_baseline(normals, normals[:0], tiles, calibration, apart=True)

    found = check(diagnosed)
    assert (found.unit, found.auroc, found.at_chance) == ("slides", 1, False)
    assert found.auroc_interval[0] < 0.8
    assert check(diagnosed[: 9 * 4]).verdict == "unchecked"
