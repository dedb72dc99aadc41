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


def with_tracks(scene: Scene, change: Callable[[str, Track], Track]) -> Scene:
    """A copy of the scene in which every track is change(its camera, the track)."""
    tracks: dict[str, dict[str, Track]] = {name: {} for name in scene.tracks}
    for name, camera, track in scene.each_track():
        tracks[name][camera] = change(camera, track)
    return replace(scene, tracks=tracks)


def only_where_visible(camera: str, track: Track) -> Track:
    return replace(track, known=track.visible)


def asked_elsewhere(scene: Scene, source: str, strangers: Iterator[Scene]) -> Scene:
    """One camera's queries, with the other cameras' pictures replaced by those of other scenes."""
    views = {source: scene.views[source]}
    for index, camera in enumerate(scene.views):
        if camera != source:
            their_views = list(next(strangers).views.values())
            views[camera] = partial(first_frame, their_views[index % len(their_views)])

    def absent_from_targets(camera: str, track: Track) -> Track:
        no_frames = np.zeros(0, int)
        if camera == source:  # so that it is asked from, and never searched
            return replace(track, known=no_frames)
        return replace(track, visible=no_frames, known=track.visible)

    tracks = with_tracks(scene, absent_from_targets).tracks
    return Scene(f"{scene.name}, from {source} elsewhere", views, tracks, cut_from=scene.recording)


def with_strangers(split: Split) -> Split:
    """For measuring "not visible": the absent queries are the visible ones, asked elsewhere."""
    if split.is_benchmark or len(split.scenes) < 2:
        raise UserError("--elsewhere needs two or more scenes in the folder layout; leave it out")
    scenes = []
    for i, scene in enumerate(split.scenes):
        strangers = cycle(split.scenes[i + 1 :] + split.scenes[:i])
        scenes.append(with_tracks(scene, only_where_visible))
        scenes += [asked_elsewhere(scene, source, strangers) for source in scene.views]
    return replace(split, name=f"{split.name}, also asked elsewhere", scenes=scenes)
