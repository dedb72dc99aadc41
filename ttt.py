"""Test-time training, or TTT (CCMP Sec. 3.2.2): adapt to one pair, predict, and forget the pair.

The cycle loss needs no target mask, so it can be lowered on the very pair being tested.
evaluate.py --ttt does so for every query.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.flags import flag
from common.runtime import Runtime
from losses import cycle_loss
from model import CCMP, Pair, Prediction


@dataclass(frozen=True)
class TTTConfig:
    """Test-time training (Sec. 3.2.2); K and T follow the direction unless given"""

    ttt_layers: int = flag(4, "K, the last blocks that adapt", least=1)
    ttt_steps: int = flag(2, "T, the updates for each pair")
    ttt_lr: float = flag(5e-6, "learning rate")
    cycle_dice: float = flag(0.0, "weight of a Dice term in the cycle loss (Table 6)")


TTT_BY_TASK = {
    "ego-exo": TTTConfig(ttt_layers=4, ttt_steps=2),  # Sec. 3.3
    "exo-ego": TTTConfig(ttt_layers=11, ttt_steps=6),
    "handal": TTTConfig(ttt_layers=6, ttt_steps=6),  # HANDAL-X, from the authors' code
    "ego-ego": TTTConfig(),  # the paper tests neither of these
    "exo-exo": TTTConfig(),
}
NANO_TTT = TTTConfig(ttt_layers=3, ttt_steps=1, ttt_lr=2e-5, cycle_dice=5.0)  # in any direction


def ttt_for(model: CCMP, task: str) -> TTTConfig:
    return NANO_TTT if model.cfg.encoder_blocks else TTT_BY_TASK[task]


def predict_with_ttt(
    model: CCMP, pair: Pair, query: Tensor, cfg: TTTConfig, runtime: Runtime
) -> Prediction:
    """query: (1, 1, H, W). Queries cannot share a batch, since each needs weights of its own."""
    with adapted(model, pair, query, cfg, runtime) as prediction:
        return prediction


@contextmanager
def adapted(
    model: CCMP, pair: Pair, query: Tensor, cfg: TTTConfig, runtime: Runtime
) -> Iterator[Prediction]:
    """Inside this block the model is adapted to the pair. It gives the model's prediction."""
    backbone = model.backbone
    fixed = backbone.blocks[: -cfg.ttt_layers]
    tuned = backbone.blocks[-cfg.ttt_layers :]  # the last K, or all if there are fewer
    # The paper names no optimiser for TTT; this is the authors' code's. Under autocast the weights
    # stay in float32, where steps of 5e-6 do not vanish.
    optimizer = torch.optim.AdamW(
        tuned.parameters(), cfg.ttt_lr, weight_decay=1e-3, fused=True, capturable=query.is_cuda
    )
    # Keeps float16's gradients from underflowing. At any other precision it does nothing.
    scaler = torch.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)

    with temporarily_trainable(model, tuned), runtime.autocast():
        # From source to target, nothing changes before the tuned blocks, so that part runs once.
        # The way back runs whole at every step, since its condition token changes.
        given = model.condition(pair, query)
        x = backbone.run(given.tokens, pair.target.grid, fixed)  # (1, 1 + N, D)

        def predict() -> Prediction:
            return model.decode(backbone.run(x, pair.target.grid, tuned), given)

        for _ in range(cfg.ttt_steps):
            with torch.enable_grad(), runtime.casting_once():  # inference runs under no_grad
                logits = predict().logits  # (1, 1, H, W), in the target
                loss = cycle_loss(model, pair, query, logits, cfg.cycle_dice)  # CCMP Eq. 4
                loss = scaler.scale(loss)
            with torch.autocast(runtime.device.type, enabled=False):
                loss.backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        with torch.no_grad():
            yield predict()


@contextmanager
def temporarily_trainable(model: nn.Module, part: nn.Module) -> Iterator[None]:
    """Only `part` can learn inside this block. However it ends, the model is then as it was."""
    was_trainable = [(p, p.requires_grad) for p in model.parameters()]
    saved = [(p, p.detach().clone(), p.grad) for p in part.parameters()]
    try:
        model.requires_grad_(False)
        part.requires_grad_(True)
        part.zero_grad()
        yield
    finally:  # otherwise a score would depend on the order of the pairs
        for p, value, grad in saved:
            p.detach().copy_(value)
            p.grad = grad
        for p, trainable in was_trainable:
            p.requires_grad_(trainable)
