"""One video as the routes see it, which use both SAM 2 and an image matcher."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from formats.footage import Masklet
from inference.match import Matcher
from pretrained.sam_video import SamFootage, VideoSam


class MatchedFootage(SamFootage):
    def __init__(
        self,
        name: str,
        read: Callable[[int], np.ndarray],
        times: np.ndarray,
        sam: VideoSam,
        matcher: Matcher,
    ) -> None:
        super().__init__(name, read, times, sam)
        read = self.read  # which checks each frame's size
        # A frame as the matcher sees it.
        self.picture = lru_cache(2)(lambda frame: matcher.picture(read(frame)))


MatchedMasklet = Masklet[MatchedFootage]
