"""curate.py: once with real networks, and otherwise with a stand-in for SAM 2 that is quick."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import EXACT, launch, run
from PIL import Image

import curate
from errors import Refusal
from formats.files import fingerprint
from formats.images import read_ids, write_ids
from formats.labels import read_heading, read_lines
from metrics import jaccard
from render.dataset import SceneConfig, write_scenes
from splits import read_split


def thinned(source, keep, objects=(1, 2)):
    folder = Path(shutil.copytree(source, "sparse", ignore=shutil.ignore_patterns(".*")))
    for path in folder.glob("*/masks/*/*.png"):
        ids = read_ids(path)
        write_ids(path, ids * np.isin(ids, objects)) if int(path.stem) in keep else path.unlink()
    return folder


class Still:
    """Repeats its prompt, so that its two passes disagree wherever the object has moved."""

    encoded = 0

    def __init__(self, *_):
        pass

    def encode(self, photo):
        Still.encoded += 1
        return torch.zeros(1, dtype=torch.float16)

    def track(self, frames, prompt):
        return (torch.from_numpy(prompt - 0.5) for step, _ in enumerate(frames) if step)


@pytest.fixture
def quick(clips, tiny_dino, monkeypatch):
    monkeypatch.setattr("propagate.VideoSam", Still)
    return ["--data", thinned(clips, (0, 2, 5)), "--dino", tiny_dino, *EXACT]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).glob("labels/*/*/*")}


def test_from_sparse_labels_through_curation_to_stage_2_and_its_evaluation():
    write_scenes(Path("dense"), SceneConfig(count=2, frames=5, fps=15, scale=0.5))
    sparse = thinned("dense", (0, 4), objects=[1])
    before = fingerprint(*sorted(sparse.rglob("*")))
    done = launch("curate", "--data", sparse, "--out", "labels", "--size", 256, processes=2)
    assert done.returncode == 0, done.stderr
    assert fingerprint(*sorted(sparse.rglob("*"))) == before

    ours, truth = (
        read_split(Path(name), "train").scenes[0].tracks["1"] for name in ("labels", "dense")
    )
    for view in ("ego", "exo"):
        assert ours[view].known.tolist() == [0, 1, 2, 3, 4]
        scores = [jaccard(ours[view].mask(i), truth[view].mask(i)) for i in range(5)]
        assert scores[0] == scores[4] == 1 and min(scores) > 0.6

    flags = ["--method", "xtrack", "--data", "labels"]
    run(
        "train", *flags, "--stage", 2, "--frames", 5, "--steps", 1, "--val-count", 1, "--out", "run"
    )
    run("evaluate", *flags, "--checkpoint", "run", "--sequence", 5, "--out", "scores")
    scores = json.loads(Path("scores/metrics.json").read_text())
    assert "curated" in scores["split"] and scores["all"]["mean_recall"] is not None


def test_discarded_frames_are_unknown_and_each_frame_is_encoded_once(quick):
    Still.encoded = 0
    run("curate", *quick, "--semantic-above", 1, "--save-masks", "--out", "out")
    assert 0 < Still.encoded <= 3 * 2 * 6
    verdicts = set()
    for scene in read_split(Path("out"), "train").scenes:
        for name, view, track in scene.each_track():
            saved = Path("out/masks", scene.name, f"{view}-{name}").iterdir()
            assert sorted(int(path.stem) for path in saved) == track.known.tolist()
            assert {0, 2, 5} <= set(track.known)
            for line in read_lines(Path("out/labels", scene.name, view, f"{name}.jsonl")):
                for label in line.labels:
                    verdicts.add(label.verdict)
                    assert track.knows(label.frame) == (label.verdict != "discarded")
                    assert track.shows(label.frame) == bool(label.mask)
                    assert view == "ego" or label.geometric == [None, None]
    report = json.loads(Path("out/report.json").read_text())
    assert verdicts == {"kept", "discarded"} and report["kept"] + report[
        "discarded"
    ] == pytest.approx(1)
    assert Image.open("out/report.png").height > 1000


def test_a_killed_run_resumes_without_repeating_a_chunk(quick, monkeypatch):
    run("curate", *quick, "--out", "whole")
    to_line, made = curate.to_line, []

    def counted(*arguments):
        made.append(arguments[0])
        if len(made) == 4:
            raise KeyboardInterrupt
        return to_line(*arguments)

    monkeypatch.setattr(curate, "to_line", counted)
    with pytest.raises(KeyboardInterrupt):
        run("curate", *quick, "--out", "broken")
    with open(max(Path("broken").rglob("*.unfinished")), "a") as file:
        file.write("[2,5,0.9,[9")
    run("curate", *quick, "--out", "broken")
    assert contents("broken") == contents("whole")
    assert len(made) == 1 + sum(text.count(b"\n") - 1 for text in contents("whole").values())


def test_a_bad_take_is_reported_and_the_rest_are_done(quick, capsys):
    video = Path("sparse/scene-2-0001/views/ego.mp4")
    video.write_bytes((whole := video.read_bytes())[:900])
    run("curate", *quick, "--out", "out")
    assert "skipped scene-2-0001" in capsys.readouterr().out
    assert [scene.name[-1] for scene in read_split(Path("out"), "train").scenes] == ["0", "2"]
    video.write_bytes(whole)
    run("curate", "--out", "out", "--redo", "scene-2-0001", *EXACT)
    assert any("scene-2-0001" in path for path in contents("out"))


def test_a_track_can_be_dropped_and_made_again(quick):
    run("curate", *quick, "--out", "out")
    first = contents("out")
    run("curate", "--out", "out", "--drop", "scene-2-0000/1", *EXACT)
    tracks = read_split(Path("out"), "train").scenes[0].tracks
    assert tracks["1"]["exo"].known.tolist() == [0, 2, 5] and len(tracks["2"]["exo"].known) > 3
    run("curate", "--out", "out", "--redo", "scene-2-0000/1", *EXACT)
    assert contents("out") == first
    run("curate", "--out", "out", "--redo", "scene-2-0000/1", "--no-geometric", *EXACT)
    assert not read_heading(Path("out/labels/scene-2-0000/ego/1.jsonl"))["settings"]["geometric"]


def test_a_label_added_later_wins_over_the_curated_one(quick):
    run("curate", *quick, "--out", "out")
    assert read_split(Path("out"), "train").scenes[0].tracks["1"]["exo"].shows(1)
    masks = Path("sparse/scene-2-0000/masks/exo")
    write_ids(masks / "00001.png", read_ids(masks / "00000.png") * 0)
    assert not read_split(Path("out"), "train").scenes[0].tracks["1"]["exo"].shows(1)


def test_calibration_scores_the_frames_between_anchors(quick, clips):
    run("calibrate", *quick, "--data", clips, "--every", 5, "--objects", 2, "--out", "out")
    rows = json.loads(Path("out/calibration.json").read_text())
    plain, agreed = rows["forward propagation"], rows["neither: agreement alone"]
    assert plain["kept"] == 1 > agreed["kept"] and agreed["wrong"] < plain["wrong"]


def test_refusals(quick, clips):
    run("curate", *quick, "--out", "out")
    for flags, message in [
        ([], "give --data"),
        ([*quick, "--out", "sparse/labels"], "inside"),
        ([*quick, "--data", clips], "no frames between anchors"),
        ([*quick, "--out", "out"], "finished run"),
        (["--out", "out", "--drop", "scene/9"], "no track scene/9"),
        (["--out", "elsewhere", "--redo", "a/b"], "give their folder"),
    ]:
        with pytest.raises(Refusal, match=message):
            run("curate", *flags)
    Path("sparse").rename("moved")
    with pytest.raises(Refusal, match="has moved"):
        read_split(Path("out"), "train")
