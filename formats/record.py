"""The one record that every dataset reader gives. Nothing is decoded until it is asked for."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

Layout = Literal["folders", "egoexo", "handal"]
EGO_WORD = re.compile("(left|right)?(ego|aria|wrist)(centric|cam|camera|view)?")


class Query(NamedTuple):
    scene: str
    frame: int
    source: str
    target: str
    object: str


@dataclass(frozen=True)
class Track:
    """One object in one camera. A frame that is known but not visible shows it to be absent."""

    visible: np.ndarray  # sorted numbers of the frames that have a mask
    known: np.ndarray  # sorted numbers of the frames that were labelled
    mask: Callable[[int], np.ndarray]  # a visible frame -> (H, W) bool, at the labels' own size
    shape: tuple[int, int] | None = None  # that size, where it may differ from the pictures'

    @property
    def labelled(self) -> np.ndarray:
        """Also where a mask exists but, as Ego-Exo4D allows, the frame is not listed as known."""
        return np.union1d(self.known, self.visible)

    @property
    def first(self) -> int:
        return int(min([*self.visible[:1], *self.known[:1]], default=0))

    @property
    def last(self) -> int:
        return int(max([0, *self.visible[-1:], *self.known[-1:]]))

    def shows(self, frame: int) -> bool:
        return holds(self.visible, frame)

    def knows(self, frame: int) -> bool:
        return holds(self.known, frame)


def holds(frames: np.ndarray, frame: int) -> bool:
    i = frames.searchsorted(frame)
    return bool(i < len(frames) and frames[i] == frame)


@dataclass(frozen=True)
class Scene:
    """Cameras that watch the same objects. Frame i is the same instant in all of them."""

    name: str
    views: dict[str, Callable[[int], np.ndarray]]  # camera -> (frame -> (H, W, 3) uint8)
    tracks: dict[str, dict[str, Track]]  # object -> camera -> its masks there
    layout: Layout = "folders"
    scenario: str = ""
    cut_from: str = ""  # a recording that gave other scenes too, if there is one

    @property
    def recording(self) -> str:
        """Scenes of one recording stay on the same side of a split."""
        return self.cut_from or self.name

    @property
    def is_benchmark(self) -> bool:
        return self.layout != "folders"

    @property
    def shares_names(self) -> bool:
        """Whether an object's name means the same thing in the dataset's other scenes."""
        return self.layout == "egoexo"

    @property
    def has_one_camera(self) -> bool:
        """By design, unlike a benchmark's take that has lost the others."""
        return len(self.views) == 1 and not self.is_benchmark

    @property
    def has_submission(self) -> bool:
        """Whether the dataset has a challenge, whose rules then say what is asked and scored."""
        return self.layout == "egoexo"

    def task(self, source: str, target: str) -> str:
        """As CCMP's paper tells them apart: HANDAL-X, or a direction."""
        return "handal" if self.layout == "handal" else direction(source, target)

    def each_track(self) -> Iterator[tuple[str, str, Track]]:
        """With its object and its camera."""
        for name, tracks in self.tracks.items():
            for camera, track in tracks.items():
                yield name, camera, track

    def is_scored(self, source: str, target: str) -> bool:
        """Whether the dataset asks for objects to be found in this direction."""
        if self.layout == "egoexo":
            return is_ego(source) != is_ego(target)
        if self.layout == "handal":
            return source == "source" and target == "target"
        return source != target

    def camera_pairs(self, name: str) -> Iterator[tuple[str, str]]:
        """The (source, target) cameras between which this object is scored."""
        for source in self.tracks[name]:
            for target in self.tracks[name]:
                if self.is_scored(source, target):
                    yield source, target

    def queries(self) -> list[Query]:
        """Every frame in which a source camera shows an object, in the order of time."""
        asks_all = self.has_submission  # it must answer even where the target was not labelled
        queries = []
        for name, tracks in self.tracks.items():
            for source, target in self.camera_pairs(name):
                for frame in tracks[source].visible.tolist():
                    if asks_all or tracks[target].knows(frame):
                        queries.append(Query(self.name, frame, source, target, name))
        return sorted(queries)


@dataclass
class Split:
    """The scenes of one part of a dataset, and an account of what could not be read."""

    name: str
    layout: Layout
    scenes: list[Scene]
    skipped: dict[str, str] = field(default_factory=dict)  # scene -> why
    unread: list[Scene] = field(default_factory=list)  # skipped, but with labels that count
    knows_absence: bool = True  # whether the labels tell "not visible" from "unknown"
    every_frame: bool = True  # whether the frames between the labelled ones can be read

    @property
    def is_benchmark(self) -> bool:
        return self.layout != "folders"

    @property
    def has_submission(self) -> bool:
        """Whether the dataset has a challenge, with a file of answers."""
        return self.layout == "egoexo"

    @property
    def has_official_val(self) -> bool:
        """Whether the dataset has a validation split of its own."""
        return self.layout == "egoexo"

    def add(self, scene: Scene) -> None:
        """A scene that `skipped` names is kept for its labels alone."""
        if scene.name in self.skipped:
            self.unread.append(scene)
        else:
            self.scenes.append(scene)


def is_ego(camera: str) -> bool:
    """By the words of its name: aria01 and leftWrist are, and lego_top is not."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", camera)
    return any(EGO_WORD.fullmatch(word.lower()) for word in words)


def direction(source: str, target: str) -> str:
    """ego-exo, exo-ego, ego-ego or exo-exo."""
    return "-".join("ego" if is_ego(camera) else "exo" for camera in (source, target))
