"""The small XTrack's additions to flow.py and data.py, which let a tiny DiT learn from nothing.

It is given a colour cue, sees few of the query's tokens, and predicts the mask in place of the
velocity. Its loss favours the object.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from common.affine import Random
from common.flags import flag
from common.pixels import as_video, resize
from common.runtime import Batch
from data import ClipConfig, Clips
from dit import PATCH, DiT, DiTConfig, fresh_dit, patchify
from flow import BLANK, Clip, Codec, Condition, Prompt, XTrack, XTrackConfig, crop_box
from formats.record import Scene
from losses import FlowLossConfig
from small.codec import PixelCodec
from small.colour import CUE_CHANNELS, colour_cue

SMALL_DIT = DiTConfig(width=128, depth=5, heads=2, ffn=512, channels=12, text=0, waves=32)
CUE_SIDE = 4  # values of the colour cue along each side of a token


@dataclass(frozen=True)
class SmallXTrackConfig(XTrackConfig):
    """What the small XTrack adds to the paper's network"""

    cue: bool = flag(False, "also tell each token how its colours match the crop's")
    cut_out: bool = False  # grey out the crop round the object
    condition_tokens: int = 0  # keep only so many, where the query is; 0 keeps all


@dataclass(frozen=True)
class SmallFlowLossConfig(FlowLossConfig):
    """What the small XTrack's losses add"""

    object_weight: float = 1.0  # how much more a cell counts if the object touches it

    def cell_weight(self, cover: Tensor) -> Tensor:
        return torch.where(cover > 0, self.object_weight, super().cell_weight(cover))


@dataclass(frozen=True)
class SmallClipConfig(ClipConfig):
    """What the small XTrack's clips add"""

    recolour: bool = False  # shuffle the colour channels, in both views alike


AS_AT_INFERENCE = SmallClipConfig(
    at_start=1, second_pass=0, rough_prompts=0, crop_dropout=0, query_dropout=0, jumps=0
)


@dataclass
class SmallCondition(Condition):
    cover: Tensor  # (B, tokens of one frame), the share of each that the query covers
    cue: Tensor  # (B, n, K), for each token of the diptych; K is 0 without the cue


class SmallXTrack(XTrack):
    cfg: SmallXTrackConfig

    def __init__(self, cfg: SmallXTrackConfig, dit: DiT, codec: Codec) -> None:
        super().__init__(cfg, dit, codec)
        if cfg.cue:
            self.cue_projector = nn.Linear(CUE_CHANNELS * CUE_SIDE**2, dit.cfg.width, bias=False)

    def condition(self, prompt: Prompt, video: Tensor, split: Tensor) -> SmallCondition:
        c = super().condition(prompt, video, split)
        cover = self.pool(prompt.mask / 255, self.token).flatten(1)
        cue = cover.new_zeros(len(cover), 0, 0)
        if self.cfg.cue:
            fine = self.pool(colour_cue(video, prompt.crop), self.token // CUE_SIDE)
            cue = patchify(fine, CUE_SIDE)
        return SmallCondition(**vars(c), cover=cover, cue=cue)

    def video_tokens(self, z_t: Tensor, views: Tensor, c: Condition) -> Tensor:
        assert isinstance(c, SmallCondition)
        x = super().video_tokens(z_t, views, c)
        return x + self.cue_projector(c.cue) if self.cfg.cue else x

    def query_tokens(self, c: Condition, video_ids: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(c, SmallCondition)
        x, position_ids = super().query_tokens(c, video_ids)
        if not self.cfg.condition_tokens:
            return x, position_ids
        most_covered = c.cover.argsort(dim=1, descending=True, stable=True)
        kept = most_covered[:, : self.cfg.condition_tokens, None]  # (B, condition_tokens, 1)
        return x.take_along_dim(kept, 1), position_ids.take_along_dim(kept, 1)

    def velocity(self, out: Tensor, clip: Clip) -> Tensor:
        if self.cfg.base == "none":  # too narrow to carry the video through, it gives the mask
            return out - clip.z_0
        return super().velocity(out, clip)

    def reversed_inputs(self, clip: Clip, c: Condition, z_mask: Tensor) -> tuple[Clip, Condition]:
        back, c = super().reversed_inputs(clip, c, z_mask)
        assert isinstance(c, SmallCondition)
        if self.cfg.condition_tokens:
            belief = self.pool(self.decode(c.z_cond, back.split) + 1, self.token)
            left = self.on_left(back.split, belief.shape[-1], self.token)
            c = replace(c, cover=(belief * left).flatten(1))
        return back, c


def build_xtrack(cfg: SmallXTrackConfig, dit: DiT, codec: Codec) -> XTrack:
    """The class that the settings ask for."""
    extended = cfg.base == "none" or cfg.cue or cfg.condition_tokens
    return SmallXTrack(cfg, dit, codec) if extended else XTrack(cfg, dit, codec)


def from_nothing(cfg: SmallXTrackConfig, shape: DiTConfig) -> SmallXTrack:
    """A fresh DiT on pixels."""
    model = SmallXTrack(cfg, fresh_dit(shape), PixelCodec())
    nn.init.normal_(model.kinds, std=0.5)  # there is no pretraining to leave undisturbed
    model.dit.patches.weight.data *= 4  # or those would drown what the tokens show
    if cfg.cue:
        model.cue_projector.weight.data *= 4
    empty = model.encode_view(torch.zeros(1, 1, 1, model.cell, model.cell)).flatten()
    model.dit.head.bias.data = empty.repeat(PATCH**2)  # it starts by finding nothing
    return model


def cut_out(prompt: Prompt, query: np.ndarray, cfg: XTrackConfig) -> Prompt:
    """If the settings ask for it, the crop shows the object alone. query: that of the prompt."""
    if not (isinstance(cfg, SmallXTrackConfig) and cfg.cut_out and prompt.box.any()):
        return prompt
    inside = as_video([resize(query, cfg.crop, cfg.crop, crop_box(query))]) > 127  # (1, 1, S, S)
    return prompt._replace(crop=prompt.crop.masked_fill(~inside, BLANK))


class SmallClips(Clips):
    """Every preset uses this class. With its settings off, it gives the examples of data.Clips."""

    cfg: SmallClipConfig

    @cached_property
    def tiny_frames(self) -> dict[tuple[int, str, int], np.ndarray]:
        return {}

    def read(self, scene: Scene, camera: str, frame: int) -> np.ndarray:
        """Opening a video for a tiny frame takes a third of the small model's step. Keep those."""
        key = id(scene), camera, frame
        if key in self.tiny_frames:
            return self.tiny_frames[key]
        photo = super().read(scene, camera, frame)
        if photo.nbytes < 100_000 and len(self.tiny_frames) < 10_000:
            self.tiny_frames[key] = photo
        return photo

    def prompt(
        self, photo: np.ndarray, query: np.ndarray, widths: tuple[int, int], with_crop: bool
    ) -> Prompt:
        return cut_out(super().prompt(photo, query, widths, with_crop), query, self.net)

    def augment(self, rng: Random, example: Batch) -> Batch:
        example = super().augment(rng, example)
        if self.cfg.recolour:
            order = rng.permutation(3).tolist()
            example |= {key: example[key][order] for key in ("video", "crop", "other_crop")}
        return example
