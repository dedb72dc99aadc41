"""data.py, and what small/pairs.py adds to it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import coded_scene

from data import ClipConfig, Clips, PairConfig, Pairs, list_groups
from flow import XTrackConfig
from formats.folders import read_folders
from formats.record import Track
from small.pairs import SmallPairConfig, SmallPairs

SIZE = 64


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
    takes = [coded_scene(n, hidden=(2, 3)) for n in (1, 2)]
    scenes = [replace(s, layout="egoexo", tracks={s.name: s.tracks["1"]}) for s in takes]
    assert not {"hidden", "elsewhere"} & kinds(scenes, PairConfig(), 100).keys()
    seen = kinds(scenes, PairConfig(absent=0.5))
    assert [seen["hidden"], seen["elsewhere"]] == pytest.approx([0.25, 0.25], abs=0.06)


@pytest.mark.parametrize("hidden", [(), (2, 3)])
def test_where_objects_recur_no_other_scene_is_taken_to_lack_them(hidden):
    scenes = [coded_scene(n, hidden=hidden) for n in (1, 2)]
    seen = kinds(scenes, PairConfig(absent=0.5), 100)
    assert "elsewhere" not in seen and ("hidden" in seen) == bool(hidden)


def test_an_unlabelled_frame_is_not_an_absence():
    scene = coded_scene(1)
    scene.tracks["1"]["exo"] = Track(np.array([0]), np.array([0]), scene.tracks["1"]["exo"].mask)
    assert "hidden" not in {
        group.kind for group in list_groups(scene, "1", PairConfig()) if len(group.frames)
    }


def test_an_example_depends_only_on_the_seed_and_its_number(photos):
    cfg, scenes = (
        SmallPairConfig(absent=0.3, synthetic=0.5, augment="warp"),
        read_folders(photos).scenes,
    )
    first, second, other = (SmallPairs([scenes], cfg, SIZE, seed) for seed in (0, 0, 1))
    forwards, backwards = [first[i] for i in range(6)], [second[i] for i in reversed(range(6))]
    torch.testing.assert_close(forwards, backwards[::-1], atol=0, rtol=0)
    assert not torch.equal(forwards[0]["source"], other[0]["source"])


def test_clips_run_at_the_videos_own_rate_in_either_direction():
    net = XTrackConfig(size=32, frames=5, crop=0)
    clips = Clips([[coded_scene(1, frames=40)]], ClipConfig(jumps=0), net, token=4, seed=0)
    steps = set()
    for i in range(20):
        frames = clips[i]["video"][2, :, 0, 0].int()
        steps.update(frames.diff().tolist())
    assert steps - {0} == {-1, 1}  # the last frame repeats where the video ends
