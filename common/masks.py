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


def pieces(mask: np.ndarray) -> np.ndarray:
    """(H, W) int: 0 outside the mask, and its own number for each 8-connected piece.

    It joins runs of pixels, not pixels, so a 12-megapixel mask takes milliseconds.
    """
    padded = np.pad(mask, [(0, 0), (1, 1)])  # so that no run goes on into the next row
    stride = padded.shape[1]
    edges = 1 + np.flatnonzero(np.diff(padded.ravel()))
    starts = edges[::2]
    ends = edges[1::2]
    # Run i touches these runs of the row below.
    below = map(range, ends.searchsorted(starts + stride), starts.searchsorted(ends + stride + 1))
    parent = list(range(len(starts)))

    def root(run: int) -> int:
        while parent[run] != run:
            parent[run] = parent[parent[run]]
            run = parent[run]
        return run

    for run, others in enumerate(below):
        for other in others:
            parent[root(other)] = root(run)
    numbers = np.zeros(len(edges) + 1, np.int32)  # for the gaps and the runs in turn
    numbers[1::2] = [1 + root(run) for run in range(len(starts))]
    lengths = np.diff(edges, prepend=0, append=padded.size)
    return numbers.repeat(lengths).reshape(padded.shape)[:, 1:-1]


def tidy(mask: np.ndarray, speck: float = 0.02, pinhole: float = 0.005) -> np.ndarray:
    """Without the pieces and the holes that are under these shares of the largest piece."""
    box = bounding_box(mask)
    if not box:
        return mask
    x0, y0, x1, y1 = box
    numbers = pieces(mask[y0:y1, x0:x1])
    areas = np.bincount(numbers.ravel())
    areas[0] = 0
    kept = (areas > speck * areas.max())[numbers]

    holes = pieces(~np.pad(kept, 1))
    is_small = np.bincount(holes.ravel()) < pinhole * areas.max()
    is_small[holes[0, 0]] = False  # the outside
    result = np.zeros_like(mask)
    result[y0:y1, x0:x1] = kept | is_small[holes[1:-1, 1:-1]]
    return result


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
