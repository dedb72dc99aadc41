"""XTrack through videos of any length, one clip at a time (appendix, "Limited context length").

The paper says only that chunks are predicted and merged. Here each chunk opens with an instant
that is already done, and its query is the model's own mask there: the last frame of the chunk
before, in the source, or else in the target. If neither shows the object, the chunk opens with the
last instant at which one did. No later truth is ever used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.flags import flag
from common.pixels import resized_frames
from common.runtime import Runtime
from dit import merge_lora
from flow import Prompt, SamplerConfig, XTrack, diptych, make_prompt, sample, view_widths
from formats.footage import Footage, Masklet
from small.threshold import threshold
from small.xtrack import SmallXTrackConfig, cut_out
from training.checkpoint import SHIPPED_XTRACK, load_xtrack

Instant = tuple[int, int]  # a frame of the source, and the target's at that time
SURE = 0.5  # of scores from -1 to 1: what a mask needs to become a query, or a speck would


@dataclass(frozen=True)
class XTrackerConfig:
    """Finding the object with XTrack"""

    checkpoint: Path | None = flag(None, "a model.safetensors (default: the shipped one)")
    size: int | None = flag(None, "the diptych's height (default: as trained)", least=32, most=2048)
    backbone: str | None = flag(None, "where the checkpoint's Wan2.1 is, if it has moved")
    paper_sampler: bool = flag(False, "the paper's 50 steps at a guidance of 3.5")


def prepare_for_inference(model: XTrack, dtype: torch.dtype) -> None:
    """Merge any LoRA, freeze the weights, and store them as the kernels want them."""
    merge_lora(model.dit)
    model.requires_grad_(False)
    assert isinstance(model.codec, nn.Module)
    layouts = {nn.Conv2d: torch.channels_last, nn.Conv3d: torch.channels_last_3d}
    for layer in [*model.dit.blocks.modules(), *model.codec.modules()]:
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            layer.to(dtype)  # or autocast would, at every pass
        for kind, layout in layouts.items():
            if isinstance(layer, kind):
                layer.weight.data = layer.weight.data.contiguous(memory_format=layout)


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

    def __init__(self, cfg: XTrackerConfig, sampler: SamplerConfig, runtime: Runtime) -> None:
        self.checkpoint = cfg.checkpoint or SHIPPED_XTRACK
        self.shipped = not cfg.checkpoint
        self.sampler = sampler
        self.runtime = runtime
        changes = {"size": cfg.size} if cfg.size else {}
        self.model = load_xtrack(self.checkpoint, cfg.backbone, **changes).to(runtime.device)
        prepare_for_inference(self.model, runtime.dtype)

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
            resized_frames(videos[view].read, [i[view] for i in padded], first, width, cfg.size)
            for view, first, width in zip(order, firsts, widths, strict=True)
        ]
        parts = diptych(*halves), torch.tensor(widths[0])
        prompt = cut_out(make_prompt(firsts[0], lead.mask, widths, cfg), lead.mask, cfg)
        video, split, *rest = (part[None].to(self.runtime.device) for part in (*parts, *prompt))
        return video, split, Prompt(*rest)

    def follow(self, masklets: list[Masklet], lead: Lead, chunk: list[Instant]) -> Lead:
        """Fill in one chunk. Returns the next one's lead."""
        video, split, prompt = self.inputs([m.footage for m in masklets], lead, chunk)
        if lead.crop is not None:
            prompt = prompt._replace(crop=lead.crop)
        with self.runtime.autocast():
            scores = sample(self.model, video, split, prompt, self.sampler)[0, 0].cpu()
        halves = scores.tensor_split(split.tolist(), dim=-1)[:: -1 if lead.view else 1]
        for t, instant in enumerate([lead.instant, *chunk]):
            for masklet, half, frame in zip(masklets, halves, instant, strict=True):
                if frame not in masklet.found:
                    whole = F.interpolate(
                        half[None, None, t], masklet.footage.shape, mode="bilinear"
                    )
                    masklet[frame] = (whole[0, 0] > threshold(half[t])).numpy()
            shown = [
                view
                for view in (0, 1)
                if halves[view][t].max() > SURE and masklets[view].shows(instant[view])
            ]
            if t and shown:
                view = shown[0]
                cfg = self.model.cfg
                crop = prompt.crop if isinstance(cfg, SmallXTrackConfig) and cfg.cue else None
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
