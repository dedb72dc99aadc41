"""Colour, which both small models lean on. It is in neither paper.

DINO's features blur colour, so the small CCMP is given soft histograms of it. XTrack's paper starts
from a DiT that has seen millions of videos, while ours starts from nothing and, without a cue,
spends most of its hour learning to compare colours.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flow import BLANK

SAMPLES = 2000  # pixels of a mask that are counted
BINS = 6, 15, 15  # of XTrack's cue: brightness and two hues
CUE_CHANNELS = 4
RARITY = 40  # a colour is as likely the object's as not if it is this much commoner there


def colour_space(pixels: Tensor) -> Tensor:
    """(B, 3, N) in [0, 1] -> brightness and two hues, in [-1, 1]."""
    r, g, b = pixels.unbind(1)
    light = r + g + b  # dividing by it makes hue much the same in sun and shade
    red = (3 * (r - g) / (light + 0.3)).tanh()
    blue = (3 * (b - (r + g) / 2) / (light + 0.3)).tanh()
    return torch.stack([light / 1.5 - 1, red, blue], dim=1)


# For CCMP: 4 x 7 x 7 soft bins.


def soft_bins(x: Tensor, count: int) -> Tensor:
    """(B, N) in [-1, 1] -> (B, N, count): each value is shared by its two nearest bins."""
    centres = torch.linspace(-1, 1, count, device=x.device)
    return (1 - (x[..., None] - centres).abs() * (count - 1) / 2).relu()


def colour_bins(pixels: Tensor) -> Tensor:
    """(B, 3, N) in [0, 1] -> (B, N, 196)."""
    light, red, blue = colour_space(pixels).unbind(1)
    hue = (soft_bins(red, 7)[..., None] * soft_bins(blue, 7)[..., None, :]).flatten(2)  # (B, N, 49)
    return (soft_bins(light, 4)[..., None] * hue[..., None, :]).flatten(2)


def object_colours(photo: np.ndarray, mask: np.ndarray) -> Tensor:
    """(2, 196): the histogram of the object as it is, and as it would be if it were mid-grey on
    average, in sun or shade. Each sums to 1. The mask may be of another size, but not empty.
    """
    inside = np.argwhere(mask)  # (n, 2)
    sampled = inside[:: 1 + len(inside) // SAMPLES]
    rows, columns = ((sampled + 0.5) * photo.shape[:2] / mask.shape).astype(int).T
    pixels = torch.from_numpy(photo[rows, columns].T) / 255  # (3, n)
    relit = (pixels * 0.5 / (pixels.mean() + 0.02)).clamp(max=1)
    return colour_bins(torch.stack([pixels, relit])).mean(1)


# For XTrack: hard bins, since a video has too many pixels for soft ones.


def bin_of(colours: Tensor) -> Tensor:
    """(B, 3, N) in [-1, 1] -> (B, N)."""
    index = torch.zeros_like(colours[:, 0])
    for x, count in zip(colours.unbind(1), BINS, strict=True):
        index = index * count + ((x + 1) / 2 * (count - 1)).round()
    return index.long()


def histogram(bins: Tensor, weight: Tensor) -> Tensor:
    """(B, N) each -> (B, all bins), blurred. It sums to about 1, or to 0 without any weight."""
    counts = weight.new_zeros(len(bins), math.prod(BINS)).scatter_add(1, bins, weight)
    shares = (counts / weight.sum(1, keepdim=True).clamp(min=1)).view(-1, 1, *BINS)
    return ((shares + 2 * F.avg_pool3d(shares, 3, 1, 1)) / 3).flatten(1)


def colour_cue(video: Tensor, crop: Tensor) -> Tensor:
    """For each pixel, how much its colour speaks for the crop's object: (B, CUE_CHANNELS, T, H, W).

    video: (B, 3, T, H, W) and crop: (B, 3, 1, S, S), uint8.
    """
    inside = (crop != BLANK).any(1).flatten(1).float()  # (B, S * S)
    colours = colour_space(crop.flatten(2) / 255)  # (B, 3, S * S)
    # An object of two colours should show both, so each half of its colours gets a channel.
    mean = (colours * F.normalize(inside, p=1)[:, None]).sum(2, keepdim=True)
    deviation = (colours - mean) * inside[:, None]
    widest_axis = deviation.square().sum(2).argmax(1).view(-1, 1, 1)
    upper = deviation.take_along_dim(widest_axis, dim=1)[:, 0] > 0  # (B, S * S)
    parts = [inside, inside * upper, inside * ~upper]
    on_object = [histogram(bin_of(colours), part) for part in parts]

    bins = bin_of(colour_space(video.flatten(2) / 255))  # (B, T * H * W)
    at_large = histogram(bins, torch.ones_like(bins, dtype=torch.float32)) + 1e-5
    tables = [torch.log1p(on_object[0] / at_large) / 3]
    tables += [2 * share / (share + RARITY * at_large) for share in on_object]
    return torch.stack([table.gather(1, bins) for table in tables], 1).unflatten(2, video.shape[2:])
