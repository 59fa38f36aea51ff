"""Learning from labels and diagnoses, on features whose truth is known."""

import pytest
import torch

from pcir.data import Row
from pcir_training.detectors.dense_terms import (
    Examples,
    Weights,
    choose_weights,
    describe_rows,
    fit_head,
)

TILES, WIDTH = 24, 16


def slides(labelled=False, sites="a", tumour_at=None, count=12, lesion=4):
    """Normal and anomalous slides' rows, and which of the rows are truly tumour."""
    rows, truth = [], []
    for site in sites:
        for n in range(2 * count if site in (tumour_at or sites) else count):
            for tile in range(TILES):
                truth.append(n >= count and tile < lesion)
                label = truth[-1] if labelled or n < count else None
                rows.append(Row("", b"", site, label, f"{site}{n}", slide_label=n >= count))
    return rows, torch.tensor(truth)


def examples(rows, truth, head=0.0, novelty=0.0, colour=0.0):
    """Noise, in which tumour shifts the first feature, novelty and the second colour statistic."""
    torch.manual_seed(0)
    pooled, novel, colours = (torch.randn(len(rows), 1, n) for n in (WIDTH, 1, 4))
    pooled[truth, :, 0] += head
    novel[truth] += novelty
    colours[truth, :, 1] += colour
    views = (values.repeat(1, 2, 1) for values in (pooled, novel, colours))
    return Examples(next(views), next(views)[..., 0], next(views), *describe_rows(rows))


def alignment(direction):
    return direction[0] / direction.norm()


@pytest.mark.parametrize("labelled", [True, False])
def test_the_head_finds_the_lesion_and_outweighs_a_useless_novelty(labelled):
    found = examples(*slides(labelled, count=24), head=4)
    assert alignment(fit_head(found)) > 0.9
    assert choose_weights(found)[0].head >= 2


def test_a_head_that_has_learnt_nothing_gives_way_to_novelty():
    weights, _ = choose_weights(examples(*slides(labelled=True), novelty=2))
    assert weights.head <= 0.5
    assert not weights.colour


def test_colour_counts_where_it_alone_separates():
    weights, _ = choose_weights(examples(*slides(labelled=True), colour=3))
    assert (weights.statistic, weights.colour >= 3) == (1, True)


def test_a_few_diagnoses_choose_no_colour_statistic():
    assert not choose_weights(examples(*slides(), colour=3))[0].colour


def test_a_head_that_diagnoses_have_taught_nothing_gives_way_to_a_clear_novelty():
    assert choose_weights(examples(*slides(count=48), novelty=2))[0].head <= 0.5


def test_colour_that_separates_at_only_one_site_is_left_out():
    rows, truth = slides(labelled=True, sites="ab")
    found = examples(rows, truth, head=1)
    found.colours[truth & (found.sites == 0), :, 1] += 9
    assert not choose_weights(found)[0].colour


def test_tumour_from_one_site_does_not_teach_the_head_that_site():
    found = examples(*slides(labelled=True, sites="ab", tumour_at="a"), head=3)
    found.pooled[found.sites == 0, :, 1] += 5
    assert alignment(fit_head(found)) > 0.9


def test_a_left_out_site_that_looks_like_the_others_tumour_gets_high_scores():
    found = examples(*slides(labelled=True, sites="ab"), head=3)
    found.pooled[found.sites == 1, :, 0] += 3
    _, (first, second) = choose_weights(found)
    assert first.mean() < 0 < 1.5 < second.mean()


@pytest.mark.parametrize(("tumour_at", "folds"), [("ab", 2), ("a", 5)])
def test_folds_are_sites_if_two_have_anomalies_and_never_split_a_slide(tumour_at, folds):
    _, _, slide, fold = describe_rows(slides(sites="ab", tumour_at=tumour_at)[0])
    assert len(fold.unique()) == folds
    assert all(len(fold[slide == n].unique()) == 1 for n in slide.unique())


@pytest.mark.parametrize("labelled", [True, False])
def test_one_anomalous_slide_is_learnt_from_though_it_cannot_be_validated(labelled):
    rows, truth = slides(labelled, count=1, lesion=TILES)
    rows += slides(count=3)[0][TILES : 3 * TILES]
    found = examples(rows, torch.cat([truth, torch.zeros(2 * TILES, dtype=bool)]), head=4)
    assert alignment(fit_head(found)) > 0.7
    assert choose_weights(found)[0] == Weights(2 if labelled else 3)
