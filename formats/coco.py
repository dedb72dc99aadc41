"""COCO's JSON for instance masks, with one category for each object."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pycocotools import mask as coco

from common.files import atomic
from formats import rle


class CocoImage(NamedTuple):
    file_name: str
    view: str
    frame: int
    shape: tuple[int, int]  # height, width
    found: dict[int, tuple[rle.RLE, float]]  # id -> its mask, and the confidence in it


def write_coco(path: Path, names: dict[int, str], images: Iterable[CocoImage]) -> None:
    """Images and annotations count from 1, since COCOeval takes an id of 0 for no match."""
    listed = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        height, width = image.shape
        listed.append(
            {
                "id": image_id,
                "file_name": image.file_name,
                "height": int(height),
                "width": int(width),
                "view": image.view,
                "frame": int(image.frame),
            }
        )
        for object_id, (mask, confidence) in sorted(image.found.items()):
            area = int(coco.area(mask))
            if area:
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": int(object_id),
                        "segmentation": mask,
                        "bbox": coco.toBbox(mask).tolist(),
                        "area": area,
                        "score": float(confidence),
                        "iscrowd": 0,
                    }
                )
    content = {
        "info": {"description": "masks predicted by crossview"},  # pycocotools' loadRes needs it
        "licenses": [],
        "categories": [{"id": int(i), "name": name} for i, name in sorted(names.items())],
        "images": listed,
        "annotations": annotations,
    }
    with atomic(path) as partial:  # in ASCII, since pycocotools reads in the system's encoding
        partial.write_text(json.dumps(content))
