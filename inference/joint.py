"""Our route through two videos: SAM 2 tracks in both, and the matcher checks and repairs it.

SAM 2 is sure-footed from frame to frame, but cannot start in a new view, and takes a look-alike
for an object that has left. The matcher knows the object anywhere, but is wrong more often. So
every few frames the two views are compared. If one is empty or they disagree, each is tested
against the best looks at the object so far, and searched afresh. A find counts only if it survives
the cycle back to those looks, which is CCMP's own idea, and is then carried backwards in time. It
stays under suspicion until a later check agrees.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from common.masks import bounding_box, jaccard
from formats.footage import Masklet
from formats.record import direction
from inference.footage import MatchedFootage
from inference.match import Match, Matcher, Picture

CALM, WARY = 8, 4  # frames between checks: while both views hold the object, and otherwise
# A mask's score is its overlap with the look when it comes back, times the matcher's confidence.
FOUND = 0.45  # what a new find needs, counting the confidence on the way out too
HOLDS = 0.4  # what a mask that SAM 2 has tracked needs
FAILS = 0.1  # below this, a suspect track is of something else
LEAD = 0.3  # by how much a find must beat an unbroken track to replace it


class Look(NamedTuple):
    """The object in one frame."""

    camera: str
    picture: Picture
    mask: np.ndarray


@dataclass
class Side:
    """One view, as time runs one way."""

    masklet: Masklet[MatchedFootage]
    step: int  # 1 or -1
    frame: int  # the last that has been tracked
    settled: int  # no find is carried back to this frame, or beyond
    born: int  # where the last trusted track began
    anchor: tuple[int, np.ndarray] | None = None  # the last mask known to be right
    tracker: Iterator[np.ndarray] | None = None
    suspect: list[int] = field(default_factory=list)  # frames since the track last broke
    # Where the track runs from, unbroken: the user's own mask, a mask that passed a check, a find
    # that awaits one, or nowhere.
    origin: Literal["user", "checked", "find", "none"] = "checked"

    @property
    def broken(self) -> bool:
        return self.origin in ("find", "none")

    def look(self) -> Look:
        footage = self.masklet.footage
        return Look(footage.name, footage.picture(self.frame), self.masklet[self.frame])

    def advance(self) -> None:
        before, self.frame = self.frame, self.frame + self.step
        if self.anchor and not self.tracker:
            self.tracker = self.masklet.footage.follow(
                *self.anchor, self.masklet.beyond(before, self.step)
            )
        self.masklet[self.frame] = mask = next(self.tracker) if self.tracker else None
        if mask is None or not continues(self.masklet[before], mask):
            if self.origin == "find":  # it left before any check, and has the benefit of the doubt
                self.suspect = []
            self.origin = "none"
        if self.broken and self.masklet.shows(self.frame):
            self.suspect.append(self.frame)

    def trust(self) -> None:
        if self.suspect:
            self.born = min(self.suspect, key=lambda frame: frame * self.step)
        self.settled, self.anchor = self.frame, (self.frame, self.masklet[self.frame])
        self.suspect = []
        if self.broken:
            self.origin = "checked"

    def disown(self) -> None:
        """Erase the suspect masks, and SAM 2's memory of them."""
        for frame in self.suspect:
            self.masklet[frame] = None
        self.suspect, self.tracker = [], None

    def restart(self, mask: np.ndarray) -> None:
        """Track on from a find, and carry it back as far as it can be followed."""
        self.disown()
        footage, step = self.masklet.footage, self.step
        self.tracker = footage.follow(self.frame, mask, self.masklet.beyond(self.frame, step))
        self.masklet[self.frame] = later = mask
        self.suspect, self.origin = [self.frame], "find"
        frames = range(self.frame - step, self.settled, -step)
        for frame, earlier in zip(frames, footage.follow(self.frame, mask, frames), strict=False):
            if not continues(later, earlier):
                break
            self.masklet[frame] = later = earlier
            self.suspect.append(frame)

    def reopen(self) -> None:
        """The unbroken track was of something else, and so it was from its start."""
        self.suspect, self.anchor = list(range(self.born, self.frame + self.step, self.step)), None
        self.settled = self.born - self.step


def continues(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether two frames' masks are near enough to be one thing in motion."""
    a, b = bounding_box(before), bounding_box(after)
    if not a or not b:
        return False
    gap = max(a[0] - b[2], b[0] - a[2], a[1] - b[3], b[1] - a[3])
    return gap < 0.03 * max(before.shape)


def clarity(mask: np.ndarray) -> float:
    """Large and wholly in the frame is best."""
    cut = mask[[0, -1]].any() or mask[:, [0, -1]].any()
    return np.count_nonzero(mask) / (4 if cut else 1)


class Witness:
    """Remembers how the object looks, and says whether a mask is of it."""

    def __init__(self, matcher: Matcher, query: Look) -> None:
        self.matcher, self.query = matcher, query
        self.best: dict[int, Look] = {}  # for each view

    def looks(self, without: int | None = None) -> list[Look]:
        """The query and the best looks, less one view's. A sliver of a query gives way to them."""
        best = [look for view, look in self.best.items() if view != without]
        sliver = (
            0 in self.best
            and without != 0
            and clarity(self.best[0].mask) > 4 * clarity(self.query.mask)
        )
        return best if sliver else [self.query, *best]

    def ask(self, look: Look, where: Look, rough: bool = True) -> Match:
        ttt = self.matcher.ttt.get(direction(look.camera, where.camera))
        shape = where.mask.shape
        return self.matcher(look.picture, [look.mask], where.picture, ttt, shape, rough)[0]

    def comes_back(self, look: Look, home: Look) -> float:
        """A mask's score against one look. Landing surely elsewhere counts against it.

        That is what a look-alike does wherever `home` shows both: it comes back to itself.
        """
        mask, confidence = self.ask(look, home)
        iou = jaccard(mask, home.mask)
        overlap = 2 * iou / (1 + iou)  # Dice, which is kinder to a rough mask of a thin thing
        return (
            -confidence if iou < 0.05 and mask.any() and confidence > 0.5 else overlap * confidence
        )

    def cycle(self, look: Look, homes: list[Look]) -> float:
        return float(np.mean([self.comes_back(look, home) for home in homes]))

    def search(self, where: Look, homes: list[Look], to_beat: float) -> np.ndarray | None:
        """A mask unlike `where`'s own, if the surest match survives the cycle."""
        matches = [(look, self.ask(look, where)) for look in homes]
        look, match = max(matches, key=lambda pair: pair[1].confidence)
        if not self.matcher.believes(match) or jaccard(match.mask, where.mask) > 0.5:
            return None
        if match.confidence * self.cycle(where._replace(mask=match.mask), homes) < to_beat:
            return None
        mask = self.ask(look, where, rough=False).mask
        return mask if mask.any() else None

    def remember(self, view: int, look: Look) -> None:
        held = self.best.get(view, self.query if view == 0 else None)
        if not held or clarity(look.mask) > 1.5 * clarity(held.mask):
            self.best[view] = look


def review(witness: Witness, view: int, side: Side) -> None:
    """Test one view's mask against the looks, and search the view if that fails."""
    shown = side.masklet.shows(side.frame)
    unbroken = shown and not side.broken
    homes = witness.looks(without=view if unbroken else None)  # a track cannot vouch for itself
    score = witness.cycle(side.look(), homes) if shown else 0.0
    if score >= HOLDS:
        side.trust()
        return witness.remember(view, side.look())
    found = witness.search(side.look(), homes, max(FOUND, score + LEAD) if unbroken else FOUND)
    if found is not None:
        if unbroken and side.origin != "user":
            side.reopen()
            witness.best.pop(view, None)
        side.restart(found)
    elif shown and score < FAILS and side.suspect:
        side.disown()


def check(witness: Witness, sides: dict[int, Side]) -> None:
    """sides: those that have moved on since the last check; 0 is the source and 1 the target."""
    shown = {view: side.look() for view, side in sides.items() if side.masklet.shows(side.frame)}
    if 0 in shown and sides[0].origin == "user":
        witness.remember(0, shown[0])
    # The doubtful view asks the steady one, since only there can a look-alike give itself away.
    asks, home = (0, 1) if 0 in sides and sides[0].broken else (1, 0)
    both = len(shown) == 2 and not sides[home].broken
    agree = both and witness.comes_back(shown[asks], shown[home]) >= FOUND
    for view, side in sides.items():
        if agree:
            side.trust()
            witness.remember(view, shown[view])
        else:
            review(witness, view, side)


def run(witness: Witness, sides: list[Side]) -> None:
    """Both views to their ends, their frames in the order of time."""
    events = sorted(
        (side.step * side.masklet.footage.times[frame], view)
        for view, side in enumerate(sides)
        for frame in side.masklet.beyond(side.frame, side.step)
    )
    waited = [0, 0]  # frames since each view's last check
    for i, (time, view) in enumerate(events):
        sides[view].advance()
        waited[view] += 1
        last = i + 1 == len(events)
        due = max(waited) >= (WARY if any(side.broken for side in sides) else CALM)
        if last or (due and events[i + 1][0] > time):
            check(witness, {view: side for view, side in enumerate(sides) if waited[view]})
            waited = [0, 0]


def joint(
    matcher: Matcher,
    source: Masklet[MatchedFootage],
    target: Masklet[MatchedFootage],
    frame: int,
    query: np.ndarray,
) -> None:
    starts = [(source, frame), (target, target.footage.nearest(source.footage.times[frame]))]
    for (masklet, start), mask in zip(starts, (query, None), strict=True):
        masklet[start] = mask
    witness = Witness(matcher, Look(source.footage.name, source.footage.picture(frame), query))
    for step in (1, -1):
        sides = [Side(masklet, step, start, start - step, start) for masklet, start in starts]
        for side in sides:
            if side.masklet.shows(side.frame):
                side.trust()
        sides[0].origin = "user"
        if not sides[1].anchor:
            check(witness, {1: sides[1]})
        run(witness, sides)
