"""The ways through two videos, by the names that --method takes."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from chunks import XTracker
from config import MatchConfig, SamplerConfig, TTTConfig
from errors import Refusal
from flags import Typed
from footage import Masklet, SamFootage
from joint import joint
from match import Matcher
from pretrained.sam import VideoSam
from runtime import Runtime
from track import match_then_track, spread, track_then_match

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
    ) -> SamFootage:
        footage = SamFootage(name, read, times, self.sam)
        footage.picture = lru_cache(2)(lambda frame: self.matcher.picture(read(frame)))
        return footage

    @torch.no_grad()
    def __call__(
        self, method: str, source: Masklet, target: Masklet | None, frame: int, query: np.ndarray
    ) -> None:
        """Fills the masklets. query: the object's mask in that frame of the source."""
        with self.runtime.autocast():
            if target is None:
                return spread(source, frame, query)
            ROUTES[method](self.matcher, source, target, frame, query)


Tracker = SamTracker | XTracker


def check_flags(methods: list[str], typed: Typed) -> None:
    """Refuses a setting that these methods would ignore."""
    if "xtrack" in methods and methods[1:]:
        raise Refusal("xtrack takes other weights than the other methods; evaluate it on its own")
    foreign = {*vars(TTTConfig()), "ttt", "visible_above", "memories", "second_look"}
    if methods != ["xtrack"]:
        foreign = set(vars(SamplerConfig()))
    if names := foreign & set(typed):
        raise Refusal(
            f"--{min(names).replace('_', '-')} does nothing with {methods[0]}; leave it out"
        )


def make_tracker(method: str, cfg: MatchConfig, typed: Typed, runtime: Runtime) -> Tracker:
    if method == "xtrack":
        return XTracker(cfg, typed, runtime)
    return SamTracker(Matcher(cfg, runtime, typed))
