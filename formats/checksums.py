"""Whether a scene's pictures and masks are still those that some work was done on.

The checksums are of what the scene gives, so they hold for any layout, wherever its files move.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from common.errors import UserError
from formats import rle
from formats.record import Scene, Track

Read = tuple[str, str, int]  # camera, object and frame of a mask; for a picture, no object
PICTURE = ""


def digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def checksum(array: np.ndarray) -> int:
    content = rle.encode(array)["counts"].encode() if array.dtype == bool else array.tobytes()
    return zlib.crc32(content, zlib.crc32(repr(array.shape).encode()))


def checksum_at(read: Callable[[int], np.ndarray], frame: int) -> int | None:
    """None if it cannot be read. The work that needs the frame will say why."""
    try:
        return checksum(read(frame))
    except (UserError, IndexError):
        return None


def outline(scene: Scene) -> str:
    """All that needs no decoding: its cameras, its objects, and the frames that are labelled."""
    tracks = [
        [name, camera, track.known.tolist(), track.visible.tolist()]
        for name, camera, track in scene.each_track()
    ]
    return digest([list(scene.views), tracks])


@contextmanager
def watching(scene: Scene) -> Iterator[dict[Read, int]]:
    """Within the block, every picture and mask that the scene gives has its checksum noted."""
    noted: dict[Read, int] = {}

    def note(read: Callable[[int], np.ndarray], camera: str, name: str, frame: int) -> np.ndarray:
        array = read(frame)
        noted[camera, name, int(frame)] = checksum(array)
        return array

    views = dict(scene.views)
    tracks = list(scene.each_track())
    for camera, view in views.items():
        scene.views[camera] = partial(note, view, camera, PICTURE)
    for name, camera, track in tracks:
        scene.tracks[name][camera] = replace(track, mask=partial(note, track.mask, camera, name))
    try:
        yield noted
    finally:
        scene.views.update(views)
        for name, camera, track in tracks:
            scene.tracks[name][camera] = track


def still_gives(scene: Scene, noted: dict[Read, int]) -> bool:
    """noted: by `watching` a scene of the same outline."""
    for camera, name, frame in sorted(noted):
        read = scene.views[camera] if name == PICTURE else scene.tracks[name][camera].mask
        if checksum_at(read, frame) != noted[camera, name, frame]:
            return False
    return True


def label_checksums(track: Track, frames: list[int]) -> list[int | None]:
    """None for a frame that does not show the object."""
    return [checksum_at(track.mask, frame) if track.shows(frame) else None for frame in frames]


def footage_digests(scene: Scene) -> dict[tuple[str, str], str]:
    """By object and camera: of the pictures from the track's first label to its last.

    A benchmark's videos are too large to decode for this, so their labelled frames stand for them.
    """

    @cache
    def picture(camera: str, frame: int) -> int | None:
        return checksum_at(scene.views[camera], frame)

    digests = {}
    for name, camera, track in scene.each_track():
        frames = track.labelled.tolist()
        if frames and not scene.is_benchmark:
            frames = list(range(track.first, track.last + 1))
        digests[name, camera] = digest([picture(camera, frame) for frame in frames])
    return digests
