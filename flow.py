"""XTrack (Sec. 4): a flow that carries a pair of videos to the object's masks in both.

    two videos --codec--> z_rgb --Euler steps along the DiT's velocity--> z_mask --codec--> masks

The DiT sees one sequence: [the diptych's tokens, the query's, the local crop's]. Latents are
(B, C, Tz, h, w), with the query's view in the first `split` pixels of the width and the target's
in the rest. diptych.py lays out the pixels, losses.py has the losses, and chunks.py long videos.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codec import PixelCodec
from config import SamplerConfig, XTrackConfig
from diptych import Prompt
from dit import PATCH, DiT, Probe, merge_lora, patchify
from flow_cue import CHANNELS, colour_cue
from pretrained.vae import WanVAE

# The paper tells tokens apart by their content alone. We add a learned vector for each kind,
# which starts at zero.
QUERY_VIEW, TARGET_VIEW, CONDITION, CROP, CONTEXT = range(5)
CUE_SIDE = 4  # values of the colour cue along each side of a token


class Clip(NamedTuple):
    z_rgb: Tensor
    z_0: Tensor  # where the path starts: z_rgb itself, or noise
    split: Tensor  # (B,)


class Query(NamedTuple):
    z_cond: Tensor  # (B, C, 1, h, w); the target's side is zeros, which no empty mask encodes to
    cover: Tensor  # (B, tokens of one frame), the share of each that the query covers
    z_crop: Tensor  # (B, C, 1, s, s); zeros where there is no crop
    box: Tensor  # (B, 4), the crop's corners on the canvas, in pixels
    cue: Tensor  # (B, N, K), for each token of the diptych; K is 0 in the paper's model

    def times(self, keep: Tensor) -> "Query":
        """keep: (B,), 0 to drop an example's query. Guidance has nothing else to drop."""
        return Query(*(part * keep.view(-1, *[1] * (part.ndim - 1)) for part in self))


def interpolate(z_0: Tensor, z_1: Tensor, t: Tensor) -> Tensor:
    """Eq. 1. t: (B,)."""
    return torch.lerp(z_0, z_1, t.view(-1, 1, 1, 1, 1))


def level(scores: Tensor) -> Tensor:
    """Where to cut one view's scores (..., H, W), which run from -1 to 1: halfway up to their peak.

    For a sure mask that is 0. But one step gives the mean of all likely masks, in which a doubtful
    object is dim. Below -0.5 nothing is visible.
    """
    return ((scores.amax((-2, -1), keepdim=True) - 1) / 2).clamp(-0.5, 0)


def masks_of(scores: Tensor, split: int) -> Tensor:
    """A diptych's scores (..., H, W) -> bool."""
    return torch.cat([view > level(view) for view in scores.tensor_split([split], -1)], dim=-1)


def grid(frames: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(N, 3): every combination, in the order of the tokens."""
    return torch.cartesian_prod(frames, rows, columns)


def crop_places(box: Tensor, side: int, token: int) -> Tensor:
    """Where the middles of a crop's side x side tokens lie among the canvas's: (B, side^2, 3)."""
    steps = (torch.arange(side, device=box.device) + 0.5) / side
    shares = grid(steps.new_zeros(1), steps, steps)[:, 1:]
    first, last = box[:, None, [1, 0]], box[:, None, [3, 2]]  # row, then column
    return F.pad((first + shares * (last - first)) / token - 0.5, (1, 0))  # all in frame 0


class XTrack(nn.Module):
    def __init__(self, cfg: XTrackConfig, dit: DiT, codec: WanVAE | PixelCodec) -> None:
        super().__init__()
        self.cfg, self.dit, self.codec = cfg, dit, codec
        self.kinds = nn.Parameter(torch.zeros(5, dit.cfg.width))
        self.cell = codec.stride[1]  # pixels along a side of a latent cell
        self.token = self.cell * PATCH  # and of a token
        if cfg.cue:
            self.cue_projector = nn.Linear(CHANNELS * CUE_SIDE**2, dit.cfg.width, bias=False)

    def for_inference(self, dtype: torch.dtype) -> None:
        """Merge any LoRA, and store the weights as the kernels want them."""
        merge_lora(self.dit)
        layouts = {nn.Conv2d: torch.channels_last, nn.Conv3d: torch.channels_last_3d}
        for layer in [*self.dit.blocks.modules(), *self.codec.modules()]:
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                layer.to(dtype)  # or autocast would, at every pass
            for kind, layout in layouts.items():
                if isinstance(layer, kind):
                    layer.weight.data = layer.weight.data.contiguous(memory_format=layout)

    def on_left(self, split: Tensor, columns: int, pixels: int) -> Tensor:
        """(B, 1, 1, 1, columns): which columns, each so many pixels wide, are the query view's."""
        left = torch.arange(columns, device=split.device) * pixels < split[:, None]
        return left[:, None, None, None]

    @torch.no_grad()
    def encode_view(self, pixels: Tensor) -> Tensor:
        """(B, 3 or 1, T, H, W) uint8. A mask is a grey video, from black to white."""
        return self.codec.encode(pixels.expand(-1, 3, -1, -1, -1) / 127.5 - 1).float()

    def encode(self, diptych: Tensor, split: Tensor, only_left: bool = False) -> Tensor:
        """Each view alone, so that neither bleeds into the other; then joined along the width."""
        z = []
        for pixels, at in zip(diptych.split(1), split.tolist(), strict=True):
            left, right = self.encode_view(pixels[..., :at]), pixels[..., at:]
            if only_left:
                z.append(F.pad(left, (0, right.shape[-1] // self.cell)))
            else:
                z.append(torch.cat([left, self.encode_view(right)], dim=-1))
        return torch.cat(z)

    @torch.no_grad()
    def decode_pixels(self, z: Tensor, split: Tensor) -> Tensor:
        """(B, 3, T, H, W) in [-1, 1], again each view alone."""
        diptychs = []
        for latent, at in zip(z.split(1), (split // self.cell).tolist(), strict=True):
            views = [self.codec.decode(view) for view in latent.tensor_split([at], dim=-1)]
            diptychs.append(torch.cat(views, dim=-1).float())
        return torch.cat(diptychs)

    def decode(self, z: Tensor, split: Tensor) -> Tensor:
        """Scores (B, 1, T, H, W): 1 on the object and -1 off it. `masks_of` cuts them."""
        return self.decode_pixels(z, split).mean(1, keepdim=True)

    def pool(self, masks: Tensor, pixels: int) -> Tensor:
        """Average (B, C, T, H, W) over squares, and over the frames that share a latent."""
        frames = self.codec.stride[0]
        first = masks[:, :, :1].expand(-1, -1, frames - 1, -1, -1)  # it has a latent to itself
        return F.avg_pool3d(torch.cat([first, masks], dim=2), (frames, pixels, pixels))

    def clip(self, video: Tensor, split: Tensor, seeds: list[int]) -> Clip:
        """video: (B, 3, T, H, W) uint8. seeds: of each example's noise, if the path needs any."""
        z_0 = z_rgb = self.encode(video, split)
        if self.cfg.noise:
            draws = (torch.Generator().manual_seed(seed) for seed in seeds)
            z_0 = torch.stack([torch.randn(z_rgb.shape[1:], generator=g) for g in draws]).to(z_rgb)
        return Clip(z_rgb, z_0, split)

    def query(self, prompt: Prompt, video: Tensor, split: Tensor) -> Query:
        z_cond = self.encode(prompt.mask, split, only_left=True)
        side = self.cfg.crop // self.cell
        z_crop = z_cond.new_zeros(*z_cond.shape[:3], side, side)
        if self.cfg.crop_tokens and prompt.box.any():
            z_crop = self.encode_view(prompt.crop) * prompt.box.any(1).view(-1, 1, 1, 1, 1)
        cover = self.pool(prompt.mask / 255, self.token).flatten(1)
        cue = cover.new_zeros(len(cover), 0, 0)
        if self.cfg.cue:
            fine = self.pool(colour_cue(video, prompt.crop), self.token // CUE_SIDE)
            cue = patchify(fine, CUE_SIDE)
        return Query(z_cond, cover, z_crop, prompt.box, cue)

    def tokens(self, z_t: Tensor, clip: Clip, query: Query) -> tuple[Tensor, Tensor]:
        """The whole sequence (B, N, D), and each token's frame, row and column (B, N, 3)."""
        B, _, Tz, h, w = z_t.shape
        frames, rows, columns = (
            torch.arange(n, device=z_t.device).float() for n in (Tz, h // PATCH, w // PATCH)
        )
        places = grid(frames * self.codec.spacing, rows, columns).expand(B, -1, -1)
        left = places[..., 2:] * self.token < clip.split.view(B, 1, 1)
        views = torch.where(left, self.kinds[QUERY_VIEW], self.kinds[TARGET_VIEW])
        hint = self.cue_projector(query.cue) if self.cfg.cue else 0
        parts = [(self.dit.embed(z_t) + views + hint, places)]

        # The query's tokens take the places of the first frame's.
        x = self.dit.embed(query.z_cond) + self.kinds[CONDITION]
        at = places[:, : x.shape[1]]
        if self.cfg.condition_tokens:
            order = query.cover.argsort(dim=1, descending=True, stable=True)
            x, at = (
                p.take_along_dim(order[:, : self.cfg.condition_tokens, None], 1) for p in (x, at)
            )
        parts.append((x, at))
        if self.cfg.crop and self.cfg.crop_tokens:
            at = crop_places(query.box, self.cfg.crop // self.token, self.token)
            parts.append((self.dit.embed(query.z_crop) + self.kinds[CROP], at))
        if self.cfg.noise:  # z_t no longer shows the video, which costs as many tokens again
            parts.append((self.dit.embed(clip.z_rgb) + views + self.kinds[CONTEXT], places))
        x, places = (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
        return x, places

    def forward(
        self, z_t: Tensor, t: Tensor, clip: Clip, query: Query, probe: Probe | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The velocity v(z_t, t, c) of Eq. 4, and for a probe on the diptych's tokens, p."""
        x, places = self.tokens(z_t, clip, query)
        if probe:
            probe = Probe(
                probe.rows, F.pad(probe.weights, (0, x.shape[1] - probe.weights.shape[1]))
            )
        # Wan runs from noise at tau = 1000 to data at 0, and gives noise - data. The video plays
        # the part of the noise, so time and the sign both turn round.
        out, p = self.dit(x, places, 1000 * (1 - t), z_t.shape, probe)
        if self.cfg.base == "none":  # too narrow to carry the video through, it gives the mask
            return out - clip.z_0, p
        return -out, p

    def estimate(self, clip: Clip, query: Query) -> Tensor:
        """z_mask in one step from t = 0, with gradients: the f of Eq. 9 and 10."""
        return clip.z_0 + self(clip.z_0, clip.z_0.new_zeros(len(clip.z_0)), clip, query)[0]

    def swap(self, z: Tensor, split: Tensor) -> Tensor:
        """The two views change sides."""
        shifts = (-split // self.cell).tolist()
        return torch.stack([one.roll(by, -1) for one, by in zip(z, shifts, strict=True)])

    def turned_round(self, clip: Clip, query: Query, z_mask: Tensor) -> tuple[Clip, Query]:
        """For the cycle: the target becomes the query's view, and its mask the query."""
        z_rgb, z_0, z_mask = (self.swap(z, clip.split) for z in (clip.z_rgb, clip.z_0, z_mask))
        split = z_mask.shape[-1] * self.cell - clip.split
        z_cond = z_mask[:, :, :1] * self.on_left(split, z_mask.shape[-1], self.cell)
        cover = z_cond.new_zeros(len(split), 0)
        if self.cfg.condition_tokens:
            belief = self.pool(self.decode(z_cond, split) + 1, self.token)
            cover = (belief * self.on_left(split, belief.shape[-1], self.token)).flatten(1)
        blank = query.times(torch.zeros_like(split))  # a crop needs a hard box, with no gradient
        return Clip(z_rgb, z_0, split), blank._replace(z_cond=z_cond, cover=cover)

    @torch.no_grad()
    def path(self, clip: Clip, query: Query, cfg: SamplerConfig) -> Iterator[Tensor]:
        """z after each Euler step. The last is z_mask."""
        z = clip.z_0
        for step in range(cfg.steps):
            t = z.new_full((len(z),), step / cfg.steps)
            v, _ = self(z, t, clip, query)
            if cfg.guidance != 1:
                v_none, _ = self(z, t, clip, query.times(torch.zeros_like(t)))
                v = v_none + cfg.guidance * (v - v_none)
            yield (z := z + v / cfg.steps)

    def predict(self, video: Tensor, split: Tensor, prompt: Prompt, cfg: SamplerConfig) -> Tensor:
        """Pixels in, and the masks' scores out: (B, 1, T, H, W)."""
        clip = self.clip(video, split, [0] * len(video))
        [z_mask] = deque(self.path(clip, self.query(prompt, video, split), cfg), maxlen=1)
        return self.decode(z_mask, split)
