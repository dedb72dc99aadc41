"""XTrack's input in pixels: two views side by side, the query, and the local crop (Sec. 4.3, 4.4).

The query's view is on the left, as in the appendix, so the canvas flips with the direction.
Training and inference both lay their frames out here. Pictures are (H, W, C) uint8.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from config import XTrackConfig
from formats.images import bounding_box

MARGIN = 1.2  # the crop's side, in lengths of the query's box
BLANK = 128  # the grey of a crop where it shows nothing


class Prompt(NamedTuple):
    """What says which object is meant. In a batch, each has a first axis more."""

    mask: Tensor  # (1, 1, H, W) uint8, on the whole canvas; the target's side is empty
    crop: Tensor  # (3, 1, S, S) uint8
    box: Tensor  # (4,), the crop's x0, y0, x1, y1 on the canvas; all 0 if there is no crop

    @classmethod
    def of(cls, batch: dict[str, Tensor], prefix: str = "") -> "Prompt":
        return cls(*(batch[prefix + key] for key in cls._fields))


def view_widths(
    shapes: Sequence[Sequence[int]], height: int, token: int, one_of_each: bool = False
) -> tuple[int, int]:
    """Each view becomes a square or 16:9, as the paper's 448x448 and 448x800 are.

    one_of_each: the narrower is the square, so that all the canvases of a batch are alike.
    """
    wide = round(height * 16 / 9 / token) * token
    query, target = (shape[1] / shape[0] for shape in shapes)
    if one_of_each:
        return (height, wide) if query <= target else (wide, height)
    return (wide if query > 1.3 else height), (wide if target > 1.3 else height)


def resize(array: np.ndarray, width: int, height: int, box: Sequence[float] = ()) -> np.ndarray:
    """A photo, or a bool mask, which becomes soft. Returns (height, width, C) uint8."""
    image = Image.fromarray(array).convert("L" if array.ndim == 2 else "RGB")
    shrinks = (box[2] - box[0] if box else image.width) > width
    method = Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR
    x0, y0, x1, y1 = box or (0, 0, *image.size)
    return np.atleast_3d(np.array(image.resize((width, height), method, (x0, y0, x1, y1))))


def as_video(frames: Sequence[np.ndarray]) -> Tensor:
    """(C, T, H, W)."""
    return torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)


def view_video(
    read: Callable[[int], np.ndarray], frames: list[int], first: np.ndarray, width: int, height: int
) -> Tensor:
    """One half of the canvas, (3, T, height, width). first: frames[0], which is already read."""
    later = sorted(set(frames) - {frames[0]})  # a video plays only forwards
    small = {i: resize(read(i), width, height) for i in later}
    small[frames[0]] = resize(first, width, height)
    return as_video([small[i] for i in frames])


def coarse_prompt(mask: np.ndarray, cells: int = 6) -> np.ndarray:
    """Shrunk until the object is a few cells across, and enlarged again."""
    x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 1, 1)
    cell = max(1, max(x1 - x0, y1 - y0) // cells)
    small = resize(mask, max(1, mask.shape[1] // cell), max(1, mask.shape[0] // cell))[..., 0]
    soft = resize(small, mask.shape[1], mask.shape[0])[..., 0]
    return soft > soft.max() // 2


def box_prompt(mask: np.ndarray) -> np.ndarray:
    x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 0, 0)
    box = np.zeros_like(mask)
    box[y0:y1, x0:x1] = True
    return box


def make_prompt(
    photo: np.ndarray,
    query: np.ndarray,
    widths: tuple[int, int],
    cfg: XTrackConfig,
    with_crop: bool = True,
) -> Prompt:
    """photo: the query's frame, at its full size. query: (H, W) bool, on that frame."""
    mask = np.pad(resize(query, widths[0], cfg.size), [(0, 0), (0, widths[1]), (0, 0)])
    crop, box = np.full((cfg.crop, cfg.crop, 3), BLANK, np.uint8), np.zeros((2, 2))
    if with_crop and cfg.crop and 0 < np.count_nonzero(query) <= cfg.small_below * query.size:
        # The paper takes "the union bounding box". Only this frame's mask exists at inference.
        tight = np.reshape(bounding_box(query) or (), (2, 2)) / query.shape[::-1]
        box = (tight.mean(0) + MARGIN * (tight - tight.mean(0))).clip(0, 1)
        crop, inside = (
            resize(array, cfg.crop, cfg.crop, (box * array.shape[1::-1]).ravel().tolist())
            for array in (photo, query)
        )
        if cfg.cut_out:
            crop = np.where(inside > 127, crop, BLANK).astype(np.uint8)
    on_canvas = torch.tensor(box * (widths[0], cfg.size)).float().flatten()
    return Prompt(as_video([mask]), as_video([crop]), on_canvas)
