"""From two photos and a query to a mask. predict.py and evaluate.py both take this path."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from augment import letterbox, unletterbox
from checkpoint import load_ccmp, resized
from config import SHIPPED_CCMP, TTT_PRESETS, MatchConfig, TTTConfig
from errors import Refusal
from flags import Typed, override
from metrics import jaccard
from model import Pair, View
from pixels import coverage, image_tensor, mask_tensor
from pretrained.sam import load_image_sam
from runtime import Runtime
from second_look import CLOSE_SIZE, SURE, is_small, places, resemblance
from sharpen import WHOLE, box_of, cut, put_back, sharpen, surroundings
from ttt import predict_with_ttt

QUERIES_AT_ONCE = 8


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
    def __init__(
        self,
        cfg: MatchConfig,
        runtime: Runtime,
        ttt_flags: Typed | None = None,
        as_published: bool = False,
    ) -> None:
        """as_published: lose the small queries that the release loses, to reproduce its scores."""
        self.cfg, self.ttt_flags, self.as_published = cfg, ttt_flags or {}, as_published
        if not cfg.ttt and (idle := vars(TTTConfig()).keys() & self.ttt_flags):
            raise Refusal(f"--{min(idle).replace('_', '-')} acts only with --ttt; add it")
        self.checkpoint = cfg.checkpoint or SHIPPED_CCMP
        model = load_ccmp(self.checkpoint, cfg.backbone).to(runtime.device).requires_grad_(False)
        self.model = resized(model, cfg.size or model.cfg.size)
        if model.backbone.cfg.rope_bf16 and runtime.dtype == torch.bfloat16:
            # The authors' checkpoint was scored in float16, which only GPUs do well.
            on_gpu = runtime.device.type == "cuda"
            runtime = replace(runtime, dtype=torch.float16 if on_gpu else torch.float32)
        self.runtime = runtime
        self.sam = load_image_sam(cfg.sam, runtime.device) if cfg.refine else None

    def __str__(self) -> str:
        steps = ["CCMP", *["test-time training"] * self.cfg.ttt, *["SAM 2"] * self.cfg.refine]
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
        return Picture(photo, View(self.model, image_tensor(pixels, self.runtime.device)))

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
        pair = Pair(source.view, target.view)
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

    def comes_home(self, source: Picture, asked: np.ndarray, target: Picture, guess: Guess) -> bool:
        """Whether the answer, asked back of the source, gives most of the query again."""
        [back] = self.answer(target, [guess.logits.numpy() > 0], source)
        return jaccard(asked, put_back(back.logits, WHOLE, asked.shape)) > 0.5

    def look_again(
        self, source: Picture, asked: np.ndarray, target: Picture, first: Guess, rough: bool
    ) -> Guess:
        """Ask again, between crops round the query and round each place (second_look.py).

        Never with test-time training: between crops of one thing each, any answer comes home.
        """
        first = first._replace(likeness=resemblance(source, asked, target, first.logits))
        settled = rough and abs(first.visibility + first.likeness) > SURE
        if settled or not is_small(asked, first.logits):
            return first
        here, around = surroundings(source.photo, box_of(asked))
        near, asked_near = self.picture(here, CLOSE_SIZE), cut(asked, around)
        looks = []
        for place in places(first.logits):
            there, crop = surroundings(target.photo, place)
            far = self.picture(there, CLOSE_SIZE)
            [again] = self.answer(near, [asked_near], far)
            if again.logits.max() > 0:
                visibility = (first.visibility + again.visibility) / 2
                likeness = resemblance(near, asked_near, far, again.logits)
                looks.append(Guess(again.logits, visibility, crop, likeness))
        return max(looks, key=lambda look: look.likeness, default=first)

    @torch.no_grad()
    def __call__(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        task: str = "",
        shape: tuple[int, int] | None = None,
        rough: bool = False,
    ) -> list[Match]:
        """Find each of the source's masks in the target.

        task: a direction or "handal", to set K and T. shape: the answers', if not the photo's.
        rough: a quick answer, without SAM 2, and with a closer look only where there is doubt.
        """
        shape, matches = shape or target.photo.shape[:2], []
        ttt = override(TTTConfig(), TTT_PRESETS.get(task, {}), self.ttt_flags)
        checks = self.model.cfg.cue and self.cfg.second_look and not self.model.cfg.letterbox
        with self.runtime.autocast():
            guesses = self.answer(source, masks, target, ttt if self.cfg.ttt else None)
            for asked, guess in zip(masks, guesses, strict=True):
                if checks and self.cfg.ttt and not self.comes_home(source, asked, target, guess):
                    [guess] = self.answer(source, [asked], target)  # adapting had nothing to go by
                if checks:
                    guess = self.look_again(source, asked, target, guess, rough)
                logits, visibility, crop, likeness = guess
                if self.model.cfg.letterbox:
                    logits = torch.from_numpy(unletterbox(logits.numpy(), *shape))
                if self.sam and not rough:
                    mask = sharpen(self.sam, target.photo, logits, crop, shape)
                else:
                    mask = put_back(logits, crop, shape)
                matches.append(Match(mask, torch.tensor(visibility + likeness).sigmoid().item()))
        return matches
