"""A scene's result: every object's masks in every view, and the moments that need a look."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from formats import rle
from formats.footage import Footage, Masklet
from formats.marks import Mark
from formats.objects import Names

MOMENTS = 5  # at most, for each scene
DOUBTFUL = 0.3  # the doubt from which a moment is listed
RETURN_DOUBT = 0.35  # at least, where an object comes back: a look-alike may have taken its place
NEVER_DOUBT = 0.5  # at least, where a view never shows an object


class Moment(NamedTuple):
    view: str
    frame: int
    object: int
    doubt: float  # from 0 to 1
    why: str


@dataclass
class Tracks:
    """Objects go by their ids, views by their names, and frames by their places from 0."""

    names: Names  # id -> name
    masklets: dict[str, dict[int, Masklet]]  # by view and object
    marks: list[Mark] = field(default_factory=list)  # the user's

    @cached_property
    def marked(self) -> set[tuple[str, int, int]]:
        """The view, frame and object of each mark."""
        return {(mark.view, mark.frame, mark.object) for mark in self.marks}

    def footage(self, view: str) -> Footage:
        return next(iter(self.masklets[view].values())).footage

    def frames(self, view: str) -> range:
        return range(len(self.footage(view).times))

    def ids(self, view: str, frame: int) -> np.ndarray:
        """(H, W) uint8: each pixel's object, or 0. Marks lie on top, then smaller objects."""
        shown = {name: m for name, m in self.masklets[view].items() if m.shows(frame)}
        marked = {name for name in shown if (view, frame, name) in self.marked}
        ids = np.zeros(self.footage(view).shape, np.uint8, order="F")  # as RLE decodes
        for name in sorted(shown, key=lambda n: (n in marked, -rle.area(shown[n].found[frame]))):
            ids[shown[name][frame]] = name
        return ids

    def confidence(self, view: str, object_id: int) -> list[float | None]:
        """For each frame, the chance that the object is there, and that any mask is right."""
        return [self.masklets[view][object_id].confidence.get(i) for i in self.frames(view)]

    def review(self) -> list[Moment]:
        """The few moments that most need a look, the most doubtful first."""
        moments = []
        for view, masklets in self.masklets.items():
            for object_id, masklet in masklets.items():
                own = [Moment(view, i, object_id, doubt, why) for i, doubt, why in doubts(masklet)]
                own = [moment for moment in own if moment[:3] not in self.marked]
                moments += sorted(own, key=lambda moment: -moment.doubt)[:2]
        moments = [moment for moment in moments if moment.doubt >= DOUBTFUL]
        return sorted(moments, key=lambda moment: -moment.doubt)[:MOMENTS]


def doubts(masklet: Masklet) -> Iterator[tuple[int, float, str]]:
    """The most doubtful frame of each stretch in which the object is visible, or is not."""
    stretches = [(shows, list(frames)) for shows, frames in groupby(masklet.frames, masklet.shows)]
    confidence = masklet.confidence
    for i, (shows, frames) in enumerate(stretches):
        if shows:
            # The last sliver of an object that leaves is always unsure, and matters little.
            largest = max(rle.area(masklet.found[frame]) for frame in frames)
            large = [f for f in frames if rle.area(masklet.found[f]) > largest / 4]
            frame = min(large, key=lambda f: confidence[f])
            doubt = round(1 - confidence[frame], 3)
            if i > 1 and doubt < RETURN_DOUBT:
                yield large[0], RETURN_DOUBT, "it comes back"
            else:
                yield frame, doubt, "the mask may be wrong"
        else:
            frame = max(frames, key=lambda f: confidence[f])
            if len(stretches) == 1:
                yield frame, max(confidence[frame], NEVER_DOUBT), "it is never found"
            else:
                yield frame, confidence[frame], "it may be there"
