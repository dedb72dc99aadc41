"""SAM 2 forwards and backwards between neighbouring anchors, and the evidence on each frame.

The two passes share the frames' features, with each other and between objects, and nothing else.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from config import CurateConfig, VerifyConfig
from footage import READ_BACK, Masklet, SamFootage
from formats.images import refit
from formats.record import Scene, Track
from pretrained.sam import VideoSam
from regions import Regions, cover
from runtime import Runtime
from verify import (
    NO_SCORES,
    Evidence,
    Scores,
    frame_agreement,
    geometric_score,
    region_feature,
    semantic_score,
    unless_lost,
    unreliable_segments,
)

# An object and a frame -> an exo camera that shows it then, and its mask there.
Reference = Callable[[str, int], tuple[str, np.ndarray] | None]


class Chunk(NamedTuple):
    """One object between two anchors."""

    start: int
    stop: int
    object: str

    @property
    def frames(self) -> range:
        return range(self.start + 1, self.stop)


def list_chunks(scene: Scene, camera: str, longest: int) -> list[Chunk]:
    """In the order of time, so that objects with the same anchors meet the same features."""
    return sorted(
        Chunk(start, stop, name)
        for name, tracks in scene.tracks.items()
        if camera in tracks
        for start, stop in pairwise(tracks[camera].labelled.tolist())
        if 1 < stop - start <= longest
    )


def prompts(track: Track, chunk: Chunk) -> list[int | None]:
    """The frames that prompt the two passes. An anchor without the object prompts none.

    If neither has it, it may yet pass through between them, so the nearest that has goes to look.
    """
    ends = [frame if track.shows(frame) else None for frame in (chunk.start, chunk.stop)]
    if ends == [None, None] and len(track.visible):
        frame = int(track.visible[np.abs(track.visible - (chunk.start + chunk.stop) / 2).argmin()])
        ends[frame > chunk.start] = frame
    return ends


def both_ways(
    footage: SamFootage, anchors: list[tuple[int, np.ndarray] | None], frames: range
) -> list[Masklet]:
    """The forward and the backward candidates. Each pass has a memory of its own."""
    passes = [Masklet(footage, frames), Masklet(footage, frames)]
    for masklet, anchor, order in zip(passes, anchors, (frames, frames[::-1]), strict=True):
        if anchor:
            for frame, mask in zip(order, footage.follow(*anchor, order), strict=False):
                masklet[frame] = mask
    return passes


class Examiner:
    def __init__(self, cfg: CurateConfig, checks: VerifyConfig, runtime: Runtime) -> None:
        self.cfg, self.checks, self.runtime = cfg, checks, runtime
        self.sam = VideoSam(cfg.sam, runtime.device, cfg.memories, cfg.size)
        self.regions = Regions(cfg, checks.geometric, runtime.device)

    def examine(
        self, scene: Scene, camera: str, chunks: list[Chunk], reference: Reference
    ) -> Iterator[tuple[Chunk, list[Masklet], list[Evidence]]]:
        """Each chunk of one camera, with its two candidates and the evidence on them."""
        read, regions = scene.views[camera], self.regions
        longest = max((len(chunk.frames) for chunk in chunks), default=0)
        footage = SamFootage(camera, read, np.zeros(0), self.sam, kept=2 * longest + READ_BACK)

        @lru_cache(maxsize=32)  # one pass serves both candidates and every object
        def across(frame: int, exo: str) -> list[torch.Tensor]:
            return regions.across(read(frame), scene.views[exo](frame))

        def geometric(name: str, frame: int, masks: list[np.ndarray]) -> Scores:
            if not (self.checks.geometric and (seen := reference(name, frame))):
                return NO_SCORES
            here, there = across(frame, seen[0])
            feature = region_feature(there, cover(seen[1], there))
            return each(masks, lambda mask: geometric_score(here, cover(mask, here), feature))

        def semantic(frame: int, masks: list[np.ndarray], looks: list[torch.Tensor]) -> Scores:
            return each(masks, lambda m: semantic_score(regions.appearance(read(frame), m), looks))

        for chunk in chunks:
            track = scene.tracks[chunk.object][camera]
            anchors = [
                None if frame is None else (frame, refit(track.mask(frame), *footage.shape))
                for frame in prompts(track, chunk)
            ]
            with torch.no_grad(), self.runtime.autocast():
                passes = both_ways(footage, anchors, chunk.frames)
                agreements = [frame_agreement(passes[0][i], passes[1][i]) for i in chunk.frames]
                agreements = unless_lost(agreements, sum(map(bool, anchors)))
                evidence = [Evidence(agreement) for agreement in agreements]
                segments = unreliable_segments(agreements, self.checks)
                looks = [regions.appearance(read(a[0]), a[1]) for a in anchors if a and segments]
                for i in (i for segment in segments for i in segment):
                    frame = chunk.frames[i]
                    masks = [masklet[frame] for masklet in passes]
                    scores = geometric(chunk.object, frame, masks), semantic(frame, masks, looks)
                    evidence[i] = Evidence(agreements[i], *scores)
            yield chunk, passes, evidence


def each(masks: list[np.ndarray], score: Callable[[np.ndarray], float]) -> Scores:
    forward, backward = (score(mask) if mask.any() else None for mask in masks)
    return forward, backward
