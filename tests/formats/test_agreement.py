"""A scene's views, masks and ids fit together, or the scene is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from common.errors import UserError
from formats.folders import read_folders
from formats.images import write_image
from formats.record import is_ego
from formats.video import write_video

BLANK = np.zeros((32, 48, 3), np.uint8)
BOTH = np.zeros((32, 48), np.uint8)
BOTH[6:26, 4:20] = 1
BOTH[6:26, 26:44] = 2
SECOND = BOTH // 2 * 2


def read():
    [scene] = read_folders(Path("s")).scenes
    return scene


def video(view, fps=24):
    with write_video(Path(f"s/views/{view}.mp4"), fps) as append:
        for _ in range(13):
            append(BLANK)


def frames(view, stems):
    for stem in stems:
        write_image(Path(f"s/views/{view}/{stem}.jpg"), BLANK)


def masks(view, stems):
    for stem in stems:
        write_image(Path(f"s/masks/{view}/{stem}.png"), BOTH == 1)


def painted(ids, *colours):
    return Image.fromarray(np.array([colours[0] * 0, *colours], np.uint8)[ids])


def soft(image):
    return image.filter(ImageFilter.GaussianBlur(1))


def paletted(ids, *colours):
    image = Image.fromarray(ids)
    image.putpalette(np.ravel([0 * RED, *colours]).tolist())
    return image


RED, GREEN, BLUE = 255 * np.eye(3, dtype=int)
WHITE = RED + GREEN + BLUE


@pytest.mark.parametrize(
    ("ego", "exo", "cause"),
    [
        (painted(BOTH, RED, WHITE), painted(SECOND, RED, WHITE), "white or soft edges"),
        (painted(BOTH, RED, GREEN), soft(painted(SECOND, RED, GREEN)), "white or soft edges"),
        (painted(BOTH, 1, 255), painted(SECOND, 1, 255), "as an object or as void"),
        (paletted(BOTH, BLUE, GREEN), paletted(SECOND // 2, GREEN), "id 1 different colours"),
        (painted(BOTH, RED, GREEN), paletted(BOTH, RED, GREEN), "by number, but"),
        (soft(painted(BOTH % 2, RED)), soft(painted(SECOND, RED, GREEN)), "unlike colours"),
    ],
)
def test_an_id_means_one_object_in_all_masks(ego, exo, cause):
    Path("s/masks").mkdir(parents=True)
    for view, mask in [("ego", ego), ("exo", exo)]:
        write_image(Path(f"s/views/{view}.png"), BLANK)
        mask.save(f"s/masks/{view}.png")
    with pytest.raises(UserError, match=cause):
        read()


def test_a_mask_with_only_void_is_empty_beside_others():
    video("ego")
    masks("ego", [0])
    paletted((BOTH == 1) * np.uint8(255), *[RED] * 255).save("s/masks/ego/1.png")
    track = read().tracks["1"]["ego"]
    assert track.visible.tolist() == [0] and track.known.tolist() == [0, 1]
    Path("s/masks/ego/0.png").unlink()
    with pytest.raises(UserError, match="means void"):
        read()


def test_an_object_may_come_so_close_that_it_fills_the_frame_but_no_mask_may_be_inverted():
    video("ego")
    for frame, width in enumerate([10, 30, 46, 48]):
        write_image(Path(f"s/masks/ego/{frame}.png"), np.tile(np.arange(48) < width, (32, 1)))
    assert read().tracks["1"]["ego"].visible.tolist() == [0, 1, 2, 3]
    masks("ego", [4])
    write_image(Path("s/masks/ego/5.png"), BOTH != 1)
    with pytest.raises(UserError, match="5.png .* inverted"):
        read()


def test_a_soft_speck_is_not_taken_for_another_paint():
    video("ego")
    masks("ego", [0])
    speck = np.zeros_like(BOTH)
    speck[8:10, 8:10] = 255
    soft(Image.fromarray(speck)).save("s/masks/ego/1.png")
    assert read().tracks["1"]["ego"].visible.tolist() == [0, 1]


def test_a_grey_outline_of_255_is_void():
    video("ego")
    outlined = np.zeros_like(BOTH)
    outlined[4:28, 2:22] = 255
    outlined[BOTH == 1] = 1
    write_image(Path("s/masks/ego/0.png"), outlined)
    assert np.array_equal(read().tracks["1"]["ego"].mask(0), BOTH == 1)
    masks("ego", [1])
    with pytest.raises(UserError, match="white, which is void in"):
        read()


def test_the_number_in_a_views_name_is_not_a_frames():
    video("Cam1")
    masks("Cam1", ["cam1_006", "009_Cam1"])
    assert read().tracks["1"]["Cam1"].visible.tolist() == [6, 9]
    masks("Cam1", ["cam1_mask"])
    with pytest.raises(UserError, match="does not say which frame"):
        read()


def test_masks_find_their_frames():
    video("ego")
    masks("ego", ["frame_6", "cam1_00012"])
    np.save("s/masks/ego/00000.npy", BOTH == 1)
    frames("exo", [f"{i:05d}_cam1" for i in range(13)])
    masks("exo", ["00003_cam1_mask", "00009_cam1_mask"])
    tracks = read().tracks["1"]
    assert tracks["ego"].visible.tolist() == [0, 6, 12]
    assert tracks["exo"].visible.tolist() == [3, 9]


@pytest.mark.parametrize(
    ("stems", "cause"),
    [
        (["frame_000006_obj1"], "does not say which frame"),
        (["task-6-annotation-6-by-1-tag-cup-0"], "does not say which frame"),
        (["00012", "00012 (1)"], "does not say which frame"),
        (["00012", "00012 copy"], "mark the same frame"),
        (["001/00000"], "is a folder"),
    ],
)
def test_a_mask_whose_frame_is_in_doubt_is_refused(stems, cause):
    video("ego")
    masks("ego", stems)
    with pytest.raises(UserError, match=cause):
        read()


@pytest.mark.parametrize(
    ("ego", "exo", "in_step"),
    [
        ([0, 1, 2, 3], [1, 2, 3], False),
        ([1000, 1033, 1066, 1099], [1002, 1035, 1101], False),
        ([0, 1, 2, 3], [500, 501, 503], False),
        ([1000, 1033, 1066, 1099], [1002, 1036, 1067], True),
        ([0, 1, 2, 3], [500, 501, 502], True),
    ],
)
def test_frame_folders_are_in_step(ego, exo, in_step):
    frames("ego", ego)
    frames("exo", exo)
    masks("exo", exo[2:])
    if in_step:
        assert read().tracks["1"]["exo"].visible.tolist() == [2]
    else:
        with pytest.raises(UserError, match="another instant"):
            read()


def test_videos_have_one_rate():
    video("ego")
    video("exo", fps=48)
    masks("ego", [0])
    with pytest.raises(UserError, match="the same rate"):
        read()


def test_case_and_unicode_form_do_not_matter_and_the_unread_is_named(capsys):
    write_image(Path("set/a/Views/K\u00fcche.JPG"), BLANK)
    write_image(Path("set/a/MASKS/ku\u0308che.png"), BOTH == 1)
    Path("set/a/MASKS/labels.json").write_text("{}")
    shutil.copytree("set/a/Views", "set/b/images")
    split = read_folders(Path("set"))
    assert list(split.scenes[0].tracks["1"]) == ["K\u00fcche"] and list(split.skipped) == ["b"]
    assert "labels.json" in capsys.readouterr().out


def test_an_ego_camera_is_known_by_a_whole_word():
    assert all(map(is_ego, ["ego", "aria01_214-1.mp4", "leftWrist", "EGO2", "wristcam"]))
    assert not any(map(is_ego, ["lego_top", "variant2", "oregon", "exo"]))
