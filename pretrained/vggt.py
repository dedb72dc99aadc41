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
BLOCK_KEYS = [(r"ls(\d)\.gamma", r"scale\1"), (r"(attn|mlp)\.", "")]


class AlternatingBlock(Block):
    def __init__(self, cfg: ViTConfig) -> None:
        super().__init__(cfg)
        self.q_norm, self.k_norm = (nn.LayerNorm(cfg.width // cfg.heads, cfg.eps) for _ in range(2))

    def place(self, q: Tensor, k: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        """The first half of a head turns with the row, and the second with the column."""
        assert rope
        cos, sin = (part.chunk(2, dim=-1) for part in rope)

        def turn(x: Tensor) -> Tensor:
            return torch.cat(
                [rotate(*half) for half in zip(x.chunk(2, -1), cos, sin, strict=True)], -1
            )

        return turn(self.q_norm(q)), turn(self.k_norm(k))


class VGGT(nn.Module):
    def __init__(self, dino: ViT, depth: int) -> None:
        super().__init__()
        self.dino, cfg = dino, replace(dino.cfg, eps=1e-5)
        # On the second axis: for the first picture, and for all the others.
        self.camera_token = nn.Parameter(torch.zeros(1, 2, 1, cfg.width))
        self.register_token = nn.Parameter(torch.zeros(1, 2, cfg.registers, cfg.width))
        self.frame_blocks = nn.ModuleList(AlternatingBlock(cfg) for _ in range(depth))
        self.global_blocks = nn.ModuleList(AlternatingBlock(cfg) for _ in range(depth))

    def forward(self, images: Tensor, layer: int = -1) -> Tensor:
        """(B, S, 3, H, W) in [0, 1] -> one layer's tokens (B, S, 5 + patches, 2D)."""
        (B, S), cfg = images.shape[:2], self.dino.cfg
        patches = self.dino(normalise(images.flatten(0, 1))).flatten(2).mT.unflatten(0, (B, S))
        special = torch.cat([self.camera_token, self.register_token], dim=2)
        x = torch.cat([special[:, [0] + [1] * (S - 1)].expand(B, -1, -1, -1), patches], dim=2)

        # Patches count from (1, 1), and the special tokens are at (0, 0).
        places = torch.cartesian_prod(*(torch.arange(1.0, n + 1) for n in self.dino.grid(images)))
        places = torch.cat([torch.zeros(special.shape[2], 2), places])
        angles = (places[..., None] / rope_periods(cfg.width // cfg.heads)).flatten(1).to(x.device)
        within = angles.cos(), angles.sin()
        across = within[0].repeat(S, 1), within[1].repeat(S, 1)
        for i in range(layer % len(self.frame_blocks) + 1):
            alone = self.frame_blocks[i](x.flatten(0, 1), within).view(x.shape)
            x = self.global_blocks[i](alone.flatten(1, 2), across).view(x.shape)
        return torch.cat([alone, x], dim=-1)


def vggt_from(state: State, name: object) -> VGGT:
    state = rename(state, [(r"^(?!aggregator\.)", None), (r"^aggregator\.", "")])
    for key in [key for key in state if key.endswith("attn.qkv.bias")]:
        state[f"{key}_mask"] = torch.ones_like(state[key])
    first = rename(state, [(r"^(?!patch_embed\.)", None), (r"^patch_embed\.", ""), *DINO_KEYS])
    rest = rename(
        state, [(r"^patch_embed\.", None), (r"attn\.qkv\.bias_mask", "bias_mask"), *BLOCK_KEYS]
    )
    try:
        heads = rest["camera_token"].shape[-1] // len(rest["frame_blocks.0.q_norm.weight"])
        dino = vit_from(first, name, heads=heads, eps=1e-6)
    except KeyError:
        raise UserError(f"{name} is of another architecture; give VGGT's weights") from None
    with torch.device("meta"):
        vggt = VGGT(dino, depth=sum(key.endswith("q_norm.bias") for key in rest) // 2)
    return load_strict(vggt, rest | {f"dino.{k}": v for k, v in dino.state_dict().items()}, name)


def load_vggt(name: str) -> VGGT:
    """name: a hub name, or a folder that holds model.safetensors."""
    return vggt_from(read_safetensors(fetch(name, "model.safetensors"))[0], name)
