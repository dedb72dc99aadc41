"""XTrack (Sec. 4): a flow that carries a pair of videos to the object's masks in both.

    two videos --codec--> z_rgb --Euler steps along the DiT's velocity--> z_mask --codec--> masks

In order: the diptych and its prompt, the network, the sampler, and the training step.

The query is the object's mask in the first frame of one view, and the target is the other view. The
diptych is the two side by side, with the query's view in the first `split` pixels of the width.
Videos are (B, C, T, H, W). Latents are (B, C, Tz, h, w), a grid of cells; a token is 2 x 2 cells.

This file handles one clip. inference/chunks.py chains clips through a long video.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.flags import flag
from common.masks import box_of
from common.pixels import as_video, resize
from common.runtime import Batch
from dit import PATCH, AttentionRows, DiT
from losses import FlowLossConfig, alignment_loss, flow_loss, latent_cycle_loss, negative_loss

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


@dataclass(frozen=True)
class XTrackConfig:
    """XTrack's network (Sec. 4)"""

    base: str = flag(WAN, "Wan2.1, by hub name or path; 'none' is a small DiT on pixels")
    rank: int = flag(64, "of LoRA, which the paper omits; 0 trains the whole DiT from nothing")
    size: int = flag(448, "the diptych's height, in pixels", least=32, most=2048)
    frames: int = flag(29, "frames in a clip; the VAE needs 1 + 4k", least=1)
    crop: int = flag(224, "side of the local crop, in pixels; 0 for none")
    crop_tokens: bool = flag(True, "show the crop to the DiT")
    small_below: float = flag(0.01, "share of its view under which an object gets a crop", most=1)
    noise: bool = flag(False, "flow from noise, with the video as a condition (Figure 8b)")


# The diptych and its prompt, in pixels (Sec. 4.3, 4.4). Photos are (H, W, 3) uint8.

MARGIN = 1.2  # how many times wider and taller the local crop is than the query's bounding box
BLANK = 128  # the grey of a crop where it shows nothing


class Prompt(NamedTuple):
    """What says which object is meant. In a batch, each part has one more axis in front."""

    mask: Tensor  # (1, 1, H, W) uint8, on the whole diptych; the target's side is empty
    crop: Tensor  # (3, 1, S, S) uint8, the local context crop: a small object, enlarged
    box: Tensor  # (4,), the crop's x0, y0, x1, y1 on the diptych; all 0 if there is no crop

    @classmethod
    def of(cls, batch: Batch, prefix: str = "") -> "Prompt":
        return cls(batch[prefix + "mask"], batch[prefix + "crop"], batch[prefix + "box"])

    def select(self, chosen: Tensor) -> "Prompt":
        return Prompt(self.mask[chosen], self.crop[chosen], self.box[chosen])


def view_widths(shapes: Sequence[Sequence[int]], height: int, token: int) -> tuple[int, int]:
    """Each view becomes a square or 16:9, as the paper's 448x448 and 448x800 are.

    shapes: (height, width) of the query's view and the target's. token: a token's side, in pixels.
    """
    wide = round(height * 16 / 9 / token) * token
    query_aspect = shapes[0][1] / shapes[0][0]
    target_aspect = shapes[1][1] / shapes[1][0]
    query_width = wide if query_aspect > 1.3 else height  # 4:3 already counts as wide
    target_width = wide if target_aspect > 1.3 else height
    return query_width, target_width


def diptych(query_view: list[np.ndarray], target_view: list[np.ndarray]) -> Tensor:
    """Both views' frames, each (H, its own width, C) -> (C, T, H, W) uint8.

    The query's view is on the left, as in the appendix, so the diptych flips with the direction.
    """
    return torch.cat([as_video(query_view), as_video(target_view)], dim=-1)


def crop_box(query: np.ndarray) -> np.ndarray:
    """The local crop's corners [[x0, y0], [x1, y1]], as shares of the photo's width and height."""
    # The paper takes "the union bounding box". Only the first frame's mask exists at inference.
    tight = box_of(query)
    centre = tight.mean(0)
    return (centre + MARGIN * (tight - centre)).clip(0, 1)


def make_prompt(
    photo: np.ndarray,
    query: np.ndarray,
    widths: tuple[int, int],
    cfg: XTrackConfig,
    with_crop: bool = True,
) -> Prompt:
    """The query on the diptych (Sec. 4.3) and, for a small object, its local crop (Sec. 4.4).

    photo: the query's frame, at its full size. query: (H, W) bool, on that frame.
    """
    left = resize(query, widths[0], cfg.size)  # (H, query's width, 1)
    right = np.zeros((cfg.size, widths[1], 1), np.uint8)
    mask = diptych([left], [right])

    is_small = 0 < np.count_nonzero(query) <= cfg.small_below * query.size
    if with_crop and cfg.crop and is_small:
        box = crop_box(query)
        crop = resize(photo, cfg.crop, cfg.crop, box)
    else:
        box = np.zeros((2, 2))
        crop = np.full((cfg.crop, cfg.crop, 3), BLANK, np.uint8)
    box_on_diptych = torch.tensor(box * (widths[0], cfg.size)).float().flatten()
    return Prompt(mask, as_video([crop]), box_on_diptych)


# The network. The DiT sees one sequence: [the diptych's tokens, the query's, the local crop's].

# The paper tells tokens apart by their content alone. We add a learned type embedding for each of
# these kinds, which starts at zero. CONDITION is the query's mask, and CONTEXT is the video where
# the flow starts from noise (Figure 8b).
QUERY_VIEW, TARGET_VIEW, CONDITION, CROP, CONTEXT = range(5)


class Codec(Protocol):
    """Between videos in [-1, 1] and latents. In the paper it is Wan's frozen VAE."""

    stride: tuple[int, int]  # frames, and pixels along each side, of one latent cell
    spacing: int  # between the position ids of two latent frames

    def encode(self, video: Tensor, /) -> Tensor: ...

    def decode(self, z: Tensor, /) -> Tensor: ...


class Clip(NamedTuple):
    """A batch of diptychs, encoded."""

    z_rgb: Tensor  # (B, C, Tz, h, w)
    z_0: Tensor  # where the path starts: z_rgb itself (Sec. 4.2), or noise
    split: Tensor  # (B,), the width of the query's view, in pixels

    def select(self, chosen: Tensor) -> "Clip":
        return Clip(self.z_rgb[chosen], self.z_0[chosen], self.split[chosen])


@dataclass
class Condition:
    """c, the encoded prompt (appendix, "RGB-to-Mask Flow")."""

    z_cond: Tensor  # (B, C, 1, h, w); the target's side is zeros, not an empty mask's latent
    z_crop: Tensor  # (B, C, 1, s, s); zeros where there is no crop, so that a batch has one shape
    box: Tensor  # (B, 4), the crop's corners on the diptych, in pixels

    def map(self, change: Callable[[Tensor], Tensor]) -> "Condition":
        """A copy with `change` applied to each of its tensors."""
        return replace(self, **{name: change(part) for name, part in vars(self).items()})


def drop_condition(c: Condition, dropped: Tensor) -> Condition:
    """Zeros for the examples that are `dropped` (B,), as classifier-free guidance needs."""

    def drop(part: Tensor) -> Tensor:
        kept = part.clone()
        kept[dropped] = 0
        return kept

    return c.map(drop)


def no_condition(c: Condition) -> Condition:
    return c.map(torch.zeros_like)


def crop_position_ids(box: Tensor, side: int, token: int) -> Tensor:
    """RoPE's ids (B, side^2, 3) for a crop's tokens: their places in the first frame (Sec. 4.4).

    box: (B, 4), in pixels. side: the crop's, in tokens. token: a token's side, in pixels.
    """
    middles = (torch.arange(side, device=box.device) + 0.5) / side
    shares = torch.cartesian_prod(middles, middles)  # (side^2, 2): row, column
    top_left = box[:, None, [1, 0]]  # (B, 1, 2)
    bottom_right = box[:, None, [3, 2]]
    pixels = top_left + shares * (bottom_right - top_left)  # (B, side^2, 2)
    rows_and_columns = pixels / token - 0.5  # fractional; a token's id is that of its middle
    return F.pad(rows_and_columns, (1, 0))  # all in frame 0


class XTrack(nn.Module):
    """Figure 2. small/xtrack.py extends it by overriding methods."""

    def __init__(self, cfg: XTrackConfig, dit: DiT, codec: Codec) -> None:
        super().__init__()
        self.cfg = cfg
        self.dit = dit
        self.codec = codec
        self.kinds = nn.Parameter(torch.zeros(5, dit.cfg.width))  # the type embedding
        self.cell = codec.stride[1]  # pixels along a side of a latent cell
        self.token = self.cell * PATCH  # and of a token

    def forward(
        self, z_t: Tensor, t: Tensor, clip: Clip, c: Condition, asked: AttentionRows | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The velocity v(z_t, t, c) of Eq. 4, shaped as z_t. t: (B,), from 0 to 1.

        If it is asked for, also the attention p of Eq. 6: (B, layers, R).
        """
        x, position_ids = self.tokens(z_t, clip, c)  # (B, N, D), (B, N, 3)
        if asked:  # its w covers the diptych's tokens; the prompt's get 0
            others = x.shape[1] - asked.weights.shape[1]
            asked = AttentionRows(asked.rows, F.pad(asked.weights, (0, others)))
        # Wan runs from noise at tau = 1000 to data at 0. Here the video takes the noise's place.
        tau = 1000 * (1 - t)
        out, p = self.dit(x, position_ids, tau, z_t.shape, asked)
        return self.velocity(out, clip), p

    def velocity(self, out: Tensor, clip: Clip) -> Tensor:
        return -out  # Wan predicts noise - data, which here is z_0 - z_mask

    def tokens(self, z_t: Tensor, clip: Clip, c: Condition) -> tuple[Tensor, Tensor]:
        """XTrack Eq. 5: both views and the prompt are one sequence, so Q and K hold all three.

        Returns it (B, N, D), and each token's frame, row and column (B, N, 3). The diptych's n
        tokens come first.
        """
        B, _, Tz, h, w = z_t.shape
        frames = torch.arange(Tz, device=z_t.device) * self.codec.spacing
        rows = torch.arange(h // PATCH, device=z_t.device)
        columns = torch.arange(w // PATCH, device=z_t.device)
        ids = torch.cartesian_prod(frames, rows, columns).float().expand(B, -1, -1)  # (B, n, 3)
        left = ids[..., 2:] * self.token < clip.split.view(B, 1, 1)  # (B, n, 1)
        views = torch.where(left, self.kinds[QUERY_VIEW], self.kinds[TARGET_VIEW])  # (B, n, D)

        parts = [(self.video_tokens(z_t, views, c), ids), self.query_tokens(c, ids)]
        if self.cfg.crop and self.cfg.crop_tokens:
            parts.append(self.crop_tokens(c))
        if self.cfg.noise:  # z_t no longer shows the video, which costs as many tokens again
            parts.append((self.dit.embed(clip.z_rgb) + views + self.kinds[CONTEXT], ids))
        tokens, position_ids = zip(*parts, strict=True)
        return torch.cat(tokens, dim=1), torch.cat(position_ids, dim=1)

    def video_tokens(self, z_t: Tensor, views: Tensor, c: Condition) -> Tensor:
        """views: (B, n, D), each token's type embedding. Only a subclass uses c."""
        return self.dit.embed(z_t) + views

    def query_tokens(self, c: Condition, video_ids: Tensor) -> tuple[Tensor, Tensor]:
        """z_cond's tokens, which share the position ids of the video's first frame."""
        x = self.dit.embed(c.z_cond) + self.kinds[CONDITION]  # (B, tokens of one frame, D)
        return x, video_ids[:, : x.shape[1]]

    def crop_tokens(self, c: Condition) -> tuple[Tensor, Tensor]:
        x = self.dit.embed(c.z_crop) + self.kinds[CROP]  # (B, side^2, D)
        return x, crop_position_ids(c.box, self.cfg.crop // self.token, self.token)

    # From pixels to latents and back. Each view is coded alone, so neither bleeds into the other.

    def clip(self, video: Tensor, split: Tensor, seeds: list[int]) -> Clip:
        """video: (B, 3, T, H, W) uint8. seeds: of each example's noise, if the path needs any."""
        z_rgb = self.encode(video, split)
        if not self.cfg.noise:
            return Clip(z_rgb, z_rgb, split)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        noise = torch.stack([torch.randn(z_rgb.shape[1:], generator=g) for g in generators])
        return Clip(z_rgb, noise.to(z_rgb), split)

    def condition(self, prompt: Prompt, video: Tensor, split: Tensor) -> Condition:
        z_cond = self.encode(prompt.mask, split, only_left=True)  # (B, C, 1, h, w)
        has_crop = prompt.box.any(1)  # (B,)
        if self.cfg.crop_tokens and has_crop.any():
            z_crop = self.encode_view(prompt.crop) * has_crop.view(-1, 1, 1, 1, 1)
        else:
            side = self.cfg.crop // self.cell
            z_crop = z_cond.new_zeros(*z_cond.shape[:3], side, side)
        return Condition(z_cond, z_crop, prompt.box)

    @torch.no_grad()
    def encode_view(self, pixels: Tensor) -> Tensor:
        """(B, 3 or 1, T, H, W) uint8. A mask is a grey video, from black to white."""
        video = pixels.expand(-1, 3, -1, -1, -1) / 127.5 - 1
        return self.codec.encode(video).float()

    def encode(self, diptychs: Tensor, split: Tensor, only_left: bool = False) -> Tensor:
        """(B, 3 or 1, T, H, W) uint8 -> a latent. only_left: zeros for the target's side."""
        latents = []
        for pixels, at in zip(diptychs.split(1), split.tolist(), strict=True):
            left = self.encode_view(pixels[..., :at])
            if only_left:
                right = left.new_zeros(*left.shape[:-1], (pixels.shape[-1] - at) // self.cell)
            else:
                right = self.encode_view(pixels[..., at:])
            latents.append(torch.cat([left, right], dim=-1))
        return torch.cat(latents)

    @torch.no_grad()
    def decode_pixels(self, z: Tensor, split: Tensor) -> Tensor:
        """A latent -> (B, 3, T, H, W) in [-1, 1]."""
        diptychs = []
        for latent, at in zip(z.split(1), (split // self.cell).tolist(), strict=True):
            left = self.codec.decode(latent[..., :at])
            right = self.codec.decode(latent[..., at:])
            diptychs.append(torch.cat([left, right], dim=-1).float())
        return torch.cat(diptychs)

    def decode(self, z: Tensor, split: Tensor) -> Tensor:
        """Scores (B, 1, T, H, W): 1 on the object and -1 off it."""
        return self.decode_pixels(z, split).mean(1, keepdim=True)

    def pool(self, masks: Tensor, pixels: int) -> Tensor:
        """Average (B, C, T, H, W) down to (B, C, Tz, H / pixels, W / pixels)."""
        frames = self.codec.stride[0]
        # The codec gives the first frame a latent frame to itself, so copies fill out its group.
        first = masks[:, :, :1].expand(-1, -1, frames - 1, -1, -1)
        return F.avg_pool3d(torch.cat([first, masks], dim=2), (frames, pixels, pixels))

    def on_left(self, split: Tensor, columns: int, pixels: int) -> Tensor:
        """(B, 1, 1, 1, columns): which columns, each so many pixels wide, are the query view's."""
        left = torch.arange(columns, device=split.device) * pixels < split[:, None]
        return left[:, None, None, None]

    # For the negative and the cycle.

    def estimate(self, clip: Clip, c: Condition) -> Tensor:
        """The f of Eq. 9 and Eq. 10. The paper does not say how it samples with gradients.

        Ours is z_mask in one Euler step from t = 0.
        """
        t = clip.z_0.new_zeros(len(clip.z_0))
        v, _ = self(clip.z_0, t, clip, c)
        return clip.z_0 + v

    def swap(self, z: Tensor, split: Tensor) -> Tensor:
        """The two views change sides."""
        cells = (split // self.cell).tolist()
        return torch.stack([one.roll(-at, -1) for one, at in zip(z, cells, strict=True)])

    def reversed_inputs(self, clip: Clip, c: Condition, z_mask: Tensor) -> tuple[Clip, Condition]:
        """For Eq. 10: the target becomes the query's view, and its mask in `z_mask` the query."""
        w = z_mask.shape[-1]
        split = w * self.cell - clip.split  # the target's width
        back = Clip(self.swap(clip.z_rgb, clip.split), self.swap(clip.z_0, clip.split), split)
        first_frame = self.swap(z_mask, clip.split)[:, :, :1]  # (B, C, 1, h, w)
        z_cond = first_frame * self.on_left(split, w, self.cell)
        # There is no crop, since that needs a hard box, which has no gradient.
        return back, replace(no_condition(c), z_cond=z_cond)


# The sampler (appendix, "Implementation Details"). Wan2.1 gets PAPER_SAMPLER. Our small models
# take one step without guidance, which scores better on them.


@dataclass(frozen=True)
class SamplerConfig:
    """XTrack's sampler"""

    steps: int = flag(1, "Euler steps", least=1)
    guidance: float = flag(1.0, "scale of classifier-free guidance; 1 for none")


PAPER_SAMPLER = SamplerConfig(steps=50, guidance=3.5)


@torch.no_grad()
def euler_steps(model: XTrack, clip: Clip, c: Condition, cfg: SamplerConfig) -> Iterator[Tensor]:
    """Follow the velocity from t = 0 to 1. Yields z after each step; the last is z_mask."""
    z = clip.z_0
    for step in range(cfg.steps):
        t = z.new_full((len(z),), step / cfg.steps)  # (B,)
        v, _ = model(z, t, clip, c)
        if cfg.guidance != 1:
            v_unconditional, _ = model(z, t, clip, no_condition(c))
            v = v_unconditional + cfg.guidance * (v - v_unconditional)
        z = z + v / cfg.steps
        yield z


def sample(
    model: XTrack, video: Tensor, split: Tensor, prompt: Prompt, cfg: SamplerConfig
) -> Tensor:
    """Diptychs (B, 3, T, H, W) uint8 -> their masks' scores (B, 1, T, H, W), from -1 to 1."""
    clip = model.clip(video, split, seeds=[0] * len(video))
    c = model.condition(prompt, video, split)
    for z in euler_steps(model, clip, c, cfg):
        z_mask = z  # only the last is kept
    return model.decode(z_mask, split)


# The training step (Sec. 4.2, 4.4 and 4.5).


def interpolate(z_0: Tensor, z_1: Tensor, t: Tensor) -> Tensor:
    """XTrack Eq. 1: z_t = (1 - t) z_0 + t z_1. t: (B,)."""
    return torch.lerp(z_0, z_1, t.view(-1, 1, 1, 1, 1))


def xtrack_loss(model: XTrack, batch: Batch, cfg: FlowLossConfig) -> dict[str, Tensor]:
    """L = L_FM + lambda_align L_align + lambda_neg L_neg + lambda_cycle L_cycle.

    batch: data.Clips.example lists its tensors. Returns L as "loss", and its terms, each (B,).
    """
    video = batch["video"]  # (B, 3, T, H, W) uint8
    masks = batch["masks"] / 255  # (B, 1, T, H, W), the truth in both views
    labelled = batch["known"].expand_as(masks).float()  # 0 where that truth is unknown
    split = batch["split"]  # (B,)
    t = batch["t"]  # (B,)
    conditioned = batch["conditioned"]  # (B,), false where the prompt is dropped for guidance

    clip = model.clip(video, split, batch["seed"].tolist())
    z_mask = model.encode(batch["masks"], split)  # (B, C, Tz, h, w)
    c = model.condition(Prompt.of(batch), video, split)
    cover = model.pool(masks, model.cell)  # (B, 1, Tz, h, w), the object's share of each cell
    known = model.pool(labelled, model.cell) == 1  # the cells whose frames are all labelled
    weight = known * cfg.cell_weight(cover)
    left = model.on_left(split, z_mask.shape[-1], model.cell)  # (B, 1, 1, 1, w)

    # One pass gives the velocity and the attention.
    asked = None
    if cfg.align_weight:
        token_cover = model.pool(masks * labelled, model.token)  # (B, 1, Tz, h / 2, w / 2)
        token_left = model.on_left(split, token_cover.shape[-1], model.token)
        asked, foreground = foreground_rows(token_cover, token_left)
    z_t = interpolate(clip.z_0, z_mask, t)
    v, p = model(z_t, t, clip, drop_condition(c, ~conditioned), asked)

    terms = {"flow": flow_loss(v, clip.z_0, z_mask, weight)}  # Eq. 4
    total = terms["flow"]
    if asked:
        terms["align"] = alignment_loss(p, foreground, cfg.gamma) * conditioned  # Eq. 6 to 8
        total = total + cfg.align_weight * terms["align"]

    # The negative and the cycle each take another pass. At t > 0, z_t already shows the masks, so
    # data.Clips sets "has_other" and "second_pass" only at t = 0.
    estimate = z_t + v  # for those examples, this is model.estimate(clip, c)
    if cfg.negative_weight:
        other_cover = model.pool(batch["other_masks"] / 255, model.cell)  # the hard negative's
        objects = torch.maximum(cover, other_cover) * known * ~left  # both, in the target view
        chosen = batch["has_other"] & objects.flatten(1).any(1)  # (B,)
        terms["negative"] = torch.zeros_like(t)
        if chosen.any():
            z_other = ask_for_other(model, batch, clip, chosen)
            loss = negative_loss(estimate[chosen], z_other, objects[chosen], cfg.margin)  # Eq. 9
            terms["negative"][chosen] = loss
        total = total + cfg.negative_weight * terms["negative"]
    if cfg.cycle_weight:
        # The way back needs a query, so the target's first frame must show the object.
        first_in_target = (cover * ~left)[:, :, 0]  # (B, 1, h, w)
        chosen = batch["second_pass"] & first_in_target.flatten(1).any(1)  # (B,)
        terms["cycle"] = torch.zeros_like(t)
        if chosen.any():
            z_back = ask_back(model, clip, c, estimate, chosen)  # Eq. 10
            loss = latent_cycle_loss(z_back, z_mask[chosen], (left * weight)[chosen])  # Eq. 11
            terms["cycle"][chosen] = loss
        total = total + cfg.cycle_weight * terms["cycle"]
    return {"loss": total, **terms}


def foreground_rows(cover: Tensor, left: Tensor) -> tuple[AttentionRows, Tensor]:
    """F and w of Eq. 6: the object's tokens in the target view, and its share of the query view's.

    F differs in size between examples, so each asks for the R target tokens that the object covers
    most. Returns that request, and which of its rows (B, R) are in F.
    cover: (B, 1, Tz, rows, columns), the object's share of each token. left: the query's columns.
    """

    def one_view(side: Tensor) -> Tensor:
        share = (cover * side).flatten(1)  # (B, N)
        # Scaled to a peak of 1, or an object that fills no token by half would have no F.
        return share / share.amax(1, keepdim=True).clamp(min=1e-6)

    w = one_view(left)
    in_target = one_view(~left)
    has_query = w.any(1, keepdim=True)  # without it there is nothing to attend to
    in_f = (in_target > 0.5) & has_query  # (B, N)
    largest_f = int(in_f.sum(1).max())
    count = 32 * (1 + largest_f // 32)  # rounded up, so that torch.compile meets few shapes
    rows = in_target.topk(min(count, in_target.shape[1])).indices  # (B, R)
    return AttentionRows(rows, w), in_f.gather(1, rows)


def ask_for_other(model: XTrack, batch: Batch, clip: Clip, chosen: Tensor) -> Tensor:
    """f(M_neg) of Eq. 9: the chosen examples' z_mask, given the hard negative's prompt."""
    clip = clip.select(chosen)
    prompt = Prompt.of(batch, "other_").select(chosen)
    c_other = model.condition(prompt, batch["video"][chosen], clip.split)
    return model.estimate(clip, c_other)


def ask_back(model: XTrack, clip: Clip, c: Condition, estimate: Tensor, chosen: Tensor) -> Tensor:
    """XTrack Eq. 10: the chosen examples' z_mask, with their estimate in the target as the query.

    estimate: the way there, which the first pass has made already. This is the way back.
    """
    clip = clip.select(chosen)
    c = c.map(lambda part: part[chosen])
    back, c_back = model.reversed_inputs(clip, c, estimate[chosen])
    z_back = model.estimate(back, c_back)
    return model.swap(z_back, back.split)  # each view on its own side again
