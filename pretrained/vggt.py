"""VGGT's aggregator: DINOv2 on each picture, then attention within and across pictures in turn.

Its open weights, facebook/VGGT-1B, are for non-commercial use only (CC BY-NC 4.0).
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from common.errors import UserError
from pretrained.dino import META_VIT_KEYS, normalise, vit_from
from pretrained.vit import Block, Rope, ViT, ViTConfig, rope_periods, rotate
from pretrained.weights import State, fetch, load_strict, read_safetensors, rename

DINO_KEYS = [
    (r"^register_tokens", "embed.registers"),
    (r"^pos_embed", "embed.table"),
    *META_VIT_KEYS,
]
BLOCK_KEYS = [
    (r"^patch_embed\.", None),  # DINO's
    (r"attn\.qkv\.bias_mask", "bias_mask"),
    (r"ls(\d)\.gamma", r"scale\1"),
    (r"(attn|mlp)\.", ""),
]


def rotate_2d(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The first half of a head turns with the row, and the second with the column."""
    x_row, x_column = x.chunk(2, dim=-1)  # (B, heads, N, d / 2) each
    cos_row, cos_column = cos.chunk(2, dim=-1)  # (N, d / 4) each
    sin_row, sin_column = sin.chunk(2, dim=-1)
    halves = [rotate(x_row, cos_row, sin_row), rotate(x_column, cos_column, sin_column)]
    return torch.cat(halves, dim=-1)


class AlternatingBlock(Block):
    def __init__(self, cfg: ViTConfig) -> None:
        super().__init__(cfg)
        self.q_norm = nn.LayerNorm(cfg.width // cfg.heads, cfg.eps)
        self.k_norm = nn.LayerNorm(cfg.width // cfg.heads, cfg.eps)

    def apply_rope(self, q: Tensor, k: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        assert rope
        cos, sin = rope
        return rotate_2d(self.q_norm(q), cos, sin), rotate_2d(self.k_norm(k), cos, sin)


class VGGT(nn.Module):
    def __init__(self, dino: ViT, depth: int) -> None:
        super().__init__()
        self.dino = dino
        cfg = replace(dino.cfg, eps=1e-5)
        # On the second axis: for the first picture, and for all the others.
        self.camera_token = nn.Parameter(torch.zeros(1, 2, 1, cfg.width))
        self.register_token = nn.Parameter(torch.zeros(1, 2, cfg.registers, cfg.width))
        self.frame_blocks = nn.ModuleList(AlternatingBlock(cfg) for _ in range(depth))
        self.global_blocks = nn.ModuleList(AlternatingBlock(cfg) for _ in range(depth))

    def rope_angles(self, grid: tuple[int, int]) -> Tensor:
        """(N, d / 2) for one picture. Patches count from (1, 1); special tokens are at (0, 0)."""
        cfg = self.dino.cfg
        h, w = grid
        patch_positions = torch.cartesian_prod(torch.arange(1.0, h + 1), torch.arange(1.0, w + 1))
        special_positions = torch.zeros(1 + cfg.registers, 2)
        positions = torch.cat([special_positions, patch_positions])  # (N, 2)
        angles = positions[..., None] / rope_periods(cfg.width // cfg.heads)  # (N, 2, d / 4)
        return angles.flatten(1)

    def forward(self, images: Tensor, layer: int = -1) -> Tensor:
        """S pictures (B, S, 3, H, W) in [0, 1] -> one layer's tokens (B, S, N, 2D).

        A picture's N tokens are its camera token, four registers, and its patches.
        """
        B, S = images.shape[:2]
        features = self.dino(normalise(images.flatten(0, 1)))  # (B * S, D, h, w)
        patches = features.flatten(2).mT.unflatten(0, (B, S))  # (B, S, h * w, D)
        special = torch.cat([self.camera_token, self.register_token], dim=2)  # (1, 2, 5, D)
        first_or_other = [0] + [1] * (S - 1)
        special = special[:, first_or_other].expand(B, -1, -1, -1)  # (B, S, 5, D)
        x = torch.cat([special, patches], dim=2)  # (B, S, N, D)

        angles = self.rope_angles(self.dino.grid(images)).to(x.device)
        cos = angles.cos()
        sin = angles.sin()
        frame_rope = (cos, sin)
        global_rope = (cos.repeat(S, 1), sin.repeat(S, 1))
        last = layer % len(self.frame_blocks)
        for i in range(last + 1):
            within = self.frame_blocks[i](x.flatten(0, 1), frame_rope)  # (B * S, N, D)
            within = within.view(x.shape)
            across = self.global_blocks[i](within.flatten(1, 2), global_rope)  # (B, S * N, D)
            x = across.view(x.shape)
        return torch.cat([within, x], dim=-1)


def under(prefix: str, state: State) -> State:
    """The tensors whose keys have this prefix, without it."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def vggt_from(state: State, name: object) -> VGGT:
    state = under("aggregator.", state)
    for key in [key for key in state if key.endswith("attn.qkv.bias")]:
        state[f"{key}_mask"] = torch.ones_like(state[key])
    dino_state = rename(under("patch_embed.", state), DINO_KEYS)
    state = rename(state, BLOCK_KEYS)
    try:
        heads = state["camera_token"].shape[-1] // len(state["frame_blocks.0.q_norm.weight"])
        dino = vit_from(dino_state, name, heads=heads, eps=1e-6)
    except KeyError:
        raise UserError(f"{name} is of another architecture; give VGGT's weights") from None
    blocks = sum(key.endswith("q_norm.bias") for key in state)
    with torch.device("meta"):
        vggt = VGGT(dino, depth=blocks // 2)
    state |= dino.state_dict(prefix="dino.")
    return load_strict(vggt, state, name)


def load_vggt(name: str) -> VGGT:
    """name: a hub name, or a folder that holds model.safetensors."""
    state, _ = read_safetensors(fetch(name, "model.safetensors"))
    return vggt_from(state, name)
