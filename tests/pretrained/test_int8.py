"""int8 products are close to float32's, and are used only where they are allowed."""

import pytest
import torch
import torch.nn.functional as F

from common.runtime import DeviceConfig, Runtime, choose_runtime, has_int8
from inference.follow import FollowConfig
from inference.match import MatchConfig
from inference.start import load_matcher
from inference.track import SamTracker
from pretrained.linear import MAY_BE_INT8, Linear, allow_int8
from scripts.stopwatch import count_flops

pytestmark = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs AVX2")


def error(layer, x):
    """Of each token."""
    exact = F.linear(x, layer.weight, layer.bias)
    return (layer(x) - exact).norm(dim=-1) / exact.norm(dim=-1)


@pytest.fixture
def layer():
    layer = Linear(96, 40).requires_grad_(False)
    allow_int8(layer)
    return layer


def test_a_loud_token_or_row_does_not_drown_the_others(layer):
    layer.weight[0] *= 100
    layer.weight[1] = 0
    x = torch.randn(2, 96, 50).mT * torch.logspace(-2, 3, 50)[:, None]
    x[0, 0] = 7  # a token with no spread
    exact = F.linear(x, layer.weight, layer.bias)[..., 1:]
    errors = (layer(x)[..., 1:] - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.min() > 0 and errors.max() < 0.03


def test_the_largest_steps_do_not_overflow(layer):
    layer.weight.fill_(1)
    x = torch.ones(64, 96)
    x[:, 0] = 0
    assert error(layer, x).max() < 1e-5


def test_it_follows_its_weight_and_gives_way_to_a_gradient(layer):
    x = torch.randn(64, 96)
    assert error(layer, x).min() > 0
    layer.weight.copy_(torch.randn(40, 96))
    assert 0 < error(layer, x).max() < 0.03
    assert count_flops(lambda: layer(x)) == 2 * 64 * 96 * 40
    assert error(layer, x.requires_grad_()).max() == 0
    assert error(Linear(96, 40).requires_grad_(False), x.detach()).max() == 0


@pytest.mark.parametrize(("allowed", "ttt"), [(True, False), (True, True), (False, False)])
def test_only_the_small_models_plain_predictions_are_in_int8(allowed, ttt):
    matcher = load_matcher(MatchConfig(ttt=ttt, refine=False), Runtime(int8=allowed))
    expected = allowed and not ttt
    assert (matcher.model.extractor.blocks[0].fc1.weight in MAY_BE_INT8) == expected
    assert ("int8" in str(matcher)) == expected
    assert SamTracker(matcher, FollowConfig()).sam.int8 == expected
    assert not SamTracker(matcher, FollowConfig(full_quality=True)).sam.int8
    assert not choose_runtime(DeviceConfig("cpu", "fp32")).int8
