"""Wan2.1's video diffusion transformer, with the three things that XTrack needs of it.

1. Tokens come with their coordinates, which may repeat or be fractional.
2. Each layer can report how much some tokens attend to others (Eq. 6).
3. LoRA adapts it (appendix, "Architectural Details").

It knows nothing of views or masks. Read flow.py next.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrained.attention import attention

PATCH = 2  # latent cells along each side of a token
TEXT_ROWS = 512  # Wan pads every prompt to this length with zeros, and attends to them all
EPS = 1e-6

Rope = tuple[Tensor, Tensor]  # cos and sin, each (B, 1, N, head width / 2)
Text = tuple[Tensor, Tensor]  # rows (1, n + 1, D), and a bias (1, n + 1) for their logits


@dataclass(frozen=True)
class DiTConfig:
    """The defaults are Wan2.1-T2V-1.3B."""

    width: int = 1536
    depth: int = 30
    heads: int = 12
    ffn: int = 8960
    channels: int = 16  # of a latent
    text: int = 4096  # width of the prompt's embedding; 0 leaves cross-attention out
    waves: int = 256  # features of the timestep


class Probe(NamedTuple):
    """Asks each layer for sum_j A(i, j) w_j: the attention that some tokens pay to some others."""

    rows: Tensor  # (B, R), the tokens i
    weights: Tensor  # (B, N), w_j


def patchify(z: Tensor, side: int) -> Tensor:
    """(B, C, Tz, h, w) -> (B, N, C * side^2), by frame, then row, then column."""
    return F.pixel_unshuffle(z.transpose(1, 2), side).permute(0, 1, 3, 4, 2).flatten(1, 3)


def rope(places: Tensor, head_width: int) -> Rope:
    """places: (B, N, 3), each token's frame, row and column. The axes share a head's channels."""
    side = head_width // 6
    pairs = head_width // 2 - 2 * side, side, side
    rates = [10000 ** -(torch.arange(n, device=places.device) / n) for n in pairs]
    angles = torch.cat([places[..., axis, None] * rates[axis] for axis in range(3)], dim=-1)
    return angles.cos()[:, None], angles.sin()[:, None]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of adjacent channels by its angle. x: (B, heads, N, d)."""
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)


def read_out(q: Tensor, k: Tensor, probe: Probe) -> Tensor:
    """p_i of Eq. 6, (B, R). It is itself an attention's output, with the weights as its values.

    So the fused kernel gives it, and no matrix is built. The paper does not say how heads combine;
    we take their mean.
    """
    rows = q.take_along_dim(probe.rows[:, None, :, None], dim=2)
    values = probe.weights[:, None, :, None].expand_as(k).contiguous()  # the kernel needs d wide
    return F.scaled_dot_product_attention(rows, k, values)[..., 0].float().mean(1)


class Attention(nn.Module):
    def __init__(self, cfg: DiTConfig) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.q, self.k, self.v, self.o = (nn.Linear(cfg.width, cfg.width) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(cfg.width, EPS) for _ in range(2))  # of all heads

    def project(self, x: Tensor, context: Tensor) -> list[Tensor]:
        """Queries of x, keys and values of the context: each (B, heads, N, d)."""
        q, k = self.norm_q(self.q(x).float()), self.norm_k(self.k(context).float())
        parts = (part.expand(len(x), -1, -1) for part in (q, k, self.v(context)))
        return [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]

    def join(self, heads: Tensor) -> Tensor:
        return self.o(heads.transpose(1, 2).flatten(2))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, cfg: DiTConfig) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(1, 6, cfg.width))
        self.attention = Attention(cfg)
        if cfg.text:
            self.text_norm, self.text_attention = nn.LayerNorm(cfg.width, EPS), Attention(cfg)
        self.fc1, self.fc2 = nn.Linear(cfg.width, cfg.ffn), nn.Linear(cfg.ffn, cfg.width)

    def forward(
        self, x: Tensor, time: Tensor, turns: Rope, text: Text | None, probe: Probe | None
    ) -> tuple[Tensor, Tensor | None]:
        """x: (B, N, D), in float32 at any precision. time: (B, 6, D). Returns x, and p."""
        shift1, scale1, gate1, shift2, scale2, gate2 = (self.modulation + time).split(1, dim=1)
        normed = modulate(x, shift1, scale1)
        q, k, v = self.attention.project(normed, normed)
        q, k = rotate(q, *turns).to(v), rotate(k, *turns).to(v)
        x = x + gate1 * self.attention.join(attention(q, k, v))  # Eq. 3
        p = read_out(q, k, probe) if probe else None
        if text:
            q, k, v = self.text_attention.project(self.text_norm(x), text[0])
            x = x + self.text_attention.join(F.scaled_dot_product_attention(q, k, v, text[1]))
        hidden = F.gelu(self.fc1(modulate(x, shift2, scale2)), approximate="tanh")
        return x + gate2 * self.fc2(hidden), p


class DiT(nn.Module):
    prompt: Tensor

    def __init__(self, cfg: DiTConfig, prompt_rows: int = 1) -> None:
        super().__init__()
        self.cfg, width = cfg, cfg.width
        self.recompute = False  # activation checkpointing: less memory, a third more time
        self.patches = nn.Linear(cfg.channels * PATCH**2, width)
        self.time1, self.time2 = nn.Linear(cfg.waves, width), nn.Linear(width, width)
        self.time_to_blocks = nn.Linear(width, 6 * width)
        if cfg.text:
            self.text1, self.text2 = nn.Linear(cfg.text, width), nn.Linear(width, width)
            self.register_buffer("prompt", torch.zeros(prompt_rows, cfg.text))
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.depth))
        self.modulation = nn.Parameter(torch.zeros(1, 2, width))
        self.head = nn.Linear(width, cfg.channels * PATCH**2)

    def embed(self, z: Tensor) -> Tensor:
        """A latent -> tokens (B, N, D)."""
        return self.patches(patchify(z, PATCH)).float()

    def read_prompt(self) -> Text:
        """The padding rows are all alike, so one stands for them, weighted by their number."""
        rows = F.pad(self.prompt, (0, 0, 0, 1))[None]
        bias = torch.zeros_like(rows[..., 0])
        bias[:, -1] = math.log(TEXT_ROWS - len(self.prompt))
        return self.text2(F.gelu(self.text1(rows), approximate="tanh")), bias

    def forward(
        self, x: Tensor, places: Tensor, tau: Tensor, shape: torch.Size, probe: Probe | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns a latent of `shape`, from the first tokens, and for a probe p: (B, layers, R).

        x: (B, N, D). places: (B, N, 3). tau: (B,), from 1000 for noise to 0 for clean data.
        """
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 cannot hold tau
            half = self.cfg.waves // 2
            angles = tau[:, None] * 10000 ** -(torch.arange(half, device=x.device) / half)
            e = self.time2(F.silu(self.time1(torch.cat([angles.cos(), angles.sin()], dim=1))))
            time = self.time_to_blocks(F.silu(e)).unflatten(1, (6, -1))
        text = self.read_prompt() if self.cfg.text else None
        shared, ps = (time, rope(places, self.cfg.width // self.cfg.heads), text, probe), []
        for block in self.blocks:
            if self.recompute and torch.is_grad_enabled():
                x, p = checkpoint(block, x, *shared, use_reentrant=False)
            else:
                x, p = block(x, *shared)
            ps.append(p)

        B, C, Tz, h, w = shape
        shift, scale = (self.modulation + e[:, None]).split(1, dim=1)
        with torch.autocast(x.device.type, enabled=False):
            out = self.head(modulate(x[:, : Tz * h * w // PATCH**2], shift, scale))
        out = out.view(B, Tz, h // PATCH, w // PATCH, PATCH, PATCH, C)  # patchify has C first
        z = out.permute(0, 6, 1, 2, 4, 3, 5).reshape(shape)
        return z, torch.stack(ps, dim=1) if probe else None


class LoRA(nn.Module):
    """A frozen linear layer, plus a learned change of low rank that starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, device = base, base.weight.device
        self.down = nn.Linear(base.in_features, rank, bias=False, device=device)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=device)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))  # alpha is not given; we take alpha = rank


def add_lora(dit: DiT, rank: int) -> None:
    """Freeze it all, and adapt every attention and feed-forward layer."""
    dit.requires_grad_(False)
    for name, layer in list(dit.blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            dit.blocks.set_submodule(name, LoRA(layer, rank))


@torch.no_grad()
def merge_lora(dit: DiT) -> None:
    """The same function, at the base model's cost."""
    for name, layer in list(dit.blocks.named_modules()):
        if isinstance(layer, LoRA):
            layer.base.weight.addmm_(layer.up.weight, layer.down.weight)
            dit.blocks.set_submodule(name, layer.base)
