"""The geometry of masks and pictures, in NumPy. A mask is (H, W) bool."""

import math

import numpy as np


def overlap(a: np.ndarray, b: np.ndarray) -> tuple[int, int]:
    """Pixels in the intersection and in the union."""
    return int(np.count_nonzero(a & b)), int(np.count_nonzero(a | b))


def jaccard(a: np.ndarray, b: np.ndarray) -> float:
    """DAVIS's J: the IoU, and 1 for two empty masks."""
    intersection, union = overlap(a, b)
    return intersection / union if union else 1.0


def bounding_box(mask: np.ndarray) -> tuple[int, int, int, int] | None:
    """x0, y0, x1, y1 with the ends exclusive; None for an empty mask."""
    rows = np.flatnonzero(mask.any(axis=1))
    if not len(rows):
        return None
    columns = np.flatnonzero(mask[rows[0] : rows[-1] + 1].any(axis=0))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def box_of(mask: np.ndarray) -> np.ndarray:
    """[[x0, y0], [x1, y1]] as shares of the width and height; the whole picture if it is empty."""
    height, width = mask.shape
    corners = bounding_box(mask) or (0, 0, width, height)
    return np.reshape(corners, (2, 2)) / (width, height)


def round_up(pixels: int, step: int) -> int:
    return math.ceil(pixels / step) * step


def nearest(array: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize as the benchmark does: output i reads input floor(i * n_in / n_out). Not Pillow's."""
    rows = np.arange(height) * array.shape[0] // height
    columns = np.arange(width) * array.shape[1] // width
    if array.flags.f_contiguous and array.ndim == 2:  # as RLE decodes; far faster along memory
        return array.T.take(columns, axis=0).take(rows, axis=1).T
    return array.take(rows, axis=0).take(columns, axis=1)


def refit(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """A query at another size. If sampling misses it, it takes the pixels that it touches."""
    fitted = nearest(mask, height, width)
    if not fitted.any():
        rows, columns = np.nonzero(mask)
        fitted[rows * height // mask.shape[0], columns * width // mask.shape[1]] = True
    return fitted


def letterbox(array: np.ndarray, size: int) -> np.ndarray:
    """CCMP's test-time input: padded with black to a square, then resized by nearest."""
    height, width = array.shape[:2]
    side = max(height, width)
    in_square = np.arange(size) * side // size  # the padded square itself is never built
    rows = in_square - (side - height) // 2
    columns = in_square - (side - width) // 2
    out = array[np.ix_(rows.clip(0, height - 1), columns.clip(0, width - 1))]
    out[(rows < 0) | (rows >= height)] = 0
    out[:, (columns < 0) | (columns >= width)] = 0
    return out


def unletterbox(square: np.ndarray, height: int, width: int) -> np.ndarray:
    side = max(height, width)
    top = (side - height) // 2
    left = (side - width) // 2
    return nearest(square, side, side)[top : top + height, left : left + width]
