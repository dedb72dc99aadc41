"""What stands in for Wan's VAE in the small XTrack: the pixels, shrunk and rearranged."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Brightness and two hues. The hues are stretched, since they are what tells objects apart.
OPPONENT = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [2.0, -2.0, 0.0], [-1.0, -1.0, 2.0]])
SHRINK = 3


def mix(matrix: Tensor, video: Tensor) -> Tensor:
    """Another basis for the colours. Autocast would round a matrix product."""
    return (matrix.to(video)[..., None, None, None] * video[:, None]).sum(2)


class PixelCodec(nn.Module):
    """A cell is 2 x 2 averages of 3 x 3 pixels. It has no parameters. Tensors are (B, C, T, H, W).

    Each frame stays a latent of its own: four frames of a head camera at 6 a second have too
    little in common to share a token.
    """

    stride = 1, 2 * SHRINK
    spacing = 8  # far apart, so that what stage 1 learned within a frame does not blur across them

    def encode(self, video: Tensor) -> Tensor:
        small = mix(OPPONENT, F.avg_pool3d(video, (1, SHRINK, SHRINK)))  # (B, 3, T, 2h, 2w)
        return F.pixel_unshuffle(small.transpose(1, 2), 2).transpose(1, 2)  # (B, 12, T, h, w)

    def decode(self, z: Tensor) -> Tensor:
        small = F.pixel_shuffle(z.transpose(1, 2), 2).transpose(1, 2)  # (B, 3, T, 2h, 2w)
        planes = mix(OPPONENT.inverse(), small).flatten(1, 2)  # (B, 3T, 2h, 2w)
        return F.interpolate(planes, scale_factor=SHRINK, mode="bilinear").unflatten(1, (3, -1))
