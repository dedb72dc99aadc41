"""All that changes as a run trains: weights, their moments, their average, and the log."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from config import TrainConfig
from tensors import read_tensors, write_tensors


class TrainingState:
    def __init__(
        self, network: nn.Module, cfg: TrainConfig, for_muon: Sequence[nn.Parameter] = ()
    ) -> None:
        """for_muon: matrices that Muon updates. AdamW has the rest."""
        self.decay, self.step, self.best = cfg.ema, 0, -math.inf
        self.log: list[dict[str, float]] = []
        self.weights = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.average = {name: p.detach().clone() for name, p in self.weights.items() if cfg.ema}
        rest = [p for p in self.weights.values() if not any(p is q for q in for_muon)]
        self.optimizers: list[Optimizer] = [AdamW(rest, weight_decay=cfg.weight_decay, fused=True)]
        if for_muon:  # scaled so that one learning rate suits both
            self.optimizers.append(
                Muon(for_muon, weight_decay=cfg.weight_decay, adjust_lr_fn="match_rms_adamw")
            )

    def owner(self, p: Tensor) -> Optimizer:
        return next(o for o in self.optimizers if any(p is q for q in o.param_groups[0]["params"]))

    @torch.no_grad()
    def update(self, lr: float) -> None:
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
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
            moments = self.owner(p).state[p] | {"weight": p}
            tensors |= {f"{kind}/{name}": value for kind, value in moments.items()}
        facts = {"method": "training state", "step": self.step, "best": self.best, "log": self.log}
        write_tensors(path, tensors, facts)

    @torch.no_grad()
    def load(self, path: Path) -> None:
        tensors, facts = read_tensors(path, "training state")
        self.step, self.best, self.log = facts["step"], facts["best"], facts["log"]
        for key, value in tensors.items():
            kind, name = key.split("/", 1)
            p = self.weights[name]
            if kind in ("weight", "average"):
                (p if kind == "weight" else self.average[name]).copy_(value)
            else:
                self.owner(p).state[p][kind] = value.to(p.device, copy=True)
