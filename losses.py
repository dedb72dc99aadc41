"""Both papers' losses, one function an equation: CCMP's (Sec. 3.2.1), then XTrack's (Sec. 4).

Every loss is (B,), one an example, so that a batch can be split over any number of processes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from config import LossConfig

if TYPE_CHECKING:  # XTrack does not import CCMP
    from model import CCMP, Pair, Prediction

# CCMP. Masks and logits are (B, 1, H, W), and masks may be soft. Read ttt.py next.


def bce_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Eq. 3, first line."""
    return F.binary_cross_entropy_with_logits(logits, mask, reduction="none").mean((1, 2, 3))


def dice_loss(logits: Tensor, mask: Tensor, epsilon: float = 1.0) -> Tensor:
    """Eq. 3, second line."""
    p = logits.sigmoid()
    return 1 - (2 * (p * mask).sum((1, 2, 3)) + epsilon) / ((p + mask).sum((1, 2, 3)) + epsilon)


def mask_loss(logits: Tensor, mask: Tensor, dice_weight: float, epsilon: float = 1.0) -> Tensor:
    """Eq. 2."""
    return bce_loss(logits, mask) + dice_weight * dice_loss(logits, mask, epsilon)


def visibility_loss(logit: Tensor, visible: Tensor) -> Tensor:
    """Sec. 3.2.2. Both are (B,)."""
    return F.binary_cross_entropy_with_logits(logit, visible, reduction="none")


def cycle_loss(
    model: CCMP, pair: Pair, query: Tensor, logits: Tensor, dice_weight: float = 0.0
) -> Tensor:
    """Eq. 4: the predicted mask, asked back of the source, should give the query again.

    The mask goes back soft and is not detached, so the gradient crosses both passes.
    """
    return mask_loss(model(pair.back, logits.sigmoid()).logits, query, dice_weight)


def ccmp_loss(
    model: CCMP, pair: Pair, query: Tensor, mask: Tensor, visible: Tensor, cfg: LossConfig
) -> dict[str, Tensor]:
    """Eq. 1 under "loss", and its unweighted terms. visible: (B,), 0 or 1."""
    final, auxiliary = model.with_auxiliary(pair, query)
    counts = torch.ones_like(visible) if cfg.absent_masks else visible

    def supervise(prediction: Prediction) -> tuple[Tensor, Tensor]:
        masks = counts * mask_loss(prediction.logits, mask, cfg.dice_weight, cfg.dice_smoothing)
        # The paper trains visibility only afterwards; its release also does here, at both layers.
        return masks, masks + cfg.visibility_weight * visibility_loss(
            prediction.visibility, visible
        )

    masks, total = supervise(final)
    terms = {"mask": masks}
    if cfg.aux_weight:
        terms["aux"], with_visibility = supervise(auxiliary)
        total = total + cfg.aux_weight * with_visibility
    if cfg.cycle_weight:
        terms["cycle"] = counts * cycle_loss(model, pair, query, final.logits, cfg.cycle_dice)
        total = total + cfg.cycle_weight * terms["cycle"]
    return {"loss": total, **terms}


# XTrack. Latents are (B, C, Tz, h, w).


def squared_error(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """The mean over the cells that `weight` marks, or 0 if it marks none."""
    weight = weight.expand_as(a).flatten(1)
    return ((a - b).square().flatten(1) * weight).sum(1) / weight.sum(1).clamp(min=1e-6)


def flow_loss(v: Tensor, z_0: Tensor, z_mask: Tensor, weight: Tensor) -> Tensor:
    """XTrack Eq. 4. weight: 0 where the mask is unknown."""
    return squared_error(v, z_mask - z_0, weight)


def alignment_loss(p: Tensor, foreground: Tensor, gamma: float, epsilon: float = 1e-6) -> Tensor:
    """XTrack Eq. 6 to 8. p: (B, layers, R), from dit.read_out. foreground: (B, R), the rows in F.

    lambda_vis is not defined in the paper. It is 1 here, or 0 where F is empty.
    """
    share = (foreground / foreground.sum(1, keepdim=True).clamp(min=1))[:, None]
    positive = -((p + epsilon).log() * share).sum(2)  # Eq. 6
    # Eq. 7, detached: it weighs the layers, and is not itself to be lowered.
    focal = (1 - (p.detach() * share).sum(2)).clamp(min=0) ** gamma
    return (focal * positive).mean(1)  # Eq. 8


def negative_loss(positive: Tensor, negative: Tensor, objects: Tensor, margin: float) -> Tensor:
    """XTrack Eq. 9: asked for another object, the model should answer otherwise.

    objects: the cells of the two in the target view. Right answers differ only there, so a margin
    on the whole view could be met only by spoiling the background.
    """
    return (margin - squared_error(positive, negative, objects)).relu() * objects.flatten(1).any(1)


def latent_cycle_loss(z_back: Tensor, z_query: Tensor, query_view: Tensor) -> Tensor:
    """XTrack Eq. 11, between latents, since a threshold would stop the gradient."""
    return squared_error(z_back, z_query, query_view)
