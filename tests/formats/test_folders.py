import shutil
from pathlib import Path

import numpy as np
import pytest

from common.errors import UserError
from formats.folders import read_folders
from formats.images import write_ids, write_image
from formats.record import Scene, Split
from formats.splits import hold_out


def ids(*present):
    labels = np.zeros((20, 30), np.uint8)
    for i in present:
        labels[3 * i : 3 * i + 3, :9] = i
    return labels


@pytest.fixture
def scene():
    """A frame folder numbered from 1 without padding, and a photo."""
    for n in range(1, 12):
        write_image(Path(f"set/küche 1/views/wrist/{n}.png"), np.full((20, 30, 3), n, np.uint8))
    write_ids(Path("set/küche 1/masks/wrist/00001.png"), ids(1, 2))
    write_ids(Path("set/küche 1/masks/wrist/10.png"), ids(2))
    write_image(Path("set/küche 1/views/side.v2.JPG"), np.zeros((20, 30, 3), np.uint8))
    write_ids(Path("set/küche 1/masks/side.v2.png"), ids(1))
    for junk in ("set/.DS_Store", "set/küche 1/views/._side.JPG", "set/küche 1/masks/Thumbs.db"):
        Path(junk).write_text("junk")
    return Path("set/küche 1")


def test_visible_absent_and_unknown_are_kept_apart(scene):
    [read] = read_folders(scene.parent).scenes
    track = read.tracks["1"]["wrist"]
    assert (track.visible.tolist(), track.known.tolist()) == ([0], [0, 9])
    assert read.views["wrist"](9)[0, 0, 0] == 10 and np.array_equal(track.mask(0), ids(1) > 0)
    assert [q[1:] for q in read.queries()] == [
        (0, "side.v2", "wrist", "1"),
        (0, "wrist", "side.v2", "1"),
        (0, "wrist", "side.v2", "2"),
    ]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: write_ids(s / "masks/side.v2.png", ids(1).T), "is 20x30 but its view"),
        (lambda s: write_ids(s / "masks/wrist/10.png", ids(1).T), "is 20x30 but its view"),
        (lambda s: write_ids(s / "masks/top.png", ids(1)), "no view of that name"),
        (lambda s: write_ids(s / "masks/wrist/40.png", ids(1)), "none of its view's 11 frames"),
        (
            lambda s: shutil.copytree(
                s / "views/wrist", s / "views/top", ignore=lambda *_: ["4.png"]
            ),
            "would be paired",
        ),
        (
            lambda s: write_image(s / "masks/side.v2.png", ids(1) * 128 + ids(2) // 2 * 255),
            "uses white",
        ),
        (lambda s: shutil.rmtree(s / "masks"), "needs both"),
        (lambda s: shutil.rmtree(s / "views"), "holds no scenes"),
    ],
)
def test_a_broken_scene_is_refused(scene, spoil, cause):
    spoil(scene)
    with pytest.raises(UserError, match=cause):
        read_folders(scene.parent)


def test_a_tenth_is_held_out_and_stays_so_as_scenes_are_added():
    def held(count):
        train, val = hold_out(Split("", "folders", [Scene(f"s{i}", {}, {}) for i in range(count)]))
        assert train.scenes and len(train.scenes) + len(val.scenes) == count
        return {scene.name for scene in val.scenes}

    assert len(held(2)) == 1 and 70 < len(held(1000)) < 130 and held(100) < held(1000)
