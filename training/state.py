"""All that changes as a run trains: the weights, their moments, their EMA, and the log."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from training.checkpoint import read_tensors, write_tensors


class TrainingState:
    def __init__(self, network: nn.Module, optimizers: list[Optimizer], ema_decay: float) -> None:
        """ema_decay: of the exponential moving average of the weights; 0 for none."""
        self.optimizers = optimizers
        self.ema_decay = ema_decay
        self.step = 0
        self.best = -math.inf  # validation score
        self.best_step: int | None = None
        self.log: list[dict[str, float]] = []
        self.weights = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.ema: dict[str, Tensor] = {}
        if ema_decay:
            self.ema = {name: p.detach().clone() for name, p in self.weights.items()}

    @torch.no_grad()
    def update(self, lr: float) -> None:
        """One step of the optimisers and of the EMA."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        if self.ema:  # it spans about a tenth of the run at first, so that short runs move too
            decay = min(self.ema_decay, (self.step - 1) / (self.step + 9))
            torch._foreach_lerp_(list(self.ema.values()), list(self.weights.values()), 1 - decay)

    def rank(self, score: float) -> bool:
        """Whether this step's validation score is the best yet. The start's stands until a later
        one equals it, so that a run which only does harm keeps its starting weights."""
        ends_the_start = self.best_step == 0 and not score < self.best
        is_best = self.step == 0 or ends_the_start or score > self.best
        if is_best:
            self.best = score
            self.best_step = self.step
        return is_best

    @contextmanager
    def using_ema(self) -> Iterator[None]:
        """The network holds the averaged weights inside this block."""

        def swap() -> None:
            for name, average in self.ema.items():
                weight = self.weights[name]
                weight.data, average.data = average.data, weight.data

        swap()
        try:
            yield
        finally:
            swap()

    def moments(self) -> dict[Tensor, dict[str, Tensor]]:
        """For each weight, its optimiser's own record of it."""
        return {
            p: optimizer.state[p]
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for p in group["params"]
        }

    def save(self, path: Path) -> None:
        """Each key is <kind>/<parameter>: weight, average, or one of the optimiser's moments."""
        tensors = {f"average/{name}": value for name, value in self.ema.items()}
        moments = self.moments()
        for name, p in self.weights.items():
            tensors[f"weight/{name}"] = p
            tensors |= {f"{kind}/{name}": value for kind, value in moments[p].items()}
        progress = {
            "step": self.step,
            "best": self.best,
            "best_step": self.best_step,
            "log": self.log,
        }
        write_tensors(path, tensors, {"method": "training state", **progress})

    @torch.no_grad()
    def load(self, path: Path) -> None:
        tensors, metadata = read_tensors(path, "training state")
        self.step = metadata["step"]
        self.best = metadata["best"]
        self.best_step = metadata.get("best_step")
        self.log = metadata["log"]
        moments = self.moments()
        for key, value in tensors.items():
            kind, name = key.split("/", 1)
            p = self.weights[name]
            if kind == "weight":
                p.copy_(value)
            elif kind == "average":
                self.ema[name].copy_(value)
            else:
                moments[p][kind] = value.to(p.device, copy=True)
