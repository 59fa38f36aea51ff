from collections import Counter

import numpy as np
import pytest

from pcir_training.data.loaders import ResumableBatches, SiteBalancedBatches

SITES = np.array([0] * 2000 + [1] * 390 + [2] * 10)


def test_a_batch_is_half_from_each_of_two_sites_drawn_uniformly():
    batches = list(SiteBalancedBatches(SITES, 8, seed=0))
    assert len(batches) == len(SITES) / 8
    assert all(list(Counter(SITES[batch]).values()) == [4, 4] for batch in batches)
    shares = np.bincount(SITES[np.ravel(batches)]) / len(SITES)
    assert shares == pytest.approx([1 / 3] * 3, abs=0.05)


@pytest.mark.parametrize("sites", [[0] * 24, [0, 1] * 12])
def test_an_epoch_of_equal_sites_has_each_patch_once(sites):
    assert sorted(np.ravel(list(SiteBalancedBatches(sites, 8, seed=0)))) == list(range(24))


def schedule(seed=0, **arguments):
    return ResumableBatches(SiteBalancedBatches(SITES, 16, seed), epochs=2, **arguments)


def test_batches_depend_on_the_seed_and_the_epoch_alone():
    batches = list(schedule())
    assert batches == list(schedule()) != list(schedule(seed=1))
    assert batches[:150] != batches[150:]


@pytest.mark.parametrize("start", [1, 150, 151, 300])
def test_a_schedule_goes_on_from_any_step(start):
    assert list(schedule(start=start)) == list(schedule())[start:]
    assert len(schedule(start=start)) == 300 - start


def test_processes_share_each_batch_and_each_has_both_sites():
    shares = [schedule(rank=rank, processes=4) for rank in range(4)]
    for whole, *parts in zip(schedule(), *shares, strict=True):
        assert sorted(np.ravel(parts)) == sorted(whole)
        assert all(list(Counter(SITES[part]).values()) == [2, 2] for part in parts)
