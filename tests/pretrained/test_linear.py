"""A packed weight gives what F.linear does, however the weight has changed since."""

import pytest
import torch
import torch.nn.functional as F

from common.runtime import Runtime
from pretrained.linear import CAN_PACK, PACKED, Linear
from scripts.stopwatch import count_flops

pytestmark = pytest.mark.skipif(not CAN_PACK, reason="this CPU has no bfloat16")
BF16 = Runtime(dtype=torch.bfloat16)


def check(layer):
    x = torch.randn(2, 5, 24, requires_grad=True)
    with BF16.autocast():
        outputs = layer(x), F.linear(x, layer.weight, layer.bias)
    assert layer.weight in PACKED
    upstream = torch.randn(2, 40, 5).mT
    gradients = [torch.autograd.grad(y, x, upstream)[0] for y in outputs]
    torch.testing.assert_close(*outputs, atol=0.02, rtol=0.02)
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0.02)


def overwrite(layer):
    layer.load_state_dict(Linear(24, 40).state_dict())


def swap(layer):
    layer.weight.data = torch.randn(40, 24) / 5


def train(layer):
    layer.requires_grad_(True)
    with BF16.autocast():
        layer(torch.randn(3, 24)).sum().backward()
    torch.optim.AdamW(layer.parameters(), lr=0.2, fused=True).step()
    layer.requires_grad_(False)


@pytest.mark.parametrize("change", [overwrite, swap, train])
def test_a_frozen_layer_follows_its_weight(change):
    layer = Linear(24, 40).requires_grad_(False)
    check(layer)
    change(layer)
    check(layer)


def test_a_packed_weight_goes_when_its_layer_does():
    layer = Linear(24, 40).requires_grad_(False)
    check(layer)
    held = len(PACKED)
    del layer
    assert len(PACKED) < held


def test_the_benchmark_counts_a_packed_product():
    layer = Linear(24, 40).requires_grad_(False)
    x = torch.randn(2, 5, 24, requires_grad=True)

    def work():
        with BF16.autocast():
            layer(x).sum().backward()

    assert count_flops(work) == 2 * (2 * 10 * 24 * 40)
