"""From two photos and a query to a mask. predict.py and evaluate.py both take this path."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.flags import flag
from common.masks import letterbox, unletterbox
from common.pixels import coverage, image_tensor, mask_tensor
from common.runtime import Runtime
from inference.sharpen import WHOLE, put_back, sharpen
from model import CCMP, View
from pretrained.sam import load_image_sam
from training.checkpoint import SHIPPED_CCMP
from ttt import TTTConfig, predict_with_ttt

QUERIES_AT_ONCE = 8


@dataclass(frozen=True)
class MatchConfig:
    """Finding the object with CCMP"""

    checkpoint: Path | None = flag(
        None, "a model.safetensors or the authors' .pth (default: shipped)"
    )
    size: int | None = flag(None, "input size (default: the checkpoint's)", least=32, most=2048)
    ttt: bool = flag(False, "adapt to each pair before predicting")
    refine: bool = flag(True, "sharpen masks with SAM 2; off by default on the benchmarks")
    second_look: bool = flag(True, "a small model checks its answer, and looks closer")
    sam: str = flag("facebook/sam2.1-hiera-tiny", "SAM 2, by hub name or path")
    memories: int = flag(4, "frames that SAM 2 remembers; its own 7 are slower", least=2, most=7)
    visible_above: float = flag(
        0.5, "an object counts as not visible below this confidence", most=1
    )
    backbone: str | None = flag(None, "where a checkpoint's frozen ViT is, if it moved")


class Match(NamedTuple):
    mask: np.ndarray  # (H, W) bool; the best guess, however low the confidence
    confidence: float  # that the object is visible


class Guess(NamedTuple):
    logits: Tensor  # (h, w)
    visibility: float  # a logit
    crop: np.ndarray = WHOLE  # the box of the target that the logits cover
    likeness: float = 0.0  # to the query, which adds to that logit


class Picture(NamedTuple):
    photo: np.ndarray  # (H, W, 3) uint8
    view: View  # keeps the network's features, for every query from or into this photo


class Matcher:
    """The network's own answer, sharpened by SAM 2 if `cfg.refine`. start.py loads one."""

    def __init__(
        self,
        model: CCMP,
        cfg: MatchConfig,
        runtime: Runtime,
        ttt: dict[str, TTTConfig] | None = None,
        as_published: bool = False,
    ) -> None:
        """ttt: the settings of test-time training for each task, if there is to be any.

        as_published: lose the small queries that the release loses, to reproduce its scores.
        """
        self.model = model
        self.cfg = cfg
        self.ttt = ttt or {}
        self.as_published = as_published
        self.checkpoint = cfg.checkpoint or SHIPPED_CCMP
        if model.backbone.cfg.rope_bf16 and runtime.dtype == torch.bfloat16:
            # The authors' checkpoint was scored in float16, which only GPUs do well.
            on_gpu = runtime.device.type == "cuda"
            runtime = replace(runtime, dtype=torch.float16 if on_gpu else torch.float32)
        self.runtime = runtime
        self.sam = load_image_sam(cfg.sam, runtime.device) if cfg.refine else None

    def steps(self) -> list[str]:
        """The names of what `guess` does."""
        if not self.ttt:
            return ["CCMP"]
        blocks = len(self.model.backbone.blocks)
        most = min(blocks, max(cfg.ttt_layers for cfg in self.ttt.values()))
        return ["CCMP", f"test-time training of up to {most} blocks"]

    def __str__(self) -> str:
        steps = [*self.steps(), "SAM 2"] if self.sam else self.steps()
        weights = self.cfg.checkpoint or "the shipped small model"
        method = f"{' + '.join(steps)} at {self.model.cfg.size} pixels"
        return f"{method}\nweights: {weights}\ndevice: {self.runtime}"

    def believes(self, match: Match) -> bool:
        """Whether the object counts as visible."""
        return match.confidence >= self.cfg.visible_above and bool(match.mask.any())

    def picture(self, photo: np.ndarray, size: int | None = None) -> Picture:
        size, patch = size or self.model.cfg.size, self.model.backbone.cfg.patch
        if self.model.cfg.letterbox:
            pixels = letterbox(photo, size)
        else:  # as many patches as a square would have, in the photo's own shape
            zoom = size / math.sqrt(photo.size / 3) / patch
            height, width = (max(1, round(n * zoom)) * patch for n in photo.shape[:2])
            pixels = np.array(
                Image.fromarray(photo).resize((width, height), Image.Resampling.BICUBIC)
            )
        return Picture(photo, self.model.view(image_tensor(pixels, self.runtime.device)))

    def query(self, mask: np.ndarray, view: View) -> Tensor:
        """(H, W) bool -> (1, 1, h, w) in [0, 1], placed as the view's picture is."""
        cfg, shape = self.model.cfg, view.image.shape[2:]
        if not cfg.letterbox:
            return coverage(mask, shape)
        query = mask_tensor(letterbox(mask, cfg.size))
        seen = F.interpolate(query, view.grid, mode="bilinear") if cfg.point_pool else query
        if seen.any() or self.as_published:
            return query
        # The object fell between the sampled pixels. Fill the patches that it touches.
        side = max(mask.shape)
        square = np.pad(mask, [((side - n) // 2, (side - n + 1) // 2) for n in mask.shape])
        cover = coverage(square, view.grid)
        return F.interpolate(cover / cover.max().clamp(min=1e-12), shape)

    def answer(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None = None,
    ) -> list[Guess]:
        """The network's own answers, on the CPU."""
        pair = self.model.pair_of(source.view, target.view)
        queries = torch.cat([self.query(mask, source.view) for mask in masks])
        queries = queries.to(self.runtime.device)
        if ttt:
            parts = [
                predict_with_ttt(self.model, pair, q, ttt, self.runtime) for q in queries.split(1)
            ]
        else:
            parts = [self.model(pair, some) for some in queries.split(QUERIES_AT_ONCE)]
        logits, visibility = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
        return list(map(Guess, logits[:, 0], visibility.tolist()))

    def guess(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None,
        rough: bool,
    ) -> list[Guess]:
        """One for each mask. A subclass may improve on the network's answers here."""
        return self.answer(source, masks, target, ttt)

    @torch.no_grad()
    def __call__(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None = None,
        shape: tuple[int, int] | None = None,
        rough: bool = False,
    ) -> list[Match]:
        """Find each of the source's masks in the target.

        ttt: adapt to each query first. shape: the answers', if not the photo's.
        rough: a quick answer, without SAM 2, and with a closer look only where there is doubt.
        """
        if not masks:
            return []
        shape = shape or target.photo.shape[:2]
        matches = []
        with self.runtime.autocast():
            for logits, visibility, crop, likeness in self.guess(source, masks, target, ttt, rough):
                if self.model.cfg.letterbox:
                    logits = torch.from_numpy(unletterbox(logits.numpy(), *shape))
                if self.sam and not rough:
                    mask = sharpen(self.sam, target.photo, logits, crop, shape)
                else:
                    mask = put_back(logits, crop, shape)
                matches.append(Match(mask, torch.tensor(visibility + likeness).sigmoid().item()))
        return matches
