"""curate.py: once with real networks, and otherwise with a stand-in for SAM 2 that is quick."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import EXACT, launch, run
from helpers import Still, coded_scene
from PIL import Image

import curate
from common.errors import UserError
from common.files import fingerprint
from common.masks import jaccard
from common.runtime import Runtime
from curate import (
    NO_SCORES,
    Chunk,
    Evidence,
    VerifyConfig,
    choose,
    chunk_agreement,
    decide,
    frame_agreement,
    geometric_score,
    prompt_frames,
    semantic_score,
    unless_lost,
    unreliable_frames,
)
from formats import rle
from formats.images import read_ids, write_ids
from formats.labels import read_heading, read_lines
from formats.record import Track
from formats.splits import read_split
from render.dataset import SceneConfig, write_scenes


def thinned(source, keep, objects=(1, 2)):
    folder = Path(shutil.copytree(source, "sparse", ignore=shutil.ignore_patterns(".*")))
    for path in folder.glob("*/masks/*/*.png"):
        ids = read_ids(path)
        write_ids(path, ids * np.isin(ids, objects)) if int(path.stem) in keep else path.unlink()
    return folder


@pytest.fixture
def quick(clips, tiny_dino, monkeypatch):
    monkeypatch.setattr("curate.VideoSam", Still)
    return ["--data", thinned(clips, (0, 2, 5)), "--dino", tiny_dino, "--no-quick", *EXACT]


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


@pytest.mark.parametrize("changed", ["masks/exo/00002.png", "views/exo.mp4"])
def test_a_resumed_run_makes_again_only_the_scene_that_changed(quick, monkeypatch, changed):
    def killed(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(curate, "report", killed)
    with pytest.raises(KeyboardInterrupt):
        run("curate", *quick, "--out", "out")
    before = contents("out")
    monkeypatch.setattr(curate, "report", lambda *_: "")
    monkeypatch.chdir(shutil.copytree(".", Path.cwd().with_suffix(".moved")))
    shutil.copy(f"sparse/scene-2-0002/{changed}", f"sparse/scene-2-0001/{changed}")
    Still.encoded = 0
    run("curate", *quick, "--out", "out")
    assert 0 < Still.encoded <= 2 * 6
    run("curate", *quick, "--out", "fresh")
    assert before != contents("out") == contents("fresh")


def test_labels_say_how_much_is_curated_and_are_refused_once_an_anchor_is_replaced(
    quick, monkeypatch
):
    monkeypatch.setattr(curate, "report", lambda *_: "")
    run("curate", *quick, "--out", "out")
    assert read_split(Path("out"), "train").name == "sparse, curated"
    shutil.rmtree("out/labels/scene-2-0002")
    assert read_split(Path("out"), "train").name == "sparse, 8 of 12 tracks curated"
    anchor = Path("sparse/scene-2-0000/masks/exo/00002.png")
    write_ids(anchor, np.roll(read_ids(anchor), 3, axis=1))
    with pytest.raises(UserError, match="--redo scene-2-0000/1"):
        read_split(Path("out"), "train")
    run("curate", "--out", "out", "--redo", "scene-2-0000", *EXACT)
    assert len(read_split(Path("out"), "train").scenes) == 3


def test_with_vggt_a_candidate_unlike_the_object_fails_whatever_all_patches_share(monkeypatch):
    """The left half of both views is the object. Both candidates are of the ego view's right."""
    features = torch.randn(16, 8, 8) * 0.1 + 20
    features[:8, :, :4] += 1
    features[8:, :, 4:] += 1
    extractor = SimpleNamespace(
        vggt=True, across=lambda *_: [features, features], around=lambda _, mask: (features, mask)
    )
    monkeypatch.setattr("curate.VideoSam", Still)
    monkeypatch.setattr("curate.FeatureExtractor", lambda *_: extractor)
    left = np.tile(np.arange(120) < 60, (80, 1))
    top = np.arange(80)[:, None] < 40
    anchors = np.array([0, 2])
    track = Track(anchors, anchors, lambda frame: ~left & (top if frame else ~top))
    scene = replace(coded_scene(0), tracks={"1": {"ego": track}})
    propagator = curate.Propagator(curate.CurateConfig(), CHECKS, Runtime())
    for exo_mask, verdict in [(left, "discarded"), (~left, "repaired")]:
        exo = {("exo", "1"): {1: rle.encode(exo_mask)}.get}
        [(_, _, evidence)] = propagator.examine(scene, "ego", [Chunk(0, 2, "1")], exo)
        assert decide(evidence, CHECKS)[0][0] == verdict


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


def test_dropping_a_track_removes_its_masks_and_no_file_of_the_users(quick, monkeypatch):
    monkeypatch.setattr(curate, "report", lambda *_: "")
    run("curate", *quick, "--save-masks", "--out", "out")
    folder = Path("out/masks/scene-2-0000/exo-1")
    assert (folder / "00001.png").exists()
    (folder / "notes.txt").write_text("mine")
    run("curate", "--out", "out", "--drop", "scene-2-0000/1")
    assert sorted(path.stem for path in folder.iterdir()) == ["00000", "00002", "00005", "notes"]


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


def test_refusals(quick):
    run("curate", *quick, "--out", "out")
    far_apart = shutil.copytree("sparse", "far")
    for mask in Path(far_apart).glob("*/masks/*/00002.png"):
        mask.unlink()
    for flags, message in [
        ([], "give --data"),
        ([*quick, "--out", "sparse/labels"], "inside"),
        ([*quick, "--longest", 2, "--data", far_apart], "no frames between anchors"),
        ([*quick, "--out", "out"], "finished run"),
        (["--out", "out", "--drop", "scene/9"], "no track scene/9"),
        (["--out", "elsewhere", "--redo", "a/b"], "give their folder"),
        ([*quick, "--split", "val"], "--split is for benchmarks"),
        ([*quick, "--vggt-layer", 3], "does nothing without VGGT"),
        ([*quick, "--no-semantic", "--semantic-above", 0.5], "is for the semantic check"),
        (["--out", "out", "--drop", "scene-2-0000", "--size", 256], "does nothing with --drop"),
    ]:
        with pytest.raises(UserError, match=message):
            run("curate", *flags)
    Path("sparse").rename("moved")
    with pytest.raises(UserError, match="has moved"):
        read_split(Path("out"), "train")


# The decisions, with no network.

CHECKS = VerifyConfig(agree_above=0.7, geometric_above=0.3, semantic_above=0.75)


def test_empty_frames_neither_help_nor_harm_a_chunk():
    nothing, something = np.zeros(4, bool), np.arange(4) < 2
    assert frame_agreement(nothing, nothing) is None and frame_agreement(nothing, something) == 0
    assert chunk_agreement([None] * 20 + [0.2, 0.4]) == pytest.approx(0.3)
    assert unreliable_frames([None] * 3, CHECKS) == []


@pytest.mark.parametrize(
    "seen, passes, verdict",
    [(None, 0, "discarded"), (None, 1, "kept"), (None, 2, "discarded"), (0.9, 2, "kept")],
)
def test_an_object_that_was_lost_or_never_looked_for_is_unknown_and_not_absent(
    seen, passes, verdict
):
    chunk = [Evidence(a) for a in unless_lost([seen, None], passes)]
    assert decide(chunk, CHECKS)[1][0] == verdict


@pytest.mark.parametrize(
    "geometric, semantic, chosen",
    [
        ((0.4, 0.8), (0.99, 0.8), 1),  # the exo view chooses
        ((0.4, 0.8), (0.99, 0.5), None),  # and the anchors may refuse its choice
        ((0.1, 0.2), (0.99, 0.99), None),
        ((None, 0.8), (None, 0.8), 1),
        (NO_SCORES, (0.8, 0.9), 1),  # the fallback
        (NO_SCORES, (0.8, None), 0),
        (NO_SCORES, (0.7, None), None),  # unknown, although one pass says "not visible"
    ],
)
def test_choices(geometric, semantic, chosen):
    assert choose(Evidence(0.0, geometric, semantic), CHECKS) == chosen


def test_each_stage_can_be_switched_off():
    frame = Evidence(0.0, (0.4, 0.8), (0.99, 0.5))
    assert choose(frame, replace(CHECKS, geometric=False)) == 0
    assert choose(frame, replace(CHECKS, semantic=False)) == 1
    assert choose(frame, replace(CHECKS, geometric=False, semantic=False)) is None


@pytest.mark.parametrize("seed", range(20))
def test_a_stricter_threshold_never_keeps_more_and_agreement_is_never_overruled(seed):
    rng = np.random.default_rng(seed)
    chunk = [Evidence(rng.random(), tuple(rng.random(2)), tuple(rng.random(2))) for _ in range(29)]
    loose, strict = (decide(chunk, replace(CHECKS, semantic_above=bar)) for bar in (0.3, 0.6))
    for i, (frame, a, b) in enumerate(zip(chunk, loose, strict, strict=True)):
        assert b in (a, ("discarded", None))
        assert frame.agreement < 0.7 or a == ("kept", int(i >= 15))


def test_one_lucky_patch_scores_below_a_region_that_matches_throughout():
    reference, other = torch.eye(2)
    features, (whole, lucky) = other[:, None, None].repeat(1, 10, 10), torch.zeros(2, 10, 10)
    features[:, 0, :4] = features[:, 5, :1] = reference[:, None]
    whole[0, :4] = lucky[5, :4] = 1
    assert geometric_score(features, whole, reference) == pytest.approx(1)
    assert geometric_score(features, lucky, reference) == pytest.approx((0.1**0.5 + 0.25) / 2)
    assert semantic_score(reference, [other, reference]) == 1


def test_an_anchor_without_the_object_prompts_nothing():
    track = Track(np.array([0, 10, 50]), np.arange(0, 60, 10), None)
    found = [prompt_frames(track, Chunk(start, start + 10, "")) for start in range(0, 50, 10)]
    assert found == [[0, 10], [10, None], [10, None], [None, 50], [None, 50]]
    assert prompt_frames(replace(track, visible=np.zeros(0, int)), Chunk(0, 10, "")) == [None, None]
