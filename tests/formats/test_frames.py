"""Sources and targets are read for what they are, as a player shows them, and in time order."""

import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from conftest import USER_FILES
from PIL import Image

from common.errors import UserError
from formats.footage import Footage
from formats.frames import clocks, frame_names, is_photo, open_frames, open_input
from formats.images import read_photo, write_image

VIDEOS = USER_FILES / "more/vid"
CLEAN = open_frames(VIDEOS / "clean.mp4")
PICTURE = USER_FILES / "more/pic/a.png"


def number_shown(frame):
    return sum(int(frame[48, 10 + 20 * bit].mean() > 128) << bit for bit in range(8))


def check_frames(path, count=24):
    frames = open_frames(path)
    assert len(frames) == count and frames[0].shape == (96, 160, 3)
    order = [*range(count), *np.random.default_rng(0).permutation(count)]
    assert [number_shown(frames[i]) for i in order] == order
    return frames


def difference(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize(
    "name",
    [
        *["GL010001.LRV", "camera.mxf", "clip.wmv", "mpeg2.mpeg", "phone.3gp", "animated.png"],
        *["repeated_stamps.mkv", "h264_bframes.avi", "raw.h264", "joined_with_cat.ts"],
        "anamorphic.mp4",
    ],
)
def test_every_frame_in_order_and_at_random(name):
    count = 48 if "joined" in name else 24
    frames = check_frames(VIDEOS / name, count)
    np.testing.assert_allclose(frames.times, np.arange(count) / 24, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.m1v", "mpeg1video"), ("a.mpg", "libx264")],
)
def test_reordered_frames_without_times_of_their_own(name, codec):
    with av.open(name, "w") as file:
        options = {"g": "6", "bf": "2", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
        stream = file.add_stream(codec, rate=24, options=options, width=160, height=96)
        for i in range(24):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(CLEAN[i], "rgb24")))
        file.mux(stream.encode())
    check_frames(Path(name))


@pytest.mark.parametrize("suffix", ["gif", "webp", "tif", "mpo"])
def test_an_animation_has_all_its_frames_but_a_phones_mpo_is_a_photo(suffix):
    first, *rest = (Image.fromarray(CLEAN[i]) for i in range(6))
    path = Path(f"a.{suffix}")
    first.save(path, save_all=True, append_images=rest, duration=50)
    frames = check_frames(path, 1 if suffix == "mpo" else 6)
    assert is_photo(path, frames) == (suffix == "mpo")
    if suffix in ("gif", "webp"):
        assert frames.times[-1] == 0.25
        with pytest.raises(UserError, match="several frames"):
            read_photo(path)


def test_a_name_says_nothing_of_the_kind():
    shutil.copy(PICTURE, "photo.mp4")
    assert is_photo(Path("photo.mp4"), open_frames(Path("photo.mp4")))
    not_utf8 = Path(os.fsdecode(b"k\xfcche.jpg"))
    shutil.copy(VIDEOS / "clean.mp4", not_utf8)
    check_frames(not_utf8)
    Path("notes.txt").write_text("FFmpeg would play this.\n" * 200)
    with pytest.raises(UserError, match="not a readable picture or video"):
        len(open_frames(Path("notes.txt")))


def test_the_display_matrix_may_mirror():
    stored = CLEAN[5]
    assert difference(open_frames(VIDEOS / "matrix_hflip.mp4")[5], stored[:, ::-1]) < 1
    turned = np.rot90(stored)[:, ::-1]
    assert difference(open_frames(VIDEOS / "matrix_rot90_hflip.mp4")[5], turned) < 1


@pytest.mark.parametrize("name", ["vid/a_pq.mov", "vid/a_hlg.mov", "pic/IMG_0001.HEIC"])
def test_hdr_and_heic_give_the_ordinary_picture(name):
    assert difference(open_frames(USER_FILES / "more" / name)[0], read_photo(PICTURE)) < 4


@pytest.mark.parametrize("scale", [np.uint16(4), np.uint16(16), np.float32(1 / 255)])
def test_deep_greys(scale):
    grey = np.array(Image.open(PICTURE).convert("L"))
    Image.fromarray(grey * scale).save("deep.tif")
    assert np.array_equal(read_photo("deep.tif")[..., 0], grey)


def folder(name, files):
    for file in files:
        write_image(Path(name, file), np.zeros((8, 12, 3), np.uint8))
    return Path(name)


@pytest.mark.parametrize(
    "stems",
    [
        ["1700000000.0", "1700000000.05", "1700000000.1", "1700000000.15", "1700000001"],
        ["take1.1", "take1.2", "take1.9", "take1.10"],
        ["12-59-58", "12-59-59", "13-00-00"],
    ],
)
def test_a_folder_is_in_time_order(stems):
    path = folder("a", [f"{stem}.png" for stem in stems])
    assert frame_names(path, open_input(path)) == stems


def test_dropped_frames_leave_room_on_the_clock():
    source = open_input(folder("a", ["0.png", "1.png", "7.png", "8.png"]))
    target = open_input(folder("b", ["1.png", "2.png"]))
    assert clocks(source, CLEAN, 1, None)[0].tolist() == [0, 1, 7, 8]
    assert clocks(source, target, 1, None)[1].tolist() == [1, 2]
    assert clocks(source, target, 1, 0)[1].tolist() == [0, 1]


@pytest.mark.parametrize("stranger", ["1.png", "1_mask.jpg", "depth2.jpg"])
def test_a_folder_holds_one_sequence(stranger):
    with pytest.raises(UserError, match="not frames of one sequence"):
        open_input(folder("a", ["0.jpg", "1.jpg", stranger]))


def test_frames_have_one_size():
    path = folder("a", ["0.png"])
    write_image(path / "1.png", np.zeros((9, 12, 3), np.uint8))
    with pytest.raises(UserError, match="1.png differs in size"):
        open_input(path)
    with pytest.raises(UserError, match="frame 1 of a is 12x9"):
        Footage("a", open_frames(path).__getitem__, np.arange(2)).read(1)
