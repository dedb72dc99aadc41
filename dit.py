"""Wan2.1's video diffusion transformer (DiT), with the three things that XTrack needs of it.

1. Tokens come with their position ids, which may repeat or be fractional.
2. Each layer can report p, how much R chosen tokens attend to some others (XTrack Eq. 6).
3. LoRA adapts it (appendix, "Architectural Details").

The rest is Wan's own design, which the paper takes as given. It knows nothing of views or masks.

A latent is a video as Wan's VAE compresses it: (B, C, Tz, h, w), a grid of Tz x h x w cells. Tokens
are (B, N, D), and an attention head is d wide. Start at DiT.forward. Read flow.py next.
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


@dataclass(frozen=True)
class DiTConfig:
    """The defaults are Wan2.1-T2V-1.3B."""

    width: int = 1536
    depth: int = 30
    heads: int = 12
    ffn: int = 8960  # hidden width of the feed-forward layers
    channels: int = 16  # of a latent
    text: int = 4096  # width of the prompt's embedding; 0 leaves cross-attention out
    waves: int = 256  # Wan's freq_dim: sinusoidal features of the timestep


class Rope(NamedTuple):
    """Rotary position embedding (RoPE): an angle for each token and pair of a head's channels."""

    cos: Tensor  # (B, 1, N, d / 2)
    sin: Tensor


class Text(NamedTuple):
    """The text prompt, embedded. Wan needs one, but XTrack has none to give, so it is constant."""

    rows: Tensor  # (1, n + 1, D): the prompt's n, and one that stands for all the padding
    bias: Tensor  # (1, n + 1), added to their attention logits


class AttentionRows(NamedTuple):
    """Asks each layer for p_i = sum_j A(i, j) w_j, in R rows of its attention matrix A."""

    rows: Tensor  # (B, R), the indices of the tokens i
    weights: Tensor  # (B, N), w_j


def patchify(z: Tensor, side: int) -> Tensor:
    """(B, C, Tz, h, w) -> (B, N, C * side^2), by frame, then row, then column."""
    x = F.pixel_unshuffle(z.transpose(1, 2), side)  # (B, Tz, C * side^2, h / side, w / side)
    x = x.permute(0, 1, 3, 4, 2)  # (B, Tz, h / side, w / side, C * side^2)
    return x.flatten(1, 3)


def unpatchify(x: Tensor, shape: torch.Size) -> Tensor:
    """(B, N, PATCH^2 * C) -> a latent of `shape`. Wan's output has C last, unlike its input."""
    B, C, Tz, h, w = shape
    x = x.view(B, Tz, h // PATCH, w // PATCH, PATCH, PATCH, C)
    x = x.permute(0, 6, 1, 2, 4, 3, 5)  # (B, C, Tz, h / PATCH, PATCH, w / PATCH, PATCH)
    return x.reshape(shape)


def frequencies(count: int, device: torch.device) -> Tensor:
    """(count,), falling geometrically from 1 towards 1 / 10000."""
    return 10000 ** -(torch.arange(count, device=device) / count)


def timestep_embedding(tau: Tensor, width: int) -> Tensor:
    """(B,) -> (B, width)."""
    angles = tau[:, None] * frequencies(width // 2, tau.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rope_at(position_ids: Tensor, d: int) -> Rope:
    """position_ids: (B, N, 3), each token's frame, row and column. The three share the channels."""
    spatial = d // 6  # pairs of channels for the row, and as many for the column
    temporal = d // 2 - 2 * spatial
    by_axis = [
        position_ids[..., axis, None] * frequencies(pairs, position_ids.device)
        for axis, pairs in enumerate([temporal, spatial, spatial])
    ]
    angles = torch.cat(by_axis, dim=-1)[:, None]  # (B, 1, N, d / 2)
    return Rope(angles.cos(), angles.sin())


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Turn each pair of adjacent channels by its angle. x: (B, heads, N, d)."""
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)  # each (B, heads, N, d / 2)
    turned = [a * rope.cos - b * rope.sin, a * rope.sin + b * rope.cos]
    return torch.stack(turned, dim=-1).flatten(-2)


def attention_mass(q: Tensor, k: Tensor, asked: AttentionRows) -> Tensor:
    """p_i = sum_j A(i, j) w_j of XTrack Eq. 6, (B, R). q, k: (B, heads, N, d).

    That sum is itself an attention's output, with w as its values. So the fused kernel gives it,
    and no N x N matrix is built.
    """
    rows = q.take_along_dim(asked.rows[:, None, :, None], dim=2)  # (B, heads, R, d)
    values = asked.weights[:, None, :, None]  # (B, 1, N, 1)
    values = values.expand_as(k).contiguous()  # the kernel needs values as wide as the keys
    p = F.scaled_dot_product_attention(rows, k, values)[..., 0]  # (B, heads, R)
    return p.float().mean(1)  # the paper does not say how heads combine


class Attention(nn.Module):
    """The projections on either side of an attention. Block does what lies between them."""

    def __init__(self, cfg: DiTConfig) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.q = nn.Linear(cfg.width, cfg.width)
        self.k = nn.Linear(cfg.width, cfg.width)
        self.v = nn.Linear(cfg.width, cfg.width)
        self.o = nn.Linear(cfg.width, cfg.width)
        self.norm_q = nn.RMSNorm(cfg.width, EPS)  # over all heads together
        self.norm_k = nn.RMSNorm(cfg.width, EPS)

    def qkv(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries of x, and keys and values of the context, which a batch may share."""

        def split_heads(part: Tensor) -> Tensor:
            part = part.expand(len(x), -1, -1)  # (B, N, D)
            return part.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, heads, N, d)

        q = self.norm_q(self.q(x).float())
        k = self.norm_k(self.k(context).float())
        v = self.v(context)
        return split_heads(q), split_heads(k), split_heads(v)

    def out(self, heads: Tensor) -> Tensor:
        """(B, heads, N, d) -> (B, N, D)."""
        return self.o(heads.transpose(1, 2).flatten(2))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive layer norm (adaLN): the timestep sets the shift and the scale, each (B, 1, D)."""
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, cfg: DiTConfig) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(1, 6, cfg.width))
        self.attention = Attention(cfg)
        if cfg.text:
            self.text_norm = nn.LayerNorm(cfg.width, EPS)
            self.text_attention = Attention(cfg)
        self.fc1 = nn.Linear(cfg.width, cfg.ffn)
        self.fc2 = nn.Linear(cfg.ffn, cfg.width)

    def forward(
        self, x: Tensor, time: Tensor, rope: Rope, text: Text | None, asked: AttentionRows | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns x and, if it is asked for, this layer's p: (B, R).

        x: (B, N, D), which stays in float32 under autocast. time: (B, 6, D), from the timestep.
        """
        shift1, scale1, gate1, shift2, scale2, gate2 = (self.modulation + time).split(1, dim=1)

        # XTrack Eq. 3: softmax(Q K^T / sqrt(d)) V, over all the tokens at once.
        normed = modulate(x, shift1, scale1)
        q, k, v = self.attention.qkv(normed, normed)  # each (B, heads, N, d)
        q = rotate(q, rope).to(v)
        k = rotate(k, rope).to(v)
        x = x + gate1 * self.attention.out(attention(q, k, v))
        p = attention_mass(q, k, asked) if asked else None

        # Cross-attention to the text prompt.
        if text:
            q, k, v = self.text_attention.qkv(self.text_norm(x), text.rows)
            x = x + self.text_attention.out(F.scaled_dot_product_attention(q, k, v, text.bias))

        # Feed-forward.
        hidden = F.gelu(self.fc1(modulate(x, shift2, scale2)), approximate="tanh")  # (B, N, ffn)
        x = x + gate2 * self.fc2(hidden)
        return x, p


class DiT(nn.Module):
    prompt: Tensor  # (n, text), the text encoder's output for the one text prompt, an empty one

    def __init__(self, cfg: DiTConfig, prompt_rows: int = 1) -> None:
        super().__init__()
        self.cfg = cfg
        self.recompute = False  # activation checkpointing: less memory, a third more time
        self.patches = nn.Linear(cfg.channels * PATCH**2, cfg.width)
        self.time1 = nn.Linear(cfg.waves, cfg.width)
        self.time2 = nn.Linear(cfg.width, cfg.width)
        self.time_to_blocks = nn.Linear(cfg.width, 6 * cfg.width)
        if cfg.text:
            self.text1 = nn.Linear(cfg.text, cfg.width)
            self.text2 = nn.Linear(cfg.width, cfg.width)
            self.register_buffer("prompt", torch.zeros(prompt_rows, cfg.text))
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.depth))
        self.modulation = nn.Parameter(torch.zeros(1, 2, cfg.width))
        self.head = nn.Linear(cfg.width, cfg.channels * PATCH**2)

    def embed(self, z: Tensor) -> Tensor:
        """A latent -> tokens (B, N, D)."""
        return self.patches(patchify(z, PATCH)).float()

    def embed_text(self) -> Text:
        """The padding rows are all alike, so one stands for them.

        Adding the log of their number to its logit gives it the attention that all would get.
        """
        rows = F.pad(self.prompt, (0, 0, 0, 1))[None]  # (1, n + 1, text)
        bias = torch.zeros_like(rows[..., 0])
        bias[:, -1] = math.log(TEXT_ROWS - len(self.prompt))
        return Text(self.text2(F.gelu(self.text1(rows), approximate="tanh")), bias)

    def forward(
        self,
        x: Tensor,
        position_ids: Tensor,
        tau: Tensor,
        shape: torch.Size,
        asked: AttentionRows | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns a latent of `shape` and, if it is asked for, p: (B, layers, R).

        x: (B, N, D), the latent's tokens and then any conditions. position_ids: (B, N, 3).
        tau: (B,), the timestep, from 1000 for noise to 0 for clean data.
        """
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 cannot hold tau
            waves = timestep_embedding(tau, self.cfg.waves)
            embedded_tau = self.time2(F.silu(self.time1(waves)))  # (B, D)
            time = self.time_to_blocks(F.silu(embedded_tau)).unflatten(1, (6, -1))  # (B, 6, D)
        text = self.embed_text() if self.cfg.text else None
        rope = rope_at(position_ids, self.cfg.width // self.cfg.heads)

        masses = []
        for block in self.blocks:
            if self.recompute and torch.is_grad_enabled():
                x, p = checkpoint(block, x, time, rope, text, asked, use_reentrant=False)
            else:
                x, p = block(x, time, rope, text, asked)
            masses.append(p)

        latent_tokens = shape[2:].numel() // PATCH**2
        x = x[:, :latent_tokens]  # the conditions have no output
        shift, scale = (self.modulation + embedded_tau[:, None]).split(1, dim=1)
        with torch.autocast(x.device.type, enabled=False):
            x = self.head(modulate(x, shift, scale))  # (B, latent_tokens, PATCH^2 * C)
        p = torch.stack(masses, dim=1) if asked else None
        return unpatchify(x, shape), p


def fresh_dit(cfg: DiTConfig) -> DiT:
    """To train from nothing (Table 2, row V).

    At first its output is 0, and its blocks ignore the timestep and have their gates open.
    """
    dit = DiT(cfg)
    for p in [*dit.time2.parameters(), dit.time_to_blocks.bias, *dit.head.parameters()]:
        nn.init.zeros_(p)
    for block in dit.blocks:
        _, _, gate1, _, _, gate2 = block.get_parameter("modulation").data.unbind(1)
        gate1.fill_(1)
        gate2.fill_(1)
    return dit


class LoRA(nn.Module):
    """Low-rank adaptation: a frozen linear layer, plus a learned change that starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        # LoRA scales the change by alpha / rank. The paper gives no alpha; we take alpha = rank.
        return self.base(x) + self.up(self.down(x))


def add_lora(dit: DiT, rank: int) -> None:
    """Freeze it all, and adapt every attention and feed-forward layer."""
    dit.requires_grad_(False)
    for name, layer in list(dit.blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            dit.blocks.set_submodule(name, LoRA(layer, rank))


@torch.no_grad()
def merge_lora(dit: DiT) -> None:
    """Add each change into its layer's weight: the same outputs, at the base model's cost."""
    for name, layer in list(dit.blocks.named_modules()):
        if isinstance(layer, LoRA):
            layer.base.weight.addmm_(layer.up.weight, layer.down.weight)
            dit.blocks.set_submodule(name, layer.base)
