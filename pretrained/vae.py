"""Wan2.1's video VAE: 1 + 4k frames of H x W become 1 + k latents of H / 8 x W / 8.

No latent depends on a later frame. Wan's own code feeds a few frames at a time through caches;
one pass over the whole clip, as here, gives the same result. Tensors are (B, C, T, H, W).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class VAEConfig:
    widths: tuple[int, ...] = (96, 192, 384, 384)  # at each resolution, from the finest
    depth: int = 2  # residual blocks at each; the decoder has one more
    channels: int = 16


class CausalConv(nn.Conv3d):
    """Padded with zeros all round in space, and only before the first frame in time."""

    def __init__(self, width: int, out: int, frames: int = 3, side: int = 3) -> None:
        super().__init__(width, out, (frames, side, side), padding=(0, side // 2, side // 2))

    def forward(self, x: Tensor) -> Tensor:
        reach = min(self.kernel_size[0], x.shape[2])  # a short clip never meets the earlier taps
        x = F.pad(x, (0, 0, 0, 0, reach - 1, 0))  # (B, C, reach - 1 + T, H, W)
        return F.conv3d(x, self.weight[:, :, -reach:], self.bias, padding=self.padding)


class RMSNorm(nn.Module):
    """Over the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        scale = self.gamma.view(-1, 1, 1, 1) * len(self.gamma) ** 0.5
        return F.normalize(x, dim=1).to(x) * scale.to(x)


def each_frame(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a 2D layer to every frame."""
    frames = x.transpose(1, 2).flatten(0, 1)  # (B * T, C, H, W)
    frames = layer(frames).unflatten(0, (len(x), -1))  # (B, T, C', H', W')
    return frames.transpose(1, 2)


class Residual(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.norm1 = RMSNorm(width)
        self.conv1 = CausalConv(width, out)
        self.norm2 = RMSNorm(out)
        self.conv2 = CausalConv(out, out)
        self.conv_shortcut = nn.Conv3d(width, out, 1) if width != out else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x)))  # (B, out, T, H, W)
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(hidden)))


class FrameAttention(nn.Module):
    """One head, within each frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = RMSNorm(width)
        self.to_qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(3).permute(0, 2, 3, 1)  # (B, T, H * W, C)
        q, k, v = self.to_qkv(tokens).chunk(3, dim=-1)
        attended = self.proj(F.scaled_dot_product_attention(q, k, v))  # (B, T, H * W, C)
        return x + attended.permute(0, 3, 1, 2).reshape(x.shape)


class Down(nn.Module):
    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(width, width, 3, 2))
        self.time_conv = nn.Conv3d(width, width, (3, 1, 1), (2, 1, 1)) if in_time else None

    def forward(self, x: Tensor) -> Tensor:
        x = each_frame(self.resample, x)  # (B, C, T, H / 2, W / 2)
        if self.time_conv and x.shape[2] > 1:  # frame 0 passes untouched, and opens a window too
            x = torch.cat([x[:, :, :1], self.time_conv(x)], dim=2)  # T becomes 1 + (T - 1) / 2
        return x


class Up(nn.Module):
    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        double = nn.Upsample(scale_factor=2)
        self.resample = nn.Sequential(double, nn.Conv2d(width, width // 2, 3, padding=1))
        self.time_conv = CausalConv(width, 2 * width, side=1) if in_time else None

    def forward(self, x: Tensor) -> Tensor:
        if self.time_conv and x.shape[2] > 1:  # each frame but the first becomes two
            doubled = self.time_conv(x[:, :, 1:])  # (B, 2C, T - 1, H, W)
            pairs = torch.stack(doubled.chunk(2, dim=1), dim=3)  # (B, C, T - 1, 2, H, W)
            x = torch.cat([x[:, :, :1], pairs.flatten(2, 3)], dim=2)  # (B, C, 2T - 1, H, W)
        return each_frame(self.resample, x)  # C halves, and H and W double


def middle(width: int) -> nn.Sequential:
    return nn.Sequential(Residual(width, width), FrameAttention(width), Residual(width, width))


def residuals(width: int, out: int, count: int) -> nn.Sequential:
    blocks = nn.Sequential()
    for _ in range(count):
        blocks.append(Residual(width, out))
        width = out
    return blocks


class Encoder(nn.Sequential):
    """(B, 3, 1 + 4k, H, W) -> (B, 2C, 1 + k, H / 8, W / 8). The layers run in the order given."""

    def __init__(self, cfg: VAEConfig) -> None:
        super().__init__()
        width = cfg.widths[0]
        self.conv_in = CausalConv(3, width)
        self.down_blocks = nn.Sequential()
        for level, out in enumerate(cfg.widths):
            self.down_blocks.extend(residuals(width, out, cfg.depth))
            if level < 3:
                self.down_blocks.append(Down(out, in_time=level > 0))
            width = out
        self.mid_block = middle(width)
        self.norm_out = RMSNorm(width)
        self.silu = nn.SiLU()
        self.conv_out = CausalConv(width, 2 * cfg.channels)


class Decoder(nn.Sequential):
    """(B, C, 1 + k, h, w) -> (B, 3, 1 + 4k, 8h, 8w). The layers run in the order given."""

    def __init__(self, cfg: VAEConfig) -> None:
        super().__init__()
        width = cfg.widths[-1]
        self.conv_in = CausalConv(cfg.channels, width)
        self.mid_block = middle(width)
        self.up_blocks = nn.Sequential()
        for level, out in enumerate(reversed(cfg.widths)):
            block = residuals(width, out, cfg.depth + 1)
            if level < 3:
                block.add_module("up", Up(out, in_time=level < 2))
            self.up_blocks.append(block)
            width = out // 2
        self.norm_out = RMSNorm(cfg.widths[0])
        self.silu = nn.SiLU()
        self.conv_out = CausalConv(cfg.widths[0], 3)


class WanVAE(nn.Module):
    stride = 4, 8  # frames, and pixels along each side, of one latent cell
    spacing = 1  # between the RoPE positions of two latent frames
    mean: Tensor
    deviation: Tensor

    def __init__(self, cfg: VAEConfig) -> None:
        super().__init__()
        self.channels = cfg.channels
        self.encoder = Encoder(cfg)
        self.decoder = Decoder(cfg)
        self.quant_conv = nn.Conv3d(2 * cfg.channels, 2 * cfg.channels, 1)
        self.post_quant_conv = nn.Conv3d(cfg.channels, cfg.channels, 1)
        self.register_buffer("mean", torch.zeros(cfg.channels, 1, 1, 1))
        self.register_buffer("deviation", torch.ones(cfg.channels, 1, 1, 1))

    def encode(self, video: Tensor) -> Tensor:
        """Pixels in [-1, 1] -> the mean of their latent, standardised."""
        assert video.shape[2] % 4 == 1, "the frames beyond 1 + 4k would be lost"
        moments = self.quant_conv(self.encoder(video))  # (B, 2C, Tz, h, w): mean, log-variance
        z = moments[:, : self.channels]  # (B, C, Tz, h, w)
        return (z - self.mean) / self.deviation

    def decode(self, z: Tensor) -> Tensor:
        """A standardised latent (B, C, Tz, h, w) -> pixels (B, 3, T, H, W) in [-1, 1]."""
        z = z * self.deviation + self.mean
        return self.decoder(self.post_quant_conv(z)).clamp(-1, 1)
