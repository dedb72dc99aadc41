"""Optical flow, which carries a mask over the frames in which little happens.

It takes a fiftieth of SAM 2's time. Wherever it cannot account for the pixels on and round the
object, as when something covers it or it moves fast, it says so, and SAM 2 does the frame.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SIDE = 96  # pixels, to which a window is shrunk
LEVELS = (4, 2, 1)  # of the pyramid, as divisors of that side
CHANGED = 0.25  # a pixel's difference, in deviations of the window's own pixels
UNEXPLAINED = 0.2  # the most changed pixels that the flow may leave, as a share of the object's


def thumbnail(photo: np.ndarray) -> Tensor:
    """(1, 3, SIDE, SIDE) in [0, 1]."""
    small = Image.fromarray(photo).resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
    return torch.from_numpy(np.array(small)).permute(2, 0, 1).contiguous()[None] / 255


@cache
def box_filter(side: int, width: int) -> Tensor:
    """(side, side), whose row i averages the `width` pixels round pixel i."""
    pixels = torch.arange(side)
    near = (pixels - pixels[:, None]).abs() <= width // 2
    return near / near.sum(1, keepdim=True)


def blur(x: Tensor, width: int) -> Tensor:
    """Of squares (..., side, side). At this size two products are quicker than pooling."""
    mean = box_filter(x.shape[-1], width)
    with torch.autocast("cpu", enabled=False):
        return mean @ x @ mean.T


@cache
def pixel_grid(side: int) -> Tensor:
    """(1, side, side, 2): each pixel's x and y, from -1 to 1."""
    return F.affine_grid(torch.eye(2, 3)[None], [1, 1, side, side], align_corners=False)


def warp(x: Tensor, flow: Tensor) -> Tensor:
    """x at each pixel plus its flow. flow: (1, 2, h, w), as x and y in halves of the side."""
    flow = F.interpolate(flow, x.shape[2:], mode="bilinear")
    grid = pixel_grid(x.shape[-1]) + flow.permute(0, 2, 3, 1)  # (1, H, W, 2)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def optical_flow(before: Tensor, after: Tensor) -> Tensor:
    """Where each pixel of `after` was in `before`, by Lucas and Kanade's least squares."""
    flow = torch.zeros(1, 2, 1, 1)
    for level in LEVELS:
        old, new = (F.avg_pool2d(x, level) for x in (before, after))
        flow = F.interpolate(flow, new.shape[2:], mode="bilinear")
        dy, dx = torch.gradient(new, dim=(2, 3))
        xx, xy, yy = (blur(p.mean(1), 7) for p in (dx * dx, dx * dy, dy * dy))  # (1, h, w)
        xx, yy = xx + 1e-4, yy + 1e-4  # a plain surface keeps the coarser level's flow
        for _ in range(2):
            error = new - warp(old, flow)
            xt, yt = (blur((d * error).mean(1), 7) for d in (dx, dy))
            step = torch.stack([yy * xt - xy * yt, xx * yt - xy * xt], dim=1) / (xx * yy - xy * xy)
            flow = blur(flow + step.clamp(-2, 2) * 2 / new.shape[3], 3)
    return flow


def changed(before: Tensor, after: Tensor) -> Tensor:
    """(1, 1, h, w) bool. Noise and a codec's ripples average out."""
    difference = blur(after - before, 3).abs().amax(1, keepdim=True)
    return difference > CHANGED * after.std(dim=(2, 3)).mean().clamp(min=0.04)


def carry(logits: Tensor, before: Tensor, after: Tensor) -> Tensor | None:
    """A mask's logits (1, 1, h, w), moved from one thumbnail to the next; None if that fails."""
    with torch.autocast("cpu", enabled=False):
        inside = F.interpolate((logits > 0).float(), after.shape[2:], mode="area")
        allowed = UNEXPLAINED * inside.sum()
        if (changed(before, after) & (blur(inside, 5) > 0)).sum() <= allowed / 10:
            return logits
        flow = optical_flow(before, after)
        near = blur(inside + warp(inside, flow), 5) > 0.02
        unexplained = (changed(warp(before, flow), after) & near).sum()
        return warp(logits, flow) if unexplained <= allowed else None


def is_still(before: Tensor, after: Tensor) -> bool:
    return not changed(before, after).any()


def has_moved(before: Tensor, after: Tensor) -> bool:
    """Whether the camera has, and not just something in front of it."""
    return bool(changed(before, after).float().mean() > 0.25)
