"""The video routes: joint.py's decisions on scripted videos, and the rest with real models."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import USER_FILES, run
from PIL import Image

import predict
from common.errors import UserError
from common.masks import jaccard
from formats.footage import Footage, Masklet
from formats.images import read_ids, write_image
from formats.video import Video, write_video
from inference.match import Match, MatchConfig, Matcher
from inference.track import ROUTES
from pretrained.sam import sam_input
from pretrained.sam_video import SamFootage, VideoSam

# In a script, each letter is a frame: A shows the object, b its look-alike, 2 both, and . neither.
A, B = np.zeros((2, 40, 40), bool)
A[5:12, 5:12] = B[25:32, 25:32] = True
NOTHING = np.zeros_like(A)


class Scripted(Footage):
    """Like SAM 2, it falls for the look-alike when the object is gone, and then stays with it."""

    def __init__(self, script):
        self.name = ""
        self.script = script
        self.shape = A.shape
        self.times = np.arange(len(script), dtype=float)

    def picture(self, frame):
        return self.script[frame]

    def follow(self, start, mask, frames):
        for frame in frames:
            found = pick(mask, self.script[frame])
            mask = found if found.any() else mask
            yield found


def pick(mask, letter):
    return {"A": A, "b": B, "2": mask, ".": NOTHING}[letter]


class Gullible:
    """A matcher that is sure of the look-alike unless the object is there beside it."""

    believes = Matcher.believes

    def __init__(self):
        self.cfg = MatchConfig()
        self.ttt = {}

    def __call__(self, source, masks, target, *_):
        return [Match(pick(masks[0], target), float(target != "."))]


def follow(method, source, target, frame=0):
    masklets = [Masklet(Scripted(script), range(len(script))) for script in (source, target)]
    ROUTES[method](Gullible(), *masklets, frame, A)
    assert all(len(masklet.found) == len(masklet.frames) for masklet in masklets)
    return [as_script(masklet) for masklet in masklets]


def as_script(masklet):
    script = ""
    for i in masklet.frames:
        if (masklet[i] & A).any():
            script += "A"
        else:
            script += "b" if masklet.shows(i) else "."
    return script


def truth(*scripts):
    return [script.replace("2", "A").replace("b", ".") for script in scripts]


HARD = {
    "late": ("2222222222222222", "......AAAAAAAAAA", 0),
    "disjoint": ("2222............", "..........222222", 0),
    "disjoint, the other way": ("..........222222", "22222...........", 12),
    "returns beside a look-alike": ("2222222222222222", "AAA..bbbbb222222", 0),
    "only the look-alike comes": ("2222222222222222", "bbbbbbbbbbbbbbbb", 0),
    "the source is repaired": ("22.bbbb222222222", "2222222222222222", 0),
    "the target runs on": ("2222", "........22222222222", 1),
    "one frame each": ("2", "A", 0),
}


@pytest.mark.parametrize("case", HARD)
def test_joint_gets_every_frame_of_the_hard_cases_right(case):
    source, target, frame = HARD[case]
    assert follow("joint", source, target, frame) == truth(source, target)


def test_the_baselines_fail_as_the_paper_says():
    assert follow("match-then-track", *HARD["late"])[1] == "." * 16
    assert follow("track-then-match", *HARD["late"])[1] == "......AAAAAAAAAA"
    assert follow("track-then-match", *HARD["disjoint"])[1] == "." * 16
    assert follow("match-then-track", *HARD["returns beside a look-alike"])[1] == "AAA.." + "b" * 11
    assert follow("match-then-track", "..2222", "AAAA..", 3) == ["..AAAA", "AAAA.."]


@pytest.mark.parametrize("method", ROUTES)
def test_either_side_may_be_a_photo(method):
    assert follow(method, "A", "AAA.AA") == ["A", "AAA.AA"]
    assert follow(method, "..AA", "A", 2) == ["..AA", "A"]


def test_frames_are_paired_by_time():
    clip = Scripted("....")
    clip.times = 2 + np.arange(4) / 10
    assert [clip.at(t) for t in (1.9, 1.96, 2.14, 2.16, 2.34, 2.4)] == [None, 0, 1, 2, 3, None]
    assert [clip.nearest(t) for t in (-5, 50)] == [0, 3]


def test_a_frame_is_encoded_once_and_the_store_is_bounded():
    encoded = []

    def encode(photo):
        encoded.append(int(photo[0, 0, 0]))
        return torch.full((8,), encoded[-1], dtype=torch.float16)

    clip = SamFootage(
        "", lambda i: np.full((2, 2, 3), i), np.arange(100), SimpleNamespace(encode=encode), 32
    )
    for frames in (range(20, 30), range(29, -1, -1), range(30)):
        assert [clip.features(i, frames.step < 0)[0] for i in frames] == list(frames)
    assert sorted(encoded) == list(range(30)) and encoded[10:26] == list(range(4, 20))
    assert [clip.features(i)[0] for i in (*range(100), 3)] == [*range(100), 3]
    assert clip.store.seek(0, 2) == 32 * 16


@torch.no_grad()
def test_tracking_from_kept_features_equals_transformers_own_streaming(videos):
    from transformers import Sam2VideoInferenceSession

    scene, sam = videos / "scene-1-0000", VideoSam(MatchConfig().sam, torch.device("cpu"))
    ids, clip = read_ids(scene / "masks/exo/00000.png"), Video(scene / "views/exo.mp4")
    prompt = np.array(Image.fromarray(ids == np.bincount(ids[ids > 0]).argmax()).resize((512, 512)))
    ours = torch.stack(list(sam.track((sam.encode(clip[i]) for i in range(3)), prompt)))

    session = Sam2VideoInferenceSession(dtype=torch.float32)
    session.add_mask_inputs(session.obj_id_to_idx(1), 0, torch.from_numpy(prompt)[None, None])
    session.obj_with_new_inputs.append(1)
    outputs = [sam.model(session, frame=sam_input(clip[i], sam.device)) for i in range(3)]
    theirs = torch.cat([out.pred_masks[0] for out in outputs[1:]])
    assert (theirs > 0).any()
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.01)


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


def test_predict_writes_a_mask_for_every_frame_of_both(two_cameras, monkeypatch):
    calls = Counter()
    encode = VideoSam.encode

    def counted_encode(sam, photo):
        calls[photo.tobytes()] += 1
        return encode(sam, photo)

    monkeypatch.setattr(VideoSam, "encode", counted_encode)
    run("predict", *two_cameras)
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
    assert result["finished"] and result["target"] == {
        "names": ["0", "1", "2", "3", "4"],
        "visible": [True] * 5,
        "times": [0.05, 0.1, 0.15, 0.2, 0.25],
    }
    assert len(Video(Path("out/overlay.mp4"))) == 6 and list(calls.values()) == [1] * 8


def test_an_interrupted_prediction_keeps_its_masks(two_cameras, monkeypatch):
    def write_until_frame_2(path, mask):
        write_image(path, mask)
        if path == Path("out/source/00002.png"):
            raise KeyboardInterrupt

    monkeypatch.setattr(predict, "write_image", write_until_frame_2)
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
