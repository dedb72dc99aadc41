"""From the network's answer to the separate things that it may mean. It is not in the paper.

The network lights up an object's whole kind. Each peak of its logits is outlined and then put out,
so that the next peak is another thing, even where the two touch. second_look.py chooses among them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.masks import box_of, jaccard, pieces
from common.pixels import coverage
from inference.sharpen import Outliner, Region, as_point, likely_box, peak, relative

PEAKS = 5  # at most, for each query
FAINT = -4.0  # a logit above this is worth a look, and so is any that is near the highest
OUT = -30.0


def floor(top: Tensor) -> float:
    """The lowest logit that counts, beside a peak of this height."""
    return min(float(top) - 3, FAINT)


def lifted(heat: Tensor, top: Tensor) -> Tensor:
    """The logits, raised if need be until `top` is 1, so that a faint peak still gives a mask."""
    return heat - min(0, top.item() - 1)


def search_box(heats: Tensor) -> np.ndarray:
    """The box that holds every peak that counts. heats: logits (Q, h, w)."""
    warm = [(heat > floor(heat.max())).numpy() for heat in heats]
    return box_of(np.any(warm, axis=0))


def piece_at(logits: Tensor, cell: tuple[int, int]) -> Tensor:
    """The logits, put out in every positive piece but the one that holds this cell."""
    numbers = torch.from_numpy(pieces((logits > 0).numpy()))
    elsewhere = (numbers > 0) & (numbers != numbers[cell])
    return logits.masked_fill(elsewhere, OUT)


def outline_all(heat: Tensor, outliner: Outliner | None) -> Region:
    """The whole answer as one thing, since something may hide an object's middle."""
    if not outliner:
        return Region(lifted(heat, heat.max()))
    belief = relative(heat)
    return outliner.outlines([belief], box=likely_box(belief))[0]


def outline_peak(heat: Tensor, cell: tuple[int, int], outliner: Outliner | None) -> list[Region]:
    """The largest thing at a peak, and then the smallest: a cap, say, as well as its wearer."""
    core = piece_at(lifted(heat, heat[cell]), cell)
    if not outliner:
        return [Region(core)]
    # SAM can tell where one thing ends, so the piece that guides it may be generous.
    piece = piece_at(heat - floor(heat[cell]), cell)
    beliefs = [(piece + 1).sigmoid() * (piece > 0), (core > 0).float()]
    return outliner.outlines(beliefs, point=as_point(cell, heat.shape))


def outlines(heats: Tensor, outliner: Outliner | None) -> Iterator[Region]:
    """heats: (2, h, w), two answers to one query. Without SAM 2, things that touch stay one."""
    yield outline_all(heats.mean(0), outliner)
    heat = heats.amax(0)
    left = heat.clone()
    for i in range(PEAKS):
        smooth = F.avg_pool2d(left[None], 3, 1, 1, count_include_pad=False)[0]
        cell = peak(smooth)
        if i > 0 and smooth[cell] < floor(heat.max()):
            return
        regions = outline_peak(heat, cell, outliner)
        yield from regions if i < 2 else regions[:1]
        mask = regions[0].mask((4 * heat.shape[0], 4 * heat.shape[1]))
        done = (coverage(mask, heat.shape)[0] > 0.1).float()  # (1, h, w)
        done[0][cell] = 1
        left[F.max_pool2d(done, 5, 1, 2)[0] > 0] = OUT


class Candidate(NamedTuple):
    region: Region
    mask: np.ndarray  # the same, at the size at which the target was searched


def all_candidates(
    heats: Tensor, outliner: Outliner | None, shape: tuple[int, ...]
) -> list[Candidate]:
    """Those of several queries, each outline once. heats: (Q, 2, h, w)."""
    found: list[Candidate] = []
    for own in heats:
        for region in outlines(own, outliner):
            mask = region.mask(shape)
            if mask.any() and all(jaccard(mask, known.mask) <= 0.8 for known in found):
                found.append(Candidate(region, mask))
    return found
