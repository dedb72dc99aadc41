"""CCMP's network (Sec. 3.1): the query becomes one token, and a ViT segments the target with it.

    source --extractor--> features --pooled under the query--> condition token (CDT)
    target --embedding--> [CLS, CDT, registers, patches] --blocks--> mask head, visibility head

The small preset adds two things: the query may enter at a later block, and cue.py may tell each
patch how it matches. Read losses.py next, then ttt.py.
"""

import copy
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import ModelConfig
from cue import Affinity, Appearance, cue_channels, dense_cue, first_guess
from pretrained.convnext import ConvNeXt
from pretrained.dino import normalise
from pretrained.vit import ViT


class Prediction(NamedTuple):
    logits: Tensor  # (B, 1, H, W), the object's mask in the target
    visibility: Tensor  # (B,), the logit of its being there at all


def pool_object(
    features: Tensor, query: Tensor, by_point: bool = False, tau: float = 1e-6
) -> Tensor:
    """z_s, the mean source feature under the query.

    features: (B, C, h, w). query: (B, 1, H, W) in [0, 1]. Returns (B, C).
    """
    # The paper says only "resized". Its release samples 4 pixels in 256, and so loses two thirds
    # of 8x8 objects; averaging keeps them all.
    weight = F.interpolate(query, features.shape[2:], mode="bilinear" if by_point else "area")
    return (features * weight).sum((2, 3)) / (weight.sum((2, 3)) + tau)


class ConvHead(nn.Sequential):
    """Two convolutions over the patch tokens, giving cells x cells logits for each."""

    def __init__(self, width: int, cue: int, cells: int) -> None:
        super().__init__(
            nn.Conv2d(width + cue, width // 2, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width // 2, cells * cells, 1),
            nn.PixelShuffle(cells),
        )


class CosineHead(nn.Module):
    """Appendix D, Eq. 5: a patch is the object if it resembles the updated condition token."""

    def __init__(self) -> None:
        super().__init__()
        self.tau, self.beta = nn.Parameter(torch.tensor(10.0)), nn.Parameter(torch.tensor(5.0))

    def forward(self, patches: Tensor, cdt: Tensor) -> Tensor:
        """patches: (B, D, h, w). cdt: (B, D). Returns logits (B, 1, h, w)."""
        return self.tau * F.cosine_similarity(patches, cdt[..., None, None])[:, None] - self.beta


class View:
    """A batch of pictures, with all that depends on no query. Each part is made on first use."""

    def __init__(self, model: "CCMP", image: Tensor) -> None:
        """image: (B, 3, H, W) in [0, 1]."""
        self.model, self.image, self.grid = model, image, model.backbone.grid(image)

    @cached_property
    def features(self) -> Tensor:
        """F_s, (B, C, h, w)."""
        if self.model.cfg.condition_block:
            return self.frozen_pass[1].late
        return self.model.extractor(normalise(self.image))

    @cached_property
    def tokens(self) -> Tensor:
        """(B, N, D), as they reach the block at which the query enters."""
        if self.model.cfg.condition_block:
            return self.frozen_pass[0]
        return self.model.backbone.embed(normalise(self.image))

    @cached_property
    def frozen_pass(self) -> tuple[Tensor, Appearance]:
        """Where the query enters late, one pass of the frozen ViT gives tokens and features."""
        vit, cfg = self.model.extractor, self.model.cfg
        assert isinstance(vit, ViT)
        states = vit.states(normalise(self.image))
        early, late = vit.early_and_late(states, self.grid)
        return states[cfg.condition_block], Appearance(self.image, early, late, cfg.cells)


class Pair:
    """A source and a target. Any number of queries and TTT steps can share one."""

    def __init__(self, source: View, target: View) -> None:
        self.source, self.target = source, target

    @cached_property
    def affinity(self) -> Affinity:
        return Affinity(self.source.frozen_pass[1], self.target.frozen_pass[1])

    @cached_property
    def back(self) -> "Pair":
        return Pair(self.target, self.source)


class CCMP(nn.Module):
    def __init__(self, cfg: ModelConfig, backbone: ViT, extractor: ViT | ConvNeXt) -> None:
        """With cfg.condition_block set, `backbone` and `extractor` are the same pretrained ViT."""
        super().__init__()
        self.cfg, self.extractor = cfg, extractor
        self.backbone = copy.deepcopy(backbone) if backbone is extractor else backbone
        if cfg.condition_block:  # the extractor's frozen pass stands in for these
            del self.backbone.embed, self.backbone.blocks[: cfg.condition_block]
        width, cue = backbone.width, cue_channels(cfg.cells) if cfg.cue else 0
        self.projector = nn.Linear(extractor.width, width)
        if cfg.cue:
            self.cue_projector = nn.Linear(cue, width, bias=False)
            nn.init.zeros_(self.cue_projector.weight)  # the pretrained blocks start undisturbed
        self.mask_head = ConvHead(width, cue, cfg.cells) if cfg.head == "conv" else CosineHead()
        self.visibility_head = nn.Sequential(
            nn.Linear(width + cue, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def pair(self, source: Tensor, target: Tensor) -> Pair:
        """source, target: (B, 3, H, W) in [0, 1]. Their sizes may differ."""
        return Pair(View(self, source), View(self, target))

    def condition(self, pair: Pair, query: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens [CLS, CDT, registers, patches], (B, 1 + N, D), and any cue (B, K, h, w).

        query: (B, 1, H, W) in [0, 1]. A pair of single pictures serves B queries at once.
        """
        cdt = self.projector(pool_object(pair.source.features, query, self.cfg.point_pool))
        x, cue = pair.target.tokens.expand(len(query), -1, -1), None
        if self.cfg.cue:
            cue = dense_cue(pair.affinity, query)
            hint = self.cue_projector(cue.flatten(2).mT)  # (B, h * w, D)
            x = x + F.pad(hint, (0, 0, x.shape[1] - hint.shape[1], 0))
        return torch.cat([x[:, :1], cdt[:, None].to(x), x[:, 1:]], dim=1), cue

    def decode(self, pair: Pair, x: Tensor, cue: Tensor | None) -> Prediction:
        """Both heads, on the tokens that leave any block."""
        patches = self.backbone.patch_map(x, pair.target.grid)  # (B, D, h, w)
        cls, cdt = self.backbone.norm(x[:, :2]).unbind(1)
        if self.cfg.head == "cosine":
            logits = self.mask_head(patches, cdt).float()
        else:
            logits = self.mask_head(
                patches if cue is None else torch.cat([patches, cue], 1)
            ).float()
        if cue is not None:
            logits = logits + F.interpolate(first_guess(cue), logits.shape[2:], mode="bilinear")
            # Whether the object is there depends on how well it matches where it seems to be.
            where = (
                F.interpolate(logits.detach(), cue.shape[2:], mode="area").flatten(2).softmax(-1)
            )
            cls = torch.cat([cls, (cue.flatten(2) * where).sum(-1)], dim=1)
        logits = F.interpolate(logits, pair.target.image.shape[2:], mode="bilinear")
        return Prediction(logits, self.visibility_head(cls).float()[:, 0])

    def forward(self, pair: Pair, query: Tensor) -> Prediction:
        x, cue = self.condition(pair, query)
        return self.decode(pair, self.backbone.run(x, pair.target.grid, self.backbone.blocks), cue)

    def with_auxiliary(self, pair: Pair, query: Tensor) -> tuple[Prediction, Prediction]:
        """The final prediction, and that of the same heads one block earlier (Sec. 3.3)."""
        x, cue = self.condition(pair, query)
        x = self.backbone.run(x, pair.target.grid, self.backbone.blocks[:-1])
        last = self.backbone.run(x, pair.target.grid, self.backbone.blocks[-1:])
        return self.decode(pair, last, cue), self.decode(pair, x, cue)

    def set_stage(self, stage: int) -> None:
        """Stage 1 trains what is new, stage 2 everything, and stage 3 the visibility head."""
        self.requires_grad_(stage != 3)
        self.visibility_head.requires_grad_(True)
        self.backbone.requires_grad_(stage == 2)
        self.extractor.requires_grad_(stage == 2 and not self.cfg.condition_block)
