"""x W^T + b, by the fastest route that the device has.

In bfloat16 on a CPU, each call rounds the weight and then packs it, which is to rearrange it for
the matrix kernel. For one picture that is a fifth of the time, so a frozen weight is packed once.

A CPU without bfloat16 multiplies bytes twice as fast as float32. That puts each layer's output out
by a percent or two, so it is done only in the networks that `allow_int8` is given.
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
MAY_BE_INT8 = WeakTensorKeyDictionary()  # a set of weights
FEW_TOKENS = 64  # fewer gain nothing by int8


def pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous())


def multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


class Int8Weight:
    """Each row of the weight, and each token of x, is rounded to whole steps of its own size."""

    def __init__(self, weight: Tensor) -> None:
        # Seven bits, since AVX2 adds each two products in 16.
        self.step = weight.abs().amax(1).clamp(min=1e-12) / 63  # (out,)
        steps = (weight / self.step[:, None]).round()
        self.packed = torch.ops.onednn.qlinear_prepack(steps.to(torch.int8), None)
        self.sums = steps.sum(1) * self.step
        self.zeros = torch.zeros(len(weight), dtype=torch.long)

    def linear(self, x: Tensor, bias: Tensor) -> Tensor:
        """x = least + step * steps, so x W^T = least * (W's row sums) + step * (steps W^T)."""
        least = x.amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - least).clamp(min=1e-12) / 255
        steps = (x - (least - step / 2)).div_(step)  # the half makes the next line round
        steps = steps.short().byte()  # .byte() alone is slower
        weight = self.packed, self.step, self.zeros
        # No bias, scale or activation.
        plain_floats: tuple[Any, ...] = None, 1.0, 0, torch.float32, "none", [], ""
        y = torch.ops.onednn.qlinear_pointwise(steps.contiguous(), 1.0, 0, *weight, *plain_floats)
        return torch.addcmul(bias, y, step, out=y).addcmul_(least, self.sums)


class Packed:
    """A weight as it was at one time."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight.detach()
        self.version = weight._version  # counts its changes in place

    @cached_property
    def forward(self) -> Tensor:
        return pack(self.weight)

    @cached_property
    def backward(self) -> Tensor:
        return pack(self.weight.T)

    @cached_property
    def int8(self) -> Int8Weight:
        return Int8Weight(self.weight)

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


def packed(weight: Tensor) -> Packed:
    if weight not in PACKED or not PACKED[weight].is_of(weight):
        PACKED[weight] = Packed(weight)
    return PACKED[weight]


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As F.linear."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    learns = weight.requires_grad or bias.requires_grad
    if learns or weight.is_inference():  # the last kind does not count its changes
        return F.linear(x, weight, bias)

    in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    if in_bf16 and CAN_PACK:
        return FrozenProduct.apply(x.bfloat16(), packed(weight), bias.bfloat16())
    if weight in MAY_BE_INT8 and not x.requires_grad and x.shape[:-1].numel() >= FEW_TOKENS:
        return packed(weight).int8.linear(x, bias)
    return F.linear(x, weight, bias)


def allow_int8(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, Linear):
            MAY_BE_INT8[layer.weight] = True


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
