"""HANDAL-X, from its lists handal_train_visual.json and handal_test_visual.json."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import Unreadable, UserError
from common.files import read_json
from formats import rle
from formats.annotations import fault, mask_size, text, whole
from formats.images import read_benchmark_photo
from formats.record import Scene, Split, Track

IMAGE_KEYS = {"source": "first_frame_image", "target": "image"}
MASK_KEYS = {"source": "first_frame_anns", "target": "anns"}
ONLY_FRAME = np.zeros(1, int)


def read_handal(root: Path, split: str) -> Split:
    """Each pair is a scene of two photos, named after its target."""
    path = root / f"handal_{split}_visual.json"
    result = Split(split, "handal", [], knows_absence=False)
    try:
        for number, entry in enumerate(read_json(path)):
            scene = pair_scene(root, number, entry)
            if not scene.tracks:
                continue  # the lists are empty where the target's mask is
            photos = [text(entry[key], key) for key in IMAGE_KEYS.values()]
            missing = [photo for photo in photos if not (root / photo).exists()]
            if missing:
                result.skipped[scene.name] = f"missing: {missing[0]}"
            result.add(scene)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is not a HANDAL-X list ({fault(error)}); get it again") from None
    return result


def pair_scene(root: Path, number: int, entry: dict[str, Any]) -> Scene:
    count = min(len(entry[key]) for key in MASK_KEYS.values())
    tracks = {}
    for i in range(count):  # the two photos' objects are matched by position
        tracks[str(i)] = {role: photo_track(entry[key][i]) for role, key in MASK_KEYS.items()}
    name = f"{entry['image']}#{number}"
    return Scene(
        name=name,
        views={role: partial(read_view, root, entry[key]) for role, key in IMAGE_KEYS.items()},
        tracks=tracks,
        layout="handal",
        scenario=text(entry.get("video_name") or "", "video_name"),
        cut_from=name.partition("/rgb/")[0],  # a recording's photos are in its rgb/ folder
    )


def photo_track(annotation: dict[str, Any]) -> Track:
    size = mask_size(annotation["segmentation"]["size"])
    counts = annotation["segmentation"]["counts"]
    if isinstance(counts, list):  # COCO's uncompressed form
        counts = [whole(run, "a run length") for run in counts]
    else:
        counts = text(counts, "a mask's counts")
    mask = {"size": list(size), "counts": counts}
    return Track(ONLY_FRAME, ONLY_FRAME, partial(read_mask, mask), size)


def read_view(root: Path, name: str, frame: int) -> np.ndarray:
    return read_benchmark_photo(root / name)


def read_mask(mask: rle.RLE, frame: int) -> np.ndarray:
    try:
        return rle.decode(mask)
    except ValueError as error:
        raise Unreadable(f"a HANDAL-X mask is damaged: {error}") from None
