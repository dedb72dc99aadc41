"""A scene read as a prompt, with names from objects.json and LabelMe."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from formats import rle
from formats.folders import read_folders
from formats.images import read_query, write_ids, write_image
from formats.marks import read_marked_scene, read_marks, save_marks, scene_folders
from formats.video import write_video

PHOTO = np.zeros((32, 48, 3), np.uint8)
SCENE = Path("set/s")


@pytest.fixture(autouse=True)
def scene(own_directory):
    """A frame folder numbered from 1, a video and a photo, with no masks."""
    with write_video(SCENE / "views/top.mp4", 24) as append:
        for n in range(1, 5):
            append(PHOTO)
            write_image(SCENE / f"views/wrist/f_{n}.png", PHOTO)
    write_image(SCENE / "views/tür.jpg", PHOTO)


def ids(*present):
    labels = np.zeros((32, 48), np.uint8)
    for i in present:
        labels[3 * i : 3 * i + 3, :9] = i
    return labels


def shape(label, kind="polygon", points=None, x=0, **more):
    points = points or [[x, 2], [x + 4, 2], [x + 4, 7], [x, 7]]
    return {"label": label, "shape_type": kind, "points": points, "group_id": None} | more


def labelme(name, *shapes, width=48):
    path = SCENE / name
    path.parent.mkdir(exist_ok=True, parents=True)
    content = {"version": "5.5.0", "shapes": shapes, "imageHeight": 32, "imageWidth": width}
    path.write_text(json.dumps(content))
    return path


def said(names=None):
    return [mark[:3] for mark in read_marked_scene(SCENE, names).marks]


def test_a_scene_needs_no_masks_and_any_frame_may_have_one(capsys):
    Path("set/notes").mkdir()
    assert scene_folders(Path("set")) == scene_folders(SCENE) == [SCENE]
    assert capsys.readouterr().out == "not read: set/notes\n"
    assert said() == []
    write_ids(SCENE / "masks/wrist/3.png", ids(2, 5))
    write_ids(SCENE / "masks/top/00001.png", ids(2))
    write_ids(SCENE / "masks/tür.png", ids())
    read = read_marked_scene(SCENE)
    assert said() == [(2, "top", 1), (2, "wrist", 2), (5, "wrist", 2)]
    assert read.names == {2: "2", 5: "5"} and read.paths["top"] == SCENE / "views/top.mp4"
    assert np.array_equal(rle.decode(read.marks[2].mask), ids(5) > 0)


def test_colours_get_ids_that_a_palette_holds():
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8)
    write_image(SCENE / "masks/tür.png", colours[ids(1, 2)])
    assert read_marked_scene(SCENE).names == {1: "16711680", 2: "65280"}
    assert list(read_folders(SCENE).scenes[0].tracks) == ["65280", "16711680"]


def test_ids_outlast_corrections():
    labelme("masks/wrist/2.json", shape("mug"), shape("lid", x=9))
    names = read_marked_scene(SCENE).names
    labelme("masks/top/0.json", shape("mug"))
    assert read_marked_scene(SCENE).names == names == {1: "lid", 2: "mug"}
    labelme("masks/top/1.json", shape("apple"))
    write_ids(SCENE / "masks/top/2.png", ids(2))
    assert read_marked_scene(SCENE, names).names == names | {3: "apple"}
    with pytest.raises(UserError, match="may or may not be id 2"):
        said()
    (SCENE / "objects.json").write_text('{"2": "mug"}')
    assert said()[:3] == [(2, "top", 0), (1, "top", 1), (2, "top", 2)]
    with pytest.raises(UserError, match="says that 2 is 'mug'"):
        said({2: "lid"})


def test_a_white_mask_does_not_say_which_of_a_prompts_objects_it_is():
    write_image(SCENE / "masks/tür.png", ids(1) > 0)
    assert read_marked_scene(SCENE, {1: "mug"}).names == {1: "mug"}
    with pytest.raises(UserError, match="do not say which"):
        said({1: "mug", 2: "lid"})


@pytest.mark.parametrize("text", ["[]", '{"0": "a"}', '{"1": "2"}', '{"1": "a", "2": "A"}'])
def test_unclear_names_are_refused(text):
    (SCENE / "objects.json").write_text(text)
    with pytest.raises(UserError, match="object"):
        said()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("wrist, 4, mug\n\ntür,0,2", "utf-8"),
        ('View,Frame,Object\r\nWrist,f_4,"mug"\r\ntür,0,2\r\n,,\r\n', "utf-8-sig"),
        ("view;frame;object;\rwrist;00004;1;\rtür;0;lid;\r", "cp1252"),
        ("wrist\t4\tmug\r\ntür\t0\t2\r\n", "utf-16"),
    ],
)
def test_not_here(text, encoding):
    (SCENE / "not-here.csv").write_bytes(text.encode(encoding))
    marks = read_marked_scene(SCENE, {1: "mug", 2: "lid"}).marks
    assert marks == [(2, "tür", 0, None, None, None), (1, "wrist", 3, None, None, None)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("not-here.csv", "side,1,1", "line 1, names no view 'side'"),
        ("not-here.csv", "\nwrist,0,1", "line 2, has frame '0'"),
        ("not-here.csv", "top,-1,1", "has frame '-1'"),
        ("not-here.csv", "top,1,2", "no marked object '2'; use 1"),
        ("not-here.csv", "top 1 1", "write view,frame,object"),
        ("not-here.csv", "top,3,1", "3.png marks it"),
        ("not-here.csv.txt", "top,1,1", "save it as not-here.csv"),
    ],
)
def test_a_wrong_not_here_is_refused(name, text, cause):
    write_ids(SCENE / "masks/top/3.png", ids(1))
    (SCENE / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        said()


def test_labelmes_shapes():
    png = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=np.uint8)).save(png, "PNG")
    path = labelme(
        "a.json",
        shape("cup", group_id=0),
        shape("cup", x=6, group_id=1),
        shape("cup", x=12, group_id=1),
        shape("cup", "point", [[1, 3]], group_id=1),
        shape("_background_", x=14),
        shape("7", "circle", [[30, 20], [30, 25]]),
        shape("wire", "mask", [[40, 1], [42, 3]], mask=base64.b64encode(png.getvalue()).decode()),
        shape("box", "rectangle", [[60, 9], [20, 4]]),
        shape("box", "point", [[25, 5]]),
        shape("crate", "rectangle", x=3),
        shape("pen", "rotation", [[5, 10], [9, 14], [7, 16], [3, 12]]),
    )
    marks, names = read_marks(path, PHOTO, "v", 3)
    assert list(names.values()) == ["box", "crate", "cup-0", "cup-1", "pen", "wire", "7"]
    box, crate, cup, cups, pen, wire, circle = marks
    assert box[:4] == (1, "v", 3, None) and box.clicks.tolist() == [[25, 5]]
    boxes = [mark.box.ravel().tolist() for mark in (box, crate, pen)]
    assert boxes == [[20, 4, 48, 9], [3, 2, 7, 7], [3, 10, 9, 16]]
    assert [rle.decode(mark.mask).sum() for mark in (cup, cups)] == [30, 42] and cups.clicks is None
    assert np.argwhere(rle.decode(wire.mask)).tolist() == [[1, 40], [2, 41], [3, 42]]
    assert np.argwhere(rle.decode(circle.mask)).mean(axis=0).tolist() == [20, 30]
    assert [read_query(path, PHOTO, chosen).sum() for chosen in ("cup-0", 4, "4")] == [30, 42, 42]
    for chosen, cause in [(None, r"ids 1 \(box\)"), ("mug", "no object mug"), (1, "--data first")]:
        with pytest.raises(UserError, match=cause):
            read_query(path, PHOTO, chosen)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([], "has no shapes"),
        ([shape("a", "linestrip")], "with a 'linestrip'"),
        ([shape("a", points=[[1, 2], [3, 4]])], "a polygon has the points"),
        ([shape("a", points=[[1, 2], [3, 4], [5, None]])], "a polygon has the points"),
        ([shape("a", "mask", mask="AAAA")], "not in LabelMe's format"),
        ([{"points": []}], "'label' is missing"),
        ([shape("a"), shape("b")], "'a' with a shape that is empty"),
        ([shape("a", "point", [[49, 2]])], "outside the picture"),
        ([shape("a", "rectangle", x=50)], "outside the picture"),
        ([shape("Mug"), shape("mug", x=9)], "spell a name one way"),
        ([shape(f"n{i}", "point", [[1, 1]]) for i in range(255)], "over 254 objects"),
    ],
)
def test_a_wrong_labelme_file_is_refused(shapes, cause):
    with pytest.raises(UserError, match=cause):
        read_marks(labelme("a.json", *shapes), PHOTO, "v", 0)


def test_labelme_trains_from_masks_or_from_beside_its_picture(capsys):
    labelme("views/tür.json", shape("mug"))
    labelme("views/wrist/f_2.json", shape("lid"), shape("mug", x=9))
    (SCENE / "views/wrist/f_3.json").write_text('{"exposure": 3}')
    assert list(read_folders(SCENE).scenes[0].tracks) == ["lid", "mug"]
    assert capsys.readouterr().out == "not read: set/s/views/wrist/f_3.json\n"
    labelme("masks/wrist/4.json", shape("lid"))
    track = read_folders(SCENE).scenes[0].tracks["mug"]["wrist"]
    assert (track.visible.tolist(), track.known.tolist()) == ([1], [1, 3])
    assert track.mask(1)[2:8, 9:14].sum() == track.mask(1).sum() == 30
    for name, width, kind, cause in [
        ("masks/top.json", 48, "rectangle", "run predict.py --data first"),
        ("masks/top.json", 50, "polygon", "is 50x32 but its view"),
        ("masks/tür.json", 48, "polygon", "mark the same frame"),
    ]:
        labelme(name, shape("mug", kind), width=width)
        with pytest.raises(UserError, match=cause):
            read_folders(SCENE)


def test_predicts_output_trains_without_complaint(capsys):
    labelme("views/tür.json", shape("mug", "rectangle"))
    out = Path("out/s")
    write_ids(out / "masks/tür.png", ids(1, 2))
    write_image(Path("out/.work/s/views/a.png"), PHOTO)
    (out / "views").symlink_to((SCENE / "views").resolve())
    (out / "objects.json").write_text('{"1": "mug", "3": "lid"}')
    for name in [
        "result.json",
        "overlay.mp4",
        "overlay.png",
        "coco.json",
        "not-here.csv",
        "../review.csv",
    ]:
        (out / name).touch()
    for root in (out, out.parent):
        split = read_folders(root)
        assert list(split.scenes[0].tracks) == ["mug", "2"] and not split.skipped
    assert np.array_equal(split.scenes[0].tracks["mug"]["tür"].mask(0), ids(1) > 0)
    assert capsys.readouterr().out == ""


def test_saved_marks_read_back_and_replace_nothing():
    views = read_marked_scene(SCENE).views
    save_marks(SCENE, views, {("top", 2): ids(1), ("wrist", 0): ids(2), ("tür", 0): ids(3)})
    before = said()
    assert before == [(1, "top", 2), (3, "tür", 0), (2, "wrist", 0)]
    shutil.move(SCENE / "masks/top/00002.png", SCENE / "masks/top/2.png")
    with pytest.raises(UserError, match="top/2.png exists already"):
        save_marks(SCENE, views, {("top", 1): ids(1), ("top", 2): ids(4)})
    assert said() == before
