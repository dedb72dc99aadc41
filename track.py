"""Masks through two videos from an image matcher and SAM 2: XTrack's two baselines (Sec. 6.2).

Each route fills two masklets, given the query's frame and mask in the source. joint.py has ours.
"""

import numpy as np

from footage import Masklet, SamFootage
from formats.record import direction
from match import Matcher


def spread(masklet: Masklet[SamFootage], frame: int, mask: np.ndarray) -> None:
    """SAM 2 from one mask to both ends of its video."""
    masklet[frame] = mask
    for step in (1, -1):
        frames = masklet.beyond(frame, step)
        for i, found in zip(frames, masklet.footage.follow(frame, mask, frames), strict=False):
            masklet[i] = found


def match_frame(
    matcher: Matcher,
    source: Masklet[SamFootage],
    here: int,
    target: Masklet[SamFootage],
    there: int,
) -> np.ndarray | None:
    """The source's mask at frame `here`, found in the target's frame `there`."""
    a, b = source.footage, target.footage
    [match] = matcher(a.picture(here), [source[here]], b.picture(there), direction(a.name, b.name))
    return match.mask if matcher.believes(match) else None


def match_then_track(
    matcher: Matcher,
    source: Masklet[SamFootage],
    target: Masklet[SamFootage],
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
    source: Masklet[SamFootage],
    target: Masklet[SamFootage],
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
