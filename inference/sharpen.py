"""Clean masks from SAM 2: for the model's rough answer, and for a user's box or point.

SAM 2 sees a crop round the object, so that a small one in a large photo keeps its detail.
Boxes are (2, 2), the corners [[x0, y0], [x1, y1]] as shares of the photo's width and height.
A belief is a map (h, w) over the whole photo, from 0 to 1, of where the object seems to be.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.masks import box_of
from pretrained.sam import Sam

SMALLEST_CROP = 96  # pixels
TILE = 224  # pixels of SAM 2's input. Its windows fit any multiple exactly, and would pad 512
SMALL_SIZE = 2 * TILE
LARGE_SIZE = 4 * TILE
FULL_SIZE = 1024  # its own, for a crop that has the pixels
WHOLE = np.array([[0, 0], [1, 1]])


def surroundings(
    photo: np.ndarray, box: np.ndarray, context: float = 2.5
) -> tuple[np.ndarray, np.ndarray]:
    """A square crop round `box`, as far as the photo allows, and the crop's own box.

    context: the crop's side, in lengths of the object.
    """
    size = np.array(photo.shape[1::-1])  # width, height
    side = max(context * ((box[1] - box[0]) * size).max(), SMALLEST_CROP)
    extent = np.minimum(side, size).astype(int)
    corner = (box.mean(axis=0) * size - extent / 2).clip(0, size - extent).astype(int)
    crop = np.array([corner, corner + extent]) / size
    return cut(photo, crop), crop


def in_pixels(box: np.ndarray, shape: tuple[int, ...]) -> list[list[int]]:
    return (box * shape[1::-1]).round().astype(int).tolist()


def cut(array: np.ndarray, box: np.ndarray) -> np.ndarray:
    (x0, y0), (x1, y1) = in_pixels(box, array.shape)
    return array[y0:y1, x0:x1]


def within(points: np.ndarray, crop: np.ndarray) -> np.ndarray:
    return (points - crop[0]) / (crop[1] - crop[0])


def stretch(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resize a map (h, w)."""
    return F.interpolate(values[None, None], shape, mode="bilinear")[0, 0]


class Region(NamedTuple):
    """A mask that can be drawn at any size."""

    logits: Tensor  # (h, w)
    crop: np.ndarray = WHOLE  # the box of the photo that they cover

    def mask(self, shape: tuple[int, ...]) -> np.ndarray:
        mask = np.zeros(shape[:2], bool)
        part = cut(mask, self.crop)
        if part.size:
            part[:] = stretch(self.logits, part.shape) > 0
        return mask


def relative(logits: Tensor) -> Tensor:
    """Probabilities, scaled to 1 at their peak: a doubtful answer still points somewhere."""
    return (F.logsigmoid(logits) - F.logsigmoid(logits.max())).exp()


def likely_box(belief: Tensor) -> np.ndarray:
    return box_of((belief > 0.3).numpy())


def peak(values: Tensor) -> tuple[int, int]:
    """The row and column of a map's largest value."""
    return divmod(int(values.argmax()), values.shape[1])


def as_point(cell: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    """(1, 2): the middle of a map's cell, as shares of the width and height."""
    return (np.array([cell[::-1]]) + 0.5) / shape[::-1]


def brightest(belief: Tensor) -> np.ndarray:
    """(1, 2): a point in the broadest bright region."""
    broad = F.avg_pool2d(belief[None], (1, 35), 1, (0, 17))
    broad = F.avg_pool2d(broad, (35, 1), 1, (17, 0))[0]
    return as_point(peak(belief * broad), belief.shape)


def soft_iou(masks: Tensor, belief: Tensor) -> Tensor:
    """Over the last two axes."""
    shared = (masks * belief).sum((-2, -1))
    return shared / (masks.sum((-2, -1)) + belief.sum((-2, -1)) - shared + 1e-6)


def outlined_part(photo: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The crop in which SAM 2 outlines what lies in a box."""
    return surroundings(photo, box, context=1.4)[1]


def input_shape(height: int, width: int) -> tuple[int, int]:
    """SAM 2's, for a crop of this many pixels."""
    longer = max(height, width)
    if longer <= SMALL_SIZE / 4:  # SAM's masks have a quarter of its input's side
        return SMALL_SIZE, SMALL_SIZE
    if longer > LARGE_SIZE:
        return FULL_SIZE, FULL_SIZE
    rows = math.ceil(height * LARGE_SIZE / (longer * TILE))
    columns = math.ceil(width * LARGE_SIZE / (longer * TILE))
    return rows * TILE, columns * TILE


class Outliner:
    """SAM 2's view of a crop of a photo. Any number of outlines can share it."""

    def __init__(self, sam: Sam, photo: np.ndarray, crop: np.ndarray, size: int = 0) -> None:
        """size: of SAM 2's input, if not by the crop's pixels."""
        pixels = cut(photo, crop)
        self.crop = crop
        self.sam = sam
        self.embedding = sam.embed(pixels, size or input_shape(*pixels.shape[:2]))

    def seen(self, belief: Tensor) -> Tensor:
        """A belief on the grid of SAM's masks."""
        image = Image.fromarray(belief.numpy())
        box = tuple((self.crop * image.size).ravel())
        rows, columns = self.embedding[0].shape[2:]
        part = image.resize((columns, rows), Image.Resampling.BILINEAR, box)
        return torch.from_numpy(np.array(part))

    def outlines(
        self, beliefs: list[Tensor], box: np.ndarray | None = None, point: np.ndarray | None = None
    ) -> list[Region]:
        """SAM gives three masks for each prompt. For each belief, the one that fits it best."""
        proposals = []
        if box is not None:
            proposals.append(self.sam.propose(self.embedding, box=within(box, self.crop)))
        if point is not None:
            proposals.append(self.sam.propose(self.embedding, points=within(point, self.crop)))
        logits = torch.cat([logits for logits, _ in proposals])  # (K, h, w)
        quality = torch.cat([quality for _, quality in proposals])  # (K,)
        regions = []
        for belief in beliefs:
            best = (soft_iou(logits > 0, self.seen(belief)) + 0.5 * quality).argmax()
            regions.append(Region(logits[best] + 0.4, self.crop))  # SAM shaves off thin parts
        return regions


def sharpen(sam: Sam, photo: np.ndarray, logits: Tensor) -> Region:
    """SAM's outline of a rough answer (h, w)."""
    belief = relative(logits)
    box = likely_box(belief)
    outliner = Outliner(sam, photo, outlined_part(photo, box))
    return outliner.outlines([belief], box, brightest(belief))[0]


def redraw(sam: Sam, photo: np.ndarray, mask: np.ndarray) -> Region:
    """An outline that SAM drew from afar, drawn again from close by."""
    belief = torch.from_numpy(mask).float()
    box = box_of(mask)
    outliner = Outliner(sam, photo, outlined_part(photo, box), SMALL_SIZE)
    logits, crop = outliner.outlines([belief], box, brightest(belief))[0]
    vote = 3 * (outliner.seen(belief) - 0.5)  # the first outline decides where SAM is now unsure
    return Region(logits.clamp(-6, 6) + vote, crop)


def mask_from_box(sam: Sam, photo: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """corners: (2, 2), in pixels."""
    box = corners / photo.shape[1::-1]
    pixels, crop = surroundings(photo, box)
    logits, _ = sam.propose(sam.embed(pixels), box=within(box, crop), several=False)
    return Region(logits[0], crop).mask(photo.shape)
