"""Absent queries for a dataset that has none: ask each visible one of another scene too."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np

from common.errors import UserError
from formats.record import Scene, Split, Track


def first_frame(read: Callable[[int], np.ndarray], frame: int) -> np.ndarray:
    return read(0)


def asked_elsewhere(scene: Scene, source: str, strangers: Iterator[Scene]) -> Scene:
    """One camera's queries, with the other cameras' pictures replaced by those of other scenes."""
    views = {source: scene.views[source]}
    for place, camera in enumerate(scene.views):
        if camera != source:
            theirs = list(next(strangers).views.values())
            views[camera] = partial(first_frame, theirs[place % len(theirs)])

    def changed(camera: str, track: Track) -> Track:
        never = np.zeros(0, int)
        if camera == source:
            return replace(track, known=never)
        return replace(track, visible=never, known=track.visible)

    tracks = {n: {c: changed(c, t) for c, t in own.items()} for n, own in scene.tracks.items()}
    return Scene(f"{scene.name}, from {source} elsewhere", views, tracks)


def with_strangers(split: Split) -> Split:
    """For measuring "not visible": the absent queries are the visible ones, asked elsewhere."""
    if split.is_benchmark or len(split.scenes) < 2:
        raise UserError("--elsewhere needs two or more scenes in the folder layout; leave it out")
    scenes = []
    for i, scene in enumerate(split.scenes):
        shown = {
            name: {camera: replace(track, known=track.visible) for camera, track in own.items()}
            for name, own in scene.tracks.items()
        }
        strangers = cycle(split.scenes[i + 1 :] + split.scenes[:i])
        scenes.append(replace(scene, tracks=shown))
        scenes += [asked_elsewhere(scene, source, strangers) for source in scene.views]
    return replace(split, name=f"{split.name}, also asked elsewhere", scenes=scenes)
