"""Our route through a scene: every object in every view, from marks in any frames of any views.

An object's home is the view in which it is marked first. There SAM 2 alone follows it, and nothing
overrules it but another mark. In the other views runs.py finds it, asking with its masks at home.
A later mark is a correction, which mends the track round its frame and leaves the rest.
"""

from collections.abc import Iterator
from itertools import combinations, pairwise, zip_longest

from formats import rle
from formats.footage import Sighting
from formats.marks import Mark
from inference.footage import MatchedFootage, MatchedMasklet, Reference
from inference.looks import Looks
from inference.runs import ViewSearch, continues

Masklets = dict[str, dict[int, MatchedMasklet]]  # by view and object
Homes = set[tuple[str, int]]  # views with objects
Marks = dict[int, rle.RLE | None]  # of one object in one view, by frame; None is "not here"

REJOINED = 0.9  # the IoU at which a correction has met the track again, for AGREEING frames
AGREEING = 3
DIP = 0.6  # a confidence below which SAM 2 may have slipped onto something else


def shown(marks: Marks) -> dict[int, rle.RLE]:
    return {frame: mask for frame, mask in sorted(marks.items()) if mask}


def footage_of(masklets: dict[int, MatchedMasklet]) -> MatchedFootage:
    return next(iter(masklets.values())).footage


def follow_marks(masklet: MatchedMasklet, marks: Marks) -> Iterator[None]:
    """SAM 2 from each mark to the next, and back from the first. It pauses after each frame."""
    masks = shown(marks)
    first = min(masks)
    passes = [(a, range(a + 1, b)) for a, b in pairwise([*masks, masklet.frames.stop])]
    for frame, mask in masks.items():
        masklet.put(frame, Sighting(mask, 1.0))
    for start, frames in [*passes, (first, masklet.beyond(first, -1))]:
        for frame, seen in masklet.footage.track(start, masks[start], frames):
            masklet.put(frame, seen)
            yield


def mend(masklet: MatchedMasklet, marks: Marks, start: int, step: int) -> None:
    """SAM 2 from a correction replaces the old track, until it meets that track or another mark."""
    mask = marks[start]
    assert mask
    old_is_unbroken = masklet.shows(start)
    new_is_unbroken = True
    masklet.put(start, Sighting(mask, 1.0))
    frames = masklet.beyond(start, step)
    to_next_mark = next((i for i, frame in enumerate(frames) if frame in marks), None)
    agreeing = 0
    for i, (frame, seen) in enumerate(masklet.footage.track(start, mask, frames[:to_next_mark])):
        old = masklet.found[frame]
        old_is_unbroken &= bool(old)
        new_is_unbroken &= bool(seen.mask)
        if old and not old_is_unbroken and not new_is_unbroken:
            return  # a later appearance, of which the correction says nothing
        # Past the middle, an earlier mark is the nearer, and keeps what it is surer of.
        is_theirs = step < 0 and to_next_mark is not None and i >= to_next_mark / 2
        if is_theirs and old and (not seen.mask or masklet.confidence[frame] > seen.confidence):
            return
        masklet.put(frame, seen)
        agreeing = agreeing + 1 if rle.iou(old, seen.mask) > REJOINED else 0
        if agreeing == AGREEING:
            return


def erase(masklet: MatchedMasklet, marks: Marks, start: int, step: int) -> None:
    """Take out the unbroken masks that lead away from a "not here".

    If they lead to a mark, SAM 2 slipped on the way, most likely at the nearest dip in confidence.
    """
    wrong: list[int] = []
    for frame in masklet.beyond(start, step):
        if not continues(masklet.found[frame - step], masklet.found[frame]):
            break
        if marks.get(frame):
            dips = [i for i, f in enumerate(wrong) if masklet.confidence[f] < DIP]
            wrong = wrong[: dips[0] + 1] if dips else []
            break
        wrong.append(frame)
    for frame in wrong:
        masklet[frame] = None


def correct(masklet: MatchedMasklet, marks: Marks, is_home: bool) -> None:
    for i, frame in enumerate(shown(marks)):
        if not is_home:
            mend(masklet, marks, frame, 1)
        if not is_home or i > 0:
            mend(masklet, marks, frame, -1)
    for frame in sorted(marks.keys() - shown(marks).keys()):
        erase(masklet, marks, frame, 1)
        erase(masklet, marks, frame, -1)
        masklet[frame] = None


def separate(masklets: dict[int, MatchedMasklet], marks: dict[int, Marks]) -> None:
    """Where two objects of one view have the same mask, the less sure loses it."""
    for a, b in combinations(masklets, 2):
        if any(rle.iou(mask, marks[b].get(frame)) > 0.5 for frame, mask in marks[a].items()):
            continue  # the user gave one thing two names
        for frame in masklets[a].frames:
            if rle.iou(masklets[a].found[frame], masklets[b].found[frame]) > 0.7:
                loser = min(a, b, key=lambda n: (frame in marks[n], masklets[n].confidence[frame]))
                masklets[loser].put(frame, Sighting(None, 0.5))


def time_of(mark: Mark, masklets: Masklets) -> float:
    return float(masklets[mark.view][mark.object].footage.times[mark.frame])


def find_homes(masklets: Masklets, marks: list[Mark], earlier: Homes) -> Homes:
    """The views that are marked at each object's first instant, unless it has a home already.

    earlier: a former run's. They stay while they are marked, so that no correction moves them.
    """
    given = [mark for mark in marks if mark.mask]
    homes = earlier & {(mark.view, mark.object) for mark in given}
    housed = {name for _, name in homes}
    first: dict[int, float] = {}
    for mark in sorted(given, key=lambda mark: time_of(mark, masklets)):
        time = time_of(mark, masklets)
        if mark.object not in housed and time == first.setdefault(mark.object, time):
            homes.add((mark.view, mark.object))
    return homes


def joint(
    masklets: Masklets,
    marks: list[Mark],
    homes: Homes,
    visible_above: float,
    elsewhere: dict[int, list[Reference]] | None = None,
) -> None:
    """Fills the masklets. elsewhere: for each object without a home, its marks in another scene."""
    said: dict[str, dict[int, Marks]] = {v: {name: {} for name in masklets[v]} for v in masklets}
    for mark in marks:
        said[mark.view][mark.object][mark.frame] = mark.mask

    for view, objects in masklets.items():
        own = [name for name in objects if (view, name) in homes]
        # The objects move in step, so that they share each frame's decoding and encoding.
        for _ in zip_longest(*(follow_marks(objects[name], said[view][name]) for name in own)):
            pass
        for name in own:
            correct(objects[name], said[view][name], is_home=True)
        footage_of(objects).forget()

    looks = {name: Looks(given, None) for name, given in (elsewhere or {}).items()}
    for view, name in sorted(homes, reverse=True):  # of several, the first by name counts
        home = masklets[view][name]
        masks = shown(said[view][name])
        looks[name] = Looks([Reference(home.footage, f, mask) for f, mask in masks.items()], home)

    at_home = [mark for mark in marks if mark.mask and (mark.view, mark.object) in homes]
    start = min((time_of(mark, masklets) for mark in at_home), default=0.0)
    for view, objects in masklets.items():
        sought = {name: m for name, m in objects.items() if (view, name) not in homes}
        if sought:
            search_view(sought, said[view], looks, start, visible_above)
        separate(objects, said[view])
        footage_of(objects).forget()


def search_view(
    masklets: dict[int, MatchedMasklet],
    marks: dict[int, Marks],
    looks: dict[int, Looks],
    time: float,
    visible_above: float,
) -> None:
    denied = {(n, frame) for n in masklets for frame, mask in marks[n].items() if not mask}
    ViewSearch(masklets, looks, denied, visible_above).fill(time)
    for name, masklet in masklets.items():
        correct(masklet, marks[name], is_home=False)
