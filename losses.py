"""Both papers' losses, one function an equation: CCMP's (Sec. 3.2.1), then XTrack's (Sec. 4).

Every loss is (B,), one an example, so that a batch can be split over any number of processes.
"The release" is the code that CCMP's authors published.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from common.flags import flag

if TYPE_CHECKING:  # XTrack does not import CCMP
    from model import CCMP, Pair, Prediction

# CCMP. Masks and logits are (B, 1, H, W), and masks may be soft. Read ttt.py next.


@dataclass(frozen=True)
class LossConfig:
    """CCMP's losses (Eq. 1 to 4)"""

    dice_weight: float = flag(5.0, "lambda_dice (Table 10)")
    aux_weight: float = flag(1.0, "lambda_aux; 0 removes the auxiliary loss (Table 3)")
    cycle_weight: float = flag(10.0, "lambda_cycle; 0 removes the cycle loss (Table 3)")
    cycle_dice: float = flag(0.0, "weight of a Dice term in the cycle loss (Table 6)")
    visibility_weight: float = 1.0
    dice_smoothing: float = 1.0  # epsilon of Eq. 3; the paper says 1e-6 and its release uses 1

    def mask_weight(self, visible: Tensor) -> Tensor:
        """(B,): how much each example's masks count. In the paper all count alike."""
        return torch.ones_like(visible)


def ccmp_loss(
    model: CCMP, pair: Pair, query: Tensor, mask: Tensor, visible: Tensor, cfg: LossConfig
) -> dict[str, Tensor]:
    """CCMP Eq. 1: L = L_mask + lambda_aux L_aux + lambda_cycle L_cycle.

    L_aux is L_mask again, on the prediction from the second-to-last block.
    mask: the truth in the target. visible: (B,), 0 or 1. Returns L as "loss", and its terms.
    """
    final, auxiliary = model.with_auxiliary(pair, query)
    weight = cfg.mask_weight(visible)  # (B,), all 1 in the paper
    terms = {}

    terms["mask"] = weight * mask_loss(final.logits, mask, cfg.dice_weight, cfg.dice_smoothing)
    total = terms["mask"]
    if cfg.aux_weight:
        aux = mask_loss(auxiliary.logits, mask, cfg.dice_weight, cfg.dice_smoothing)
        terms["aux"] = weight * aux
        total = total + cfg.aux_weight * terms["aux"]
    if cfg.cycle_weight:
        terms["cycle"] = weight * cycle_loss(model, pair, query, final.logits, cfg.cycle_dice)
        total = total + cfg.cycle_weight * terms["cycle"]

    # Not in Eq. 1: the paper trains visibility only in stage 3, but the release does in all three.
    total = total + cfg.visibility_weight * deep_visibility_loss(final, auxiliary, visible, cfg)
    return {"loss": total, **terms}


def mask_loss(logits: Tensor, mask: Tensor, dice_weight: float, epsilon: float = 1.0) -> Tensor:
    """CCMP Eq. 2: L_mask = L_bce + lambda_dice L_dice."""
    return bce_loss(logits, mask) + dice_weight * dice_loss(logits, mask, epsilon)


def bce_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """CCMP Eq. 3, first line: binary cross-entropy, averaged over the pixels."""
    return F.binary_cross_entropy_with_logits(logits, mask, reduction="none").mean((1, 2, 3))


def dice_loss(logits: Tensor, mask: Tensor, epsilon: float = 1.0) -> Tensor:
    """CCMP Eq. 3, second line. epsilon is the release's; the paper says 1e-6."""
    p = logits.sigmoid()
    intersection = (p * mask).sum((1, 2, 3))
    areas = (p + mask).sum((1, 2, 3))
    return 1 - (2 * intersection + epsilon) / (areas + epsilon)


def cycle_loss(
    model: CCMP, pair: Pair, query: Tensor, logits: Tensor, dice_weight: float = 0.0
) -> Tensor:
    """CCMP Eq. 4: L_cycle = L_bce(query, the mask that comes back from the target).

    logits: the prediction in the target. It becomes the query of a second pass, from the target to
    the source. It is soft and not detached, so the gradient crosses both passes.
    dice_weight: 0 in Eq. 4, which leaves L_bce alone. Table 6 tries 5.
    """
    predicted = logits.sigmoid()  # in the target
    reconstructed = model(pair.back, predicted).logits  # in the source
    return mask_loss(reconstructed, query, dice_weight)


def visibility_loss(logit: Tensor, visible: Tensor) -> Tensor:
    """CCMP Sec. 3.2.2: whether the object is in the target at all. Both are (B,)."""
    return F.binary_cross_entropy_with_logits(logit, visible, reduction="none")


def deep_visibility_loss(
    final: Prediction, auxiliary: Prediction, visible: Tensor, cfg: LossConfig
) -> Tensor:
    """With deep supervision, as in the release: after each of the last two blocks."""
    at_last = visibility_loss(final.visibility, visible)
    before_last = visibility_loss(auxiliary.visibility, visible)
    return at_last + cfg.aux_weight * before_last


# XTrack. Read dit.py and flow.py first; flow.xtrack_loss puts these together.
# Latents are (B, C, Tz, h, w), and a cell is one place in their Tz x h x w grid.


@dataclass(frozen=True)
class FlowLossConfig:
    """XTrack's losses (Eq. 4 to 11)"""

    align_weight: float = flag(0.5, "lambda_align")
    gamma: float = flag(2.0, "the focal exponent of Eq. 7")
    negative_weight: float = flag(0.5, "lambda_neg")
    margin: float = flag(1.0, "m of Eq. 9, which the paper omits")
    cycle_weight: float = flag(1.0, "lambda_cycle, which is 0 in stage 2")

    def cell_weight(self, cover: Tensor) -> Tensor:
        """How much each latent cell counts, given the object's share of it. In the paper, 1."""
        return torch.ones_like(cover)


def squared_error(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """The mean of (a - b)^2 with a weight for each cell, or 0 if all the weights are 0."""
    weight = weight.expand_as(a).flatten(1)  # (B, C * Tz * h * w)
    error = (a - b).square().flatten(1)
    return (error * weight).sum(1) / weight.sum(1).clamp(min=1e-6)


def flow_loss(v: Tensor, z_0: Tensor, z_mask: Tensor, weight: Tensor) -> Tensor:
    """XTrack Eq. 2: L_FM = |v - (z_1 - z_0)|^2. XTrack Eq. 4 sets z_0 = z_rgb and z_1 = z_mask.

    So the velocity v should be that of the straight path from the video to its masks.
    weight: (B, 1, Tz, h, w), 0 where the mask is unknown.
    """
    return squared_error(v, z_mask - z_0, weight)


def alignment_loss(p: Tensor, foreground: Tensor, gamma: float, epsilon: float = 1e-6) -> Tensor:
    """XTrack Eq. 6 to 8: the target's object should attend to the query's, in every layer.

    p: (B, layers, R), the attention that each of R target tokens pays to the query's object, from
    dit.attention_mass. foreground: (B, R), which of those are in F, the target's object.
    The paper gives lambda_vis no formula. It is 1 here, or 0 where F is empty.
    """
    count = foreground.sum(1, keepdim=True).clamp(min=1)  # |F|
    share = (foreground / count)[:, None]  # (B, 1, R); a sum weighted by it is the mean over F
    positive = -((p + epsilon).log() * share).sum(2)  # XTrack Eq. 6: L_pos, (B, layers)
    mean_p = (p.detach() * share).sum(2)  # detached, since it only weighs the layers
    focal = (1 - mean_p).clamp(min=0) ** gamma  # XTrack Eq. 7: w_focal, (B, layers)
    return (focal * positive).mean(1)  # XTrack Eq. 8: L_align


def negative_loss(positive: Tensor, negative: Tensor, objects: Tensor, margin: float) -> Tensor:
    """XTrack Eq. 9: L_neg = max(0, m - MSE(positive, negative)).

    positive, negative: the mask latents predicted for the query, and for another object's mask.
    objects: (B, 1, Tz, h, w), the share of each target cell that either object covers.

    The paper takes the MSE over the whole target view, and we over `objects`. Right answers differ
    only there, so a margin on the whole view could be met only by spoiling the background.
    """
    distance = squared_error(positive, negative, objects)
    in_view = objects.flatten(1).any(1)  # (B,)
    return (margin - distance).relu() * in_view


def latent_cycle_loss(z_back: Tensor, z_query: Tensor, query_view: Tensor) -> Tensor:
    """XTrack Eq. 11: L_cycle = |the mask that comes back - the query's|^2.

    It compares latents, since the threshold that makes them masks would stop the gradient.
    query_view: (B, 1, Tz, h, w), each cell's weight, which is 0 on the target's side.
    """
    return squared_error(z_back, z_query, query_view)
