"""Masks through two videos from an image matcher and SAM 2: XTrack's two baselines (Sec. 6.2).

Each route fills two masklets, given the query's frame and mask in the source. joint.py has ours.
"""

from collections.abc import Callable

import numpy as np
import torch

from formats.footage import Masklet
from formats.record import direction
from inference.footage import MatchedFootage, MatchedMasklet
from inference.joint import joint
from inference.match import Matcher
from pretrained.sam_video import VideoSam


def track_both_ways(masklet: MatchedMasklet, frame: int, mask: np.ndarray) -> None:
    """SAM 2 from one mask to both ends of its video."""
    masklet[frame] = mask
    for step in (1, -1):
        frames = masklet.beyond(frame, step)
        masks = masklet.footage.follow(frame, mask, frames)
        for i, found in zip(frames, masks, strict=False):
            masklet[i] = found


def match_frame(
    matcher: Matcher,
    source: MatchedMasklet,
    source_frame: int,
    target: MatchedMasklet,
    target_frame: int,
) -> np.ndarray | None:
    """The source's mask in one frame, found in one frame of the target."""
    ttt = matcher.ttt.get(direction(source.footage.name, target.footage.name))
    source_picture = source.footage.picture(source_frame)
    target_picture = target.footage.picture(target_frame)
    match = matcher(source_picture, [source[source_frame]], target_picture, ttt)[0]
    return match.mask if matcher.believes(match) else None


def match_then_track(
    matcher: Matcher, source: MatchedMasklet, target: MatchedMasklet, frame: int, query: np.ndarray
) -> None:
    """Match once, at the query's instant. If that fails, nothing recovers."""
    track_both_ways(source, frame, query)
    target_frame = target.footage.nearest(source.footage.times[frame])
    mask = match_frame(matcher, source, frame, target, target_frame)
    if mask is None:
        for i in target.frames:
            target[i] = None
    else:
        track_both_ways(target, target_frame, mask)


def track_then_match(
    matcher: Matcher, source: MatchedMasklet, target: MatchedMasklet, frame: int, query: np.ndarray
) -> None:
    """Match each frame alone. Where the source lacks the object, there is nothing to ask."""
    track_both_ways(source, frame, query)
    # A photo has no clock to pair frames by.
    has_photo = len(source.frames) == 1 or len(target.frames) == 1
    for target_frame in target.frames:
        time = target.footage.times[target_frame]
        source_frame = frame if has_photo else source.footage.at(time)
        if source_frame is not None and source.shows(source_frame):
            target[target_frame] = match_frame(matcher, source, source_frame, target, target_frame)
        else:
            target[target_frame] = None


ROUTES = {
    "joint": joint,
    "match-then-track": match_then_track,
    "track-then-match": track_then_match,
}


class SamTracker:
    """An image matcher and SAM 2. predict.py and evaluate.py both take this path."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.runtime = matcher.runtime
        self.checkpoint = matcher.checkpoint
        self.sam = VideoSam(matcher.cfg.sam, self.runtime.device, matcher.cfg.memories)

    def __str__(self) -> str:
        return str(self.matcher)

    def footage(
        self, name: str, read: Callable[[int], np.ndarray], times: np.ndarray
    ) -> MatchedFootage:
        return MatchedFootage(name, read, times, self.sam, self.matcher)

    @torch.no_grad()
    def __call__(
        self, method: str, source: Masklet, target: Masklet | None, frame: int, query: np.ndarray
    ) -> None:
        """Fills the masklets. query: the object's mask in that frame of the source."""
        with self.runtime.autocast():
            if target is None:
                track_both_ways(source, frame, query)
            else:
                ROUTES[method](self.matcher, source, target, frame, query)
