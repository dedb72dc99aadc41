import json

import numpy as np
import pytest
from conftest import VECTORS
from miniatures import lz_compress

from common.masks import bounding_box
from formats import rle

CASES = json.loads((VECTORS / "encoded_masks.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["origin"])
def test_encoded_masks(case):
    text, counts = case["encodedMask"], case["rle"]["counts"]
    assert rle.lz_decompress(text) == rle.lz_decompress(text.replace("+", " ")) == counts
    assert lz_compress(counts) == text  # so the miniatures hold what the dataset would
    mask = rle.decode(case["rle"])
    x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 0, 0)
    assert mask.sum() == case["area"] and [x0, y0, x1 - x0, y1 - y0] == case["bbox_xywh"]


@pytest.mark.parametrize("seed", range(30))
def test_any_mask_survives_both_layers_and_any_cut_is_noticed(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 90, 2)) < rng.choice([0, 0.002, 0.5, 0.998, 1])
    code = rle.encode(mask)
    text = lz_compress(code["counts"])
    assert np.array_equal(rle.decode(code | {"counts": rle.lz_decompress(text)}), mask)
    with pytest.raises(ValueError):
        rle.lz_decompress(text[: rng.integers(len(text) - 1)])
    with pytest.raises(ValueError):
        rle.decode(code | {"counts": code["counts"][: rng.integers(len(code["counts"]))]})
