"""From two photos and a query to a mask. predict.py and evaluate.py both take this path."""

import math
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.flags import flag
from common.gpu import Replayed, is_replayed
from common.light import balance
from common.masks import jaccard, letterbox, tidy, unletterbox
from common.pixels import coverage, image_tensor, mask_tensor
from common.runtime import Runtime
from inference.sharpen import Outliner, Region, sharpen
from model import CCMP, Pair, Prediction, View
from pretrained.sam import load_image_sam
from small.ccmp import CuedCCMP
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
    token: bool = flag(True, "--no-token zeroes the condition token, to show what it adds")
    refine: bool | None = flag(None, "sharpen with SAM 2 (default: but for benchmarks and nano)")
    second_look: bool = flag(True, "a small model checks its answer, and looks closer")
    sam: str = flag("facebook/sam2.1-hiera-tiny", "SAM 2, by hub name or path")
    visible_above: float = flag(
        0.5, "the chance of being there above which an object counts as found", most=1
    )
    backbone: str | None = flag(None, "where a checkpoint's frozen ViT is, if it moved")


class Match(NamedTuple):
    mask: np.ndarray  # (H, W) bool; the best guess, however low the confidence
    confidence: float  # the chance that the object is there
    runner_up: "Match | None" = None  # a close second, with the chance that it is the object


class Guess(NamedTuple):
    logits: Tensor  # (h, w)
    visibility: float  # a logit


@dataclass
class Picture:
    photo: np.ndarray  # (H, W, 3) uint8
    view: View  # keeps the network's features, for every query from or into this photo
    # What the second look has made of it, and may need again:
    finer: "Picture | None" = None  # the same at a larger size
    crops: dict[bytes, "Picture"] = field(default_factory=dict)  # the latest few, by their boxes
    outliner: Outliner | None = None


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
        self.turn = threading.Lock()
        self.replayed = Replayed(lambda a, b, *rest: self.run(model.pair(a, b), *rest))
        self.sam = load_image_sam(cfg.sam, runtime) if cfg.refine else None

    def steps(self) -> list[str]:
        """The names of what `find` does."""
        network = "CCMP" if self.cfg.token else "CCMP without its token"
        return [network, "test-time training"] if self.ttt else [network]

    def __str__(self) -> str:
        steps = [*self.steps(), "SAM 2"] if self.sam else self.steps()
        weights = self.cfg.checkpoint or "the shipped small model"
        method = f"{' + '.join(steps)} at {self.model.cfg.size} pixels"
        device = f"{self.runtime} and int8" if self.runtime.int8 else self.runtime
        return f"{method}\nweights: {weights}\ndevice: {device}"

    def believes(self, match: Match) -> bool:
        """Whether the object counts as visible."""
        return match.confidence > self.cfg.visible_above and bool(match.mask.any())

    def picture(self, photo: np.ndarray) -> Picture:
        """A photo as the network takes it. For the cue, its light is evened out first."""
        size = self.model.cfg.size
        if self.model.cfg.letterbox:
            image = image_tensor(letterbox(photo, size), self.runtime.device)
            return Picture(photo, self.model.view(image))
        if isinstance(self.model, CuedCCMP):
            photo = np.array(balance(Image.fromarray(photo)))
        return self.resized(photo, size)

    def resized(self, photo: np.ndarray, size: int) -> Picture:
        """With as many patches as a square of this side would have, in the photo's own shape."""
        patch = self.model.backbone.cfg.patch
        height, width = photo.shape[:2]
        patches_per_pixel = size / patch / math.sqrt(height * width)
        new_size = [patch * max(1, round(n * patches_per_pixel)) for n in (width, height)]
        image = Image.fromarray(photo).resize(new_size, Image.Resampling.BICUBIC, reducing_gap=2)
        pixels = np.array(image)
        return Picture(photo, self.model.view(image_tensor(pixels, self.runtime.device)))

    def query(self, mask: np.ndarray, view: View) -> Tensor:
        """(H, W) bool -> (1, 1, h, w) in [0, 1], placed as the view's picture is."""
        cfg = self.model.cfg
        shape = view.image.shape[2:]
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

    def run(self, pair: Pair, queries: Tensor, ttt: TTTConfig | None) -> Prediction:
        if ttt:
            return predict_with_ttt(self.model, pair, queries, ttt, self.runtime)
        return self.model(pair, queries)

    def predict(self, pair: Pair, queries: Tensor, ttt: TTTConfig | None) -> Prediction:
        """Letterboxed pictures are all of one shape, so a GPU can replay all the work on a pair."""
        if is_replayed(queries) and self.model.cfg.letterbox:
            return self.replayed(pair.source.image, pair.target.image, queries, ttt)
        return self.run(pair, queries, ttt)

    def answer(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None = None,
    ) -> list[Guess]:
        """The network's own answers, on the CPU."""
        pair = self.model.pair_of(source.view, target.view)
        queries = torch.cat([self.query(mask, source.view) for mask in masks])  # (Q, 1, h, w)
        guesses: list[Guess] = []
        for some in queries.to(self.runtime.device).split(1 if ttt else QUERIES_AT_ONCE):
            prediction = self.predict(pair, some, ttt)
            guesses += map(Guess, prediction.logits[:, 0].cpu(), prediction.visibility.tolist())
        return guesses

    def find(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None,
        shape: tuple[int, int],
        rough: bool,
    ) -> list[Match]:
        """One for each mask. second_look.py improves on this for the small model."""
        matches = []
        for logits, visibility in self.answer(source, masks, target, ttt):
            if self.model.cfg.letterbox:
                logits = torch.from_numpy(unletterbox(logits.numpy(), *shape))
            if self.sam and not rough:
                mask = tidy(sharpen(self.sam, target.photo, logits).mask(shape))
            else:
                mask = Region(logits).mask(shape)
            matches.append(Match(mask, torch.tensor(visibility).sigmoid().item()))
        return matches

    def log_odds(
        self,
        source: Picture,
        mask: np.ndarray,
        target: Picture,
        candidate: np.ndarray,
        ttt: TTTConfig | None,
    ) -> float:
        """That a mask in the target, which a tracker has drawn, is of the source's object."""
        [match] = self.find(source, [mask], target, ttt, candidate.shape[:2], rough=True)
        agreement = min(1, 2 * jaccard(match.mask, candidate))  # a rough mask is seldom exact
        return torch.tensor(match.confidence * agreement).logit(eps=0.01).item()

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
        # Threads take turns at a GPU, and at weights that test-time training changes.
        side_by_side = self.runtime.device.type == "cpu" and not ttt
        with nullcontext() if side_by_side else self.turn, self.runtime.autocast():
            return self.find(source, masks, target, ttt, shape or target.photo.shape[:2], rough)
