"""The papers' optimiser, AdamW, and torch's Muon, with which the laptop's models learn sooner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Muon, Optimizer
from torch.overrides import TorchFunctionMode

from common.runtime import has_bf16


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimiser"""

    muon: bool = False  # update the blocks' matrices by Muon, and only the rest by AdamW


class ProductsInFloat32(TorchFunctionMode):
    """Inside this block, matrices are multiplied in float32 and the product is rounded."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in (torch.addmm, torch.Tensor.matmul):
            return function(*args, **kwargs or {})
        return function(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)


class MuonWithoutBf16(Muon):
    """Muon always works in bfloat16, which a CPU that lacks it multiplies 25 times more slowly."""

    def step(self, closure: Any = None) -> Any:
        with ProductsInFloat32():
            return super().step(closure)


def make_optimizers(
    model: nn.Module, blocks: nn.Module, weight_decay: float, cfg: OptimizerConfig
) -> list[Optimizer]:
    """For all of the model that is not frozen. Muon is scaled so that one rate suits both."""
    trained = [p for p in model.parameters() if p.requires_grad]
    for_muon = {p for p in blocks.parameters() if cfg.muon and p.ndim == 2}
    matrices = [p for p in trained if p in for_muon]
    rest = [p for p in trained if p not in for_muon]
    optimizers: list[Optimizer] = [AdamW(rest, weight_decay=weight_decay, fused=True)]
    if matrices:
        muon = Muon if has_bf16(matrices[0].device) else MuonWithoutBf16
        optimizers.append(muon(matrices, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"))
    return optimizers
