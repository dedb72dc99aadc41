"""The small model's second look at its own answer. None of this is in the paper.

1. The query is asked again, from a crop, of the target at a larger size: small objects need both.
2. candidates.py cuts the two answers into separate things.
3. Each thing gets a crop of its own. It is compared with the query's, and asked back of the source,
   where a look-alike leads to itself and not to the query.
4. judge.py turns that evidence into chances, and each query takes its likeliest thing.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.masks import box_of, tidy
from common.pixels import coverage, mask_tensor
from common.runtime import Runtime
from inference.candidates import FAINT, Candidate, all_candidates, outline_all, search_box
from inference.judge import Evidence, Judge, choose, nested, score, shared_pixels
from inference.match import Guess, Match, MatchConfig, Matcher, Picture
from inference.sharpen import Outliner, Region, cut, redraw, relative, soft_iou, surroundings
from model import CCMP
from small.ccmp import CuedCCMP
from small.colour import object_colours
from ttt import TTTConfig, adapted

CLOSE_SIZE = 224  # pixels, for a crop
FINEST = 672  # pixels, for a target that has so many
CELLS = 4  # along each side of a patch, in the maps of logits
BORROWED = 6  # other queries' candidates that a query may look at
SMALL = 0.3  # of the part of the target that was searched: a smaller object is drawn again
SURE = 2.0  # a score beyond which a rough answer needs no second look


def can_look_again(model: CCMP) -> bool:
    """The evidence is that of a model with the cue, on pictures of their own shape."""
    return isinstance(model, CuedCCMP) and not model.cfg.letterbox


@dataclass
class Thing:
    """A query or a candidate, in a picture that may be only a crop of the photo."""

    picture: Picture
    mask: np.ndarray  # over that picture, at any size

    @cached_property
    def patches(self) -> Tensor:
        """(N, D), of length 1."""
        features = self.picture.view.features[0].float().cpu()  # (D, h, w)
        return F.normalize(features.flatten(1).T, dim=1)

    @cached_property
    def inside(self) -> Tensor:
        """(N,) bool: the patches that it covers."""
        cover = coverage(self.mask, self.picture.view.grid).flatten()
        return cover >= 0.4 * cover.max()

    @cached_property
    def colours(self) -> Tensor:
        return object_colours(self.picture.photo, self.mask).float()


def resemblance(query: Thing, candidate: Thing) -> Evidence:
    def nearest_patches(a: Tensor, b: Tensor) -> float:
        """The mean cosine from each patch to the nearest of the other thing, both ways."""
        cosines = (a @ b.T).float()
        return float(cosines.amax(0).mean() + cosines.amax(1).mean()) / 2 if cosines.numel() else 0

    a = query.patches
    b = candidate.patches
    overlap = (query.colours * candidate.colours).sqrt().sum(1)  # Bhattacharyya's, from 0 to 1
    colours, relit_colours = (-(1.02 - overlap).log()).tolist()
    return {
        "patches": nearest_patches(a[query.inside], b[candidate.inside]),
        "surroundings": nearest_patches(a[~query.inside], b[~candidate.inside]),
        "colours": colours,
        "relit colours": relit_colours,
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


def both_ways(heats: Tensor, cover: Tensor, way_back: Tensor, home: Tensor) -> Evidence:
    """How the query's two answers light up a candidate, and where the candidate's own leads.

    heats: (2, h, w), and cover: the candidate's, in the target.
    way_back: logits, and home: the query's cover, in the source.
    """
    near_home = F.max_pool2d(home[None], 7, 1, 3)[0] > 0
    return {
        "first answer": mean_under(heats[0], cover),
        "finer answer": mean_under(heats[1], cover),
        "way back": mean_under(way_back, home),
        "way elsewhere": bounded(way_back.masked_fill(near_home, -math.inf).max()),
    }


def shortlist(q: int, found: list[Candidate], ways: list[Evidence]) -> list[int]:
    """The candidates that query q looks at closely: its own, and the warmest few of the others'."""
    warmth = [max(way["first answer"], way["finer answer"], way["way back"]) for way in ways]
    own = [c for c, candidate in enumerate(found) if q in candidate.proposers]
    others = [c for c in range(len(found)) if c not in own and warmth[c] > FAINT]
    return own + sorted(others, key=lambda c: -warmth[c])[:BORROWED]


def glance(source: Picture, asked: np.ndarray, target: Picture, first: Guess) -> Evidence:
    """What can be said of the first answer with no further pass of the network."""
    found = (relative(first.logits) > 0.5).numpy()
    evidence = resemblance(Thing(source, asked), Thing(target, found))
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
            rest = iter(self(source, marked, target, ttt, shape, rough))
            return [next(rest) if mask.any() else nothing(shape) for mask in masks]

        if rough and len(masks) == 1:
            [first] = self.answer(source, masks, target, ttt)
            log_odds = score(self.judge.glance, glance(source, masks[0], target, first))
            if abs(log_odds) > SURE:
                mask = outline_all(first.logits, None).mask(shape)
                return [Match(mask, 1 / (1 + math.exp(-log_odds)))]

        search = self.search(source, masks, target, ttt, rough)
        # A user may ask for a thing and for a part of it.
        apart = ~nested(shared_pixels(masks))  # (Q, Q)
        scores = torch.full((len(masks), len(search.candidates)), -math.inf)  # (Q, C)
        for pair, evidence in search.evidence.items():
            scores[pair] = score(self.judge.close, evidence)
        outlines = [candidate.mask for candidate in search.candidates]

        matches = [nothing(shape) for _ in masks]
        for q, choice in choose(scores, outlines, apart, self.cfg.visible_above).items():
            best = self.final_region(search, q, choice.best, target, rough)
            runner_up = None
            if choice.second is not None:
                second = search.candidates[choice.second].region
                runner_up = Match(tidy(second.mask(shape)), choice.second_chance)
            matches[q] = Match(tidy(best.mask(shape)), choice.confidence, runner_up)
        return self.without_overlap(matches, apart)

    def log_odds(
        self,
        source: Picture,
        mask: np.ndarray,
        target: Picture,
        candidate: np.ndarray,
        ttt: TTTConfig | None,
    ) -> float:
        given = Candidate(Region(mask_tensor(candidate)[0, 0] - 0.5), candidate, proposers={0})
        search = self.search(source, [mask], target, ttt, rough=True, given=[given])
        return score(self.judge.close, search.evidence[0, 0])

    def adapting(
        self, source: Picture, mask: np.ndarray, target: Picture, ttt: TTTConfig | None
    ) -> AbstractContextManager[object]:
        """With test-time training, the weights are adapted to this query inside the block."""
        if not ttt:
            return nullcontext()
        pair = self.model.pair_of(source.view, target.view)
        query = self.query(mask, source.view).to(self.runtime.device)
        return adapted(self.model, pair, query, ttt, self.runtime)

    def finer(self, picture: Picture) -> Picture:
        """The picture with more of its photo's pixels, if it has more."""
        size = self.model.cfg.size
        most = min(math.sqrt(picture.photo.size / 3), 1.5 * size, FINEST)
        if most < 1.1 * size:
            return picture
        picture.finer = picture.finer or self.resized(picture.photo, int(most))
        return picture.finer

    def close_up(self, photo: np.ndarray, mask: np.ndarray) -> tuple[Thing, np.ndarray]:
        """With the crop's box."""
        pixels, crop = surroundings(photo, box_of(mask))
        return Thing(self.resized(pixels, CLOSE_SIZE), cut(mask, crop)), crop

    def ask(self, thing: Thing, picture: Picture) -> Tensor:
        """Logits for the thing in another picture, at that picture's size."""
        return self.answer(thing.picture, [thing.mask], picture)[0].logits

    def search(
        self,
        source: Picture,
        masks: list[np.ndarray],
        target: Picture,
        ttt: TTTConfig | None = None,
        rough: bool = False,
        given: list[Candidate] | None = None,
    ) -> Search:
        """Steps 1 to 3. The queries share their candidates: one may have found another's object.

        given: candidates to take in place of step 2's.
        """
        fine = target if rough else self.finer(target)
        queries = [self.close_up(source.photo, mask)[0] for mask in masks]
        answers = []
        for mask, query in zip(masks, queries, strict=True):
            with self.adapting(source, mask, target, ttt):  # every candidate comes from these two
                both = self.ask(Thing(source, mask), target), self.ask(query, fine)
            answers.append(torch.stack([on_cells(logits, fine) for logits in both]))
        heats = torch.stack(answers)  # (Q, 2, h, w)

        outliner = None
        if self.sam and not rough:
            outliner = Outliner(self.sam, target.photo, search_box(heats.amax(1)))
        found = given or all_candidates(heats, outliner, fine.view.image.shape[2:])

        close_ups = [self.close_up(target.photo, candidate.mask) for candidate in found]
        covers = [coverage(candidate.mask, cell_grid(fine))[0, 0] for candidate in found]
        ways_back = [on_cells(self.ask(thing, source), source) for thing, _ in close_ups]

        search = Search(found, {}, {})
        for q, query in enumerate(queries):
            home = coverage(masks[q], cell_grid(source))[0, 0]
            ways = [
                both_ways(heats[q], cover, way_back, home)
                for cover, way_back in zip(covers, ways_back, strict=True)
            ]
            for c in shortlist(q, found, ways):
                thing, crop = close_ups[c]
                close = self.ask(query, thing.picture)
                agreement = soft_iou(coverage(thing.mask, close.shape), close.sigmoid())
                search.close_answers[q, c] = Region(close, crop)
                search.evidence[q, c] = ways[c] | resemblance(query, thing)
                search.evidence[q, c]["close answer"] = float(agreement)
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
            return redraw(self.sam, target.photo, mask)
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
