"""Do two masks cover the same colours? The small model's second opinion on "visible".

It is not in the paper. DINO's features blur colour, so the visibility head is too ready to accept
a thing of the right shape.
"""

import numpy as np
import torch
from torch import Tensor

from cue import colour_bins
from formats.images import nearest

SAMPLES = 2000  # pixels of a mask that are counted
# Chosen on rendered scenes, where nine right matches in ten overlap by more than EVEN, and nine
# wrong ones in ten by less. The floor lets a sure match survive another camera's white balance.
EVEN, SLOPE, FLOOR = 0.85, 15.0, -3.0


def histogram(photo: np.ndarray, mask: np.ndarray) -> Tensor:
    """(196,), which sums to 1, or to 0 for an empty mask. The mask may be of another size."""
    places = np.flatnonzero(
        mask if mask.shape == photo.shape[:2] else nearest(mask, *photo.shape[:2])
    )
    pixels = photo[np.unravel_index(places[:: 1 + len(places) // SAMPLES], photo.shape[:2])]
    return colour_bins(torch.from_numpy(pixels.T)[None] / 255)[0].sum(0) / max(1, len(pixels))


def colour_overlap(a: np.ndarray, mask_a: np.ndarray, b: np.ndarray, mask_b: np.ndarray) -> float:
    """The Bhattacharyya coefficient of the two objects' colours, from 0 to 1."""
    return float((histogram(a, mask_a) * histogram(b, mask_b)).sqrt().sum())


def colour_evidence(a: np.ndarray, mask_a: np.ndarray, b: np.ndarray, mask_b: np.ndarray) -> float:
    """What to add to the logit of the object's being visible."""
    return max(FLOOR, SLOPE * (colour_overlap(a, mask_a, b, mask_b) - EVEN))
