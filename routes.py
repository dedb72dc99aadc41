"""The ways through two videos, by the names that --method takes."""

from collections.abc import Callable

import numpy as np
import torch

from footage import Footage, Masklet
from joint import joint
from match import Matcher
from pretrained.sam import VideoSam
from track import match_then_track, spread, track_then_match

ROUTES = {
    "joint": joint,
    "match-then-track": match_then_track,
    "track-then-match": track_then_match,
}


class Tracker:
    """predict.py and evaluate.py both take this path."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher, self.sam = matcher, VideoSam(matcher.cfg.sam, matcher.runtime.device)

    def footage(self, name: str, read: Callable[[int], np.ndarray], times: np.ndarray) -> Footage:
        return Footage(name, read, times, self.sam, self.matcher)

    @torch.no_grad()
    def __call__(
        self, method: str, source: Masklet, target: Masklet | None, frame: int, query: np.ndarray
    ) -> None:
        """Fills the masklets. query: the object's mask in that frame of the source."""
        with self.matcher.runtime.autocast():
            if target is None:
                return spread(source, frame, query)
            ROUTES[method](self.matcher, source, target, frame, query)
