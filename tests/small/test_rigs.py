"""Objects that recur between a user's scenes are never taught as absent."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import run

from common.affine import Shot
from formats.record import Scene, Track
from formats.rigs import objects_may_recur
from formats.splits import DataConfig, training_splits
from small import pairs, trials
from small.pairs import SmallPairConfig, SmallPairs, look_away

RED = (255, 0, 0)


def scene(number, cameras=("ego", "exo"), name="take {}", frames=1):
    """The same red object in the same place, under another id each time."""
    mask = np.zeros((90, 120), bool)
    mask[30:60, 40:80] = True
    photo = np.where(mask[..., None], RED, (0, 90, 90 + number)).astype(np.uint8)
    track = Track(np.arange(frames), np.arange(frames), lambda frame: mask)
    views = dict.fromkeys(cameras, lambda frame: photo)
    return Scene(name.format(number), views, {str(number): dict.fromkeys(cameras, track)})


def shows_red(photo):
    return (np.abs(np.asarray(photo, int) - RED).max(-1) < 20).sum() > 10


@pytest.fixture(autouse=True)
def true_colours(monkeypatch):
    monkeypatch.setattr(pairs, "colour_jitter", lambda rng, photo: photo)
    monkeypatch.setattr(trials, "another_camera", lambda rng, photo: photo)


def absent_targets(scenes, **settings):
    """Whether each shows the object after all."""
    examples = SmallPairs([scenes], SmallPairConfig(absent=1, **settings), 48, seed=0)
    drawn = [examples[i] for i in range(20)]
    assert all(example["query"].any() and not example["mask"].any() for example in drawn)
    return [shows_red(example["target"].permute(1, 2, 0).numpy()) for example in drawn]


@pytest.mark.parametrize("synthetic", [0, 1])
@pytest.mark.parametrize("kind", [{}, {"cameras": ["fixed"], "frames": 3}])
def test_a_rig_has_absent_pairs_and_none_shows_the_object(kind, synthetic):
    assert not any(absent_targets([scene(n, **kind) for n in (1, 2, 3)], synthetic=synthetic))


def test_lone_photos_are_each_others_backdrops_unless_strangers_is_0():
    photos = [scene(n, ["photo"]) for n in (1, 2, 3)]
    assert any(absent_targets(photos))
    assert not any(absent_targets(photos, strangers=0))


@pytest.mark.parametrize("box", [(0, 0, 30, 20), (70, 5, 120, 80), (5, 50, 110, 90)])
def test_looking_away_keeps_the_photos_shape_and_loses_the_object(box):
    x0, y0, x1, y1 = box
    photo = np.zeros((90, 120, 3), np.uint8)
    photo[y0:y1, x0:x1] = 255
    larger_mask = photo[..., 0].repeat(2, 0).repeat(2, 1) > 0
    away = look_away(Shot(photo, larger_mask))
    assert not away.photo.any() and not away.mask.any()
    height, width = away.mask.shape
    assert height > 45 and width / height == pytest.approx(4 / 3, abs=0.03)


def test_an_object_that_fills_the_photo_stays_visible():
    assert look_away(Shot(np.zeros((9, 9, 3), np.uint8), np.ones((9, 9), bool))).mask.all()


def test_the_judge_is_never_told_that_a_rigs_object_is_gone_where_it_shows():
    first, *others = (scene(n) for n in (1, 2, 3))
    shown = []
    for seed in range(20):
        _, target = trials.trial(np.random.default_rng(seed), first, others, stranger=seed % 2)
        shown.append(target.masks[0].any())
        assert shows_red(target.photo) == shown[-1]
    assert 10 < sum(shown) < 20


@pytest.mark.parametrize("kind", [{"cameras": ["photo"]}, {"name": "scene-0-{:04d}"}])
def test_lone_photos_and_rendered_tables_still_give_the_judge_strangers(kind, monkeypatch):
    monkeypatch.setattr(trials, "HIDDEN", 0)
    first, other = (scene(n, **kind) for n in (1, 2))
    drawn = replace(first, name="0")  # as the judge's training numbers it
    _, target = trials.trial(np.random.default_rng(0), drawn, [other], stranger=True)
    assert target.photo.getpixel((3, 3)) == (0, 90, 92) and not any(map(np.any, target.masks))


@pytest.mark.parametrize("kind", ["table", "workshop"])
def test_the_workshops_tools_recur_and_the_tables_objects_do_not(kind):
    run("scenes", "--out", kind, "--kind", kind, "--count", 1, "--scale", 0.1)
    folder = (Path(kind),)
    for [split] in training_splits(DataConfig(data=folder), val_data=folder):
        assert objects_may_recur(split.scenes[0]) == (kind == "workshop")
