import numpy as np
import pytest
import torch

from losses import alignment_loss, negative_loss


def test_alignment_by_hand():
    p = torch.tensor([[[0.5, 0.25, 0.9], [1.0, 1.0, 0.1]]]).expand(2, -1, -1)
    inside = torch.tensor([[True, True, False], [False] * 3])
    first_layer = (1 - 0.375) ** 2 * -np.log([0.5, 0.25]).mean()
    assert alignment_loss(p, inside, 2.0).tolist() == pytest.approx([first_layer / 2, 0], abs=1e-5)


def test_right_answers_meet_the_margin_however_small_the_objects():
    a, b = -torch.ones(2, 1, 1, 1, 50, 50)
    a[..., 0, 0] = b[..., 9, 9] = 1
    objects = (a > 0) | (b > 0)
    assert negative_loss(a, b, objects, 1.0) == 0 and negative_loss(a, a, objects, 1.0) == 1
    assert negative_loss(a, a, objects & False, 1.0) == 0
