"""The routes' decisions, on scripted videos with a scripted SAM 2 and matcher.

In a script, each letter is a frame: A shows the object, b its look-alike, 2 both, and . neither.
"""

import random
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from formats import rle
from formats.footage import Masklet, Sighting
from formats.marks import Mark
from formats.notebook import Notebook
from formats.tracks import Tracks
from inference.footage import LEG, MatchedFootage, Reference
from inference.joint import find_homes, joint
from inference.match import Match
from inference.runs import Run, ViewSearch, logit
from inference.track import ROUTES

A, B = np.zeros((2, 40, 40), bool)
A[5:12, 5:12] = B[25:32, 25:32] = True
NOTHING = np.zeros_like(A)
CODES = {"A": rle.encode(A), "b": rle.encode(B), ".": None}


def pick(mask, letter):
    return {"A": A, "b": B, "2": mask, ".": NOTHING}[letter]


class Gullible:
    """Takes the look-alike for the object, unless either picture shows the two together.

    errors: frames of the target in which it is sure of the wrong thing.
    """

    def __init__(self, errors=()):
        self.ttt = {}
        self.errors = errors

    def __call__(self, source, masks, target, *_, **__):
        return [self.match(source, mask, target) for mask in masks]

    def match(self, source, mask, target):
        if target.frame in self.errors and target.view == "target":
            return Match(B if mask[5, 5] else A, 0.9)
        found = pick(mask, target.letter)
        if (found == mask).all():
            return Match(found, 0.97)
        return Match(found, 0.8 if found.any() and source.letter != "2" else 0.05)

    def log_odds(self, source, mask, target, candidate, _):
        match = self.match(source, mask, target)
        return logit(match.confidence) if (match.mask == candidate).all() else -2.0


class Scripted(MatchedFootage):
    """Like SAM 2, it falls for the look-alike when the object is gone, and then stays with it."""

    def __init__(self, name, script, matcher, notebook=None):
        sam = SimpleNamespace(device=torch.device("cpu"))
        times = np.arange(len(script), dtype=float)
        super().__init__(
            name, lambda _: A, times, sam, 32, False, matcher, notebook or Notebook(), name
        )
        self.script = script
        self.picture = cache(lambda i: SimpleNamespace(view=name, frame=i, letter=script[i]))
        self.work = Counter()

    def follow(self, start, mask, frames, lead):
        mask = rle.decode(lead.mask)
        for frame in frames:
            self.work[frame] += 1
            found = pick(mask, self.script[frame])
            mask = found if found.any() else mask
            yield frame, Sighting(rle.encode_unless_empty(found), 0.95 if found.any() else 0.0)


def as_script(masklet):
    letters = {str(code): letter for letter, code in CODES.items()}
    return "".join(letters[str(masklet.found[i])] for i in masklet.frames)


def empty(view, script, matcher, notebook=None):
    return Masklet(Scripted(view, script, matcher, notebook), range(len(script)))


def follow(method, source, target, frame=0, errors=()):
    matcher = Gullible(errors)
    masklets = [empty("source", source, matcher), empty("target", target, matcher)]
    ROUTES[method](*masklets, frame, CODES["A"], 0.5)
    return [as_script(masklet) for masklet in masklets]


def label(scripts, *marks, objects=(1,), notebook=None, elsewhere=None, homes=frozenset()):
    """marks: (object, view, frame, letter)."""
    masklets = {}
    for view, script in scripts.items():
        footage = Scripted(view, script, Gullible(), notebook)
        masklets[view] = {name: Masklet(footage, range(len(script))) for name in objects}
    marks = [Mark(name, view, frame, CODES[letter]) for name, view, frame, letter in marks]
    joint(masklets, marks, find_homes(masklets, marks, set(homes)), 0.5, elsewhere)
    return Tracks({name: str(name) for name in objects}, masklets, marks)


def truth(*scripts):
    return [script.replace("2", "A").replace("b", ".") for script in scripts]


HARD = {
    "late": ("2222222222222222", "......AAAAAAAAAA", 0),
    "disjoint": ("2222............", "..........222222", 0),
    "disjoint, the other way": ("..........222222", "22222...........", 12),
    "returns beside a look-alike": ("2222222222222222", "AAA..bbbbb222222", 0),
    "only the look-alike comes": ("2222222222222222", "bbbbbbbbbbbbbbbb", 0),
    "the target runs on": ("2222", "........22222222222", 1),
    "one frame each": ("2", "A", 0),
}


@pytest.mark.parametrize("case", HARD)
def test_joint_gets_every_frame_of_the_hard_cases_right(case):
    source, target, frame = HARD[case]
    assert follow("joint", source, target, frame) == truth(source, target)


@pytest.mark.parametrize("error", [0, 4, 12])
def test_one_wrong_answer_neither_erases_a_track_nor_starts_one(error):
    assert follow("joint", "2" * 20, "2" * 20, errors=[error])[1] == "A" * 20
    assert follow("match-then-track", "2" * 20, "2" * 20, errors=[0])[1] == "b" * 20


@pytest.mark.parametrize("seed", range(40))
def test_the_marked_view_is_sam_alone_and_every_frame_gets_an_answer(seed):
    rng = random.Random(seed)
    source, target = (
        "".join(rng.choice("Ab2.") * rng.randint(1, 5) for _ in range(8)) for _ in "st"
    )
    frame = rng.randrange(len(source))
    source = source[:frame] + "2" + source[frame + 1 :]
    errors = rng.sample(range(len(target)), 4)
    ours = follow("joint", source, target, frame, errors)
    assert ours[0] == follow("match-then-track", source, target, frame)[0]
    assert len(ours[1]) == len(target)


def test_two_close_rivals_are_weighed_in_one_frame_before_either_is_ruled_out():
    target = empty("target", "2222", Gullible())
    looks = SimpleNamespace(weigh=lambda asked: 3.0 if asked.mask == CODES["A"] else -1.0)
    search = ViewSearch({1: target}, {1: looks}, set(), 0.5)
    for letter, vote in [("A", 2.0), ("b", 2.3)]:
        rival = Run(1)
        for frame in target.frames:
            search.extend(rival, frame, Sighting(CODES[letter], 1.0))
        rival.vote(0, vote)
    search.mark_down_look_alikes()
    assert [search.choose(frame)[1].mask for frame in target.frames] == [CODES["A"]] * 4


def test_the_baselines_fail_as_the_paper_says():
    assert follow("match-then-track", *HARD["late"])[1] == "." * 16
    assert follow("track-then-match", *HARD["late"])[1] == "......AAAAAAAAAA"
    assert follow("track-then-match", *HARD["disjoint"])[1] == "." * 16
    assert follow("match-then-track", *HARD["returns beside a look-alike"])[1] == "AAA.." + "b" * 11
    assert follow("match-then-track", "..2222", "AAAA..", 3) == ["..AAAA", "AAAA.."]


@pytest.mark.parametrize("method", ROUTES)
def test_either_side_may_be_a_photo(method):
    assert follow(method, "A", "AAA.AA") == ["A", "AAA.AA"]
    assert follow(method, "..AA", "A", 2) == ["..AA", "A"]


def test_frames_are_paired_by_time():
    clip = Scripted("", "....", None)
    clip.times = 2 + np.arange(4) / 10
    assert [clip.at(t) for t in (1.9, 1.96, 2.14, 2.16, 2.34, 2.4)] == [None, 0, 1, 2, 3, None]
    assert [clip.nearest(t) for t in (-5, 50)] == [0, 3]


def test_two_objects_never_take_the_same_thing():
    scripts = {"home": "2222bbbb", "other": "bbbbbbbb"}
    tracks = label(scripts, (1, "home", 0, "A"), (2, "home", 0, "b"), objects=(1, 2))
    assert [as_script(m) for m in tracks.masklets["other"].values()] == ["." * 8, "b" * 8]
    assert [as_script(m) for m in tracks.masklets["home"].values()] == ["AAAA....", "b" * 8]


def test_a_later_mark_mends_the_track_back_to_where_it_went_wrong():
    scripts = {"home": "2222222222.bb2222222"}
    first = (1, "home", 0, "A")
    assert as_script(label(scripts, first).masklets["home"][1]) == "A" * 10 + "." + "b" * 9
    mended = label(scripts, first, (1, "home", 17, "A"), (1, "home", 11, "."))
    assert as_script(mended.masklets["home"][1]) == "A" * 10 + "..." + "A" * 7


def test_not_here_takes_out_the_look_alike_and_leaves_the_object():
    scripts = {"home": "AAAA..bbbb..AAAA"}
    tracks = label(scripts, (1, "home", 0, "A"))
    assert ("home", 6, 1) in [moment[:3] for moment in tracks.review()]
    tracks = label(scripts, (1, "home", 0, "A"), (1, "home", 8, "."))
    assert as_script(tracks.masklets["home"][1]) == "AAAA........AAAA"


def test_a_correction_in_another_view_redoes_only_what_it_touches():
    scripts = {"home": "A" * 40, "other": "A" * 10 + "." * 5 + "b" * 10 + "." * 5 + "A" * 10}
    scripts["third"] = "A" * 40
    first = (1, "home", 0, "A")
    before = label(scripts, first, notebook=Notebook(Path("notes.jsonl")))
    assert as_script(before.masklets["other"][1]) == scripts["other"]  # nothing gives b away
    after = label(scripts, first, (1, "other", 20, "."), notebook=Notebook(Path("notes.jsonl")))
    assert as_script(after.masklets["other"][1]) == scripts["other"].replace("b", ".")
    assert before.footage("home").work and not after.footage("home").work
    assert before.footage("third").work and not after.footage("third").work


def test_a_mark_where_nothing_was_found_is_followed_past_a_gap(monkeypatch):
    monkeypatch.setattr(Gullible, "match", lambda *_: Match(NOTHING, 0.0))
    scripts = {"home": "A" * 20, "other": "AAAAAA........AAAAAA"}
    tracks = label(scripts, (1, "home", 0, "A"), (1, "other", 3, "A"))
    assert as_script(tracks.masklets["other"][1]) == scripts["other"]


def test_a_correction_on_an_earlier_frame_leaves_the_home_where_it_was():
    scripts = {"home": "2" * 20, "other": "AAAAAA....bbbbbbbbbb"}
    marks = (1, "home", 5, "A"), (1, "other", 0, "A")
    assert as_script(label(scripts, *marks).masklets["other"][1]) == scripts["other"]
    tracks = label(scripts, *marks, homes={("home", 1)})
    assert as_script(tracks.masklets["other"][1]) == "AAAAAA" + "." * 14


def test_a_killed_pass_resumes_at_its_last_whole_leg():
    def footage():
        return Scripted("home", "A" * (3 * LEG), None, Notebook(Path("notes.jsonl")))

    frames = range(1, 3 * LEG)
    killed = footage().track(0, CODES["A"], frames)
    for _ in range(LEG + 10):
        next(killed)
    resumed = footage()
    assert [frame for frame, _ in resumed.track(0, CODES["A"], frames)] == list(frames)
    assert min(resumed.work) == LEG + 1


def test_another_scene_can_be_the_prompt():
    prompt = Reference(Scripted("prompt", "2", Gullible()), 0, CODES["A"])
    tracks = label({"left": "..2222bb", "right": "22222222"}, elsewhere={1: [prompt]})
    assert as_script(tracks.masklets["right"][1]) == "A" * 8
    assert as_script(tracks.masklets["left"][1]) == "..AAAA.."
