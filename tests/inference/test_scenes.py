"""predict.py --data and the Python interface to videos, with the real networks on tiny scenes."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import USER_FILES, launch, run
from pycocotools.coco import COCO

from common.errors import UserError
from common.files import read_json
from common.masks import jaccard
from common.runtime import DeviceConfig, choose_runtime
from formats import rle
from formats.folders import read_folders
from formats.footage import Sighting
from formats.images import read_ids, read_photo, write_ids, write_image
from formats.video import Video, write_video
from inference import scenes
from inference.match import MatchConfig
from inference.start import load_matcher
from predict import Finder
from pretrained.sam_video import VideoSam

QUICK = ["--size", 224, "--no-refine"]
PHOTO = read_photo(USER_FILES / "photos/plain.jpg")
MUG = read_ids(USER_FILES / "masks/binary_0_255.png") > 0


def panned(array, frame):
    return np.roll(array, 2 * frame, axis=1)


def write_scene(folder, marked=True):
    """A video, a frame folder and a photo of the mug."""
    with write_video(folder / "views/wrist.mp4", 10) as append:
        for i in range(3):
            append(panned(PHOTO, i))
            write_image(folder / f"views/left/img_{i + 7}.png", panned(PHOTO, i)[:, ::-1])
    write_image(folder / "views/top.png", PHOTO)
    if marked:
        write_ids(folder / "masks/wrist/00001.png", 3 * panned(MUG, 1))


def test_a_scene_is_labelled_corrected_and_read_back(monkeypatch, capsys):
    write_scene(Path("data/one"))
    flags = ["--data", "data", "--out", "out", "--coco", *QUICK]
    run("predict", *flags)
    masks = Path("out/one/masks")
    assert (read_ids(masks / "wrist/00001.png") == 3 * panned(MUG, 1)).all()
    assert jaccard(read_ids(masks / "wrist/00000.png") == 3, MUG) > 0.9
    assert jaccard(read_ids(masks / "left/img_9.png") == 3, panned(MUG, 2)[:, ::-1]) > 0.7
    assert jaccard(read_ids(masks / "top.png") == 3, MUG) > 0.7
    assert len(Video(Path("out/one/overlay.mp4"))) == 3
    files = [image["file_name"] for image in COCO("out/one/coco.json").imgs.values()]
    assert len(files) == 7 and "views/left/img_7.png" in files
    [scene] = read_folders(Path("out")).scenes
    assert scene.tracks["3"]["left"].visible.tolist() == [0, 1, 2]

    # From here on, everything that SAM 2 is asked has been noted.
    monkeypatch.setattr(VideoSam, "encode", None)
    Path("data/one/not-here.csv").write_text("top,0,3\n")
    run("predict", *flags)
    assert not read_ids(masks / "top.png").any() and read_ids(masks / "left/img_9.png").any()
    result = read_json(Path("out/one/result.json"))
    assert result["views"]["top"]["objects"]["3"] == {"visible": [False], "confidence": [0.0]}

    with pytest.raises(UserError, match="another run .its memories differs"):
        run("predict", *flags, "--memories", 2)

    edited = masks / "left/img_7.png"
    write_ids(edited, np.zeros_like(MUG))
    Path("data/one/not-here.csv").unlink()
    with pytest.raises(UserError, match="img_7.png has been edited"):
        run("predict", *flags)
    assert not read_ids(edited).any()


def test_one_labelme_photo_prompts_many_scenes_on_two_processes():
    write_image(Path("mug.png"), PHOTO)
    shape = {"label": "=mug", "shape_type": "rectangle", "points": [[70, 60], [210, 180]]}
    drawing = {"shapes": [shape], "imageHeight": 240, "imageWidth": 320}
    Path("mug.json").write_text(json.dumps(drawing))
    write_image(Path("data/shows/views/top.png"), PHOTO[:, ::-1])
    write_image(Path("data/lawn/views/top.png"), np.full((90, 120, 3), (60, 140, 70), np.uint8))
    flags = ["--data", "data", "--source", "mug.png", "--mask", "mug.json", "--out", "out"]
    done = launch("predict", *flags, *QUICK, processes=2)
    assert done.returncode == 0, done.stderr
    assert jaccard(read_ids(Path("out/shows/masks/top.png")) == 1, MUG[:, ::-1]) > 0.7
    assert read_json(Path("out/shows/objects.json")) == {"1": "=mug"}
    assert Path("out/shows/overlay.png").exists()
    [row] = csv.DictReader(Path("out/review.csv").read_text("utf-8-sig").splitlines())
    assert (row["scene"], row["object"], row["why"]) == ("lawn", "'=mug", "it is never found")


def test_dense_labels_pass_through_curation(clips, tiny_dino):
    shutil.copytree(clips / "scene-2-0000", "data/one")
    run("curate", "--data", "data", "--dino", tiny_dino, "--out", "out")
    assert read_json(Path("out/report.json"))["frames"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data data", "scene two has no marks; .* --prompt"),
        ("--data data/two", "no window can open .* put a mask in"),
        ("--data data --target x.mp4", "--target is for two views"),
        ("--data data --point 3,3", "--point needs a --source"),
        ("--data data --prompt data/one --out data/out", "inside"),
        ("--source data/one/views/top.png --target data/one/views/top.png", "no window .* --mask"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, cause, monkeypatch):
    monkeypatch.setattr("matplotlib.pyplot.figure", None)  # as if there were no display
    write_scene(Path("data/one"))
    write_scene(Path("data/two"), marked=False)
    with pytest.raises(UserError, match=cause):
        run("predict", "--out", "out", *flags.split())
    assert not Path("out").exists()


def test_clicked_marks_are_saved_as_masks(monkeypatch):
    write_image(Path("data/one/views/top.png"), PHOTO)
    monkeypatch.setattr("inference.query.clicked", lambda *_: {("top", 0): MUG.astype(np.uint8)})
    run("predict", "--data", "data", "--out", "out", *QUICK)
    assert (read_ids(Path("data/one/masks/top.png")) == MUG).all()
    assert (read_ids(Path("out/one/masks/top.png")) == MUG).all()


@pytest.fixture
def label(monkeypatch, finder):
    """Runs the command with a stand-in for `joint`. Returns the keys of the views that it got."""
    keys = []

    def joint(masklets, marks, homes, visible_above, elsewhere):
        for objects in masklets.values():
            for masklet in objects.values():
                keys.append(masklet.footage.key)
                for frame in masklet.frames:
                    masklet.put(frame, Sighting(rle.encode(MUG), 1.0))

    def label(*flags):
        keys.clear()
        run("predict", "--data", "data", "--out", "out", *flags)
        return set(keys)

    monkeypatch.setattr(scenes, "joint", joint)
    monkeypatch.setattr("predict.load_tracker", lambda *_: finder.tracker)
    return label


def write_photo_scene(folder):
    write_image(folder / "views/top.png", PHOTO)
    write_ids(folder / "masks/top.png", MUG.astype(np.uint8))


def write_labelme(path, *labels):
    shapes = []
    for i, name in enumerate(labels):
        points = [[50 * i, 0], [50 * i + 40, 0], [50 * i, 40]]
        shapes.append({"label": name, "shape_type": "polygon", "points": points})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"shapes": shapes, "imageHeight": 240, "imageWidth": 320}))


def test_a_repeated_run_follows_what_is_deleted_and_renamed(label):
    write_photo_scene(Path("data/one"))
    write_photo_scene(Path("data/two"))
    Path("data/one/objects.json").write_text('{"1": "mug"}')
    assert label() and not label()
    Path("out/two/masks/top.png").unlink()
    assert label() and Path("out/two/masks/top.png").exists()

    Path("data/one/objects.json").write_text('{"1": "cup"}')
    shutil.rmtree("data/two")
    label()
    assert read_json(Path("out/one/objects.json")) == {"1": "cup"}
    assert Path("out/two/masks/top.png").exists()
    label("--overwrite")
    assert not Path("out/two").exists()


@pytest.mark.parametrize(
    "flags", ["--prompt first", "--source first/views/top.png --mask first/masks/top.json"]
)
def test_a_new_name_in_the_prompt_leaves_the_other_ids(label, flags):
    write_image(Path("first/views/top.png"), PHOTO)
    write_image(Path("data/one/views/top.png"), PHOTO)
    for names in (["mug"], ["mug", "cup"]):
        write_labelme(Path("first/masks/top.json"), *names)
        label(*flags.split())
    assert read_json(Path("out/one/objects.json")) == {"1": "mug", "2": "cup"}


def test_the_source_may_be_a_scenes_only_view(label):
    write_image(Path("data/one/views/top.png"), PHOTO)
    write_image(Path("mug.png"), MUG)
    assert label("--source", "data/one/views/top.png", "--mask", "mug.png")


def test_files_beside_the_frames_are_not_taken_for_them(label):
    for i in range(2):
        write_image(Path(f"data/one/views/top/{i}.png"), PHOTO)
    write_labelme(Path("data/one/views/top/0.json"), "mug")
    keys = label()
    write_labelme(Path("data/one/views/top/1.json"), "mug")
    Path("data/one/views/top/1.txt").write_text("notes")
    assert label("--coco") == keys
    assert COCO("out/one/coco.json").imgs[2]["file_name"] == "views/top/1.png"


def test_scenes_that_would_share_a_place_are_refused(label):
    write_photo_scene(Path("data/review.csv"))
    with pytest.raises(UserError, match="cannot be named review.csv"):
        label()
    Path("data/review.csv").rename("data/take")
    write_photo_scene(Path("monday/take"))
    Path("data/monday").symlink_to("../monday/take")
    with pytest.raises(UserError, match="both scenes named take"):
        label()


def test_a_prompts_object_needs_a_mask(label):
    write_photo_scene(Path("first"))
    write_photo_scene(Path("data/one"))
    Path("first/objects.json").write_text('{"2": "lid"}')
    Path("first/not-here.csv").write_text("top,0,lid")
    with pytest.raises(UserError, match="lid is marked nowhere in first"):
        label("--prompt", "first")


def test_no_window_opens_on_a_scene_that_cannot_keep_its_marks(label, monkeypatch):
    write_image(Path("data/one/views/top.png"), PHOTO)
    monkeypatch.setattr("os.access", lambda path, *_, **__: Path(path) != Path("data/one"))
    with pytest.raises(UserError, match="no marks can be saved"):
        label()


@pytest.fixture(scope="module")
def finder():
    return Finder(load_matcher(MatchConfig(size=224, refine=False), choose_runtime(DeviceConfig())))


def test_python_tracks_arrays_and_writes_nothing(finder):
    video = np.stack([panned(PHOTO, i) for i in range(3)])
    masks = {("a", np.int64(0)): 5 * MUG.astype(np.uint8)}
    tracks = finder.track({"a": video, "b": PHOTO[:, ::-1]}, masks)
    assert tracks.names == {5: "5"} and not list(Path().iterdir())
    assert jaccard(tracks.ids("a", 2) == 5, panned(MUG, 2)) > 0.9
    assert jaccard(tracks.ids("b", 0) == 5, MUG[:, ::-1]) > 0.7
    assert tracks.confidence("a", 5)[0] == 1


@pytest.mark.parametrize(
    ("masks", "not_here", "cause"),
    [
        ({}, [], "no object is marked"),
        ({"a": MUG}, [], "expected .view, frame."),
        ({("a", 2): MUG}, [], "frames 0 to 1"),
        ({("a", 0): MUG}, [("a", 1, 7)], "no mask marks object 7"),
        ({("a", 0): MUG}, [("a", 0, 1)], "both marked and not here"),
    ],
)
def test_python_names_what_is_wrong(finder, masks, not_here, cause):
    with pytest.raises(UserError, match=cause):
        finder.track({"a": [PHOTO, PHOTO]}, masks, not_here)
