"""The vision transformer of DINOv2 and DINOv3. dino.py loads its weights.

The two differ only in how positions are encoded: DINOv2 adds a learned table to the tokens, and
DINOv3 rotates queries and keys in every block (RoPE).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrained.attention import attention
from pretrained.linear import Linear, linear

Rope = tuple[Tensor, Tensor] | None  # cos and sin, each (patches, head width / 2)


@dataclass(frozen=True)
class ViTConfig:
    """The defaults are DINOv3 ViT-L/16."""

    width: int = 1024
    depth: int = 24
    heads: int = 16
    mlp: int = 4096
    gated: bool = False  # SwiGLU in place of GELU
    patch: int = 16
    registers: int = 4
    eps: float = 1e-5
    table: int = 0  # side of DINOv2's position table; 0 means RoPE
    rope_bf16: bool = False  # CCMP's release rounds every step of RoPE to bfloat16


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channels c and c + d/2 of each patch by its angle c. x: (B, heads, N, d).

    The patches are the last tokens; those in front have no position and are not turned.
    """
    n_patches = len(cos)
    prefix, patches = x.to(cos.dtype).split([x.shape[2] - n_patches, n_patches], dim=2)
    a, b = patches.chunk(2, dim=-1)  # (B, heads, patches, d / 2) each
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
    return torch.cat([prefix, rotated], dim=2).to(x.dtype)


class Block(nn.Module):
    bias_mask: Tensor

    def __init__(self, cfg: ViTConfig) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.gated = cfg.gated
        self.norm1 = nn.LayerNorm(cfg.width, cfg.eps)
        self.qkv = Linear(cfg.width, 3 * cfg.width)
        # Zero where the pretrained model has no bias, so that training does not grow one.
        self.register_buffer("bias_mask", torch.ones(3 * cfg.width))
        self.proj = Linear(cfg.width, cfg.width)
        self.scale1 = nn.Parameter(torch.ones(cfg.width))
        self.norm2 = nn.LayerNorm(cfg.width, cfg.eps)
        self.fc1 = Linear(cfg.width, cfg.mlp * (2 if cfg.gated else 1))
        self.fc2 = Linear(cfg.mlp, cfg.width)
        self.scale2 = nn.Parameter(torch.ones(cfg.width))

    def apply_rope(self, q: Tensor, k: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        if rope is None:
            return q, k
        cos, sin = rope
        return rotate(q, cos, sin), rotate(k, cos, sin)

    def self_attention(self, x: Tensor, rope: Rope) -> Tensor:
        qkv = linear(x, self.qkv.weight, self.qkv.bias * self.bias_mask)  # (B, N, 3D)
        qkv = qkv.unflatten(-1, (3, self.heads, -1))  # (B, N, 3, heads, d)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # (B, heads, N, d) each
        q, k = self.apply_rope(q, k, rope)
        attended = attention(q, k, v)  # (B, heads, N, d)
        return self.proj(attended.transpose(1, 2).flatten(2))  # (B, N, D)

    def mlp(self, x: Tensor) -> Tensor:
        hidden = self.fc1(x)  # (B, N, mlp), or twice as wide if gated
        if self.gated:
            gate, up = hidden.chunk(2, dim=-1)
            return self.fc2(F.silu(gate) * up)
        return self.fc2(F.gelu(hidden))

    def forward(self, x: Tensor, rope: Rope) -> Tensor:
        """x: (B, N, D). The scales are LayerScale's."""
        x = x.addcmul(self.scale1, self.self_attention(self.norm1(x), rope))  # x + scale * ...
        return x.addcmul(self.scale2, self.mlp(self.norm2(x)))


class Embedding(nn.Module):
    def __init__(self, cfg: ViTConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.patches = nn.Conv2d(3, cfg.width, cfg.patch, cfg.patch)
        self.cls = nn.Parameter(torch.zeros(1, 1, cfg.width))
        if cfg.registers:
            self.registers = nn.Parameter(torch.zeros(1, cfg.registers, cfg.width))
        if cfg.table:
            self.table = nn.Parameter(torch.zeros(1, 1 + cfg.table**2, cfg.width))

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W), normalised -> (B, N, D): the class token, registers, patches by row."""
        x = self.patches(image).float()  # (B, D, h, w)
        prefix: Tensor = self.cls  # (1, 1, D)
        if self.cfg.table:
            table = self.table[:, 1:].mT.unflatten(2, (self.cfg.table, -1))  # (1, D, side, side)
            smooth = self.cfg.registers > 0  # only the models with registers were trained so
            x = x + F.interpolate(table, x.shape[2:], mode="bicubic", antialias=smooth)
            prefix = prefix + self.table[:, :1]
        if self.cfg.registers:
            prefix = torch.cat([prefix, self.registers], dim=1)  # (1, 1 + registers, D)
        patches = x.flatten(2).mT  # (B, h * w, D)
        return torch.cat([prefix.expand(len(x), -1, -1), patches], dim=1)


def rope_periods(head_width: int, base: float = 100.0) -> Tensor:
    return base ** (torch.arange(head_width // 4) / (head_width // 4))


class ViT(nn.Module):
    periods: Tensor

    def __init__(self, cfg: ViTConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.width = cfg.width
        self.recompute = False  # activation checkpointing: less memory, a third more time
        self.embed = Embedding(cfg)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.depth))
        self.norm = nn.LayerNorm(cfg.width, cfg.eps)
        if not cfg.table:
            self.register_buffer("periods", rope_periods(cfg.width // cfg.heads))

    def grid(self, image: Tensor) -> tuple[int, int]:
        return image.shape[-2] // self.cfg.patch, image.shape[-1] // self.cfg.patch

    def rope(self, grid: tuple[int, int]) -> Rope:
        if self.cfg.table:
            return None
        periods = self.periods.to(torch.bfloat16 if self.cfg.rope_bf16 else torch.float32)
        axes = []
        for n in grid:
            centres = torch.arange(0.5, n, device=periods.device).to(periods)
            axes.append(centres / n * 2 - 1)  # in [-1, 1]
        positions = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)  # (h, w, 2)
        angles = 2 * math.pi * positions.view(-1, 2, 1) / periods  # (h * w, 2, d / 4)
        angles = angles.flatten(1)  # (h * w, d / 2): the row's angles, then the column's
        return angles.cos(), angles.sin()

    def run(self, x: Tensor, grid: tuple[int, int], blocks: Iterable[nn.Module]) -> Tensor:
        """Pass tokens (B, N, D) through some of the blocks."""
        rope = self.rope(grid)
        for block in blocks:
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, rope, use_reentrant=False)
            else:
                x = block(x, rope)
        return x

    def patch_map(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        """Tokens (B, N, D) -> the patches after the final norm, as a map (B, D, h, w)."""
        h, w = grid
        patches = self.norm(x[:, -h * w :])  # (B, h * w, D)
        return patches.mT.unflatten(2, grid)

    def states(self, image: Tensor) -> list[Tensor]:
        """The tokens before each block, and after the last. image: (B, 3, H, W), normalised."""
        states = [self.embed(image)]
        for block in self.blocks:
            states.append(self.run(states[-1], self.grid(image), [block]))
        return states

    def early_and_late(self, states: list[Tensor], grid: tuple[int, int]) -> list[Tensor]:
        """Two maps (B, D, h, w). The late one knows what a thing is; the early one, its finish."""
        early = states[len(self.blocks) // 4]
        late = states[-1]
        return [self.patch_map(early, grid), self.patch_map(late, grid)]

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W), normalised -> features (B, D, h, w)."""
        grid = self.grid(image)
        x = self.embed(image)  # (B, N, D)
        x = self.run(x, grid, self.blocks)
        return self.patch_map(x, grid)
