from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from formats import rle
from formats.coco import CocoImage, write_coco


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools' own
@pytest.mark.parametrize("kind", ["segm", "bbox"])
def test_pycocotools_loads_it_and_scores_it_against_itself(kind):
    ids = np.zeros((20, 30), np.uint8)
    ids[2:6, 3:12] = 1
    ids[10:, 20:] = 7
    found = {i: (rle.encode(ids == i), np.float32(0.5)) for i in (1, 2, 7)}
    images = [CocoImage(f"top/{i}.jpg", "top", i, ids.shape, found) for i in np.arange(2)]
    images.append(CocoImage("side.jpg", "side", 0, (8, 9), {}))
    write_coco(Path("coco.json"), {1: "tür", 2: "lid", 7: "7"}, iter(images))

    truth = COCO("coco.json")
    first = truth.anns[1]
    assert (len(truth.imgs), len(truth.anns), truth.cats[1]["name"]) == (3, 4, "tür")
    assert (first["bbox"], first["area"], first["score"]) == ([3, 2, 9, 4], 36, 0.5)
    assert np.array_equal(truth.annToMask(first), ids == 1)
    for answers in (COCO("coco.json"), truth.loadRes(COCO("coco.json").dataset["annotations"])):
        scoring = COCOeval(truth, answers, kind)
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
        assert scoring.stats[0] == pytest.approx(1)
