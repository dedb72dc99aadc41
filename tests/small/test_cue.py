import pytest
import torch

from small.cue import RIDGE, Appearance


@pytest.mark.parametrize("side", [3, 6])  # fewer patches than the 16 channels, and more
def test_the_regression_solves_its_normal_equations(side):
    early, late = torch.randn(2, 2, 8, side, side)
    appearance = Appearance(torch.rand(2, 3, 12, 12), early, late, cells=1)
    x, y = appearance.centred, torch.randn(2, side * side, 1)
    w = appearance.regress(y)
    torch.testing.assert_close(x.mT @ x @ w + RIDGE * w, x.mT @ y, atol=1e-4, rtol=1e-4)
