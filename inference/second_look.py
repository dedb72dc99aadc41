"""The small model's second look at its own answer. None of this is in the paper.

1. The query is asked again, from a crop, of the target at a larger size: small objects need both.
2. candidates.py cuts the two answers into separate things.
3. Each thing gets a crop of its own. It is compared with the query's, and asked back of the source,
   where a look-alike leads to itself and not to the query. The cheapest evidence comes first, and
   a thing that falls far behind the best is dropped, unless the best leaves doubt.
4. judge.py turns that evidence into chances, and each query takes its likeliest thing.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.lazy import lazy
from common.masks import box_of, tidy
from common.pixels import coverage
from common.runtime import Runtime
from inference.candidates import Candidate, all_candidates, outline_all, search_box
from inference.judge import (
    Choice,
    Evidence,
    Judge,
    Weights,
    choose,
    nested,
    partial_score,
    score,
    shared_pixels,
)
from inference.match import Guess, Match, MatchConfig, Matcher, Picture
from inference.sharpen import (
    Outliner,
    Region,
    cut,
    outlined_part,
    redraw,
    relative,
    soft_iou,
    surroundings,
)
from model import CCMP
from small.ccmp import CuedCCMP
from small.colour import object_colours
from ttt import TTTConfig, adapted

CLOSE_SIZE = 224  # pixels, for a crop
FINEST = 672  # pixels, for a target that has so many
TINY = 0.005  # of a photo: an object of a few patches, for which every pixel counts
CELLS = 4  # along each side of a patch, in the maps of logits
CROPS_KEPT = 32  # of each picture
SHORTLIST = 14  # candidates that a query may look at closely
BEHIND = 2.5  # a candidate is dropped once its score so far is this much below the best one's
DOUBTFUL = 0.7  # a query with less confidence than this takes up its dropped candidates again
SMALL = 0.3  # of the part of the target that was searched: a smaller object is drawn again
FEW_CELLS = 20  # across an outline of SAM's. More are enough, if it saw every pixel of the photo
LEAST_LOG_ODDS = -10.0  # for an empty mask
SURE = 2.0  # a score beyond which a rough answer needs no second look


def can_look_again(model: CCMP) -> bool:
    """The evidence is that of a model with the cue, on pictures of their own shape."""
    return isinstance(model, CuedCCMP) and not model.cfg.letterbox


@dataclass
class Thing:
    """A query or a candidate, in a picture that may be only a crop of the photo."""

    picture: Picture
    mask: np.ndarray  # over that picture, at any size

    @lazy
    def patches(self) -> Tensor:
        """(N, D), of length 1."""
        features = self.picture.view.features[0].float().cpu()  # (D, h, w)
        return F.normalize(features.flatten(1).T, dim=1)

    @lazy
    def inside(self) -> Tensor:
        """(N,) bool: the patches that it covers."""
        cover = coverage(self.mask, self.picture.view.grid).flatten()
        return cover >= 0.4 * cover.max()

    @lazy
    def colours(self) -> Tensor:
        return object_colours(self.picture.photo, self.mask).float()


def by_colours(query: Thing, candidate: Thing) -> Evidence:
    overlap = (query.colours * candidate.colours).sqrt().sum(1)  # Bhattacharyya's, from 0 to 1
    colours, relit_colours = (-(1.02 - overlap).log()).tolist()
    return {"colours": colours, "relit colours": relit_colours}


def by_patches(query: Thing, candidate: Thing) -> Evidence:
    def nearest(cosines: Tensor) -> float:
        """The mean cosine from each patch to the nearest of the other thing, both ways."""
        return float(cosines.amax(0).mean() + cosines.amax(1).mean()) / 2 if cosines.numel() else 0

    cosines = (query.patches @ candidate.patches.T).float()
    return {
        "patches": nearest(cosines[query.inside][:, candidate.inside]),
        "surroundings": nearest(cosines[~query.inside][:, ~candidate.inside]),
    }


def cell_grid(picture: Picture) -> tuple[int, int]:
    rows, columns = picture.view.grid
    return CELLS * rows, CELLS * columns


def on_cells(logits: Tensor, picture: Picture) -> Tensor:
    return F.adaptive_avg_pool2d(logits[None], cell_grid(picture))[0]


def bounded(logit: Tensor | float) -> float:
    """Beyond these, a logit says nothing more."""
    return min(max(float(logit), -12), 6)


def mean_under(logits: Tensor, cover: Tensor) -> float:
    return bounded((logits * cover).sum() / cover.sum())


def by_answers(heats: Tensor, cover: Tensor) -> Evidence:
    """How the query's two answers (2, h, w) light up a candidate, given its cover (h, w)."""
    first, finer = heats
    return {"first answer": mean_under(first, cover), "finer answer": mean_under(finer, cover)}


def by_way_back(way_back: Tensor, home: Tensor) -> Evidence:
    """Where a candidate leads. way_back: its logits, and home: the query's cover, in the source."""
    near_home = F.max_pool2d(home[None], 7, 1, 3)[0] > 0
    return {
        "way back": mean_under(way_back, home),
        "way elsewhere": bounded(way_back.masked_fill(near_home, -math.inf).max()),
    }


def shortlist(
    weights: Weights, evidence: dict[int, Evidence], behind: float
) -> dict[int, Evidence]:
    """The candidates that still have a chance, by the evidence gathered so far."""
    so_far = {c: partial_score(weights, known) for c, known in evidence.items()}
    ranked = sorted(so_far, key=lambda c: -so_far[c])[:SHORTLIST]
    return {c: evidence[c] for c in ranked if so_far[ranked[0]] - so_far[c] < behind}


def glance(source: Picture, asked: np.ndarray, target: Picture, first: Guess) -> Evidence:
    """What can be said of the first answer with no further pass of the network."""
    found = (relative(first.logits) > 0.5).numpy()
    things = Thing(source, asked), Thing(target, found)
    evidence = by_patches(*things) | by_colours(*things)
    return evidence | {"visibility": bounded(first.visibility)}


class Search(NamedTuple):
    """The candidates of all the queries, in one target."""

    candidates: list[Candidate]
    evidence: dict[tuple[int, int], Evidence]  # by query and candidate, unless they are hopeless
    close_answers: dict[tuple[int, int], Region]  # the network's, from crop to crop


def nothing(shape: tuple[int, int]) -> Match:
    return Match(np.zeros(shape, bool), 0.0)


class SecondLookMatcher(Matcher):
    def __init__(
        self,
        model: CCMP,
        cfg: MatchConfig,
        runtime: Runtime,
        ttt: dict[str, TTTConfig] | None,
        judge: Judge,
    ) -> None:
        super().__init__(model, cfg, runtime, ttt)
        self.judge = judge

    def steps(self) -> list[str]:
        return [*super().steps(), "a second look"]

    def find(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None,
        shape: tuple[int, int],
        rough: bool,
    ) -> list[Match]:
        if not all(mask.any() for mask in masks):  # a dataset may list an empty mask
            marked = [mask for mask in masks if mask.any()]
            rest = iter(self.find(source, marked, target, ttt, shape, rough) if marked else [])
            return [next(rest) if mask.any() else nothing(shape) for mask in masks]

        firsts = None
        if rough and len(masks) == 1:
            firsts = self.answer(source, masks, target, ttt)
            [first] = firsts
            log_odds = score(self.judge.glance, glance(source, masks[0], target, first))
            if abs(log_odds) > SURE:
                mask = outline_all(first.logits, None).mask(shape)
                return [Match(mask, 1 / (1 + math.exp(-log_odds)))]

        search = self.search(source, masks, target, ttt, rough, BEHIND, firsts)
        # A user may ask for a thing and for a part of it.
        apart = ~nested(shared_pixels(masks))  # (Q, Q)

        matches = [nothing(shape) for _ in masks]
        for q, choice in self.choices(search, apart).items():
            best = self.final_region(search, q, choice.best, target, rough)
            runner_up = None
            if choice.second is not None:
                second = search.candidates[choice.second].region
                runner_up = Match(tidy(second.mask(shape)), choice.second_chance)
            matches[q] = Match(tidy(best.mask(shape)), choice.confidence, runner_up)
        return self.without_overlap(matches, apart)

    def choices(self, search: Search, apart: Tensor) -> dict[int, Choice]:
        """Step 4. apart: (Q, Q), whether two queries are different things."""
        scores = torch.full((len(apart), len(search.candidates)), -math.inf)  # (Q, C)
        for pair, evidence in search.evidence.items():
            scores[pair] = score(self.judge.close, evidence)
        outlines = [candidate.mask for candidate in search.candidates]
        return choose(scores, outlines, apart, self.cfg.visible_above)

    @torch.no_grad()
    def log_odds(
        self,
        source: Picture,
        mask: np.ndarray,
        target: Picture,
        candidate: np.ndarray,
        ttt: TTTConfig | None,
    ) -> float:
        if not (mask.any() and candidate.any()):
            return LEAST_LOG_ODDS
        with self.runtime.autocast():
            [first] = self.answer(source, [mask], target, ttt)
            # The judge makes little of the finer answer, so the first stands in for it.
            heats = on_cells(first.logits, target).expand(1, 2, -1, -1)
            given = Candidate(Region(first.logits), candidate)  # only its mask is read
            search = self.examine(source, [mask], target, heats, [given], math.inf)
        return score(self.judge.close, search.evidence[0, 0])

    def finer(self, picture: Picture, masks: list[np.ndarray]) -> Picture:
        """The picture with more of its photo's pixels, if it has enough more for these queries."""
        size = self.model.cfg.size
        most = min(math.sqrt(picture.photo.size / 3), 1.5 * size, FINEST)
        any_tiny = any(mask.mean() < TINY for mask in masks)
        if most < (1.1 if any_tiny else 1.3) * size:
            return picture
        picture.finer = picture.finer or self.resized(picture.photo, int(most))
        return picture.finer

    def close_up(self, picture: Picture, mask: np.ndarray) -> tuple[Thing, np.ndarray]:
        """With the crop's box."""
        pixels, crop = surroundings(picture.photo, box_of(mask))
        close = picture.crops.pop(crop.tobytes(), None) or self.resized(pixels, CLOSE_SIZE)
        picture.crops[crop.tobytes()] = close
        if len(picture.crops) > CROPS_KEPT:
            del picture.crops[next(iter(picture.crops))]
        return Thing(close, cut(mask, crop)), crop

    def outliner(self, target: Picture, box: np.ndarray) -> Outliner:
        """Searches from several sources often cover the same part of a target: all of it."""
        assert self.sam
        crop = outlined_part(target.photo, box)
        if not target.outliner or not np.array_equal(crop, target.outliner.crop):
            target.outliner = Outliner(self.sam, target.photo, crop)
        return target.outliner

    def ask(self, thing: Thing, picture: Picture) -> Tensor:
        """Logits for the thing in another picture, at that picture's size."""
        return self.answer(thing.picture, [thing.mask], picture)[0].logits

    def both_answers(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        fine: Picture,
        ttt: TTTConfig | None,
        firsts: list[Guess] | None,
    ) -> Tensor:
        """Step 1: the first answer and the finer one for each query, as logits (Q, 2, h, w)."""
        queries = [self.close_up(source, mask)[0] for mask in masks]
        answers = []
        if ttt:  # every candidate comes from these two, so both are the adapted weights'
            pair = self.model.pair_of(source.view, target.view)
            for mask, query in zip(masks, queries, strict=True):
                asked = self.query(mask, source.view).to(self.runtime.device)
                with adapted(self.model, pair, asked, ttt, self.runtime) as prediction:
                    answers.append([prediction.logits[0, 0].cpu(), self.ask(query, fine)])
        else:
            firsts = firsts or self.answer(source, masks, target)
            for first, query in zip(firsts, queries, strict=True):
                answers.append([first.logits, self.ask(query, fine)])
        cells = [on_cells(logits, fine) for both in answers for logits in both]
        return torch.stack(cells).unflatten(0, (-1, 2))

    def search(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None = None,
        rough: bool = False,
        behind: float = math.inf,
        firsts: list[Guess] | None = None,
    ) -> Search:
        """Steps 1 to 3. The queries share their candidates: one may have found another's object.

        behind: as BEHIND. By default the hopeless candidates stay, for a judge to learn from.
        firsts: the network's own answers, if they are known.
        """
        fine = target if rough else self.finer(target, masks)
        heats = self.both_answers(source, masks, target, fine, ttt, firsts)  # (Q, 2, h, w)
        outliner = None
        if self.sam and not rough:
            outliner = self.outliner(target, search_box(heats.amax(1)))
        found = all_candidates(heats, outliner, fine.view.image.shape[2:])
        return self.examine(source, masks, target, heats, found, behind)

    def examine(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        heats: Tensor,
        found: list[Candidate],
        behind: float,
    ) -> Search:
        """Step 3. A crop costs next to nothing until its features are read."""
        close_ups = [self.close_up(target, candidate.mask) for candidate in found]
        covers = [coverage(candidate.mask, heats.shape[2:])[0, 0] for candidate in found]

        @cache
        def way_back(c: int) -> Tensor:
            return on_cells(self.ask(close_ups[c][0], source), source)

        search = Search(found, {}, {})

        def gather(q: int, behind: float) -> None:
            query, _ = self.close_up(source, masks[q])
            evidence = {}
            for c, (thing, _) in enumerate(close_ups):
                evidence[c] = by_answers(heats[q], covers[c]) | by_colours(query, thing)

            evidence = shortlist(self.judge.close, evidence, behind)
            for c in evidence:
                thing, crop = close_ups[c]
                if (q, c) not in search.close_answers:
                    search.close_answers[q, c] = Region(self.ask(query, thing.picture), crop)
                close = search.close_answers[q, c].logits
                agreement = soft_iou(coverage(thing.mask, close.shape), close.sigmoid())
                evidence[c] |= by_patches(query, thing) | {"close answer": float(agreement)}

            home = coverage(masks[q], cell_grid(source))[0, 0]
            for c in shortlist(self.judge.close, evidence, behind):
                search.evidence[q, c] = evidence[c] | by_way_back(way_back(c), home)

        for q in range(len(masks)):
            gather(q, behind)
        if behind < math.inf:  # a query's leader may be weak, or go to another query
            choices = self.choices(search, ~nested(shared_pixels(masks)))
            for q in range(len(masks)):
                if q not in choices or choices[q].confidence < DOUBTFUL:
                    gather(q, math.inf)
        return search

    def final_region(self, search: Search, q: int, c: int, target: Picture, rough: bool) -> Region:
        """A small candidate was outlined coarsely, and gains from its own crop."""
        region = search.candidates[c].region
        mask = search.candidates[c].mask
        pixels = np.array(target.photo.shape[1::-1])
        side = (np.ptp(box_of(mask), axis=0) * pixels).max()
        searched = (np.ptp(region.crop, axis=0) * pixels).max()
        if side > SMALL * searched:
            return region
        if self.sam and not rough:
            drawn = max(region.logits.shape)  # cells across the crop, each 4 of SAM's pixels
            is_coarse = searched > 4 * drawn or side / searched * drawn < FEW_CELLS
            return redraw(self.sam, target.photo, mask) if is_coarse else region
        if self.ttt:  # the close answer is not the adapted weights'
            return region
        close = search.close_answers[q, c]
        agrees = search.evidence[q, c]["close answer"] > 0.3 and close.logits.max() > 0
        return close if agrees else region

    def without_overlap(self, matches: list[Match], apart: Tensor) -> list[Match]:
        """Where two objects that were found share pixels, the smaller one keeps them."""
        found = [q for q, match in enumerate(matches) if self.believes(match)]
        found.sort(key=lambda q: np.count_nonzero(matches[q].mask))
        for place, q in enumerate(found[1:], start=1):
            free = np.ones_like(matches[q].mask)
            for smaller in found[:place]:
                if apart[q, smaller]:
                    free &= ~matches[smaller].mask
            # A hole that another object makes is no pinhole, and must not be filled.
            matches[q] = matches[q]._replace(mask=tidy(matches[q].mask & free) & free)
        return matches
