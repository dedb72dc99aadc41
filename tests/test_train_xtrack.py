"""XTrack in the training loop: the small preset, and the paper's on a tiny Wan."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import EXACT, launch, run
from helpers import log, results
from safetensors.torch import load_file
from torch.utils.data import default_collate

from common.errors import UserError
from common.flags import override
from data import Clips, Group, category, siblings
from formats.folders import read_folders
from small.presets import SMALL_XTRACK
from small.xtrack import (
    AS_AT_INFERENCE,
    SmallClipConfig,
    SmallClips,
    SmallFlowLossConfig,
    SmallXTrackConfig,
)
from train import XTrackObjective
from training.checkpoint import new_xtrack
from training.state import TrainingState

NET = override(SmallXTrackConfig(), SMALL_XTRACK, {"size": 48, "frames": 5})
EVERY_LOSS = ["--second-pass", 1, "--at-start", 0.8]


@pytest.fixture
def small(clips):
    sizes = ["--size", 32, "--frames", 5, "--batch", 3, "--val-count", 2, "--val-every", 2]
    return ["--method", "xtrack", "--data", clips, "--steps", 4, *sizes, *EVERY_LOSS, *EXACT]


@pytest.fixture
def paper(small, tiny_wan):
    base = ["--base", tiny_wan, "--prompt", tiny_wan / "prepared/prompt.safetensors"]
    return [
        *small,
        *base,
        "--steps",
        2,
        "--lr",
        1e-2,
    ]


def test_the_paper_preset_trains_lora_in_two_stages_and_predicts(
    paper, tiny_wan, clips, monkeypatch
):
    monkeypatch.setattr("transformers.UMT5EncoderModel.from_pretrained", None)
    for stage in (1, 2):
        run("train", *paper, "--crop", 16, "--small-below", 1, "--stage", stage)
    one, two = (log(f"runs/train-xtrack-stage{stage}")[1] for stage in (1, 2))
    assert all(one[term] > 0 for term in ("flow", "align", "negative", "cycle"))
    assert "cycle" not in two and two["negative"] > 0
    weights = load_file("runs/train-xtrack-stage2/last.safetensors")
    assert all(value.any() for key, value in weights.items() if "fc1.up" in key)
    flags = ["--method", "xtrack", "--checkpoint", "runs/train-xtrack-stage2", "--steps", 2]
    run("evaluate", *flags, "--guidance", 2, "--data", clips, "--objects", 1, "--out", "scores")
    assert json.loads(Path("scores/metrics.json").read_text())["tracks"] >= 3


@pytest.mark.parametrize(
    "row, terms",
    [("I", []), ("II", ["align"]), ("III", ["align", "negative"]), ("V", ["align", "negative"])],
)
def test_each_row_of_table_2_is_one_flag(paper, row, terms):
    run("train", *paper, "--row", row, "--steps", 1, "--batch", 1, "--out", "run")
    assert [term for term in ("align", "negative") if term in log("run")[1]] == terms
    assert bool(json.loads(Path("run/run.json").read_text())["settings"]["crop"]) == (row == "V")
    assert ("dit.head.weight" in load_file("run/model.safetensors")) == (row == "V")


def test_stage_2_of_a_row_starts_from_that_rows_stage_1(small, capsys):
    for flags in (["--row", "I"], ["--row", "II"], ["--row", "I", "--stage", 2]):
        run("train", *small, "--steps", 1, *flags)
    assert "stage1/model.safetensors, from stage 1" in capsys.readouterr().out


@pytest.mark.parametrize("variant", [[], ["--noise", "--stage", 2, "--no-probe"]])
def test_a_resumed_run_equals_an_unbroken_one(small, variant, monkeypatch):
    run("train", *small, *variant, "--out", "whole")
    update = TrainingState.update

    def dies(state, lr):
        if state.step == 3:
            raise KeyboardInterrupt
        update(state, lr)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingState, "update", dies)
        run("train", *small, *variant, "--out", "broken")
    run("train", *small, *variant, "--out", "broken")
    torch.testing.assert_close(results("broken"), results("whole"), atol=0, rtol=0)
    assert log("broken") == log("whole")


def test_two_processes_agree_with_one(paper):
    flags = [*paper, "--crop", 16]
    run("train", *flags, "--out", "one")
    done = launch("train", *flags, "--out", "two", processes=2)
    assert done.returncode == 0, done.stderr
    for ours, theirs in zip(log("one"), log("two"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-3)


def test_unknown_frames_count_for_nothing(clips):
    scenes = read_folders(clips).scenes
    for scene in scenes:
        for name, camera, track in scene.each_track():
            some = {key: np.setdiff1d(getattr(track, key), [2, 3]) for key in ("visible", "known")}
            scene.tracks[name][camera] = replace(track, **some)
    objective = XTrackObjective(new_xtrack(NET), override(SmallFlowLossConfig(), SMALL_XTRACK))
    cfg = override(SmallClipConfig(), SMALL_XTRACK, {"at_start": 1, "second_pass": 1})
    examples = SmallClips([scenes], cfg, NET, 12, 0)
    batch = default_collate([examples[i] for i in range(4)])
    assert not batch["known"].all() and batch["known"][:, :, 0].all()

    def loss(where):
        return objective(batch | {"masks": batch["masks"].masked_fill(where, 255)})["loss"]

    assert torch.equal(loss(~batch["known"]), loss(torch.tensor(False)))
    assert not torch.equal(loss(batch["known"]), loss(torch.tensor(False)))


def test_negatives_are_siblings_of_another_category_or_else_from_elsewhere(clips):
    assert [*map(category, ["Bowl_0", "bowl 12", "7", "12"])] == ["bowl", "bowl", "7", "12"]
    scenes = read_folders(clips).scenes
    shown = [t for t in scenes[0].tracks.values() if t["exo"].shows(0)]
    named = replace(
        scenes[0], tracks=dict(zip(["bowl_0", "bowl_1", "knife_0"], shown, strict=False))
    )
    assert siblings(Group("synchronous", named, "bowl_0", "exo", "ego", None), 0) == ["knife_0"]

    lonely = [replace(scene, tracks={"1": scene.tracks["1"]}) for scene in scenes]
    for data, from_sibling in ((scenes, True), (lonely, False)):
        examples = Clips([data], replace(AS_AT_INFERENCE, second_pass=1), NET, 12, 0)
        drawn = [e for e in map(examples.__getitem__, range(12)) if e["has_other"]]
        assert drawn and all(not torch.equal(e["mask"], e["other_mask"]) for e in drawn)
        assert any(e["other_masks"].any() for e in drawn) == from_sibling


def test_refusals(small, paper, clips):
    sparse = shutil.copytree(clips, "sparse")
    for path in Path(sparse).glob("*/masks/*/0000[1-4].png"):
        path.unlink()
    for flags, message in [
        ([*small, "--cells", 2], "--cells is not a setting of xtrack"),
        (["--rank", 4], "--rank is not a setting of ccmp"),
        ([*small, "--row", "I", "--gamma", 1], "--gamma would do nothing"),
        ([*small, "--row", "V"], "--row would do nothing"),
        ([*small, "--prompt", "p"], "--prompt would do nothing"),
        ([*small, "--stage", 3], "two stages"),
        ([*small, "--frames", 12], "1 \\+ 4k, such as 13"),
        ([*small, "--frames", 12, "--stage", 2], "1 \\+ 4k"),
        ([*paper, "--prompt", "absent"], "crossview prepare_wan"),
        ([*paper, "--stage", 2], "starts from stage 1"),
        (["--method", "xtrack", "--stage", 2, "--data", sparse], "curate.py"),
    ]:
        with pytest.raises(UserError, match=message):
            run("train", *flags)
