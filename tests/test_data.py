"""data.py, augment.py and synthesise.py."""

from collections import Counter

import numpy as np
import pytest
import torch

import augment
import synthesise
from config import PairConfig
from data import Pairs, list_groups
from elsewhere import with_strangers
from formats.folders import read_folders
from formats.images import nearest
from formats.record import Scene, Split, Track

SIZE = 64


def coded_scene(number, frames=8, cameras=("ego", "exo"), hidden=()):
    """A pixel's colour says: scene, camera, frame."""

    def mask(frame):
        square = np.zeros((80, 120), bool)
        square[20:50, 30 + frame : 70 + frame] = True
        return square

    def view(camera):
        return lambda frame: np.full((80, 120, 3), (number, camera, frame), np.uint8)

    known = np.arange(frames)
    tracks = {
        c: Track(np.setdiff1d(known, hidden if c == "exo" else []).astype(int), known, mask)
        for c in cameras
    }
    return Scene(str(number), {c: view(i) for i, c in enumerate(cameras)}, {"1": tracks})


def kinds(scenes, cfg, count=600):
    pairs, seen = Pairs([scenes], cfg, SIZE, seed=0), Counter()
    for example in map(pairs.__getitem__, range(count)):
        a, b = (example[key][:, SIZE // 2, SIZE // 2].tolist() for key in ("source", "target"))
        kind = "same view" if a[1] == b[1] else "synchronous" if a[2] == b[2] else "relaxed"
        if not example["mask"].any():
            kind = "hidden" if a[0] == b[0] else "elsewhere"
        assert a != b
        seen.update({kind: 1 / count, f"from {a[1]}": 1 / count})
    return dict(seen)


def test_the_papers_mix_is_a_third_of_each_kind_in_both_directions():
    expected = dict.fromkeys(["synchronous", "relaxed", "same view"], 1 / 3) | {
        "from 0": 0.5,
        "from 1": 0.5,
    }
    assert kinds([coded_scene(1)], PairConfig()) == pytest.approx(expected, abs=0.06)


def test_table_4s_flags_each_remove_one_kind():
    assert "same view" not in kinds([coded_scene(1)], PairConfig(same_view=False), 60)
    assert "relaxed" not in kinds([coded_scene(1)], PairConfig(relaxed=False), 60)


def test_absent_objects_are_hidden_or_elsewhere_and_only_when_asked_for():
    scenes = [coded_scene(n, hidden=(2, 3)) for n in (1, 2)]
    assert not {"hidden", "elsewhere"} & kinds(scenes, PairConfig(), 100).keys()
    seen = kinds(scenes, PairConfig(absent=0.5))
    assert [seen["hidden"], seen["elsewhere"]] == pytest.approx([0.25, 0.25], abs=0.06)


@pytest.mark.parametrize("hidden", [(), (2, 3)])
def test_where_objects_recur_no_other_scene_is_taken_to_lack_them(hidden):
    scenes = [coded_scene(n, hidden=hidden) for n in (1, 2)]
    seen = kinds(scenes, PairConfig(absent=0.5, strangers=0), 100)
    assert "elsewhere" not in seen and ("hidden" in seen) == bool(hidden)


@pytest.mark.parametrize("count", [2, 4])
def test_asked_elsewhere_each_query_has_one_absent_twin_in_another_scene(count):
    cameras = "ego", "exo", "top"
    scenes = [coded_scene(n, cameras=cameras, hidden=(2,)) for n in range(count)]
    shown, absent = [], []
    for scene in with_strangers(Split("", "folders", scenes)).scenes:
        for q in scene.queries():
            here, there = (scene.views[c](q.frame)[0, 0, 0] for c in (q.source, q.target))
            assert scene.tracks["1"][q.target].shows(q.frame) == (here == there)
            (shown if here == there else absent).append((here, *q[1:]))
    assert sorted(shown) == sorted(absent) and len(shown) == count * (6 * 8 - 4)


def test_an_unlabelled_frame_is_not_an_absence():
    scene = coded_scene(1)
    scene.tracks["1"]["exo"] = Track(np.array([0]), np.array([0]), scene.tracks["1"]["exo"].mask)
    assert "hidden" not in {group.kind for group in list_groups(scene, PairConfig())}


def test_an_example_depends_only_on_the_seed_and_its_number(photos):
    cfg, scenes = PairConfig(absent=0.3, synthetic=0.5, augment="warp"), read_folders(photos).scenes
    first, second, other = (Pairs([scenes], cfg, SIZE, seed) for seed in (0, 0, 1))
    forwards, backwards = [first[i] for i in range(6)], [second[i] for i in reversed(range(6))]
    torch.testing.assert_close(forwards, backwards[::-1], atol=0, rtol=0)
    assert not torch.equal(forwards[0]["source"], other[0]["source"])


@pytest.mark.parametrize("seed", range(12))
def test_every_change_keeps_the_mask_on_the_object(seed, monkeypatch):
    for name in ("develop", "other_face"):
        monkeypatch.setattr(synthesise, name, lambda rng, unchanged: unchanged)
    monkeypatch.setattr(augment, "develop", synthesise.develop)
    rng, mask = np.random.default_rng(seed), np.zeros((120, 200), bool)
    mask[30:90, 110:170] = True

    def shot(colour, scale=1):
        return augment.Shot(
            np.where(mask[..., None], colour, (0, 0, 90)).astype(np.uint8),
            nearest(mask, 120 * scale, 200 * scale),
        )

    monkeypatch.setattr(synthesise, "look_alike", lambda *_: shot((0, 200, 0)))
    red, big, props = shot((255, 0, 0)), shot((255, 0, 0), scale=4), [shot((0, 255, 0))] * 2
    views = [augment.whole(big, 256), augment.crop(rng, big, 256), augment.warp(rng, big, 256)]
    for image, soft in [*views, *synthesise.synthesise(rng, red, props, 256)]:
        painted, marked = np.array(image)[..., 0] > 127, np.array(soft) > 127
        perimeter = 4 * marked.sum() ** 0.5
        assert (painted ^ marked).sum() < 0.75 * perimeter
    image, soft = synthesise.synthesise(rng, red, props, 256, present=False)[1]
    assert not np.array(soft).any() and np.array(image)[..., 0].max() == 0


@pytest.mark.parametrize("shape", [(540, 960), (960, 540), (704, 704), (193, 320)])
def test_letterbox_is_the_releases_pad_then_nearest(shape):
    array, side = np.random.default_rng(0).integers(1, 255, shape), max(shape)
    padded = np.pad(array, [((side - n) // 2, (side - n + 1) // 2) for n in shape])
    assert np.array_equal(augment.letterbox(array, 512), nearest(padded, 512, 512))
    assert np.array_equal(augment.unletterbox(padded, *shape), array)
