"""XTrack's scores, which run from -1 to 1, into masks. The paper gives no threshold."""

import torch
from torch import Tensor


def threshold(scores: Tensor) -> Tensor:
    """For one view's scores (..., H, W): halfway from -1 to their peak.

    For a sure mask that is 0. But one Euler step gives the mean of all likely masks, in which a
    doubtful object is dim. Below -0.5 nothing is visible.
    """
    peak = scores.amax((-2, -1), keepdim=True)
    return ((peak - 1) / 2).clamp(-0.5, 0)


def diptych_masks(scores: Tensor, split: int) -> Tensor:
    """(..., H, W) -> bool, with a threshold for each of the two views."""
    views = scores.tensor_split([split], dim=-1)
    return torch.cat([view > threshold(view) for view in views], dim=-1)
