"""The small CCMP's two additions to model.SplitCCMP: deeper features, and a hint from cue.py."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.flags import flag
from common.lazy import lazy
from losses import LossConfig
from model import CCMP, Input, ModelConfig, Pair, SplitCCMP, View
from pretrained.convnext import ConvNeXt
from pretrained.dino import normalise
from pretrained.vit import ViT
from small.cue import Affinity, Appearance, cue_channels, dense_cue, first_guess


@dataclass(frozen=True)
class SmallConfig(ModelConfig):
    """What the small CCMP adds to the paper's network"""

    cue: bool = flag(False, "also give each target patch its dense match with the query")


@dataclass(frozen=True)
class SmallLossConfig(LossConfig):
    """What the small CCMP's losses add"""

    absent_masks: bool = True  # apply the mask and cycle losses where the object is absent too

    def mask_weight(self, visible: Tensor) -> Tensor:
        return super().mask_weight(visible) if self.absent_masks else visible


class FrozenView(View):
    """One pass of the frozen ViT gives both the source's features and the target's tokens."""

    model: "LateCCMP"

    @property
    def features(self) -> Tensor:
        return self.appearance.late

    @property
    def tokens(self) -> Tensor:
        return self.frozen_pass[0]

    @property
    def appearance(self) -> Appearance:
        return self.frozen_pass[1]

    @lazy
    def frozen_pass(self) -> tuple[Tensor, Appearance]:
        vit = self.model.extractor
        cfg = self.model.cfg
        states = vit.states(normalise(self.image))  # depth + 1 of (B, N, D)
        early, late = vit.early_and_late(states, self.grid)  # each (B, D, h, w)
        return states[cfg.condition_block], Appearance(self.image, early, late, cfg.cells)


class LateCCMP(SplitCCMP):
    """The source's features are those of the frozen ViT's last block."""

    cfg: SmallConfig

    def __init__(self, cfg: SmallConfig, vit: ViT) -> None:
        super().__init__(cfg, vit)
        self.projector.reset_parameters()  # those features are unlike the target's tokens

    def view(self, image: Tensor) -> FrozenView:
        return FrozenView(self, image)


class CuedPair(Pair):
    source: FrozenView
    target: FrozenView

    @lazy
    def affinity(self) -> Affinity:
        return Affinity(self.source.appearance, self.target.appearance)


@dataclass
class CuedInput(Input):
    cue: Tensor  # (B, K, h, w)


class CuedCCMP(LateCCMP):
    """The dense cue is added to the patch tokens, and shown to both heads."""

    def add_heads(self, channels: int) -> None:
        cue = cue_channels(self.cfg.cells)
        self.cue_projector = nn.Linear(cue, self.backbone.width, bias=False)
        nn.init.zeros_(self.cue_projector.weight)  # the pretrained blocks start undisturbed
        super().add_heads(channels + cue)

    def pair_of(self, source: View, target: View) -> CuedPair:
        return CuedPair(source, target)

    def condition(self, pair: Pair, query: Tensor) -> CuedInput:
        assert isinstance(pair, CuedPair)
        given = super().condition(pair, query)
        cue = dense_cue(pair.affinity, query)  # (B, K, h, w)
        hint = self.cue_projector(cue.flatten(2).mT)  # (B, h * w, D)
        in_front = given.tokens.shape[1] - hint.shape[1]  # CLS, the CDT and any registers
        hint = F.pad(hint, (0, 0, in_front, 0))  # (B, 1 + N, D)
        return CuedInput(given.tokens + hint, given.target, cue)

    def mask_logits(self, patches: Tensor, cdt: Tensor, given: Input) -> Tensor:
        """The head corrects the cue's own guess."""
        assert isinstance(given, CuedInput)
        if self.cfg.head == "conv":
            patches = torch.cat([patches, given.cue], dim=1)  # (B, D + K, h, w)
        logits = super().mask_logits(patches, cdt, given)
        return logits + F.interpolate(first_guess(given.cue), logits.shape[2:], mode="bilinear")

    def visibility_logit(self, cls: Tensor, logits: Tensor, given: Input) -> Tensor:
        """Whether the object is there depends on how well it matches where it seems to be."""
        assert isinstance(given, CuedInput)
        by_patch = F.interpolate(logits.detach(), given.cue.shape[2:], mode="area")  # (B, 1, h, w)
        where = by_patch.flatten(2).softmax(-1)  # (B, 1, h * w)
        cue_there = (given.cue.flatten(2) * where).sum(-1)  # (B, K)
        return super().visibility_logit(torch.cat([cls, cue_there], dim=1), logits, given)


def build_ccmp(cfg: SmallConfig, backbone: ViT, extractor: ViT | ConvNeXt | None = None) -> CCMP:
    """The class that the settings ask for. The extractor's default is the backbone's twin."""
    if cfg.cue:
        return CuedCCMP(cfg, backbone)
    if cfg.encoder_blocks:
        return SplitCCMP(cfg, backbone)
    if cfg.condition_block:
        return LateCCMP(cfg, backbone)
    return CCMP(cfg, backbone, extractor or copy.deepcopy(backbone))
