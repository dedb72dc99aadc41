from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from formats.folders import read_folders
from small import trials


@pytest.mark.parametrize("cameras", [("ego", "exo"), ("exo",)])
def test_masks_follow_their_objects_and_some_objects_go_missing(photos, cameras, monkeypatch):
    monkeypatch.setattr(trials, "another_camera", lambda rng, photo: photo)
    scene = read_folders(photos).scenes[0]

    def painted(camera):  # each object in a red of its own
        picture = np.zeros_like(scene.views[camera](0))
        for name, track in scene.tracks.items():
            if track[camera].shows(0):
                picture[track[camera].mask(0), 0] = 20 * int(name)
        return lambda frame: picture

    tracks = {name: {c: own[c] for c in cameras} for name, own in scene.tracks.items()}
    flat = replace(scene, views={c: painted(c) for c in cameras}, tracks=tracks)
    black = replace(flat, views={c: lambda _: np.array(Image.new("RGB", (9, 9))) for c in cameras})
    shown = []
    for seed in range(8):
        source, target = trials.trial(np.random.default_rng(seed), flat, [black])
        here, there = (np.asarray(sight.photo)[..., 0].astype(int) for sight in (source, target))
        for asked, truth in zip(source.masks, target.masks, strict=True):
            shown.append(truth.any())
            if truth.sum() > 200:
                assert np.median(there[truth]) == pytest.approx(np.median(here[asked]), abs=8)
    assert 0.4 < np.mean(shown) < 0.9
