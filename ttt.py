"""Test-time training (CCMP Sec. 3.2.2): adapt to one pair, predict, and forget the pair.

The cycle loss needs no target mask, so it can be lowered on the very pair being tested.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from config import TTTConfig
from losses import cycle_loss
from model import CCMP, Pair, Prediction
from runtime import Runtime


@contextmanager
def borrowed(model: nn.Module, part: nn.Module) -> Iterator[None]:
    """Only `part` can learn inside this block. However it ends, the model is then as it was."""
    learns = [(p, p.requires_grad) for p in model.parameters()]
    saved = [(p, p.detach().clone(), p.grad) for p in part.parameters()]
    try:
        model.requires_grad_(False)
        part.requires_grad_(True).zero_grad()
        yield
    finally:  # otherwise a score would depend on the order of the pairs
        for p, value, grad in saved:
            p.detach().copy_(value)
            p.grad = grad
        for p, flag in learns:
            p.requires_grad_(flag)


def predict_with_ttt(
    model: CCMP, pair: Pair, query: Tensor, cfg: TTTConfig, runtime: Runtime
) -> Prediction:
    """query: (1, 1, H, W). Queries cannot share a batch, since each needs weights of its own."""
    backbone, grid = model.backbone, pair.target.grid
    fixed, tuned = backbone.blocks[: -cfg.ttt_layers], backbone.blocks[-cfg.ttt_layers :]
    # The weights stay in float32, where steps of 5e-6 do not vanish.
    optimizer = torch.optim.AdamW(tuned.parameters(), cfg.ttt_lr, weight_decay=1e-3, fused=True)
    scaler = torch.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)

    with borrowed(model, tuned), runtime.autocast():
        # `pair` keeps both pictures' features, and the way out is the same up to the tuned blocks.
        # The way back is not: its condition token changes with every step.
        x, cue = model.condition(pair, query)
        x = backbone.run(x, grid, fixed)

        def predict() -> Prediction:
            return model.decode(pair, backbone.run(x, grid, tuned), cue)

        for _ in range(cfg.ttt_steps):
            with torch.enable_grad():
                loss = scaler.scale(
                    cycle_loss(model, pair, query, predict().logits, cfg.cycle_dice)
                )
            with torch.autocast(runtime.device.type, enabled=False):
                loss.backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        with torch.no_grad():
            return predict()
