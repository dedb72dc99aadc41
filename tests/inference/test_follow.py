"""Optical flow between SAM 2's frames, and the window that follows the object."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import Still
from PIL import Image

from common.masks import jaccard
from common.pixels import mask_tensor
from common.runtime import DeviceConfig, choose_runtime
from curate import Anchor, both_ways
from formats import rle
from formats.footage import Sighting
from inference.follow import MOST_SKIPPED, Look, QuickFollower, SamFootage
from inference.match import MatchConfig
from inference.motion import carry, thumbnail
from pretrained.sam_video import Outline, VideoSam


def texture(seed, side, low=0, high=255):
    coarse = np.random.default_rng(seed).integers(low, high, (side // 12, side // 12, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))


def shot(x, y, seed=0, side=192):
    """A bright square at (x, y), on a dull ground that stays still."""
    photo = texture(seed, side, 40, 90)
    mask = np.zeros((side, side), bool)
    if x is not None:
        photo[y : y + 72, x : x + 72] = texture(seed + 1, 72, 150, 255)
        mask[y : y + 72, x : x + 72] = True
    return photo, mask


def carried(before, mask, after):
    logits = carry(mask_tensor(mask) - 0.5, thumbnail(before), thumbnail(after))
    return None if logits is None else (logits[0, 0] > 0).numpy()


@pytest.mark.parametrize("seed", range(8))
def test_the_flow_carries_a_mask_with_a_panning_camera(seed):
    shift = np.random.default_rng(seed).integers(-7, 8, 2)
    photo, mask = shot(60, 60, seed)
    moved = carried(photo, mask, np.roll(photo, shift, (0, 1)))
    assert jaccard(moved, np.roll(mask, shift, (0, 1))) > 0.95


@pytest.mark.parametrize("seed", range(8))
def test_the_flow_never_passes_over_a_cover_or_a_jump(seed):
    photo, mask = shot(20, 60, seed)
    covered = photo.copy()
    covered[60:132, 45:65] = 128, 60, 30
    assert carried(photo, mask, covered) is None
    assert carried(photo, mask, shot(100, 60, seed)[0]) is None
    noisy = (photo + np.random.default_rng(seed).normal(0, 4, photo.shape)).clip(0, 255)
    assert (carried(photo, mask, noisy.astype(np.uint8)) == mask).all()


@torch.no_grad()
def test_the_window_finds_an_object_that_jumps_out_of_it_and_still_frames_cost_nothing():
    places = [(30, 30)] * 6 + [(360, 340)] * 3 + [(None, None)] * 3
    shots = [shot(*place, side=480) for place in places]
    runtime = choose_runtime(DeviceConfig("cpu"))
    sam = VideoSam(MatchConfig().sam, runtime, memories=3)
    read = []

    def frame(i):
        read.append(i)
        return shots[i][0]

    worked_on = set()
    find = sam.find
    sam.find = lambda *given: worked_on.add(read[-1]) or find(*given)
    footage = SamFootage("", frame, np.arange(len(shots)), sam, 448, quick=True)
    with runtime.autocast():
        for i, seen in footage.follow(0, shots[0][1], range(1, len(shots))):
            truth = rle.encode_unless_empty(shots[i][1])
            assert rle.iou(seen.mask, truth) > 0.9 if truth else seen.mask is None
    assert worked_on == {1, 6, 9}


@pytest.mark.parametrize("back", range(60, 65))
@pytest.mark.parametrize("step", [1, -1])
def test_a_lost_object_costs_less_but_its_return_is_seen_at_once(monkeypatch, back, step):
    photo, mask = shot(60, 60)
    start = 0 if step > 0 else 99
    worked_on = []

    def is_there(frame):
        return not 5 <= abs(frame - start) < back

    def found(_, frame):
        worked_on.append(frame)
        return Sighting(rle.encode(mask) if is_there(frame) else None, 1.0)

    monkeypatch.setattr(QuickFollower, "found", found)
    footage = SamFootage("", lambda _: photo, np.arange(100), Still(), 64, quick=True)
    frames = range(start + step, start + 100 * step, step)
    visible = [(i, bool(seen.mask)) for i, seen in footage.follow(start, mask, frames)]
    assert visible == [(i, is_there(i)) for i in frames]
    assert sum(not is_there(i) for i in worked_on) < 0.5 * (back - 5)
    assert abs(np.diff(worked_on)).max() == MOST_SKIPPED + 1


@torch.no_grad()
def test_the_way_back_uses_the_windows_that_the_way_there_encoded(monkeypatch):
    monkeypatch.setattr(QuickFollower, "carried", lambda *_: None)
    shots = [shot(100 + 4 * i, 100, side=480) for i in range(5)]
    runtime = choose_runtime(DeviceConfig("cpu"))
    sam = VideoSam(MatchConfig().sam, runtime, memories=3)
    sam.encode = Mock(wraps=sam.encode)
    footage = SamFootage("", lambda i: shots[i][0], np.arange(5), sam, 224, quick=True)
    with runtime.autocast():
        passes = both_ways(footage, [Anchor(i, shots[i][1]) for i in (0, 4)], range(1, 4))
    assert all(jaccard(found[i], shots[i][1]) > 0.9 for found in passes for i in range(1, 4))
    assert sam.encode.call_count == 5


@pytest.mark.parametrize(
    ("x", "from_afar", "is_taken"), [(0, 0.5, False), (0, 2.5, True), (100, 0.5, True)]
)
def test_after_an_exit_a_distant_find_must_convince_from_afar_too(x, from_afar, is_taken):
    photo, mask = shot(x, 30, side=480)
    elsewhere = Sighting(rle.encode(shot(380, 340, side=480)[1]), 0.9)
    sam = Still()
    sam.nothing = lambda outline: outline
    footage = SamFootage("", lambda _: photo, np.arange(2), sam, 64, quick=True)
    follower = QuickFollower(footage, 0, mask, None, None)

    def look(_, window, *__):
        presence = from_afar if follower.is_whole(window) else 5.5
        return Look(window, [], Outline(torch.zeros(1), torch.tensor(presence), 1, None), elsewhere)

    follower.look = look
    assert bool(follower.look_everywhere(1, None).seen.mask) == is_taken
