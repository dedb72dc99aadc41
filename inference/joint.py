"""Our route through two videos: SAM 2 tracks in both, and the matcher checks and repairs it.

SAM 2 is sure-footed from frame to frame, but cannot start in a new view, and takes a look-alike
for an object that has left. The matcher knows the object anywhere, but is wrong more often. So
every few frames the two views are compared. If one is empty or they disagree, each is tested
against the references, which are the clearest masks of the object so far, and searched afresh. A
find counts only if matching it back to the references lands on them, which is CCMP's own cycle. It
is then tracked backwards in time too, and stays under suspicion until a later check agrees.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from common.masks import bounding_box, jaccard
from formats.record import direction
from inference.footage import MatchedMasklet
from inference.match import Match, Matcher, Picture

SOURCE, TARGET = 0, 1  # the two views

CHECK_EVERY = 8  # frames, while both views hold the object
CHECK_EVERY_IF_BROKEN = 4

# A mask's cycle score is its overlap with a reference when matched back, times the confidence.
FIND_SCORE = 0.45  # what a new find needs, counting the confidence on the way out too
KEEP_SCORE = 0.4  # what a mask that SAM 2 has tracked needs
DROP_SCORE = 0.1  # below this, a suspect track is of something else
REPLACE_MARGIN = 0.3  # by how much a find must beat an unbroken track to replace it


class Reference(NamedTuple):
    """One frame with a mask: of the object, or of a candidate that is to be tested."""

    camera: str
    picture: Picture
    mask: np.ndarray


def reference_at(masklet: MatchedMasklet, frame: int, mask: np.ndarray) -> Reference:
    return Reference(masklet.footage.name, masklet.footage.picture(frame), mask)


def continues(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether two frames' masks are near enough to be one thing in motion."""
    a = bounding_box(before)  # x0, y0, x1, y1
    b = bounding_box(after)
    if not a or not b:
        return False
    gap_x = max(a[0] - b[2], b[0] - a[2])
    gap_y = max(a[1] - b[3], b[1] - a[3])
    return max(gap_x, gap_y) < 0.03 * max(before.shape)


def clarity(mask: np.ndarray) -> float:
    """Large and wholly in the frame is best."""
    area = np.count_nonzero(mask)
    touches_border = mask[[0, -1]].any() or mask[:, [0, -1]].any()
    return float(area / 4 if touches_border else area)


@dataclass
class TrackState:
    """The track in one view, as time runs one way."""

    masklet: MatchedMasklet
    step: int  # 1 or -1
    frame: int  # the last that has been tracked
    settled: int  # no find is carried back to this frame, or beyond
    start: int  # where the last trusted track began
    anchor: tuple[int, np.ndarray] | None = None  # the last frame and mask known to be right
    tracker: Iterator[np.ndarray] | None = None  # SAM 2, which gives the next frame's mask
    suspect: list[int] = field(default_factory=list)  # frames since the track last broke
    # Where the track runs from, unbroken: the user's own mask, a mask that passed a check, a find
    # that awaits one, or nowhere.
    origin: Literal["user", "checked", "find", "none"] = "checked"

    @property
    def broken(self) -> bool:
        return self.origin in ("find", "none")

    @property
    def visible(self) -> bool:
        return self.masklet.shows(self.frame)

    def current(self) -> Reference:
        return reference_at(self.masklet, self.frame, self.masklet[self.frame])

    def frames_left(self) -> range:
        return self.masklet.beyond(self.frame, self.step)

    def advance(self) -> None:
        """Track one more frame, and note whether the track broke there."""
        if self.anchor and not self.tracker:
            anchor_frame, anchor_mask = self.anchor
            self.tracker = self.masklet.footage.follow(
                anchor_frame, anchor_mask, self.frames_left()
            )
        previous = self.frame
        self.frame += self.step
        mask = next(self.tracker) if self.tracker else None
        self.masklet[self.frame] = mask
        if mask is None or not continues(self.masklet[previous], mask):
            if self.origin == "find":  # it left before any check, and has the benefit of the doubt
                self.suspect = []
            self.origin = "none"
        if self.broken and self.visible:
            self.suspect.append(self.frame)

    def trust(self) -> None:
        """The current mask is right, and so are the suspect ones that led to it."""
        if self.suspect:
            self.start = min(self.suspect) if self.step > 0 else max(self.suspect)
        self.settled = self.frame
        self.anchor = (self.frame, self.masklet[self.frame])
        self.suspect = []
        if self.broken:
            self.origin = "checked"

    def erase_suspects(self) -> None:
        """Erase the suspect masks, and SAM 2's memory of them."""
        for frame in self.suspect:
            self.masklet[frame] = None
        self.suspect = []
        self.tracker = None

    def restart(self, mask: np.ndarray) -> None:
        """Track on from a find, and carry it back as far as it can be followed."""
        self.erase_suspects()
        footage = self.masklet.footage
        self.tracker = footage.follow(self.frame, mask, self.frames_left())
        self.masklet[self.frame] = mask
        self.suspect = [self.frame]
        self.origin = "find"

        frames_back = range(self.frame - self.step, self.settled, -self.step)
        masks_back = footage.follow(self.frame, mask, frames_back)
        later = mask
        for frame, earlier in zip(frames_back, masks_back, strict=False):
            if not continues(later, earlier):
                break
            self.masklet[frame] = earlier
            self.suspect.append(frame)
            later = earlier

    def suspect_whole_track(self) -> None:
        """The unbroken track was of something else, and so it was from its start."""
        self.suspect = list(range(self.start, self.frame + self.step, self.step))
        self.anchor = None
        self.settled = self.start - self.step


class Verifier:
    """Remembers how the object looks, and says whether a mask is of it."""

    def __init__(self, matcher: Matcher, query: Reference) -> None:
        self.matcher = matcher
        self.query = query
        self.best: dict[int, Reference] = {}  # the clearest in each view

    def remember(self, view: int, reference: Reference) -> None:
        """Keep it if it is much clearer than what this view has."""
        held = self.best.get(view)
        if held is None and view == SOURCE:
            held = self.query
        if held is None or clarity(reference.mask) > 1.5 * clarity(held.mask):
            self.best[view] = reference

    def forget(self, view: int) -> None:
        self.best.pop(view, None)

    def references(self, without: int | None = None) -> list[Reference]:
        """The query and each view's best, less one view's. A sliver of a query is left out."""
        best = {view: reference for view, reference in self.best.items() if view != without}
        if SOURCE in best and clarity(best[SOURCE].mask) > 4 * clarity(self.query.mask):
            return list(best.values())
        return [self.query, *best.values()]

    def match(self, source: Reference, target: Reference, rough: bool = True) -> Match:
        """The source's mask, found in the target's picture."""
        ttt = self.matcher.ttt.get(direction(source.camera, target.camera))
        shape = target.mask.shape
        return self.matcher(source.picture, [source.mask], target.picture, ttt, shape, rough)[0]

    def cycle_score(self, candidate: Reference, reference: Reference) -> float:
        """How well a mask lands on a reference. Landing surely elsewhere counts against it.

        That is what a look-alike does wherever the reference's picture shows both: it finds itself.
        """
        match = self.match(candidate, reference)
        iou = jaccard(match.mask, reference.mask)
        if iou < 0.05 and match.mask.any() and match.confidence > 0.5:
            return -match.confidence
        dice = 2 * iou / (1 + iou)  # kinder than IoU to a rough mask of a thin thing
        return dice * match.confidence

    def mean_cycle_score(self, candidate: Reference, references: list[Reference]) -> float:
        scores = [self.cycle_score(candidate, reference) for reference in references]
        return float(np.mean(scores))

    def search(
        self, current: Reference, references: list[Reference], to_beat: float
    ) -> np.ndarray | None:
        """A mask unlike the current one in its picture, if the surest match survives the cycle."""
        matches = [self.match(reference, current) for reference in references]
        surest = max(range(len(matches)), key=lambda i: matches[i].confidence)
        match = matches[surest]
        if not self.matcher.believes(match) or jaccard(match.mask, current.mask) > 0.5:
            return None
        candidate = current._replace(mask=match.mask)
        if match.confidence * self.mean_cycle_score(candidate, references) < to_beat:
            return None
        mask = self.match(references[surest], current, rough=False).mask
        return mask if mask.any() else None


def review(verifier: Verifier, view: int, track: TrackState) -> None:
    """Test one view's mask against the references, and search the view if that fails."""
    current = track.current()
    unbroken = track.visible and not track.broken
    # A track cannot vouch for itself.
    references = verifier.references(without=view if unbroken else None)
    score = verifier.mean_cycle_score(current, references) if track.visible else 0.0
    if score >= KEEP_SCORE:
        track.trust()
        verifier.remember(view, current)
        return

    to_beat = max(FIND_SCORE, score + REPLACE_MARGIN) if unbroken else FIND_SCORE
    found = verifier.search(current, references, to_beat)
    if found is not None:
        if unbroken and track.origin != "user":
            track.suspect_whole_track()
            verifier.forget(view)
        track.restart(found)
    elif track.visible and score < DROP_SCORE and track.suspect:
        track.erase_suspects()


def views_agree(
    verifier: Verifier, tracks: dict[int, TrackState], shown: dict[int, Reference]
) -> bool:
    if len(shown) < 2:
        return False
    # The doubtful view asks the steady one, since only there can a look-alike give itself away.
    doubtful, steady = (SOURCE, TARGET) if tracks[SOURCE].broken else (TARGET, SOURCE)
    if tracks[steady].broken:
        return False
    return verifier.cycle_score(shown[doubtful], shown[steady]) >= FIND_SCORE


def check_views(verifier: Verifier, tracks: dict[int, TrackState]) -> None:
    """tracks: of the views that have moved on since the last check."""
    shown = {view: track.current() for view, track in tracks.items() if track.visible}
    if SOURCE in shown and tracks[SOURCE].origin == "user":
        verifier.remember(SOURCE, shown[SOURCE])
    agree = views_agree(verifier, tracks, shown)
    for view, track in tracks.items():
        if agree:
            track.trust()
            verifier.remember(view, shown[view])
        else:
            review(verifier, view, track)


def track_to_the_end(verifier: Verifier, tracks: dict[int, TrackState]) -> None:
    """Both views, their frames in the order of time."""
    events = []
    for view, track in tracks.items():
        times = track.masklet.footage.times
        events += [(track.step * times[frame], view) for frame in track.frames_left()]
    events.sort()

    unchecked = dict.fromkeys(tracks, 0)  # frames since each view's last check
    for i, (time, view) in enumerate(events):
        tracks[view].advance()
        unchecked[view] += 1
        any_broken = any(track.broken for track in tracks.values())
        interval = CHECK_EVERY_IF_BROKEN if any_broken else CHECK_EVERY
        due = max(unchecked.values()) >= interval
        is_last = i + 1 == len(events)
        # A check waits for the other view's frame of the same instant.
        if is_last or (due and events[i + 1][0] > time):
            moved = {view: track for view, track in tracks.items() if unchecked[view]}
            check_views(verifier, moved)
            unchecked = dict.fromkeys(tracks, 0)


def start_track(masklet: MatchedMasklet, frame: int, step: int) -> TrackState:
    track = TrackState(masklet, step, frame, settled=frame - step, start=frame)
    if track.visible:
        track.trust()
    return track


def joint(
    matcher: Matcher, source: MatchedMasklet, target: MatchedMasklet, frame: int, query: np.ndarray
) -> None:
    """Fills both masklets: forwards in time from the query's frame, and then backwards."""
    target_frame = target.footage.nearest(source.footage.times[frame])
    source[frame] = query
    target[target_frame] = None
    verifier = Verifier(matcher, reference_at(source, frame, query))
    for step in (1, -1):
        tracks = {
            SOURCE: start_track(source, frame, step),
            TARGET: start_track(target, target_frame, step),
        }
        tracks[SOURCE].origin = "user"
        if not tracks[TARGET].anchor:
            check_views(verifier, {TARGET: tracks[TARGET]})
        track_to_the_end(verifier, tracks)
