"""Videos of any length, with a stand-in network that marks whatever has the query's brightness."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import run
from helpers import coded_scene

from common.errors import UserError
from common.masks import jaccard
from common.runtime import Runtime
from data import ClipConfig, Clips
from flow import SamplerConfig
from formats.footage import Footage, Masklet
from formats.images import read_ids
from inference.chunks import Lead, XTracker, XTrackerConfig
from inference.start import load_tracker


def picture(frame, width, shown=True):
    """The object moves; a darker one stands still."""
    photo = np.zeros((40, width, 3), np.uint8)
    photo[30:38, 2:10] = 100
    photo[8:16, frame % 30 : frame % 30 + 8] = 250 * shown
    return photo


@pytest.fixture
def tracker(monkeypatch):
    tracker = XTracker(XTrackerConfig(), SamplerConfig(), Runtime())
    tracker.model.cfg = replace(tracker.model.cfg, frames=29, size=40, crop=0)
    tracker.model.token = 4
    tracker.calls = []

    def sample(model, video, split, prompt, sampler):
        tracker.calls.append((video.shape[2], int(split)))
        shade = video[0, 0, 0][prompt.mask[0, 0, 0] > 127].float().median()
        return 1 - (video[:, :1] - shade).abs() / 20

    monkeypatch.setattr("inference.chunks.sample", sample)
    return tracker


def follow(tracker, lengths, frame=0, hidden=((), ()), rates=(1, 1)):
    written = []

    def masklet(view, width):
        def read(i):
            return picture(i, width, shown=i not in hidden[view])

        footage = Footage("", read, np.arange(lengths[view]) / rates[view])
        return Masklet(footage, range(lengths[view]), lambda i: written.append((view, i)))

    masklets = [masklet(0, 40), masklet(1, 72)]
    tracker("xtrack", *masklets, frame, picture(frame, 40)[..., 0] == 250)
    assert sorted(written) == [(view, i) for view in (0, 1) for i in range(lengths[view])]
    for m in masklets:
        assert all(np.array_equal(m[i], m.footage.read(i)[..., 0] == 250) for i in m.frames)


@pytest.mark.parametrize("length", [1, 2, 28, 29, 30, 600])
def test_exactly_one_mask_a_frame_from_clips_of_bounded_length(tracker, length):
    follow(tracker, (length, length))
    assert len(tracker.calls) == max(1, math.ceil((length - 1) / 28))
    assert all(frames % 4 == 1 and frames <= 29 for frames, _ in tracker.calls)


@pytest.mark.parametrize("seed", range(8))
def test_any_lengths_rates_and_query_frame(tracker, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 70, 2).tolist()
    follow(tracker, lengths, int(rng.integers(lengths[0])), rates=rng.choice([10, 24, 30], 2))


def test_it_recovers_through_the_other_view_and_from_an_earlier_instant(tracker):
    follow(tracker, (60, 60), hidden=(range(20, 40), ()))
    assert [split for _, split in tracker.calls[:2]] == [40, 72]
    follow(tracker, (90, 90), hidden=(range(20, 60), range(10, 70)))


@pytest.mark.parametrize("shapes", [[(64, 64), (96, 54)], [(54, 96), (54, 96)], [(48, 64)] * 2])
def test_any_two_cameras_get_the_canvas_that_training_gave_them(tracker, shapes):
    scene = coded_scene(1)
    for number, (camera, shape) in enumerate(zip(("ego", "exo"), shapes, strict=True)):
        photo = np.full((*shape, 3), number, np.uint8)
        scene.views[camera] = lambda frame, photo=photo: photo
    clips = Clips([[scene]], ClipConfig(), tracker.model.cfg, tracker.model.token, seed=0)
    videos = [Footage(name, read, np.arange(8)) for name, read in scene.views.items()]
    for example in map(clips.__getitem__, range(6)):
        view = int(example["video"][0, 0, 0, 0])
        lead = Lead((0, 0), view, np.ones(shapes[view], bool))
        video, split, _ = tracker.inputs(videos, lead, [])
        assert (video.shape[-1], int(split)) == (example["video"].shape[-1], example["split"])


def test_the_papers_sampler_is_one_flag():
    tracker = load_tracker("xtrack", {"paper_sampler": True}, Runtime())
    assert tracker.sampler == SamplerConfig(50, 3.5)
    with pytest.raises(UserError, match="--ttt is not a setting of xtrack"):
        run("predict", "--method", "xtrack", "--ttt")


def test_the_shipped_model_finds_the_object_that_is_asked_for(capsys):
    from render.dataset import built_in

    scene, scores = built_in("demo videos") / "scene-0-0000", {}
    truth = np.array([read_ids(path) for path in sorted(scene.glob("masks/exo/*.png"))])
    for asked in (1, 2):
        run("predict", "--method", "xtrack", "--object", asked, "--out", asked)
        found = np.array([read_ids(path) > 0 for path in sorted(Path(f"{asked}/target").iterdir())])
        scores[asked] = [jaccard(found, truth == i) for i in (1, 2)]
    assert "knows rendered scenes only" in capsys.readouterr().out
    assert json.loads(Path("1/result.json").read_text())["finished"]
    assert min(scores[1][0], scores[2][1]) > 0.4 and max(scores[1][1], scores[2][0]) < 0.1
