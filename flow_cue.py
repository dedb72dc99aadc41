"""The small XTrack's colour cue: for each pixel, how much its colour speaks for the query.

It is not in the paper, which starts from a DiT that has seen millions of videos. Ours starts from
nothing, and without the cue spends most of its hour learning to compare colours. It is left to
learn the rest: shape, which of several candidates is meant, and when there is none.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from colours import colour_space
from diptych import BLANK

BINS = 6, 15, 15  # brightness and two hues
CHANNELS = 4
RARITY = 40  # a colour is as likely the object's as not if it is this much commoner there


def bin_of(colours: Tensor) -> Tensor:
    """(B, N)."""
    a, b, c = (
        ((x + 1) / 2 * (n - 1)).round() for x, n in zip(colours.unbind(1), BINS, strict=True)
    )
    return ((a * BINS[1] + b) * BINS[2] + c).long()


def histogram(bins: Tensor, weight: Tensor) -> Tensor:
    """(B, N) each -> (B, all bins), blurred. It sums to about 1, or to 0 without any weight."""
    counts = weight.new_zeros(len(bins), torch.Size(BINS).numel()).scatter_add(1, bins, weight)
    counts = (counts / weight.sum(1, keepdim=True).clamp(min=1)).view(-1, 1, *BINS)
    return ((counts + 2 * F.avg_pool3d(counts, 3, 1, 1)) / 3).flatten(1)


def colour_cue(video: Tensor, crop: Tensor) -> Tensor:
    """video: (B, 3, T, H, W) and crop: (B, 3, 1, S, S), uint8. Returns (B, CHANNELS, T, H, W)."""
    inside = (crop != BLANK).any(1).flatten(1).float()  # (B, N)
    colours = colour_space(crop.flatten(2) / 255)
    # An object of two colours should show both, so each half of its colours gets a channel.
    mean = (colours * F.normalize(inside, p=1)[:, None]).sum(2, keepdim=True)
    spread = (colours - mean) * inside[:, None]
    axis = spread.square().sum(2).argmax(1).view(-1, 1, 1)
    upper = spread.take_along_dim(axis, dim=1)[:, 0] > 0
    on_object = [histogram(bin_of(colours), inside * part) for part in (1, upper, ~upper)]

    bins = bin_of(colour_space(video.flatten(2) / 255))
    at_large = histogram(bins, torch.ones_like(bins, dtype=torch.float32)) + 1e-5
    tables = [torch.log1p(on_object[0] / at_large) / 3]
    tables += [2 * share / (share + RARITY * at_large) for share in on_object]
    return torch.stack([table.gather(1, bins) for table in tables], 1).unflatten(2, video.shape[2:])
