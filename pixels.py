"""NumPy's pictures and masks, as the networks take them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def image_tensor(picture: np.ndarray, device: torch.device) -> Tensor:
    """(H, W, 3) uint8 -> (1, 3, H, W) in [0, 1]."""
    return torch.from_numpy(picture).to(device).permute(2, 0, 1)[None] / 255


def mask_tensor(mask: np.ndarray) -> Tensor:
    """(H, W) bool -> (1, 1, H, W), 0 or 1."""
    return torch.from_numpy(np.ascontiguousarray(mask))[None, None].float()


def coverage(mask: np.ndarray, size: int | Sequence[int]) -> Tensor:
    """(1, 1, h, w): the share of each cell that the mask covers, so that no thin part is lost."""
    return F.interpolate(mask_tensor(mask), size, mode="area")
