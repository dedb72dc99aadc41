import json
import math

import numpy as np
import pytest
from conftest import VECTORS

from common.masks import overlap
from formats import rle
from scoring import metrics

CASES = json.loads((VECTORS / "metrics_pairs.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_official_evaluators_figures(case):
    truth, prediction = rle.decode(case["gt"]), rle.decode(case["pred"])
    ours = {
        "iou": metrics.iou(*overlap(truth, prediction)),
        "le": metrics.location_error(truth, prediction, metrics.BENCHMARK_DIAGONAL),
        "ca": metrics.contour_accuracy(truth, prediction),
    }
    assert ours == pytest.approx({key: case[key] for key in ours}, abs=1e-9)
    assert ours["ca"] == pytest.approx(case["davis_f"], abs=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_contour_accuracy_equals_its_definition(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(3, 400, 2)
    masks = rng.random((2, *shape)) < 150 / shape.prod()
    masks[:, 0, -1], masks[:, 1, 0], masks[:, 1, 1] = True, True, False  # neighbours only in memory

    def edge(mask):
        wide = np.pad(mask, [(0, 1), (0, 1)], "edge")
        return np.argwhere(
            (mask != wide[:-1, 1:]) | (mask != wide[1:, :-1]) | (mask != wide[1:, 1:])
        )

    near = ((edge(masks[0])[:, None] - edge(masks[1])) ** 2).sum(2) <= math.ceil(
        0.008 * math.hypot(*shape)
    ) ** 2
    precision, recall = near.any(0).mean(), near.any(1).mean()
    assert metrics.contour_accuracy(*masks) == pytest.approx(2 / (1 / precision + 1 / recall))


def test_visibility_accuracy_is_balanced_and_strict():
    assert metrics.visibility_accuracy([True] * 9 + [False], [0.9] * 10) == 0.5
    assert metrics.visibility_accuracy([True, True, False], [0.5, 0.6, 0.5]) == 0.75
    assert metrics.visibility_accuracy([True, True], [0.9, 0.1]) == 0.5


def test_calibration_compares_each_bins_chance_with_its_share():
    visible = [False, True, True, True, False]
    result = metrics.calibration(visible, [0.0, 0.1, 0.6, 0.8, 1.0])  # 0.6 and 0.8 are edges
    bins = result["bins"]
    assert [row["count"] for row in bins] == [2, 0, 0, 1, 2]
    assert [row["mean_confidence"] for row in bins] == pytest.approx([0.05, None, None, 0.6, 0.9])
    assert [row["visible_share"] for row in bins] == [0.5, None, None, 1, 0.5]
    assert bins[3]["range"] == [0.6, 0.8]
    assert result["expected_calibration_error"] == pytest.approx((2 * 0.45 + 0.4 + 2 * 0.4) / 5)


def test_no_queries_have_no_calibration_error():
    assert metrics.calibration([], [])["expected_calibration_error"] is None
