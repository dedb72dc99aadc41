"""The small model's doubts about its own answer. None of this is in the paper.

A small object is only a few patches, and look-alikes light up beside it. So each piece of the
answer is looked at closely, and the one that most resembles the query wins. The same resemblance
corrects the visibility head, which is too ready to accept any thing of the right shape.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.masks import box_of, jaccard
from common.pixels import mask_tensor
from inference.match import Guess, Matcher, Picture
from inference.sharpen import WHOLE, cut, likely_box, put_back, relative, surroundings
from model import pool_object
from small.colour import colour_overlap
from ttt import TTTConfig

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


class SecondLookMatcher(Matcher):
    def steps(self) -> list[str]:
        return [*super().steps(), "a second look"]

    def guess(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None,
        rough: bool,
    ) -> list[Guess]:
        firsts = super().guess(source, masks, target, ttt, rough)
        guesses = []
        for asked, first in zip(masks, firsts, strict=True):
            if ttt and not self.cycle_closes(source, asked, target, first):
                [first] = self.answer(source, [asked], target)  # adapting had nothing to go by
            guesses.append(self.look_again(source, asked, target, first, rough))
        return guesses

    def cycle_closes(
        self, source: Picture, asked: np.ndarray, target: Picture, guess: Guess
    ) -> bool:
        """Whether the answer, asked back of the source, gives most of the query again."""
        [back] = self.answer(target, [guess.logits.numpy() > 0], source)
        return jaccard(asked, put_back(back.logits, WHOLE, asked.shape)) > 0.5

    def look_again(
        self, source: Picture, asked: np.ndarray, target: Picture, first: Guess, rough: bool
    ) -> Guess:
        """Ask again, between crops round the query and round each place.

        Never with test-time training: between crops of one thing each, any answer comes home.
        """
        first = first._replace(likeness=resemblance(source, asked, target, first.logits))
        settled = rough and abs(first.visibility + first.likeness) > SURE
        if settled or not is_small(asked, first.logits):
            return first
        here, around = surroundings(source.photo, box_of(asked))
        near, asked_near = self.picture(here, CLOSE_SIZE), cut(asked, around)
        looks = []
        for place in places(first.logits):
            there, crop = surroundings(target.photo, place)
            far = self.picture(there, CLOSE_SIZE)
            [again] = self.answer(near, [asked_near], far)
            if again.logits.max() > 0:
                visibility = (first.visibility + again.visibility) / 2
                likeness = resemblance(near, asked_near, far, again.logits)
                looks.append(Guess(again.logits, visibility, crop, likeness))
        return max(looks, key=lambda look: look.likeness, default=first)
