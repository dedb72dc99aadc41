"""DINOv3's ConvNeXt, as far as CCMP reads it: three of its four stages. dino.py loads it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrained.linear import Linear


@dataclass(frozen=True)
class ConvNeXtConfig:
    """The defaults are ConvNeXt-L."""

    widths: tuple[int, ...] = (192, 384, 768)
    depths: tuple[int, ...] = (3, 3, 27)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a (B, C, h, w) map."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.pwconv1 = Linear(width, 4 * width)
        self.pwconv2 = Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        """x: (B, C, h, w)."""
        y = self.dwconv(x).permute(0, 2, 3, 1)  # (B, h, w, C)
        y = F.gelu(self.pwconv1(self.norm(y)))  # (B, h, w, 4C)
        y = self.gamma * self.pwconv2(y)  # (B, h, w, C)
        return x + y.permute(0, 3, 1, 2)


class ConvNeXt(nn.Module):
    def __init__(self, cfg: ConvNeXtConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.width = cfg.widths[-1]
        self.recompute = False  # activation checkpointing
        stem = nn.Sequential(nn.Conv2d(3, cfg.widths[0], 4, 4), ChannelNorm(cfg.widths[0], 1e-6))
        self.downsample_layers = nn.ModuleList([stem])
        for narrow, wide in zip(cfg.widths, cfg.widths[1:], strict=False):
            halve = nn.Sequential(ChannelNorm(narrow, 1e-6), nn.Conv2d(narrow, wide, 2, 2))
            self.downsample_layers.append(halve)
        self.stages = nn.ModuleList()
        for width, depth in zip(cfg.widths, cfg.depths, strict=True):
            self.stages.append(nn.ModuleList(Block(width) for _ in range(depth)))

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W), normalised -> the third stage's raw output (B, C, H/16, W/16)."""
        x = image.contiguous(memory_format=torch.channels_last)  # makes the permutes free
        for downsample, stage in zip(self.downsample_layers, self.stages, strict=True):
            x = downsample(x)  # (B, C, h, w), at 1/4, 1/8 and then 1/16 of the picture
            for block in stage.children():
                if self.recompute and torch.is_grad_enabled():
                    x = checkpoint(block, x, use_reentrant=False)
                else:
                    x = block(x)
        return x
