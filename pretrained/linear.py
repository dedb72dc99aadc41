"""x W^T + b, by the fastest route that the device has.

In bfloat16 on a CPU, each call rounds the weight and then packs it, which is to rearrange it for
the matrix kernel. For one picture that is a fifth of the time, so a frozen weight is packed once.
"""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakTensorKeyDictionary

HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
CAN_PACK = HAS_BF16 and torch.backends.mkldnn.is_available()
PACKED = WeakTensorKeyDictionary()  # a frozen weight -> its Packed


def pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous())


def multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


class Packed:
    """A weight as it was at one time."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight.detach()
        self.version = weight._version  # counts its changes in place
        self.forward = pack(weight)

    @cached_property
    def backward(self) -> Tensor:
        return pack(self.weight.T)

    def is_of(self, weight: Tensor) -> bool:
        return weight.is_set_to(self.weight) and weight._version == self.version


class FrozenProduct(torch.autograd.Function):
    """The gradient passes through to x, as it must for the cycle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Packed, bias: Tensor) -> Tensor:
        ctx.packed = packed
        return multiply(x, packed.forward, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return multiply(gradients[0], ctx.packed.backward, None), None, None


def forget_updated(optimizer: Optimizer, *_: object) -> None:
    """A fused optimiser changes its weights without counting."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            PACKED.pop(weight, None)


register_optimizer_step_post_hook(forget_updated)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As F.linear."""
    if not (CAN_PACK and x.is_cpu) or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    learns = weight.requires_grad or bias.requires_grad
    if not in_bf16 or learns or weight.is_inference():  # the last kind does not count its changes
        return F.linear(x, weight, bias)

    if weight not in PACKED or not PACKED[weight].is_of(weight):
        PACKED[weight] = Packed(weight)
    return FrozenProduct.apply(x.bfloat16(), PACKED[weight], bias.bfloat16())


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
