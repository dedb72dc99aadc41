"""The papers' optimiser, AdamW, and torch's Muon, with which the laptop's models learn sooner."""

from dataclasses import dataclass

from torch import nn
from torch.optim import AdamW, Muon, Optimizer


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimiser"""

    muon: bool = False  # update the blocks' matrices by Muon, and only the rest by AdamW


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
        optimizers.append(Muon(matrices, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"))
    return optimizers
