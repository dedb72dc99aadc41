"""From clicks to masks, with SAM 2. The window that takes the clicks is in click_window.py.

Clicks are in pixels. Crops are boxes as in sharpen.py: shares of the photo's width and height.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.masks import box_of, pieces, tidy
from common.runtime import Runtime
from formats.frames import Frames
from inference.sharpen import WHOLE, Region, cut, mask_from_box, surroundings, within
from pretrained.sam import Sam

KEPT = 4  # frames whose encodings are kept: those that were clicked last


class Segmenter:
    """One photo. SAM 2 looks at all of it, and then again from close by if the object is small.

    It encodes each part once, so that further clicks are answered at once.
    """

    def __init__(self, sam: Sam, photo: np.ndarray) -> None:
        self.sam = sam
        self.photo = photo
        self.embeddings: dict[bytes, list[Tensor]] = {}
        self.close_up = WHOLE  # the last one

    def mask(
        self,
        points: np.ndarray,
        labels: np.ndarray,
        box: np.ndarray | None = None,
        zoom: np.ndarray = WHOLE,
    ) -> np.ndarray:
        """zoom: the crop that the user is looking at, where a speck is large enough to be seen."""
        size = self.photo.shape[1::-1]
        points = points / size
        box = None if box is None else box / size
        wanted = points[labels == 1] if box is None else np.vstack([points[labels == 1], box])

        rough = None
        if is_inside(wanted, zoom).all():
            rough = self.look(zoom, points, labels, box)
        if rough is None:
            zoom = WHOLE
            rough = self.look(zoom, points, labels, box)
        assert rough is not None  # no edge of the whole photo cuts a mask short

        reach = np.vstack([wanted, box_of(rough)]) if rough.any() else wanted
        _, crop = surroundings(self.photo, np.array([reach.min(axis=0), reach.max(axis=0)]))
        if area(crop) > area(zoom) / 2:
            return rough
        if area(self.close_up) > 2 * area(crop) or not is_inside(reach, self.close_up).all():
            self.close_up = crop
        fine = self.look(self.close_up, points, labels, box)
        return fine if fine is not None and fine.any() else rough

    def embed(self, crop: np.ndarray) -> list[Tensor]:
        key = crop.astype(float).tobytes()
        if key not in self.embeddings:
            self.embeddings[key] = self.sam.embed(cut(self.photo, crop))
        return self.embeddings[key]

    def look(
        self, crop: np.ndarray, points: np.ndarray, labels: np.ndarray, box: np.ndarray | None
    ) -> np.ndarray | None:
        """The mask that SAM draws in a crop, or None if it runs on beyond the crop."""
        seen = is_inside(points, crop)
        logits, quality = self.sam.propose(
            self.embed(crop),
            box=None if box is None else within(box, crop),
            points=within(points[seen], crop),
            labels=labels[seen],
            several=box is None and bool(seen.sum() == 1),  # one click may mean a part or all
        )
        mask = Region(logits[quality.argmax()], crop).mask(self.photo.shape)
        mask = without_specks(mask, points[labels == 1])
        at_the_edge = np.isclose(box_of(mask), crop) & (crop != WHOLE)
        return None if at_the_edge.any() else mask


def without_specks(mask: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A piece that was clicked on is no speck."""
    size = np.array(mask.shape[::-1])
    x, y = (points * size).astype(int).clip(0, size - 1).T
    tidied = tidy(mask)
    if (mask[y, x] & ~tidied[y, x]).any():
        numbers = pieces(mask)
        tidied |= mask & np.isin(numbers, numbers[y, x])
    return tidied


def is_inside(points: np.ndarray, crop: np.ndarray) -> np.ndarray:
    return ((crop[0] <= points) & (points <= crop[1])).all(axis=1)


def area(crop: np.ndarray) -> float:
    return float(np.prod(crop[1] - crop[0]))


@torch.no_grad()
def mask_from_clicks(
    sam: Sam,
    photo: np.ndarray,
    points: np.ndarray | None,
    labels: np.ndarray | None = None,
    box: np.ndarray | None = None,
) -> np.ndarray:
    """(H, W) bool, which is empty if SAM 2 finds nothing.

    points: (n, 2) pixels. labels: (n,), 1 on the object, the default, and 0 off it. box: (2, 2).
    """
    if points is None or not len(points):
        assert box is not None
        return mask_from_box(sam, photo, box)
    if labels is None:
        labels = np.ones(len(points), int)
    return Segmenter(sam, photo).mask(np.asarray(points), np.asarray(labels), box)


def require_display(instead: str) -> None:
    """instead: what to do without a window, such as "give --mask, --box or --point"."""
    try:
        from matplotlib import pyplot  # commands that open no window need not wait for it

        figure = pyplot.figure()
        can_open = figure.canvas.required_interactive_framework is not None
        pyplot.close(figure)
    except Exception:  # each toolkit has errors of its own
        can_open = False
    if not can_open:
        raise UserError(
            f"no window can open to click in (it needs a display, and Tk or Qt); {instead}"
        )


def click_marks(
    views: dict[str, Frames], sam: Sam, runtime: Runtime, single: bool = False
) -> dict[tuple[str, int], np.ndarray]:
    """Open the window. Returns (view, frame) -> (H, W) uint8 ids, for the frames that were marked.

    single: there is one object, in one frame.
    """
    from inference.click_window import Window

    @lru_cache(maxsize=KEPT)
    def segmenter(view: str, frame: int) -> Segmenter:
        return Segmenter(sam, views[view][frame])

    def segment(
        view: str, frame: int, points: np.ndarray, labels: np.ndarray, zoom: np.ndarray
    ) -> np.ndarray:
        with torch.no_grad(), runtime.autocast():
            return segmenter(view, frame).mask(points, labels, zoom=zoom)

    marks = Window(views, segment, single).run()
    if not marks:
        raise UserError("nothing was marked; run it again, and click on an object")
    return marks
