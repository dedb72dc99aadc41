"""Masks through two videos from an image matcher and SAM 2: XTrack's two baselines (Sec. 6.2).

Each route fills two masklets, given the query's frame and mask in the source. joint.py has ours.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from common.files import fingerprint
from formats import rle
from formats.footage import Masklet, Sighting
from formats.marks import Mark
from formats.notebook import Notebook
from inference.follow import QUICK_SIZE, FollowConfig
from inference.footage import MatchedFootage, MatchedMasklet, Reference
from inference.joint import joint
from inference.match import Matcher
from pretrained.sam_video import VideoSam
from training.checkpoint import checkpoint_file


def track_both_ways(masklet: MatchedMasklet, frame: int, seen: Sighting) -> None:
    """SAM 2 from one mask to both ends of its video."""
    assert seen.mask
    masklet.put(frame, seen)
    for step in (1, -1):
        for i, found in masklet.footage.track(frame, seen.mask, masklet.beyond(frame, step)):
            masklet.put(i, found)


def match_frame(
    source: MatchedMasklet,
    source_frame: int,
    target: MatchedMasklet,
    target_frame: int,
    above: float,
) -> Sighting:
    """The source's mask in one frame, found in one frame of the target."""
    query = source.found[source_frame]
    assert query
    [seen] = target.footage.search(target_frame, [Reference(source.footage, source_frame, query)])
    return seen if seen.confidence > above else seen._replace(mask=None)


def match_then_track(
    source: MatchedMasklet, target: MatchedMasklet, frame: int, query: rle.RLE, above: float
) -> None:
    """Match once, at the query's instant. If that fails, nothing recovers."""
    track_both_ways(source, frame, Sighting(query, 1.0))
    target_frame = target.footage.nearest(source.footage.times[frame])
    seen = match_frame(source, frame, target, target_frame, above)
    if seen.mask:
        track_both_ways(target, target_frame, seen)
    else:
        for i in target.frames:
            target.put(i, seen)


def track_then_match(
    source: MatchedMasklet, target: MatchedMasklet, frame: int, query: rle.RLE, above: float
) -> None:
    """Match each frame alone. Where the source lacks the object, there is nothing to ask."""
    track_both_ways(source, frame, Sighting(query, 1.0))
    # A photo has no clock to pair frames by.
    has_photo = len(source.frames) == 1 or len(target.frames) == 1
    for target_frame in target.frames:
        time = target.footage.times[target_frame]
        source_frame = frame if has_photo else source.footage.at(time)
        if source_frame is not None and source.shows(source_frame):
            target.put(target_frame, match_frame(source, source_frame, target, target_frame, above))
        else:
            target[target_frame] = None


def joint_of_two(
    source: MatchedMasklet, target: MatchedMasklet, frame: int, query: rle.RLE, above: float
) -> None:
    """The smallest scene: one object, and two views."""
    masklets = {"source": {1: source}, "target": {1: target}}
    joint(masklets, [Mark(1, "source", frame, query)], {("source", 1)}, above)


ROUTES = {
    "joint": joint_of_two,
    "match-then-track": match_then_track,
    "track-then-match": track_then_match,
}


class SamTracker:
    """An image matcher and SAM 2. predict.py and evaluate.py both take this path."""

    def __init__(self, matcher: Matcher, cfg: FollowConfig) -> None:
        self.matcher = matcher
        self.runtime = matcher.runtime
        self.checkpoint = matcher.checkpoint
        on_gpu = self.runtime.device.type == "cuda"
        self.full_quality = on_gpu if cfg.full_quality is None else cfg.full_quality
        self.memories = cfg.memories or (7 if self.full_quality else 4)
        runtime = self.runtime.int8_only_if(not self.full_quality)
        self.sam = VideoSam(matcher.cfg.sam, runtime, self.memories)

    @cached_property
    def settings(self) -> list[object]:
        """All that the answers in a notebook depend on. The number counts changes to the code."""
        matcher = self.matcher
        weights = fingerprint(checkpoint_file(self.checkpoint))
        own = replace(matcher.cfg, checkpoint=None), matcher.ttt, self.runtime.precision
        return [1, weights, repr(own), self.full_quality, self.memories]

    def __str__(self) -> str:
        how = "at full quality" if self.full_quality else "on windows, with optical flow between"
        return f"{self.matcher}\ntracking: SAM 2 {how}"

    def footage(
        self,
        name: str,
        read: Callable[[int], np.ndarray],
        times: np.ndarray,
        notebook: Notebook | None = None,
        key: str = "",
    ) -> MatchedFootage:
        """notebook: to keep answers for a later run. key: then, what the video holds."""
        size = 1024 if self.full_quality else QUICK_SIZE
        return MatchedFootage(
            name,
            read,
            times,
            self.sam,
            size,
            quick=not self.full_quality,
            matcher=self.matcher,
            notebook=notebook or Notebook(),
            key=key or uuid.uuid4().hex,
        )

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch.no_grad(), self.runtime.autocast():
            yield

    def __call__(
        self, method: str, source: Masklet, target: Masklet | None, frame: int, query: np.ndarray
    ) -> None:
        """Fills the masklets. query: the object's mask in that frame of the source."""
        mask = rle.encode(query)
        with self.working():
            if target is None:
                track_both_ways(source, frame, Sighting(mask, 1.0))
            else:
                ROUTES[method](source, target, frame, mask, self.matcher.cfg.visible_above)
