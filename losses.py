"""CCMP's losses (Sec. 3.2.1), one function an equation.

Masks and logits are (B, 1, H, W), and masks may be soft. Every loss is (B,), one an example, so
that a batch can be split over any number of processes. Read ttt.py next.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from config import LossConfig
from model import CCMP, Pair, Prediction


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
