"""The video routes with real models. test_joint.py has their decisions on scripted videos."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import USER_FILES, run
from PIL import Image
from pycocotools.coco import COCO

from common.errors import UserError
from common.masks import jaccard
from common.runtime import Runtime
from formats import results
from formats.images import read_ids, write_image
from formats.video import Video, write_video
from inference.match import MatchConfig
from inference.track import ROUTES
from pretrained.sam import load_sam, sam_input
from pretrained.sam_video import Memory, VideoSam


@torch.no_grad()
def test_our_memory_gives_what_transformers_own_session_gives(videos):
    """Over more frames than SAM 2 remembers."""
    from transformers import Sam2VideoInferenceSession

    scene = videos / "scene-1-0000"
    ids = read_ids(scene / "masks/exo/00000.png")
    clip = [Video(scene / "views/exo.mp4")[i] for i in (0, 1, 2, 3, 2)]
    largest = Image.fromarray(ids == np.bincount(ids[ids > 0]).argmax())
    prompt = torch.from_numpy(np.array(largest.resize((256, 256))))[None, None]

    sam = VideoSam(MatchConfig().sam, Runtime(), memories=3)
    memory = Memory(sam.prompt(sam.encode(clip[0], 256), prompt))
    ours = []
    for photo in clip[1:]:
        features = sam.encode(photo, 256)
        outline = sam.find(features, memory)
        memory = memory.after(sam.trace(features, outline))
        ours.append(outline.logits[0])

    model = load_sam(MatchConfig().sam, "Sam2VideoModel", 256)
    model.num_maskmem = 3
    session = Sam2VideoInferenceSession(dtype=torch.float32)
    session.add_mask_inputs(session.obj_id_to_idx(1), 0, prompt)
    session.obj_with_new_inputs.append(1)
    outputs = [model(session, frame=sam_input(photo, sam.device, 256)) for photo in clip]
    theirs = torch.cat([out.pred_masks[0] for out in outputs[1:]])
    assert (theirs > 0).any()
    torch.testing.assert_close(torch.cat(ours), theirs, atol=0.1, rtol=0.01)


def box_in(number, width, height):
    """Where the test clips draw their orange box."""
    mask, left = np.zeros((height, width), bool), width // 8 + number * width // 160
    mask[3 * height // 8 : 5 * height // 8, left : left + width // 8] = True
    return mask


@pytest.fixture
def two_cameras():
    """A video at 10 frames a second, and a longer one of odd size at 20."""
    for name, original, fps, numbers in [
        ("a", "hevc", 10, (0, 4, 8)),
        ("b", "odd_321x193", 20, (2, 4, 6, 8, 10)),
    ]:
        clip = Video(USER_FILES / f"videos/{original}.mp4")
        with write_video(Path(f"{name}.mp4"), fps) as append:
            for i, number in enumerate(numbers):
                append(clip[number])
                write_image(Path(f"{name}/{i}.png"), clip[number])
    write_image(Path("mask.png"), box_in(4, 320, 192))
    source = "--source a.mp4 --mask mask.png --frame 1"
    target = "--target b --fps 20 --offset 0.05"
    return f"{source} {target} --size 224 --out out".split()


def test_predict_writes_a_mask_for_every_frame_of_both(two_cameras):
    run("predict", *two_cameras, "--coco")
    for view, numbers, size in [
        ("source", (0, 4, 8), (320, 192)),
        ("target", (2, 4, 6, 8, 10), (321, 193)),
    ]:
        paths = sorted(Path("out", view).iterdir())
        name = "{:05d}.png" if view == "source" else "{}.png"  # a folder's frames keep their names
        assert [path.name for path in paths] == [name.format(i) for i in range(len(numbers))]
        for path, number in zip(paths, numbers, strict=True):
            assert jaccard(read_ids(path) > 0, box_in(number, *size)) > 0.8
    result = json.loads(Path("out/result.json").read_text())
    assert min(result["target"].pop("confidence")) > 0.5
    assert result["finished"] and result["target"] == {
        "names": ["0", "1", "2", "3", "4"],
        "visible": [True] * 5,
        "times": [0.05, 0.1, 0.15, 0.2, 0.25],
    }
    assert len(Video(Path("out/overlay.mp4"))) == 6 and not Path("out/.work").exists()
    assert len(COCO("out/coco.json").anns) == 3 + 5


def test_an_interrupted_prediction_keeps_its_masks(two_cameras, monkeypatch):
    def write_until_frame_2(path, mask):
        write_image(path, mask)
        if path == Path("out/source/00002.png"):
            raise KeyboardInterrupt

    monkeypatch.setattr(results, "write_image", write_until_frame_2)
    with pytest.raises(KeyboardInterrupt):
        run("predict", *two_cameras, "--method", "match-then-track")
    result = json.loads(Path("out/result.json").read_text())
    assert not result["finished"] and result["source"]["visible"] == [None, True, True]
    assert read_ids(Path("out/source/00002.png")).any()
    with pytest.raises(UserError, match="past the source's last frame, 2"):
        run("predict", *two_cameras, "--frame", 3)


def test_one_command_compares_the_methods(videos, capsys):
    methods = [word for method in ROUTES for word in ("--method", method)]
    flags = ["--objects", 1, "--size", 224, "--no-refine", "--sequence", 2, "--save-masks"]
    run("evaluate", "--data", videos / "scene-1-0000", *methods, *flags, "--out", "out")
    summary = json.loads(Path("out/metrics.json").read_text())
    assert list(summary["methods"]) == list(ROUTES) and "PARTIAL" in capsys.readouterr().out
    saved = sorted(Path("out/masks/joint/scene-1-0000/ego-exo-1").iterdir())
    true = sorted((videos / "scene-1-0000/masks/exo").iterdir())
    js = [jaccard(read_ids(a) > 0, read_ids(b) == 1) for a, b in zip(saved, true, strict=True)]
    assert summary["ego-exo"]["j"] == pytest.approx(np.mean(js))


def test_evaluation_takes_views_of_different_lengths_and_names_the_photos_it_skips(photos, capsys):
    clip = Video(USER_FILES / "videos/hevc.mp4")
    for view, length in (("ego", 3), ("exo", 2)):
        for i in range(length):
            write_image(Path(f"scene/views/{view}/{i}.png"), clip[i])
            write_image(Path(f"scene/masks/{view}/{i}.png"), box_in(i, 320, 192))
    run("evaluate", "--data", "scene", "--data", photos, "--size", 224, "--out", "out")
    summary = json.loads(Path("out/metrics.json").read_text())
    assert summary["tracks"] == 2 and summary["methods"]["joint"]["all"]["j"] > 0.8
    assert summary["partial"] and "skipped scene-0-0000 (photos" in capsys.readouterr().out
