"""All that changes as a run trains: weights, AdamW's moments, their average, and the log."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from checkpoint import read_tensors, write_tensors
from config import TrainConfig


class TrainingState:
    def __init__(self, network: nn.Module, cfg: TrainConfig) -> None:
        self.decay, self.step, self.best = cfg.ema, 0, -math.inf
        self.log: list[dict[str, float]] = []
        self.weights = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.average = {name: p.detach().clone() for name, p in self.weights.items() if cfg.ema}
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), weight_decay=cfg.weight_decay, fused=True
        )

    @torch.no_grad()
    def update(self, lr: float) -> None:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        if self.average:  # it spans about a tenth of the run at first, so that short runs move too
            decay = min(self.decay, (self.step - 1) / (self.step + 9))
            torch._foreach_lerp_(
                list(self.average.values()), list(self.weights.values()), 1 - decay
            )

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The network holds the averaged weights inside this block."""

        def swap() -> None:
            for name, average in self.average.items():
                self.weights[name].data, average.data = average.data, self.weights[name].data

        swap()
        try:
            yield
        finally:
            swap()

    def save(self, path: Path) -> None:
        tensors: dict[str, torch.Tensor] = {
            f"average/{name}": value for name, value in self.average.items()
        }
        for name, p in self.weights.items():
            moments = self.optimizer.state[p] | {"weight": p}
            tensors |= {f"{kind}/{name}": value for kind, value in moments.items()}
        facts = {"method": "training state", "step": self.step, "best": self.best, "log": self.log}
        write_tensors(path, tensors, facts)

    @torch.no_grad()
    def load(self, path: Path) -> None:
        tensors, facts = read_tensors(path, "training state")
        self.step, self.best, self.log = facts["step"], facts["best"], facts["log"]
        moments: dict[int, Any] = {}
        for i, (name, p) in enumerate(self.weights.items()):
            p.copy_(tensors[f"weight/{name}"])
            moments[i] = {
                k: tensors[f"{k}/{name}"].clone() for k in ("step", "exp_avg", "exp_avg_sq")
            }
        for name, average in self.average.items():
            average.copy_(tensors[f"average/{name}"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
