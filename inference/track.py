"""Masks through two videos from an image matcher and SAM 2: XTrack's two baselines (Sec. 6.2).

Each route fills two masklets, given the query's frame and mask in the source. joint.py has ours.
"""

from collections.abc import Callable

import numpy as np
import torch

from formats.footage import Masklet
from formats.record import direction
from inference.footage import MatchedFootage
from inference.joint import joint
from inference.match import Matcher
from pretrained.sam_video import VideoSam


def spread(masklet: Masklet[MatchedFootage], frame: int, mask: np.ndarray) -> None:
    """SAM 2 from one mask to both ends of its video."""
    masklet[frame] = mask
    for step in (1, -1):
        frames = masklet.beyond(frame, step)
        for i, found in zip(frames, masklet.footage.follow(frame, mask, frames), strict=False):
            masklet[i] = found


def match_frame(
    matcher: Matcher,
    source: Masklet[MatchedFootage],
    here: int,
    target: Masklet[MatchedFootage],
    there: int,
) -> np.ndarray | None:
    """The source's mask at frame `here`, found in the target's frame `there`."""
    a, b = source.footage, target.footage
    ttt = matcher.ttt.get(direction(a.name, b.name))
    [match] = matcher(a.picture(here), [source[here]], b.picture(there), ttt)
    return match.mask if matcher.believes(match) else None


def match_then_track(
    matcher: Matcher,
    source: Masklet[MatchedFootage],
    target: Masklet[MatchedFootage],
    frame: int,
    query: np.ndarray,
) -> None:
    """Match once, at the query's instant. If that fails, nothing recovers."""
    spread(source, frame, query)
    there = target.footage.nearest(source.footage.times[frame])
    if (mask := match_frame(matcher, source, frame, target, there)) is not None:
        return spread(target, there, mask)
    for there in target.frames:
        target[there] = None


def track_then_match(
    matcher: Matcher,
    source: Masklet[MatchedFootage],
    target: Masklet[MatchedFootage],
    frame: int,
    query: np.ndarray,
) -> None:
    """Match each frame alone. Where the source lacks the object, there is nothing to ask."""
    spread(source, frame, query)
    photo = min(len(source.frames), len(target.frames)) == 1  # it has no clock to pair frames by
    for there in target.frames:
        here = frame if photo else source.footage.at(target.footage.times[there])
        asks = here is not None and source.shows(here)
        target[there] = match_frame(matcher, source, here or 0, target, there) if asks else None


ROUTES = {
    "joint": joint,
    "match-then-track": match_then_track,
    "track-then-match": track_then_match,
}


class SamTracker:
    """An image matcher and SAM 2. predict.py and evaluate.py both take this path."""

    def __init__(self, matcher: Matcher) -> None:
        cfg, self.runtime, self.checkpoint = matcher.cfg, matcher.runtime, matcher.checkpoint
        self.matcher, self.sam = matcher, VideoSam(cfg.sam, self.runtime.device, cfg.memories)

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
                return spread(source, frame, query)
            ROUTES[method](self.matcher, source, target, frame, query)
