"""XTrack through videos of any length, one clip at a time (appendix, "Limited context length").

The paper says only that chunks are predicted and merged. Here each chunk opens with an instant
that is already done, and its query is the model's own mask there: the last frame of the chunk
before, in the source, or else in the target. If neither shows the object, the chunk opens with the
last instant at which one did. No later truth is ever used.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import PAPER_SAMPLER, SHIPPED_XTRACK, MatchConfig, SamplerConfig
from diptych import Prompt, make_prompt, view_video, view_widths
from flags import Typed, override
from flow import level
from footage import Footage, Masklet
from runtime import Runtime
from xtrack_checkpoint import load_xtrack, resized

Instant = tuple[int, int]  # a frame of the source, and the target's at that time
SURE = 0.5  # of scores from -1 to 1: what a mask needs to become a query, or a speck would


class Lead(NamedTuple):
    """A chunk's first instant, and its query."""

    instant: Instant
    view: int  # 0 for the source, 1 for the target
    mask: np.ndarray
    # The user's own crop, where the model goes by colour: its rough masks would dilute the colours.
    crop: Tensor | None = None


def instants(masklets: list[Masklet]) -> list[Instant]:
    """Every frame of either video with the other's nearest, in the order of time."""

    def nearest(masklet: Masklet, time: float) -> int:
        return int(np.clip(masklet.footage.nearest(time), masklet.frames[0], masklet.frames[-1]))

    times = [m.footage.times[frame] for m in masklets for frame in m.frames]
    return sorted({(nearest(masklets[0], time), nearest(masklets[1], time)) for time in times})


class XTracker:
    """predict.py and evaluate.py both take this path."""

    def __init__(self, cfg: MatchConfig, typed: Typed, runtime: Runtime) -> None:
        self.checkpoint = cfg.checkpoint or SHIPPED_XTRACK
        model = load_xtrack(self.checkpoint, cfg.backbone).to(runtime.device)
        model.for_inference(runtime.dtype)
        self.model = resized(model, cfg.size or model.cfg.size).requires_grad_(False)
        paper = PAPER_SAMPLER if typed.get("paper_sampler") else {}
        self.sampler, self.runtime = override(SamplerConfig(), paper, typed), runtime
        self.shipped = not cfg.checkpoint

    def __str__(self) -> str:
        steps, guidance = self.sampler.steps, self.sampler.guidance
        method = f"XTrack at {self.model.cfg.size} pixels, steps {steps}, guidance {guidance}"
        weights = str(self.checkpoint)
        if self.shipped:
            weights = "the shipped small XTrack, which knows rendered scenes only; "
            weights += "for real footage use --method joint"
        return f"{method}\nweights: {weights}\ndevice: {self.runtime}"

    def footage(self, name: str, read: Callable[[int], np.ndarray], times: np.ndarray) -> Footage:
        return Footage(name, read, times)

    def inputs(
        self, videos: list[Footage], lead: Lead, chunk: list[Instant]
    ) -> tuple[Tensor, Tensor, Prompt]:
        """A batch of one: the diptych with the query's view on the left, its split, the prompt."""
        cfg, order = self.model.cfg, (lead.view, 1 - lead.view)
        widths = view_widths([videos[view].shape for view in order], cfg.size, self.model.token)
        padded = [lead.instant, *chunk, *chunk[-1:] * (-len(chunk) % 4)]  # to 1 + 4k
        firsts = [videos[view].read(lead.instant[view]) for view in order]
        halves = [
            view_video(videos[view].read, [i[view] for i in padded], first, width, cfg.size)
            for view, first, width in zip(order, firsts, widths, strict=True)
        ]
        parts = torch.cat(halves, dim=-1), torch.tensor(widths[0])
        prompt = make_prompt(firsts[0], lead.mask, widths, cfg)
        video, split, *rest = (part[None].to(self.runtime.device) for part in (*parts, *prompt))
        return video, split, Prompt(*rest)

    def follow(self, masklets: list[Masklet], lead: Lead, chunk: list[Instant]) -> Lead:
        """Fill in one chunk. Returns the next one's lead."""
        video, split, prompt = self.inputs([m.footage for m in masklets], lead, chunk)
        if lead.crop is not None:
            prompt = prompt._replace(crop=lead.crop)
        with self.runtime.autocast():
            scores = self.model.predict(video, split, prompt, self.sampler)[0, 0].cpu()
        halves = scores.tensor_split(split.tolist(), dim=-1)[:: -1 if lead.view else 1]
        for t, instant in enumerate([lead.instant, *chunk]):
            for masklet, half, frame in zip(masklets, halves, instant, strict=True):
                if frame not in masklet.found:
                    whole = F.interpolate(
                        half[None, None, t], masklet.footage.shape, mode="bilinear"
                    )
                    masklet[frame] = (whole[0, 0] > level(half[t])).numpy()
            shown = [
                view
                for view in (0, 1)
                if halves[view][t].max() > SURE and masklets[view].shows(instant[view])
            ]
            if t and shown:
                view = shown[0]
                crop = prompt.crop if self.model.cfg.cue else None
                lead = Lead(instant, view, masklets[view][instant[view]], crop)
        return lead

    def __call__(
        self, method: str, source: Masklet, target: Masklet | None, frame: int, query: np.ndarray
    ) -> None:
        """Fills the masklets, from the query to both ends. A lone camera is paired with itself."""
        masklets = [source, target or Masklet(source.footage, source.frames)]
        source[frame] = query
        timeline, time = instants(masklets), source.footage.times[frame]
        own = (i for i, instant in enumerate(timeline) if instant[0] == frame)
        start = min(own, key=lambda i: abs(masklets[1].footage.times[timeline[i][1]] - time))
        sides = [side for side in (timeline[start + 1 :], timeline[:start][::-1]) if side]
        stride = max(4, self.model.cfg.frames - 1)
        for side in sides or [[]]:
            lead = Lead(timeline[start], 0, query)
            for i in range(0, max(1, len(side)), stride):
                lead = self.follow(masklets, lead, side[i : i + stride])
