"""One video, with all that the routes ask of the networks about it.

Every answer goes into a notebook. A run that is killed, or that is repeated with one more mark,
goes through the same steps again, and only the new questions cost time.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from formats import rle
from formats.footage import Masklet, Sighting
from formats.notebook import Notebook
from formats.record import direction
from inference.follow import Lead, SamFootage
from inference.match import Matcher
from pretrained.sam_video import VideoSam
from ttt import TTTConfig

LEG = 128  # frames of a pass that are noted together; a kill loses at most one such leg


class Reference(NamedTuple):
    """A mask to ask the matcher with."""

    footage: "MatchedFootage"
    frame: int
    mask: rle.RLE

    @property
    def key(self) -> tuple[str, int, rle.RLE]:
        return self.footage.key, self.frame, self.mask


class MatchedFootage(SamFootage):
    def __init__(
        self,
        name: str,
        read: Callable[[int], np.ndarray],
        times: np.ndarray,
        sam: VideoSam,
        size: int,
        quick: bool,
        matcher: Matcher,
        notebook: Notebook,
        key: str,
    ) -> None:
        """key: tells this video from every other in the notebook's questions."""
        super().__init__(name, read, times, sam, size, quick)
        self.matcher = matcher
        self.notebook = notebook
        self.key = key
        read = self.read
        self.picture = lru_cache(4)(lambda frame: matcher.picture(read(frame)))  # 50 MB each

    def forget(self) -> None:
        super().forget()
        self.picture.cache_clear()

    def track(self, start: int, mask: rle.RLE, frames: range) -> Iterator[tuple[int, Sighting]]:
        """As `follow`. Each leg needs only the prompt, and where the last leg left the object."""
        lead = Lead(start, mask, is_lost=False)
        for i in range(0, len(frames), LEG):
            for frame, seen in self.leg(start, mask, frames[i : i + LEG], lead):
                lead = Lead(frame, seen.mask, False) if seen.mask else lead._replace(is_lost=True)
                yield frame, seen

    def leg(
        self, start: int, mask: rle.RLE, frames: range, lead: Lead
    ) -> Iterator[tuple[int, Sighting]]:
        """A caller may stop at any frame, so the notebook may hold only the leg's first part."""
        question = "follow", self.key, start, mask, frames.start, frames.step, lead
        known = [Sighting(*seen) for seen in self.notebook.get(question) or []]
        yield from zip(frames, known, strict=False)
        if len(known) >= len(frames):
            return
        found = []
        try:
            for frame, seen in self.follow(start, rle.decode(mask), frames, lead):
                found.append(seen)
                if len(found) > len(known):
                    yield frame, seen
        finally:
            if len(found) > len(known):
                self.notebook.put(question, found)

    def ttt_from(self, source: "MatchedFootage") -> TTTConfig | None:
        return self.matcher.ttt.get(direction(source.name, self.name))

    def search(
        self, frame: int, references: list[Reference], rough: bool = False
    ) -> list[Sighting]:
        """The matcher's best guess at each object. The references are all of one picture."""
        source, source_frame, _ = references[0]

        def work() -> list[Sighting]:
            masks = [rle.decode(reference.mask) for reference in references]
            here = source.picture(source_frame)
            there = self.picture(frame)
            matches = self.matcher(here, masks, there, self.ttt_from(source), rough=rough)
            return [Sighting(rle.encode_unless_empty(m.mask), m.confidence) for m in matches]

        question = "search", self.key, frame, [reference.key for reference in references], rough
        return [Sighting(*seen) for seen in self.notebook.ask(question, work)]

    def weigh(self, frame: int, mask: rle.RLE, reference: Reference) -> float:
        """The log-odds that this mask is of the reference's object."""
        source, source_frame, query = reference

        def work() -> float:
            asked = source.picture(source_frame), rle.decode(query)
            candidate = self.picture(frame), rle.decode(mask)
            return self.matcher.log_odds(*asked, *candidate, self.ttt_from(source))

        return self.notebook.ask(("weigh", self.key, frame, mask, reference.key), work)


MatchedMasklet = Masklet[MatchedFootage]
