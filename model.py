"""CCMP's network (Sec. 3.1): the query becomes one token, and a ViT segments the target with it.

    source --extractor--> features --pooled under the query--> condition token (CDT)
    target --embedding--> [CLS, CDT, registers, patches] --blocks--> mask head, visibility head

The source I_s is the picture in which the object is marked, the query M_s is that mask, and the
target I_t is the picture to search. Registers are DINO's few extra tokens, which the paper does not
mention. "The release" is the authors' published code, which sometimes differs from their paper.

B is the batch, H x W the pixels, h x w the patches, C the source features' channels, N the tokens
and D their width. Start at CCMP.forward. Read losses.py next, then ttt.py.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.flags import flag
from pretrained.convnext import ConvNeXt
from pretrained.dino import DINOV3_VIT, normalise
from pretrained.vit import ViT


@dataclass(frozen=True)
class ModelConfig:
    """CCMP's network (Sec. 3.1)"""

    backbone: str = flag(DINOV3_VIT, "the ViT, by hub name or path; DINOv2 gives Table 5's row")
    extractor: str | None = flag(None, "of source features (default: ConvNeXt-L, or a DINOv2 ViT)")
    size: int = flag(512, "side of the network's input, in pixels", least=32, most=2048)
    head: Literal["conv", "cosine"] = flag("conv", "the mask head; cosine is Appendix D's")
    cells: int = flag(1, "mask logits along each side of a patch", least=1, most=16)
    # These two make SplitCCMP, at the end of this file.
    condition_block: int = flag(0, "the block at which the query enters; those before are frozen")
    encoder_blocks: int = flag(0, "how many blocks follow from there; 0 for all that are left")
    letterbox: bool = True  # pad pictures to a square at test time, as the release does
    point_pool: bool = False  # shrink the query as the release does; see pool_object


class Prediction(NamedTuple):
    logits: Tensor  # (B, 1, H, W), the object's mask in the target
    visibility: Tensor  # (B,), the logit of its being there at all


def pool_object(
    features: Tensor, query: Tensor, by_point: bool = False, tau: float = 1e-6
) -> Tensor:
    """Mask pooling (Sec. 3.1): z_s = sum(M_s F_s) / (sum(M_s) + tau), the object's mean feature.

    features: (B, C, h, w). query: (B, 1, H, W) in [0, 1]. Returns (B, C).
    """
    # The paper says only that the mask is "resized". The release does so bilinearly (by_point),
    # which reads 4 of a patch's 256 pixels and can miss a small object. Averaging never does.
    mode = "bilinear" if by_point else "area"
    weight = F.interpolate(query, features.shape[2:], mode=mode)  # (B, 1, h, w)
    return (features * weight).sum((2, 3)) / (weight.sum((2, 3)) + tau)


class ConvHead(nn.Sequential):
    """The mask head's two convolutions: (B, channels, h, w) -> (B, 1, h * cells, w * cells)."""

    def __init__(self, channels: int, hidden: int, cells: int) -> None:
        super().__init__(
            nn.Conv2d(channels, hidden, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(hidden, cells * cells, 1),
            nn.PixelShuffle(cells),  # ours, for finer masks; it does nothing if cells is 1
        )


class CosineHead(nn.Module):
    """CCMP Eq. 5 (Appendix D): a patch is the object if it is like the updated condition token."""

    def __init__(self) -> None:
        super().__init__()
        self.tau = nn.Parameter(torch.tensor(10.0))
        self.beta = nn.Parameter(torch.tensor(5.0))

    def forward(self, patches: Tensor, cdt: Tensor) -> Tensor:
        """patches: (B, D, h, w). cdt: (B, D). Returns logits (B, 1, h, w), before the sigmoid."""
        cosine = F.cosine_similarity(patches, cdt[:, :, None, None])  # (B, h, w)
        return self.tau * cosine[:, None] - self.beta


class View:
    """A batch of pictures, and what the network makes of them before it sees any query."""

    def __init__(self, model: "CCMP", image: Tensor) -> None:
        self.model = model
        self.image = image  # (B, 3, H, W) in [0, 1]
        self.grid = model.backbone.grid(image)  # h, w
        self.cache: dict[nn.Module, Tensor] = {}

    @property
    def features(self) -> Tensor:
        """As a source: F_s, (B, C, h, w)."""
        return self.through(self.model.extractor)

    @property
    def tokens(self) -> Tensor:
        """As a target: [CLS, registers, patches], (B, N, D)."""
        return self.through(self.model.backbone.embed)

    def through(self, network: nn.Module) -> Tensor:
        """A frozen network runs once, however many queries and TTT steps ask for its output."""
        if any(p.requires_grad for p in network.parameters()):
            return network(normalise(self.image))
        if network not in self.cache:
            self.cache[network] = network(normalise(self.image))
        return self.cache[network]


class Pair:
    """A source and a target. Any number of queries can share one."""

    def __init__(self, source: View, target: View) -> None:
        self.source = source
        self.target = target

    @cached_property
    def back(self) -> "Pair":
        """The same two with their roles swapped, for the cycle."""
        return type(self)(self.target, self.source)


@dataclass
class Input:
    """What the ViT's blocks are given: x_input of Sec. 3.1, and the picture that it came from."""

    tokens: Tensor  # (B, 1 + N, D): [CLS, CDT, registers, patches]
    target: View


class CCMP(nn.Module):
    """Figure 2. Its source feature extractor is `extractor`, its transformer encoder `backbone`,
    and its multi-task decoder the two heads. small/ccmp.py extends it by overriding methods.
    """

    tunes_extractor = True  # whether stage 2 of train.py unfreezes the extractor too

    def __init__(self, cfg: ModelConfig, backbone: ViT, extractor: ViT | ConvNeXt) -> None:
        super().__init__()
        self.cfg = cfg
        self.extractor = extractor
        self.backbone = backbone
        self.projector = nn.Linear(extractor.width, backbone.width)
        self.add_heads(backbone.width)

    def add_heads(self, channels: int) -> None:
        self.mask_head: nn.Module
        if self.cfg.head == "conv":
            self.mask_head = ConvHead(channels, self.backbone.width // 2, self.cfg.cells)
        else:
            self.mask_head = CosineHead()
        # The paper's "CLS Head".
        self.visibility_head = nn.Sequential(
            nn.Linear(channels, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def view(self, image: Tensor) -> View:
        return View(self, image)

    def pair_of(self, source: View, target: View) -> Pair:
        return Pair(source, target)

    def pair(self, source: Tensor, target: Tensor) -> Pair:
        """source, target: (B, 3, H, W) in [0, 1]. Their sizes may differ."""
        return self.pair_of(self.view(source), self.view(target))

    def forward(self, pair: Pair, query: Tensor) -> Prediction:
        """query: (B, 1, H, W) in [0, 1]. A pair of single pictures serves B queries at once."""
        given = self.condition(pair, query)
        x = self.backbone.run(given.tokens, pair.target.grid, self.backbone.blocks)  # (B, 1 + N, D)
        return self.decode(x, given)

    def condition(self, pair: Pair, query: Tensor) -> Input:
        """Make the condition token, and put it among the target's tokens."""
        z_s = pool_object(pair.source.features, query, self.cfg.point_pool)  # (B, C)
        x = pair.target.tokens.expand(len(query), -1, -1)  # (B, N, D)
        cdt = self.projector(z_s)[:, None].to(x)  # (B, 1, D)
        tokens = torch.cat([x[:, :1], cdt, x[:, 1:]], dim=1)  # (B, 1 + N, D)
        return Input(tokens, pair.target)

    def decode(self, x: Tensor, given: Input) -> Prediction:
        """The multi-task decoder. x: (B, 1 + N, D), the tokens that leave any block."""
        patches = self.backbone.patch_map(x, given.target.grid)  # (B, D, h, w)
        cls, cdt = self.backbone.norm(x[:, :2]).unbind(1)  # each (B, D)
        logits = self.mask_logits(patches, cdt, given)  # (B, 1, h, w), if cells is 1
        visibility = self.visibility_logit(cls, logits, given)  # (B,)
        size = given.target.image.shape[2:]
        logits = F.interpolate(logits, size, mode="bilinear")  # (B, 1, H, W)
        return Prediction(logits, visibility)

    # The paper's heads read the tokens alone. A subclass's may also use the other arguments.

    def mask_logits(self, patches: Tensor, cdt: Tensor, given: Input) -> Tensor:
        if self.cfg.head == "cosine":
            return self.mask_head(patches, cdt).float()
        return self.mask_head(patches).float()

    def visibility_logit(self, cls: Tensor, logits: Tensor, given: Input) -> Tensor:
        return self.visibility_head(cls).float()[:, 0]

    def with_auxiliary(self, pair: Pair, query: Tensor) -> tuple[Prediction, Prediction]:
        """The final prediction, and one from the second-to-last block for L_aux (Sec. 3.3)."""
        given = self.condition(pair, query)
        blocks = self.backbone.blocks
        before_last = self.backbone.run(given.tokens, pair.target.grid, blocks[:-1])
        last = self.backbone.run(before_last, pair.target.grid, blocks[-1:])
        return self.decode(last, given), self.decode(before_last, given)


# The same network at a laptop's size, for --preset nano. The paper's token enters at block 0.


class SplitView(View):
    """The frozen blocks run once, and give both the source's features and the target's tokens."""

    @cached_property
    def tokens(self) -> Tensor:
        vit = self.model.extractor
        assert isinstance(vit, ViT)
        x = vit.embed(normalise(self.image))  # (B, N, D)
        return vit.run(x, self.grid, vit.blocks[: self.model.cfg.condition_block])

    @property
    def features(self) -> Tensor:
        h, w = self.grid
        return self.tokens[:, -h * w :].mT.unflatten(2, self.grid)  # (B, D, h, w)


class SplitCCMP(CCMP):
    """One ViT, cut at cfg.condition_block: before it is the extractor, and after it the encoder."""

    extractor: ViT
    tunes_extractor = False

    def __init__(self, cfg: ModelConfig, vit: ViT) -> None:
        backbone = copy.deepcopy(vit)
        del backbone.embed
        del backbone.blocks[: cfg.condition_block]
        if cfg.encoder_blocks:
            del backbone.blocks[cfg.encoder_blocks :]
        super().__init__(cfg, backbone, extractor=vit)
        # The source's features are tokens like the target's. So this starts the CDT as a patch of
        # the object, to which the pretrained blocks already attend. A random one learns far slower.
        self.projector.weight.data.zero_().fill_diagonal_(1)  # the identity
        nn.init.zeros_(self.projector.bias)

    def view(self, image: Tensor) -> View:
        return SplitView(self, image)
