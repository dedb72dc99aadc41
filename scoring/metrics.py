"""The Ego-Exo4D correspondence metrics, exactly as the official evaluator computes them.

Masks are (H, W) bool. CA is also DAVIS's boundary measure F. `calibration` is our own addition.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.masks import bounding_box

BENCHMARK_DIAGONAL = math.hypot(480, 480)  # the evaluator's divisor, for 480x270 masks too


def iou(intersection: int, union: int) -> float:
    return intersection / (union + 1e-7) if union else 1.0


def retention(sequences: list[list[float]], p: float) -> float | None:
    """R@p (XTrack Eq. 12): of the sequences that start with J >= p, the share that stay there."""
    kept = [min(j) >= p for j in sequences if j[0] >= p]
    return sum(kept) / len(kept) if kept else None


def centre(mask: np.ndarray) -> tuple[int, int]:
    """(x, y) of the middle of the bounding box, not of the mass."""
    box = bounding_box(mask)
    if not box:
        return mask.shape[0] // 2, mask.shape[1] // 2  # the evaluator swaps the axes here
    x0, y0, x1, y1 = box
    return (x0 + x1 - 1) // 2, (y0 + y1 - 1) // 2


def location_error(truth: np.ndarray, prediction: np.ndarray, diagonal: float) -> float:
    return math.dist(centre(truth), centre(prediction)) / diagonal


def boundary(mask: np.ndarray, stride: int) -> np.ndarray:
    """Sorted y * stride + x of the pixels unlike their right, lower or lower-right neighbour."""
    x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 0, 0)
    x0 = max(x0 - 1, 0)
    y0 = max(y0 - 1, 0)
    part = np.ascontiguousarray(mask[y0 : y1 + 1, x0 : x1 + 1])
    edge = np.zeros_like(part)
    edge[:, :-1] = part[:, :-1] != part[:, 1:]
    edge[:-1] |= part[:-1] != part[1:]
    edge[:-1, :-1] |= part[:-1, :-1] != part[1:, 1:]
    y, x = np.divmod(np.flatnonzero(edge), part.shape[1])
    return (y + y0) * stride + x + x0


def share_near(points: np.ndarray, others: np.ndarray, radius: int, stride: int) -> float:
    """The share of `points` with one of `others` within `radius`; one search a row of the disc."""
    others = np.append(others, np.iinfo(np.int64).max)  # so that every search finds something
    far = points
    for dy in sorted(range(-radius, radius + 1), key=abs):
        reach = math.isqrt(radius**2 - dy**2)
        start = far + (dy * stride - reach)
        first_from_start = others[others.searchsorted(start)]
        far = far[first_from_start > start + 2 * reach]
    return 1 - len(far) / len(points)


def contour_accuracy(truth: np.ndarray, prediction: np.ndarray) -> float:
    """The paper says that the centroids are aligned first. The evaluator does not align them."""
    radius = math.ceil(0.008 * math.hypot(*truth.shape))
    stride = truth.shape[1] + radius  # so that a disc never reaches round into the next row
    true = boundary(truth, stride)
    predicted = boundary(prediction, stride)
    if not len(true) or not len(predicted):
        return float(len(true) == len(predicted))
    precision = share_near(predicted, true, radius, stride)
    recall = share_near(true, predicted, radius, stride)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def visibility_accuracy(visible: Sequence[bool], confidence: Sequence[float]) -> float:
    """Balanced: the mean recall of the classes that occur. A constant answer scores 0.5."""
    truth = np.array(visible, bool)
    right = (np.array(confidence) > 0.5) == truth
    recalls = [right[truth == label].mean() for label in np.unique(truth)]
    return float(np.mean(recalls))


def calibration(
    visible: Sequence[bool], confidence: Sequence[float], bins: int = 5
) -> dict[str, Any]:
    """Of the objects given a chance of about c, was a share of about c really there?

    The bins are equally wide. Each holds its lower edge, and the last one holds 1 too. The expected
    calibration error is the gap between chance and share, averaged over bins by their counts.
    """
    truth = np.array(visible, bool)
    chance = np.array(confidence, float)
    edges = [i / bins for i in range(bins + 1)]
    bin_index = np.digitize(chance, edges[1:-1])
    rows = []
    weighted_gaps = 0.0
    for i in range(bins):
        inside = bin_index == i
        count = int(inside.sum())
        mean_confidence = None
        visible_share = None
        if count:
            mean_confidence = float(chance[inside].mean())
            visible_share = float(truth[inside].mean())
            weighted_gaps += count * abs(mean_confidence - visible_share)
        rows.append(
            {
                "range": [edges[i], edges[i + 1]],
                "count": count,
                "mean_confidence": mean_confidence,
                "visible_share": visible_share,
            }
        )
    error = weighted_gaps / len(truth) if len(truth) else None
    return {"bins": rows, "expected_calibration_error": error}
