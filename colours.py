"""Colour, which DINO's features blur and both small models lean on. It is in neither paper."""

import numpy as np
import torch
from torch import Tensor

from formats.images import nearest

SAMPLES = 2000  # pixels of a mask that are counted


def colour_space(pixels: Tensor) -> Tensor:
    """(B, 3, N) in [0, 1] -> brightness and two hues, in [-1, 1]."""
    r, g, b = pixels.unbind(1)
    light = r + g + b  # dividing by it makes hue much the same in sun and shade
    hues = ((3 * x / (light + 0.3)).tanh() for x in (r - g, b - (r + g) / 2))
    return torch.stack([light / 1.5 - 1, *hues], dim=1)


def colour_bins(pixels: Tensor) -> Tensor:
    """(B, 3, N) in [0, 1] -> (B, N, 196): each pixel's soft bin in that space."""

    def bins(x: Tensor, count: int) -> Tensor:
        centres = torch.linspace(-1, 1, count, device=x.device)
        return (1 - (x[..., None] - centres).abs() * (count - 1) / 2).relu()

    light, red, blue = map(bins, colour_space(pixels).unbind(1), (4, 7, 7))
    hue = (red[..., None] * blue[..., None, :]).flatten(2)
    return (light[..., None] * hue[..., None, :]).flatten(2)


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
