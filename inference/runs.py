"""Objects in a view where nobody has marked them: the matcher proposes, SAM 2 follows, frames vote.

SAM 2 is sure-footed from frame to frame, but cannot start in a new view, and takes a look-alike for
an object that has left. The matcher knows the object anywhere, but is often wrong in any one frame.
So no single answer decides anything:

1. Where an object is missing or in doubt, the matcher searches for it every few frames.
2. SAM 2 follows each find both ways in time. Each unbroken stretch of its masks is a run.
3. The matcher weighs some of a run's masks. Those votes, the nearer counting more, are the belief
   in the run at each frame. SAM 2 gives up on a run that is clearly something else.
4. In each frame, the runs choose in the order of belief: one run an object, and one object a thing.
"""

import math
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from formats import rle
from formats.footage import Sighting
from inference.footage import MatchedFootage, MatchedMasklet, Reference
from inference.looks import Looks

# Votes and beliefs are log-odds that a run is of the object.
VOTES = -2.0, 4.0  # the range of one vote: the matcher misses more often than it invents
RETURN_VOTE = 1.0  # SAM 2's own, for a run that it finds after a break
SURE = 1.5  # a belief above which the view is not searched
REFUTED = -1.0  # one below which SAM 2 gives up
FAINT = 0.35  # of the belief in an object's best run: what its other runs need
TOO_CLOSE = 1.0  # two rivals whose beliefs differ by less get one more vote each
REACH = 16  # frames, at which a vote counts half
WORTH_FOLLOWING = 0.25  # a find's confidence
SOONEST = 4  # frames between two votes, or two searches, at first
LATEST = 128  # and at most
LATEST_IF_MISSING = 32


class Vote(NamedTuple):
    frame: int
    log_odds: float
    area: int  # of the run's mask there


@dataclass(eq=False)
class Run:
    object: int
    seen: dict[int, Sighting] = field(default_factory=dict)  # by frame, all visible
    votes: list[Vote] = field(default_factory=list)
    handicap: float = 0.0  # taken from its belief; infinite if the user says "not here" in it

    def mask(self, frame: int) -> rle.RLE | None:
        return self.seen[frame].mask if frame in self.seen else None

    def vote(self, frame: int, log_odds: float) -> None:
        bounded = float(np.clip(log_odds, *VOTES))
        self.votes.append(Vote(frame, bounded, rle.area(self.mask(frame))))

    def belief(self, frame: int) -> float:
        """A mean of the votes, drawn towards 0 while they are few. A sliver's counts little."""
        frames, log_odds, areas = np.array(self.votes).T
        weights = np.minimum(areas / np.median(areas), 1) / (1 + abs(frames - frame) / REACH)
        weights /= weights.max()
        return float(weights @ log_odds / (weights.sum() + 0.3)) - self.handicap

    def mean_belief(self, frames: list[int]) -> float:
        return float(np.mean([self.belief(frame) for frame in frames]))


def logit(chance: float) -> float:
    chance = min(max(chance, 1e-6), 1 - 1e-6)
    return math.log(chance / (1 - chance))


def continues(before: rle.RLE | None, after: rle.RLE | None) -> bool:
    """Whether two frames' masks are near enough to be one thing in motion."""
    if not before or not after:
        return False
    return rle.gap(before, after) < 0.03 * max(before["size"])


class ViewSearch:
    def __init__(
        self,
        masklets: dict[int, MatchedMasklet],
        looks: dict[int, Looks],
        denied: set[tuple[int, int]],
        visible_above: float,
    ) -> None:
        """masklets: to fill, by object. denied: each object and frame that is "not here"."""
        self.masklets = masklets
        self.looks = looks
        self.denied = denied
        self.enough = logit(visible_above)
        self.worth_following = min(WORTH_FOLLOWING, visible_above)
        self.any_masklet = next(iter(masklets.values()))
        self.footage: MatchedFootage = self.any_masklet.footage
        self.runs_at: dict[int, list[Run]] = {frame: [] for frame in self.any_masklet.frames}

    def fill(self, time: float) -> None:
        """time: the instant to search first."""
        frames = self.any_masklet.frames
        first = min(max(self.footage.nearest(time), frames.start), frames[-1])
        self.search(first, list(self.masklets), thorough=True)
        for step in (1, -1):
            self.search_on(first, self.any_masklet.beyond(first, step))
        self.mark_down_look_alikes()
        self.mark_down_the_faint()
        for frame in self.runs_at:
            for name, seen in self.choose(frame).items():
                self.masklets[name].put(frame, seen)

    def belief(self, name: int, frame: int) -> float:
        own = [run.belief(frame) for run in self.runs_at[frame] if run.object == name]
        return max(own, default=-math.inf)

    def search_on(self, first: int, frames: range) -> None:
        """The longer an object has been in doubt, the less often it is looked for."""
        last_sure = dict.fromkeys(self.masklets, first)
        last_search = dict.fromkeys(self.masklets, first)
        searches = 0
        for frame in [*frames[SOONEST - 1 : -1 : SOONEST], *frames[-1:]]:
            due = []
            for name in self.masklets:
                belief = self.belief(name, frame)
                waited = abs(frame - last_sure[name])
                interval = min(waited / 4, LATEST_IF_MISSING)
                if belief > self.enough:  # only something better is sought
                    interval = min(waited / 1.5, LATEST)
                if belief > SURE:
                    last_sure[name] = frame
                elif abs(frame - last_search[name]) >= interval:
                    due.append(name)
                    last_search[name] = frame
            if due:
                searches += 1
                self.search(frame, due, thorough=searches % 4 == 0)

    def search(self, frame: int, names: list[int], thorough: bool) -> None:
        """thorough: or else only for what a rough answer shows, which may miss a tiny object."""
        by_picture: dict[tuple[str, int], dict[int, Reference]] = {}
        for name in names:
            if (name, frame) not in self.denied:
                reference = self.looks[name].reference(self.footage, frame)
                by_picture.setdefault(reference.key[:2], {})[name] = reference

        finds: dict[int, Sighting] = {}
        for references in by_picture.values():
            if not thorough:
                rough = self.ask(frame, references, rough=True)
                references = {n: references[n] for n in rough if self.is_new(n, frame, rough[n])}
            if references:
                finds |= self.ask(frame, references, rough=False)
        for name, seen in sorted(finds.items(), key=lambda find: -find[1].confidence):
            if self.is_new(name, frame, seen):
                self.grow(name, frame, seen)

    def ask(self, frame: int, references: dict[int, Reference], rough: bool) -> dict[int, Sighting]:
        found = self.footage.search(frame, list(references.values()), rough)
        return dict(zip(references, found, strict=True))

    def is_new(self, name: int, frame: int, find: Sighting) -> bool:
        """Whether a find is worth following. One that a run has already is a vote for that run."""
        if not find.mask or find.confidence < self.worth_following:
            return False
        for run in self.runs_at[frame]:
            if rle.iou(run.mask(frame), find.mask) > 0.5:
                if run.object == name:
                    run.vote(frame, self.log_odds(name, frame, find))
                    return False
                if run.belief(frame) > max(logit(find.confidence), self.enough):
                    return False
        return True

    def log_odds(self, name: int, frame: int, find: Sighting) -> float:
        assert find.mask
        candidate = Reference(self.footage, frame, find.mask)
        return self.looks[name].against_rivals(candidate, logit(find.confidence))

    def grow(self, name: int, start: int, find: Sighting) -> None:
        assert find.mask
        run = Run(name)
        self.extend(run, start, find._replace(confidence=1.0))
        run.vote(start, self.log_odds(name, start, find))
        for step in (1, -1):
            if not self.is_refuted(run, start):
                self.follow(run, start, find.mask, self.any_masklet.beyond(start, step))

    def is_refuted(self, run: Run, frame: int) -> bool:
        return run.belief(frame) < min(REFUTED, self.enough)

    def follow(self, run: Run, start: int, mask: rle.RLE, frames: range) -> None:
        """Extend `run`, and make a new one after each break."""
        unweighed: list[int] = []
        interval = SOONEST
        last_seen = start
        for frame, seen in self.footage.track(start, mask, frames):
            is_break = not continues(run.mask(frame - frames.step), seen.mask)
            if is_break:
                self.weigh(run, unweighed)
                if run.belief(frame) < self.enough:
                    return
            if abs(frame - last_seen) > LATEST:  # the searches will find it, if it comes back
                return
            if not seen.mask:
                continue
            last_seen = frame
            if self.has_been_here(run.object, frame, seen):
                break
            if is_break:
                run = Run(run.object, votes=[Vote(frame, RETURN_VOTE, rle.area(seen.mask))])
                interval = SOONEST
            self.extend(run, frame, seen)
            unweighed.append(frame)
            if len(unweighed) == interval:
                self.weigh(run, unweighed)
                interval = min(2 * interval, LATEST)
            if self.is_refuted(run, frame):
                return
        self.weigh(run, unweighed)

    def has_been_here(self, name: int, frame: int, seen: Sighting) -> bool:
        """Whether a run that is believed in has this mask already."""
        return any(
            run.object == name
            and rle.iou(run.mask(frame), seen.mask) > 0.7
            and run.belief(frame) > self.enough
            for run in self.runs_at[frame]
        )

    def extend(self, run: Run, frame: int, seen: Sighting) -> None:
        run.seen[frame] = seen
        if (run.object, frame) in self.denied:
            run.handicap = math.inf
        self.runs_at[frame].append(run)
        masklet = self.masklets[run.object]
        if frame not in masklet.found:  # a first draft, in case the run is interrupted
            masklet.put(frame, seen)

    def weigh(self, run: Run, unweighed: list[int]) -> None:
        """One vote for these frames, on the last whose mask is large. It empties the list."""
        if not unweighed:
            return
        largest = max(rle.area(run.mask(frame)) for frame in unweighed)
        frame = [i for i in unweighed if rle.area(run.mask(i)) >= 0.7 * largest][-1]
        mask = run.mask(frame)
        assert mask
        run.vote(frame, self.looks[run.object].weigh(Reference(self.footage, frame, mask)))
        unweighed.clear()

    def mark_down_look_alikes(self) -> None:
        """Two runs that are seen side by side are two things, and the weaker is not the object.

        Nor is it elsewhere, unless it is more convincing there than it was beside the other.
        """
        side_by_side: dict[tuple[Run, Run], list[int]] = {}
        for frame, runs in self.runs_at.items():
            for a, b in combinations(runs, 2):
                if a.object == b.object and rle.iou(a.mask(frame), b.mask(frame)) < 0.1:
                    side_by_side.setdefault((a, b), []).append(frame)
        # SAM 2 may stray for one frame.
        rivals = [(pair, frames) for pair, frames in side_by_side.items() if len(frames) > 1]

        for pair, frames in rivals:
            a_belief, b_belief = (run.mean_belief(frames) for run in pair)
            if abs(a_belief - b_belief) < TOO_CLOSE and max(a_belief, b_belief) > self.enough:
                for run in pair:  # both in one frame, so that both are asked with one mask
                    self.weigh(run, [frames[len(frames) // 2]])

        beliefs = [{run: run.mean_belief(frames) for run in pair} for pair, frames in rivals]
        for belief in beliefs:
            run = min(belief, key=belief.__getitem__)
            run.handicap = max(run.handicap, belief[run] + 1)

    def mark_down_the_faint(self) -> None:
        """Once the matcher has been sure of an object in this view, a lukewarm run is suspect."""
        for name in self.masklets:
            own = {run for runs in self.runs_at.values() for run in runs if run.object == name}
            peaks = {run: max(run.belief(frame) for frame, _, _ in run.votes) for run in own}
            best = max(peaks.values(), default=0)
            for run in own:
                if peaks[run] < FAINT * best:
                    run.handicap += FAINT * max(best, 0)

    def choose(self, frame: int) -> dict[int, Sighting]:
        chosen = dict.fromkeys(self.masklets, Sighting(None, 0.0))
        for run in sorted(self.runs_at[frame], key=lambda run: -run.belief(frame)):
            if chosen[run.object].mask or run.handicap == math.inf:
                continue
            mask, confidence = run.seen[frame]
            belief = run.belief(frame)
            confidence = round(confidence / (1 + math.exp(-belief)), 3)
            if any(rle.iou(mask, other.mask) > 0.5 for other in chosen.values()):
                continue
            if belief > self.enough:
                chosen[run.object] = Sighting(mask, confidence)
            elif confidence > chosen[run.object].confidence:
                chosen[run.object] = Sighting(None, confidence)
        return chosen
