"""The small model's doubts about its own answer. None of this is in the paper.

A small object is only a few patches, and look-alikes light up beside it. So each piece of the
answer is looked at closely, and the one that most resembles the query wins. The same resemblance
corrects the visibility head, which is too ready to accept any thing of the right shape.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colours import colour_overlap
from model import pool_object
from pixels import mask_tensor
from sharpen import box_of, likely_box, relative

if TYPE_CHECKING:
    from match import Picture

SMALL = 0.2  # of a picture's side: an object with a smaller box gets a closer look
CLOSE_SIZE = 224  # pixels, for that look
SURE = 2.0  # a logit of "visible" beyond which a rough answer needs none
PIECES = 3
CELL = 7  # pixels; pieces are told apart on a grid of half patches
# Right and wrong answers part at about these values, on rendered scenes and on real photos.
EVEN_COLOURS, EVEN_FEATURES = 0.85, 0.58


def is_small(asked: np.ndarray, logits: Tensor) -> bool:
    """In either picture."""
    return min(np.ptp(box, axis=0).max() for box in (box_of(asked), likely_box(logits))) < SMALL


def places(logits: Tensor) -> list[np.ndarray]:
    """Where to look: the box of the whole answer and, if it is in pieces, of the strongest."""
    peaks = F.avg_pool2d(logits[None], CELL).relu()
    inside = peaks > 0
    while not torch.equal(peaks, spread := F.max_pool2d(peaks, 3, 1, 1) * inside):
        peaks = spread  # until each piece is filled with its own peak
    pieces = [box_of((peaks[0] == peak).numpy()) for peak in peaks[inside].unique()[-PIECES:]]
    return [likely_box(logits), *(pieces if len(pieces) > 1 else [])]


def resemblance(source: Picture, asked: np.ndarray, target: Picture, logits: Tensor) -> float:
    """What to add to the logit of "visible": 0 for an answer that is as likely right as wrong."""
    found = (relative(logits) > 0.5).numpy()
    overlap = colour_overlap(source.photo, asked, target.photo, found)
    z_s, z_t = (
        pool_object(picture.view.features.cpu(), mask_tensor(mask))
        for picture, mask in ((source, asked), (target, found))
    )
    colours = max(-3, 15 * (overlap - EVEN_COLOURS))  # a sure match survives another white balance
    features = 10 * (F.cosine_similarity(z_s, z_t).item() - EVEN_FEATURES)
    return colours + features
