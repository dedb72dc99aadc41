"""HANDAL-X, from its lists handal_train_visual.json and handal_test_visual.json."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import Unreadable, UserError
from common.files import read_json
from formats import rle
from formats.images import read_benchmark_photo
from formats.record import Scene, Split, Track

ROLES = {"source": ("first_frame_image", "first_frame_anns"), "target": ("image", "anns")}
ONLY_FRAME = np.zeros(1, int)


def read_handal(root: Path, split: str) -> Split:
    """Each pair is a scene of two photos, named after its target."""
    path = root / f"handal_{split}_visual.json"
    result = Split(split, "handal", [], knows_absence=False)
    try:
        for number, entry in enumerate(read_json(path)):
            if not (scene := pair_scene(root, number, entry)).tracks:
                continue  # the lists are empty where the target's mask is
            missing = [entry[key] for key, _ in ROLES.values() if not (root / entry[key]).exists()]
            if missing:
                result.skipped[scene.name] = f"missing: {missing[0]}"
            (result.unread if missing else result.scenes).append(scene)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is not a HANDAL-X list ({error!r})") from None
    return result


def pair_scene(root: Path, number: int, entry: dict[str, Any]) -> Scene:
    tracks = {
        str(i): {
            role: Track(ONLY_FRAME, ONLY_FRAME, partial(read_mask, mask), tuple(mask["size"]))
            for role, (_, key) in ROLES.items()
            for mask in [entry[key][i]["segmentation"]]
        }
        for i in range(min(len(entry[key]) for _, key in ROLES.values()))  # matched by position
    }
    views = {role: partial(read_view, root, entry[key]) for role, (key, _) in ROLES.items()}
    return Scene(f"{entry['image']}#{number}", dict(views), tracks, "handal", entry["video_name"])


def read_view(root: Path, name: str, frame: int) -> np.ndarray:
    return read_benchmark_photo(root / name)


def read_mask(mask: rle.RLE, frame: int) -> np.ndarray:
    try:
        return rle.decode(mask)
    except ValueError as error:
        raise Unreadable(f"a HANDAL-X mask is damaged: {error}") from None
