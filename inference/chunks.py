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
# Scores run from -1 to 1. A mask must peak above this to become a query, or a speck would.
MIN_QUERY_PEAK = 0.5


@dataclass(frozen=True)
class XTrackerConfig:
    """Finding the object with XTrack"""

    checkpoint: Path | None = flag(None, "a model.safetensors (default: the shipped one)")
    size: int | None = flag(None, "the diptych's height (default: as trained)", least=32, most=2048)
    backbone: str | None = flag(None, "where the checkpoint's Wan2.1 is, if it has moved")
    paper_sampler: bool = flag(False, "the paper's 50 steps at a guidance of 3.5; on for Wan2.1")


def prepare_for_inference(model: XTrack, dtype: torch.dtype) -> None:
    """Merge any LoRA, freeze the weights, and store them as the kernels want them."""
    merge_lora(model.dit)
    model.requires_grad_(False)
    assert isinstance(model.codec, nn.Module)
    for layer in [*model.dit.blocks.modules(), *model.codec.modules()]:
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            layer.to(dtype)  # or autocast would, at every pass
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        if isinstance(layer, nn.Conv3d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last_3d)


class Lead(NamedTuple):
    """A chunk's first instant, and its query."""

    instant: Instant
    view: int  # 0 for the source, 1 for the target
    mask: np.ndarray
    # The user's own crop, where the model goes by colour: its rough masks would dilute the colours.
    crop: Tensor | None = None


def shared_timeline(source: Masklet, target: Masklet) -> list[Instant]:
    """Every frame of either video with the other's nearest, in the order of time."""

    def nearest(masklet: Masklet, time: float) -> int:
        frame = masklet.footage.nearest(time)
        return int(np.clip(frame, masklet.frames[0], masklet.frames[-1]))

    times = [source.footage.times[frame] for frame in source.frames]
    times += [target.footage.times[frame] for frame in target.frames]
    return sorted({(nearest(source, time), nearest(target, time)) for time in times})


def pad_clip(clip: list[Instant]) -> list[Instant]:
    """Repeat the last instant until there are 1 + 4k, which is what the codec takes."""
    padded = list(clip)
    while len(padded) % 4 != 1:
        padded.append(clip[-1])
    return padded


def to_mask(scores: Tensor, shape: tuple[int, int]) -> np.ndarray:
    """One view's scores in one frame, (H, W) -> a bool mask of the video's own shape."""
    resized = F.interpolate(scores[None, None], shape, mode="bilinear")[0, 0]
    return (resized > threshold(scores)).numpy()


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
        sampler = f"steps {self.sampler.steps}, guidance {self.sampler.guidance}"
        method = f"XTrack at {self.model.cfg.size} pixels, {sampler}"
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
        cfg = self.model.cfg
        left_to_right = (lead.view, 1 - lead.view)
        shapes = [videos[view].shape for view in left_to_right]
        widths = view_widths(shapes, cfg.size, self.model.token)
        clip = pad_clip([lead.instant, *chunk])
        first_photos = [videos[view].read(lead.instant[view]) for view in left_to_right]
        halves = []
        for view, first, width in zip(left_to_right, first_photos, widths, strict=True):
            frames = [instant[view] for instant in clip]
            halves.append(resized_frames(videos[view].read, frames, first, width, cfg.size))
        prompt = make_prompt(first_photos[0], lead.mask, widths, cfg)
        prompt = cut_out(prompt, lead.mask, cfg)

        device = self.runtime.device
        video = diptych(*halves)[None].to(device)  # (1, 3, T, H, W)
        split = torch.tensor([widths[0]], device=device)  # (1,), the column where the views meet
        batched = [part[None].to(device) for part in prompt]
        return video, split, Prompt(*batched)

    def follow(self, masklets: list[Masklet], lead: Lead, chunk: list[Instant]) -> Lead:
        """Fill in one chunk. Returns the next one's lead."""
        video, split, prompt = self.inputs([m.footage for m in masklets], lead, chunk)
        if lead.crop is not None:
            prompt = prompt._replace(crop=lead.crop)
        with self.runtime.autocast():
            scores = sample(self.model, video, split, prompt, self.sampler)[0, 0].cpu()  # (T, H, W)
        left, right = scores.tensor_split(split.tolist(), dim=-1)
        view_scores = [left, right] if lead.view == 0 else [right, left]  # the source's first

        for t, instant in enumerate([lead.instant, *chunk]):
            for view, masklet in enumerate(masklets):
                if instant[view] not in masklet.found:
                    masklet[instant[view]] = to_mask(view_scores[view][t], masklet.footage.shape)

        cfg = self.model.cfg
        goes_by_colour = isinstance(cfg, SmallXTrackConfig) and cfg.cue
        crop = prompt.crop if goes_by_colour else None
        for t in range(len(chunk), 0, -1):  # the latest sure mask, the source's before the target's
            instant = chunk[t - 1]
            for view, masklet in enumerate(masklets):
                if view_scores[view][t].max() > MIN_QUERY_PEAK and masklet.shows(instant[view]):
                    return Lead(instant, view, masklet[instant[view]], crop)
        return lead

    def __call__(
        self, method: str, source: Masklet, target: Masklet | None, frame: int, query: np.ndarray
    ) -> None:
        """Fills the masklets, from the query to both ends. A lone camera is paired with itself.

        method: unused, as XTrack has only one. SamTracker is called in the same way.
        """
        if target is None:
            target = Masklet(source.footage, source.frames)
        masklets = [source, target]
        source[frame] = query

        # A faster target pairs several of its frames with the query's. Start from the nearest.
        timeline = shared_timeline(source, target)
        query_time = source.footage.times[frame]
        time_gaps = {
            i: abs(target.footage.times[target_frame] - query_time)
            for i, (source_frame, target_frame) in enumerate(timeline)
            if source_frame == frame
        }
        start = min(time_gaps, key=lambda i: time_gaps[i])
        first_lead = Lead(timeline[start], 0, query)
        if len(timeline) == 1:  # two photos
            self.follow(masklets, first_lead, [])
            return

        forwards = timeline[start + 1 :]
        backwards = timeline[:start][::-1]
        chunk_length = max(4, self.model.cfg.frames - 1)
        for instants in (forwards, backwards):
            lead = first_lead
            for i in range(0, len(instants), chunk_length):
                lead = self.follow(masklets, lead, instants[i : i + chunk_length])
