"""NumPy's pictures and masks, as the networks take them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.gpu import upload


def image_tensor(picture: np.ndarray, device: torch.device) -> Tensor:
    """(H, W, 3) uint8 -> (1, 3, H, W) in [0, 1]."""
    return upload(torch.from_numpy(picture), device).permute(2, 0, 1)[None] / 255


def mask_tensor(mask: np.ndarray) -> Tensor:
    """(H, W) bool -> (1, 1, H, W), 0 or 1."""
    return torch.from_numpy(np.ascontiguousarray(mask))[None, None].float()


def coverage(mask: np.ndarray, size: int | Sequence[int]) -> Tensor:
    """(1, 1, h, w): the share of each cell that the mask covers, so that no thin part is lost."""
    return F.interpolate(mask_tensor(mask), size, mode="area")


def channels_first(image: Image.Image) -> Tensor:
    """(C, H, W) uint8."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def as_video(frames: Sequence[np.ndarray]) -> Tensor:
    """T frames (H, W, C) -> (C, T, H, W)."""
    return torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)


def resize(array: np.ndarray, width: int, height: int, box: np.ndarray | None = None) -> np.ndarray:
    """A photo, or a bool mask, which becomes soft. Returns (height, width, C) uint8.

    box: the part to take, as masks.box_of gives it.
    """
    image = Image.fromarray(array).convert("L" if array.ndim == 2 else "RGB")
    x0, y0, x1, y1 = (0, 0, *image.size) if box is None else (box * image.size).ravel().tolist()
    shrinks = x1 - x0 > width
    method = Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR
    return np.atleast_3d(np.array(image.resize((width, height), method, (x0, y0, x1, y1))))


def resized_frames(
    read: Callable[[int], np.ndarray], frames: list[int], first: np.ndarray, width: int, height: int
) -> list[np.ndarray]:
    """Some frames of a video, in any order. first: frames[0], which is already read."""
    later = sorted(set(frames) - {frames[0]})  # a video plays only forwards
    small = {i: resize(read(i), width, height) for i in later}
    small[frames[0]] = resize(first, width, height)
    return [small[i] for i in frames]
