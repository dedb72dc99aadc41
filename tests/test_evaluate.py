"""Ego-Exo4D in both layouts, HANDAL-X, the scorer and the submission file."""

import json
import re
import shutil
from collections import Counter
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import EXACT, VECTORS, launch, run
from helpers import Still, coded_scene
from miniatures import dump, write_benchmarks

import evaluate
from common.errors import UserError
from common.masks import nearest
from common.runtime import Runtime
from formats import annotations, mask_index, rle
from formats.images import read_ids, write_ids
from formats.record import Split
from formats.splits import read_split
from formats.submission import check, evaluation_shape
from inference.start import load_tracker
from scoring.caveats import of_takes
from scoring.outputs import write_submission
from scoring.paired import read_rows
from scoring.photos import instants, judge, summarise
from small.xtrack import SmallXTrackConfig
from training.checkpoint import new_xtrack, save_model

TINY = ["--checkpoint", VECTORS / "tiny_container.pth", "--size", 64]
QUICK = ["--steps", 2, "--batch", 2, "--val-count", 2]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    write_benchmarks(folder)
    return folder


def load(path):
    return json.loads(Path(path).read_bytes())


def score(submission, truth=VECTORS / "mini_gt.json"):
    dump(Path("submission.json"), submission)
    run(
        "evaluate", "--score", "submission.json", "--truth", truth, "--out", "scored", "--overwrite"
    )
    return load("scored/metrics.json")


def test_the_official_evaluators_totals():
    ours, expected = (
        score(load(VECTORS / "mini_submission.json")),
        load(VECTORS / "mini_expected.json"),
    )
    assert ours["miou"] == pytest.approx(expected["miou"], abs=1e-9)
    for way in ("ego-exo", "exo-ego"):
        for key in ("iou", "le", "ca", "va"):
            assert ours[way][key] == pytest.approx(expected[way][key], abs=1e-9)
        assert (ours[way]["queries"], ours[way]["visible_queries"], ours[way]["partial"]) == (
            16,
            10,
            False,
        )


def test_one_direction_can_be_scored_alone():
    ours = score({"exo-ego": load(VECTORS / "mini_submission.json")["exo-ego"]})
    assert (
        ours["exo-ego"]["va"] == pytest.approx(0.85)
        and ours["miou"] is None
        and ours["all"]["partial"]
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda frames: frames.pop("120"), "no answer"),
        (
            lambda frames: frames["120"].update(pred_mask=rle.encode(np.ones((480, 480)))),
            "must be 480x270",
        ),
        (lambda frames: frames["120"]["pred_mask"].update(counts="0P2"), "do not fill"),
        (lambda frames: frames["120"].update(confidence=float("nan")), "from 0 to 1"),
        (lambda frames: frames["120"].update(confidence=None), "is null and must be a number"),
        (lambda frames: frames["120"]["pred_mask"].update(size=["270", "480"]), "not text"),
        (lambda frames: frames["120"]["pred_mask"].update(counts=[10**30]), "too large"),
    ],
)
def test_a_bad_submission_is_refused_with_its_take_and_frame(spoil, cause):
    submission = load(VECTORS / "mini_submission.json")
    uid, take = next(iter(submission["ego-exo"]["results"].items()))
    spoil(take["masks"]["stainless bowl_0"]["aria01_214-1_cam01"])
    with pytest.raises(UserError, match=cause) as refusal:
        score(submission)
    assert uid in str(refusal.value) and "frame 120" in str(refusal.value)


def test_the_evaluation_size_keeps_the_evaluators_rounding():
    assert [evaluation_shape(*s) for s in [(2160, 3840), (1408, 1408), (491, 491)]] == [
        (270, 480),
        (480, 480),
        (479, 479),
    ]


@pytest.mark.parametrize("layout", ["download", "segswap", "handal"])
def test_each_layout_trains_evaluates_and_scores(root, layout, capsys):
    before = sorted((root / layout).rglob("*"))
    run("train", "--stage", 2, "--data", root / layout, *TINY, *QUICK, "--out", "trained")
    assert "preset: paper" in capsys.readouterr().out
    assert load("trained/run.json")["settings"]["lr"] == (2e-5 if layout == "handal" else 1e-5)
    run(
        "evaluate",
        "--data",
        root / layout,
        "--checkpoint",
        "trained",
        "--ttt",
        "--ttt-steps",
        1,
        "--out",
        "out",
        "--save-masks",
    )
    ours = load("out/metrics.json")
    assert ours["split"] == "test" and ours["all"]["queries"] == ours["all"]["expected_queries"] > 0
    assert (ours["all"]["va"] is None) == (layout != "download")
    assert sorted((root / layout).rglob("*")) == before
    if layout != "handal":
        again = score(load("out/submission.json"), root / "truth.json")
        for key in ("iou", "le", "ca"):
            assert again["all"][key] == ours["all"][key]
    if layout == "download":
        assert again["all"]["va"] == ours["all"]["va"]
        assert list(ours["all"]["by_scenario"]) == ["Bike Repair", "Cooking"]


@pytest.mark.parametrize("layout", ["download", "segswap", "handal"])
def test_the_truth_scores_one(root, layout):
    split, results = read_split(root / layout, "test"), []
    for scene in split.scenes:
        for queries, masks in instants(scene):
            for q in queries:
                shown = scene.tracks[q.object][q.target].shows(q.frame)
                shape = scene.tracks[q.object][q.target].shape or (480, 480)
                mask = masks(q.object, q.target) if shown else np.zeros(shape, bool)
                mask = mask if layout == "handal" else nearest(mask, *evaluation_shape(*shape))
                results.append(judge(scene, q, masks, rle.encode(mask), float(shown)))
    summaries = [summarise(split, results)]
    if layout != "handal":
        write_submission(Path("truth.json"), split, results)
        summaries.append(score(load("truth.json"), root / "truth.json"))
        assert summaries[-1]["all"]["va"] == 1
    for summary in summaries:
        assert [summary["all"][k] for k in ("iou", "cumulative_iou", "ca", "le")] == pytest.approx(
            [1, 1, 1, 0]
        )


def test_both_layouts_give_the_same_frames_and_masks(root):
    raw, stored = (
        read_split(root / layout, "test").scenes[0] for layout in ("download", "segswap")
    )
    ego = "aria01_214-1"
    assert np.abs(raw.views[ego](30).astype(int) - stored.views[ego](30)).mean() < 4
    assert raw.views["cam01"](30).shape == (448, 796, 3)
    for q in raw.queries():
        assert np.array_equal(*(s.tracks[q.object][q.source].mask(q.frame) for s in (raw, stored)))


def test_no_mask_is_decoded_twice_and_no_json_parsed_twice(root, monkeypatch):
    read_split(root / "download", "test")
    reads, read_mask = Counter(), mask_index.read_mask

    def counted(store, start, visible, offsets, take, frame):
        reads[start, frame] += 1
        return read_mask(store, start, visible, offsets, take, frame)

    monkeypatch.setattr(mask_index, "read_mask", counted)
    monkeypatch.setattr(annotations, "build_index", lambda *_: pytest.fail("indexed again"))
    monkeypatch.setattr("scoring.outputs.draw_report", lambda *_: None)
    run("evaluate", "--data", root / "download", *TINY)
    assert set(reads.values()) == {1}


def test_an_interrupted_index_is_built_again(root, tmp_path, monkeypatch):
    copy = shutil.copytree(root / "download", tmp_path / "copy")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            annotations, "write_json", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        read_split(copy, "test")
    assert len(read_split(copy, "test").scenes) == 2


@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_unreadable_takes_are_skipped_counted_and_listed(root, tmp_path, capsys, fault):
    copy = shutil.copytree(root / "download", tmp_path / "copy")
    video = next(copy.glob("takes/*_3/**/cam01.mp4"))
    video.unlink() if fault == "missing" else video.write_bytes(video.read_bytes()[:9000])
    run("evaluate", "--data", copy, "--splits", root / "split.json", *TINY, "--out", "out")
    ours, said = load("out/metrics.json"), capsys.readouterr().out
    assert ours["skipped"] == {"uid-3": f"{fault}: kitchen_cooking_3/cam01.mp4"}
    assert 0 < ours["all"]["queries"] < ours["all"]["expected_queries"]
    assert "PARTIAL" in said and f"1 skipped as {fault}" in said


def test_a_download_without_test_annotations_trains_and_scores_val(root, tmp_path):
    copy = shutil.copytree(root / "download", tmp_path / "copy")
    (copy / "annotations/relations_test.json").unlink()
    run(
        "train",
        "--stage",
        3,
        "--data",
        copy,
        "--splits",
        root / "split.json",
        *TINY,
        *QUICK,
        "--out",
        "trained",
    )
    assert list(load("trained/skipped.json")) == ["uid-withdrawn"]
    run("evaluate", "--data", copy, *TINY, "--out", "out")
    ours = load("out/metrics.json")
    assert ours["split"] == "val"
    takes, small, visibility, seen = ours["caveats"]
    assert "448-pixel" in small
    assert "not the benchmark's list" in takes and "absent" in visibility and "of val" in seen


def test_a_damaged_mask_costs_only_its_own_frame(root, tmp_path):
    copy = shutil.copytree(root / "download", tmp_path / "copy")
    relations = load(path := copy / "annotations/relations_test.json")
    relations["annotations"]["uid-3"]["object_masks"]["stainless bowl_0"]["cam01"]["annotation"][
        "0"
    ]["encodedMask"] = "Az"
    dump(path, relations)
    run("evaluate", "--data", copy, *TINY, "--out", "out")
    ours = load("out/metrics.json")
    assert "frame 0" in ours["skipped"]["uid-3"] and ours["all"]["partial"]


def kill_evaluation(monkeypatch, flags, after):
    """Returns the scenes of the frames that are predicted from then on."""
    predict_instant = evaluate.predict_instant
    scenes = []

    def counted(matcher, scene, *arguments):
        scenes.append(scene.name)
        if len(scenes) == stop:
            raise KeyboardInterrupt
        return predict_instant(matcher, scene, *arguments)

    monkeypatch.setattr(evaluate, "predict_instant", counted)
    monkeypatch.setattr("scoring.progress.suits_two_lanes", lambda *_: False)  # for a fixed order
    stop = after + 1
    with pytest.raises(KeyboardInterrupt):
        run("evaluate", *flags)
    stop = None
    scenes.clear()
    return scenes


def assert_same_scores(a, b):
    """Another process has other threads, which may round a sum otherwise and so flip a pixel."""
    ours, theirs = read_rows(Path(a)), read_rows(Path(b))
    assert list(ours) == list(theirs) != []
    for question, row in ours.items():
        assert row == pytest.approx(theirs[question], abs=2e-3)


def test_a_killed_evaluation_resumes_on_two_processes_to_the_same_scores(root, monkeypatch):
    flags = ["--data", root / "download", *TINY, *EXACT]
    run("evaluate", *flags, "--out", "whole")
    kill_evaluation(monkeypatch, [*flags, "--out", "broken"], after=1)
    [path] = Path("broken/progress").glob("*.jsonl")
    with open(path, "a") as journal:
        journal.write('["30", [[["ar')
    done = launch("evaluate", *flags, "--out", "broken", processes=2)
    assert done.returncode == 0, done.stderr
    assert "resuming" in done.stdout and "has changed" not in done.stdout
    assert_same_scores("broken", "whole")


def test_after_a_move_only_the_scene_whose_mask_changed_is_done_again(photos, monkeypatch):
    monkeypatch.setattr("scoring.outputs.draw_report", lambda *_: None)
    shutil.copytree(photos, "checkout/data")
    monkeypatch.chdir("checkout")
    flags = [*TINY, *EXACT, "--no-refine", "--data"]
    predicted = kill_evaluation(monkeypatch, [*flags, Path.cwd() / "data", "--out", "out"], after=3)
    journals = [path.read_text().splitlines() for path in Path("out/progress").glob("*.jsonl")]
    finished = [json.loads(lines[0])[0] for lines in journals if len(lines) > 1]
    monkeypatch.chdir(shutil.copytree(".", "../moved", copy_function=shutil.copy))
    mask = Path("data", finished[0], "masks/exo.png")
    write_ids(mask, np.roll(read_ids(mask), 9, axis=1))
    run("evaluate", *flags, Path.cwd() / "data", "--out", "out")
    assert not Path("out/progress").exists()
    assert len(predicted) == 2 and finished[0] in predicted
    run("evaluate", *flags, "data", "--out", "fresh")
    assert load("out/metrics.json") == load("fresh/metrics.json")


@pytest.mark.parametrize(("layout", "frames"), [("download", [*range(31)]), ("segswap", [0, 30])])
def test_video_methods_run_on_ego_exo4d_tracks(root, layout, frames):
    method = ["joint", "--size", 224] if layout == "segswap" else ["xtrack", "--size", 32]
    flags = ["--data", root / layout, "--split", "val", "--objects", 1, "--save-masks"]
    run("evaluate", *flags, "--method", *method, "--out", "out")
    ours = load("out/metrics.json")
    assert ours["tracks"] == 2
    assert layout == "download" or ours["all"]["query_view"]["j"] > 0.5
    assert any("only the labelled frames" in c for c in ours["caveats"]) == (layout == "segswap")
    assert [int(path.stem) for path in sorted(Path("out/masks/uid-1").glob("aria*/*"))] == frames


def test_a_result_says_which_of_its_scenes_trained_or_chose_the_checkpoint(photos, capsys):
    run("train", "--stage", 2, "--data", photos, *TINY, *QUICK, "--out", "trained")
    run("evaluate", "--data", photos, "--checkpoint", "trained", "--no-refine", "--out", "out")
    trained, chose = load("out/metrics.json")["caveats"]
    assert trained.startswith("3 of these 4 scenes trained")
    assert chose.startswith("1 of these 4 scenes chose")
    assert f"caveat: {trained}\ncaveat: {chose}" in capsys.readouterr().out


def test_only_a_list_as_long_as_the_benchmarks_passes_for_it():
    for takes, caveats in [(295, 0), (296, 1)]:
        skipped = {str(i): "missing" for i in range(takes)}
        assert len(of_takes(Split("test", "egoexo", [], skipped))) == caveats


def test_a_submission_has_a_key_for_a_camera_that_never_shows_the_object():
    scene = replace(coded_scene(0, frames=1, hidden=[0]), layout="egoexo")
    write_submission(Path("ours.json"), Split("test", "egoexo", [scene]), [])
    content = load("ours.json")
    answers = content["exo-ego"]["results"]["0"]["masks"]["1"]
    assert answers == {"exo_ego": {}}
    answers.clear()
    with pytest.raises(UserError, match='lacks "exo_ego"'):
        check(content, [scene])


@pytest.mark.parametrize(
    "flags",
    [
        "--score s.json --truth t.json --ttt",
        "--score s.json --truth t.json --checkpoint model",
        "--score s.json --truth t.json --data data",
        "--data PHOTOS --truth t.json",
        "--data PHOTOS --split test",
        "--data PHOTOS --splits split.json",
        "--data PHOTOS --sequence 5",
        "--data PHOTOS --memories 3",
        "--data PHOTOS --no-refine --sam other",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, photos):
    words = [str(photos) if word == "PHOTOS" else word for word in flags.split()]
    idle = [word for word in words if word.startswith("--")][-1]
    with pytest.raises(UserError, match=f"^{idle} .*leave it out"):
        run("evaluate", *words)


def test_a_wan_checkpoint_is_sampled_as_in_the_paper_unless_a_flag_says_otherwise(tiny_wan):
    model = new_xtrack(SmallXTrackConfig(base=str(tiny_wan), rank=2), torch.zeros(4, 24))
    save_model(Path("wan.safetensors"), model)
    wan = {"checkpoint": Path("wan.safetensors")}
    for typed, expected in [
        (wan, (50, 3.5)),
        (wan | {"steps": 4}, (4, 3.5)),
        (wan | {"paper_sampler": False}, (1, 1.0)),
        ({}, (1, 1.0)),
    ]:
        assert astuple(load_tracker("xtrack", typed, Runtime()).sampler) == expected


def test_calibration_on_ego_exo4d_scores_the_anchors_that_it_hid(root, tiny_dino, monkeypatch):
    monkeypatch.setattr("curate.VideoSam", Still)
    copy = shutil.copytree(root / "download", Path("copy"))
    relations = load(path := copy / "annotations/relations_train.json")
    for track in relations["annotations"]["uid-0"]["object_masks"]["stainless bowl_0"].values():
        masks = track["annotation"]
        masks |= {"2": masks["0"], "4": masks["0"]}
        del masks["30"]
        track["annotated_frames"] = [0, 2, 4, 6, 8]
    dump(path, relations)
    flags = ["--dino", tiny_dino, "--vggt", "none", "--objects", 1]
    run("calibrate", "--data", copy, *flags, "--out", "out")
    assert load("out/run.json")["settings"]["size"] == 1024  # the paper preset's
    # The anchor's mask stays put: right at frame 2, and wrong at 6, which lacks the object.
    plain = load("out/calibration.json")["forward propagation"]
    assert plain == pytest.approx({"kept": 1, "wrong": 0.5, "j": 0.5}, abs=0.05)


def test_curated_ego_exo4d_reads_back_at_the_labels_size_and_stores_no_frame_between(
    root, tiny_dino, monkeypatch
):
    monkeypatch.setattr("curate.VideoSam", Still)
    flags = ["--preset", "small", "--dino", tiny_dino, "--split", "val", "--agree-above", 0]
    run("curate", "--data", root / "download", *flags, "--out", "labels")
    [scene] = read_split(Path("labels"), "val").scenes
    for _, camera, track in scene.each_track():
        assert track.known.tolist() == (list(range(31)) if len(track.visible) else [0, 30])
        assert not track.shows(1) or track.mask(1).shape == track.mask(0).shape
        assert {path.stem for path in scene.views[camera].folder.iterdir()} <= {"0", "30"}
    assert any(track.shows(1) for *_, track in scene.each_track())
    with pytest.raises(UserError, match="no curated frame of test"):
        read_split(Path("labels"), "test")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("stainless bowl", "écuelle à thé").encode(),
        lambda text: re.sub(r"\b(480|270|1408)(?=,?\n)", r"\1.0", text).encode(),
    ],
    ids=["byte-order mark", "UTF-16", "Windows line ends", "accents", "sizes with a point"],
)
def test_json_as_people_save_it_scores_the_same(save):
    for folder, write in (("clean", str.encode), ("saved", save)):
        files = [Path(f"{folder}-{name}.json") for name in ("submission", "gt")]
        for file in files:
            content = json.loads((VECTORS / file.name.replace(f"{folder}-", "mini_")).read_text())
            file.write_bytes(write(json.dumps(content, indent=1)))
        run("evaluate", "--score", files[0], "--truth", files[1], "--out", folder)
    clean, saved = (json.loads(Path(f, "metrics.json").read_text()) for f in ("clean", "saved"))
    assert clean["all"] == saved["all"] and clean["all"]["iou"] > 0
    assert Path("clean-gt.json").read_bytes() != Path("saved-gt.json").read_bytes()
