import math

import pytest
import torch

from pcir_training.nn.losses import nt_xent

VIEWS = torch.eye(4).repeat(2, 1)  # Each row is at cos 1 to its other view, and at 0 to the rest.


def test_every_other_row_is_a_negative():
    assert nt_xent(3 * VIEWS, 0.5).item() == pytest.approx(math.log(1 + 6 * math.exp(-2)))


def test_with_groups_only_a_rows_own_group_is():
    groups = torch.tensor([0, 0, 1, 1]).repeat(2)
    assert nt_xent(VIEWS, 0.5, groups).item() == pytest.approx(math.log(1 + 2 * math.exp(-2)))


def test_an_image_alone_in_its_group_adds_no_loss_and_no_nan():
    views = VIEWS.clone().requires_grad_()
    loss = nt_xent(views, 0.5, torch.arange(4).repeat(2))
    loss.backward()
    assert loss == 0
    assert not views.grad.any()
