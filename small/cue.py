"""The dense cue: a few numbers for each target patch that say how it matches the query.

It is not in the paper. A lone condition token needs days of training to find anything; with the
cue, the small model needs minutes. Nothing here is learned, and all of it is differentiable in the
query, so the cycle loss and test-time training work unchanged.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from common.lazy import lazy
from small.colour import colour_bins

TEMPERATURE = 0.03  # of a softmax over cosines
RIDGE = 1.0


def cue_channels(cells: int) -> int:
    return 13 + cells * cells


def full_precision(x: Tensor) -> torch.autocast:
    """Sharp softmaxes and a linear solve need more than bfloat16."""
    return torch.autocast(x.device.type, enabled=False)


def shrink(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """Average (B, C, H, W) over a grid whose cells need not be whole pixels."""
    return F.avg_pool2d(F.interpolate(x, (4 * grid[0], 4 * grid[1]), mode="bilinear"), 4)


@dataclass
class Appearance:
    """One picture for the cue."""

    image: Tensor  # (B, 3, H, W) in [0, 1]
    early: Tensor  # (B, D, h, w)
    late: Tensor  # (B, D, h, w)
    cells: int

    @lazy
    def grid(self) -> tuple[int, int]:
        return self.late.shape[2], self.late.shape[3]

    @lazy
    def cell_grid(self) -> tuple[int, int]:
        return self.grid[0] * self.cells, self.grid[1] * self.cells

    @lazy
    def units(self) -> list[Tensor]:
        """Early and late features of length 1, each (B, N, D)."""
        return [F.normalize(f.float().flatten(2).mT, dim=-1) for f in (self.early, self.late)]

    @lazy
    def joint(self) -> Tensor:
        return torch.cat(self.units, dim=-1) / 2**0.5

    @lazy
    def centred(self) -> Tensor:
        """X of the regression, (B, N, 2D)."""
        return self.joint - self.joint.mean(1, keepdim=True)

    @lazy
    def ridge_factor(self) -> Tensor:
        """L, with L L^T = X^T X + lambda I, or X X^T + lambda I if that is the smaller."""
        x = self.centred
        gram = x @ x.mT if x.shape[1] < x.shape[2] else x.mT @ x
        penalty = RIDGE * torch.eye(gram.shape[1], device=x.device)
        return torch.linalg.cholesky_ex(gram + penalty).L

    def regress(self, y: Tensor) -> Tensor:
        """The weights (B, 2D, 1) of a ridge regression from the patches to y, (B, N, 1)."""
        x = self.centred
        factor = self.ridge_factor

        def solve(b: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, b, upper=False)
            return torch.linalg.solve_triangular(factor.mT, half, upper=True)

        return x.mT @ solve(y) if x.shape[1] < x.shape[2] else solve(x.mT @ y)

    @lazy
    def colour_bins(self) -> Tensor:
        """(B, cells of the picture, 196)."""
        return colour_bins(shrink(self.image, self.cell_grid).flatten(2))

    @lazy
    def histogram(self) -> Tensor:
        """(B, 1, 196)."""
        return self.colour_bins.mean(1, keepdim=True)


class Affinity:
    """How target patches relate to source patches, whatever the query. Maps are (B, Nt, Ns)."""

    def __init__(self, source: Appearance, target: Appearance) -> None:
        self.source = source
        self.target = target
        with full_precision(source.image):
            early = target.units[0] @ source.units[0].mT  # cosines
            late = target.units[1] @ source.units[1].mT
            joint = (early + late) / 2
            self.best = joint.amax(2, keepdim=True)  # (B, Nt, 1)
            self.pull = [(cosine / TEMPERATURE).softmax(2) for cosine in (late, joint)]
            self.push = [(cosine / TEMPERATURE).softmax(1) for cosine in (late, joint)]


def dense_cue(affinity: Affinity, query: Tensor) -> Tensor:
    """query: (B, 1, H, W) in [0, 1]. Returns (B, cue_channels, h, w), on the target's grid."""
    with full_precision(query):
        features = feature_cue(affinity, query)  # (B, 13, h, w)
        colour = colour_odds(affinity.source, affinity.target, query)  # (B, 1, h * cells, ...)
        return torch.cat([features, F.pixel_unshuffle(colour, affinity.target.cells)], dim=1)


def feature_cue(affinity: Affinity, query: Tensor) -> Tensor:
    """Several ways to match the query's features. Each is (B, Nt, 1) until they are joined."""
    source = affinity.source
    target = affinity.target
    q = F.interpolate(query, source.grid, mode="area").flatten(2).mT  # (B, Ns, 1)
    q = q / (q.amax(1, keepdim=True) + 1e-6)
    area = q.mean(1, keepdim=True)  # (B, 1, 1)

    # Cosine to the pooled object, by early features and by late ones.
    pooled = [F.normalize(s.mT @ q, dim=1) for s in source.units]  # each (B, D, 1)
    cosines = [t @ z for t, z in zip(target.units, pooled, strict=True)]
    below_best = (cosines[1] - cosines[1].amax(1, keepdim=True)).clamp(min=-0.5)
    # Each target patch reads the query where it matches; each query patch votes for its match.
    pulled = [weights @ q for weights in affinity.pull]
    pushed = [torch.log1p(weights @ q) for weights in affinity.push]
    # A ridge regression from the source's patches to the query, applied to the target's.
    w = source.regress(q - area)  # (B, 2D, 1)
    ridge = target.joint @ w - source.joint.mean(1, keepdim=True) @ w + area

    channels = [
        to_peak(ridge),  # first_guess reads this one
        ridge,
        *cosines,
        *pulled,
        *pushed,
        to_peak(pulled[1]),
        to_peak(pushed[1]),
        4 * below_best,
        affinity.best.expand_as(ridge),
        (area + 1e-4).log().expand_as(ridge) / 5,
    ]
    return torch.cat(channels, dim=2).mT.unflatten(2, target.grid)


def to_peak(x: Tensor) -> Tensor:
    """Scaled by its peak, so that a faint match of a tiny object still stands out."""
    return x / (x.amax(1, keepdim=True).relu() + 0.02)


def colour_odds(source: Appearance, target: Appearance, query: Tensor) -> Tensor:
    """How much more common each target cell's colour is on the object than in both pictures."""
    weight = shrink(query, source.cell_grid).flatten(2)  # (B, 1, the source's cells)
    on_object = weight @ source.colour_bins / (weight.sum(2, keepdim=True) + 1e-6)  # (B, 1, 196)
    at_large = (source.histogram + target.histogram) / 2
    odds = ((on_object + 1e-3) / (at_large + 1e-3)).log() / 3
    return (odds @ target.colour_bins.mT).unflatten(2, target.cell_grid)


def first_guess(cue: Tensor) -> Tensor:
    """Logits (B, 1, h, w) from the regression alone, which the mask head learns to correct."""
    return 10 * (cue[:, :1] - 0.55)
