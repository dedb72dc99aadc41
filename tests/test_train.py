import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import EXACT, command, launch, run
from helpers import log, results
from safetensors.torch import load_file

import train
from common.errors import UserError
from common.files import write_json
from formats.folders import read_folders
from train import TrainConfig
from training import checkpoint
from training.checkpoint import SHIPPED_CCMP, read_tensors, seen_by
from training.validate import PairValidation


@pytest.fixture
def tiny(tiny_dino, photos):
    model = ["--backbone", tiny_dino, "--condition-block", 2, "--size", 56, *EXACT]
    return [
        *model,
        "--data",
        photos,
        "--batch",
        3,
        "--val-count",
        3,
        "--steps",
        4,
        "--val-every",
        2,
        "--no-half",
    ]


def test_each_stage_starts_from_the_last_and_changes_only_its_own_weights(tiny, capsys):
    for stage in (1, 2, 3):
        run("train", *tiny, "--stage", stage)
    assert "from stage 2" in capsys.readouterr().out
    one, two = (results(f"runs/train-ccmp-stage{stage}")[1] for stage in (1, 2))
    last = [load_file(f"runs/train-ccmp-stage{stage}/last.safetensors") for stage in (2, 3)]

    def changed(before, after):
        return {key.partition(".")[0] for key in before if not torch.equal(before[key], after[key])}

    assert changed(one, last[0]) == {
        "backbone",
        "projector",
        "cue_projector",
        "mask_head",
        "visibility_head",
    }
    assert changed(two, last[1]) == {"visibility_head"}
    assert {"curves.png", "preview.png"} < {
        path.name for path in Path("runs/train-ccmp-stage3").iterdir()
    }


def test_stage_2_finds_its_own_stage_1_under_any_name_and_spelling(tiny, photos, capsys):
    shutil.copytree(photos, "rig", ignore=shutil.ignore_patterns("*0003"))
    short = [flag for flag in tiny if flag not in ("--data", photos)] + ["--steps", 1]
    run("train", *short, "--data", "rig", "--out", "runs/mine")
    run("train", *short, "--data", photos)  # newer, but on other data
    run("train", *short, "--data", Path("rig").resolve(), "--stage", 2)
    weights = Path("runs/mine/model.safetensors")
    assert f"preset: small, stage 2\nweights: {weights}" in capsys.readouterr().out


def test_the_small_preset_falls_back_on_the_shipped_model_and_the_paper_preset_refuses(
    photos, capsys
):
    flags = [
        "--stage",
        2,
        "--data",
        photos,
        "--size",
        56,
        "--steps",
        1,
        "--batch",
        1,
        "--val-count",
        1,
    ]
    trial = {"settings": {"preset": "small", "data": []}, "outputs": [], "finished": True}
    write_json(Path("runs/train-ccmp-stage1/run.json"), trial)  # on rendered scenes, so passed over
    run("train", *flags)
    assert "tune, stage 2\nweights: the shipped small model" in capsys.readouterr().out
    run("train", *flags, "--stage", 3)
    assert "from stage 2" in capsys.readouterr().out
    with pytest.raises(UserError, match="starts from stage 1"):
        run("train", *flags, "--preset", "paper")


@pytest.mark.parametrize(("stage", "fatal_write"), [(1, 1), (1, 4), (2, 3), (2, 7), (3, 5)])
def test_a_run_killed_while_saving_resumes_to_the_same_bits(tiny, monkeypatch, stage, fatal_write):
    run("train", *tiny, "--steps", 1, "--out", "start")
    flags = [*tiny, "--stage", stage, "--checkpoint", "start", "--save-seconds", 0]
    run("train", *flags, "--out", "whole")
    save_file, writes = checkpoint.save_file, []

    def killed_halfway(tensors, path, metadata):
        writes.append(save_file(tensors, path, metadata))
        if len(writes) == fatal_write:
            path.write_bytes(path.read_bytes()[:999])
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save_file", killed_halfway)
    with pytest.raises(KeyboardInterrupt):
        run("train", *flags, "--out", "broken")
    run("train", *flags, "--out", "broken")
    torch.testing.assert_close(results("broken"), results("whole"), atol=0, rtol=0)
    assert log("broken") == log("whole")


def test_a_really_killed_run_resumes_and_no_second_process_joins_a_live_one(tiny):
    flags = [*tiny, "--steps", 60, "--val-every", 30, "--save-seconds", 0]
    run("train", *flags, "--out", "whole")
    with subprocess.Popen(command("train", *flags, "--out", "broken")) as process:
        while not Path("broken/state.safetensors").exists() and process.poll() is None:
            time.sleep(0.02)
        with pytest.raises(UserError, match="another process"):
            run("train", *flags, "--out", "broken")
        process.kill()
    run("train", *flags, "--out", "broken")
    torch.testing.assert_close(results("broken"), results("whole"), atol=0, rtol=0)


@pytest.mark.parametrize("batch", [1, 5])
def test_two_processes_agree_with_one(tiny, batch):
    flags = [*tiny, "--stage", 2, "--no-probe", "--batch", batch]
    run("train", *flags, "--out", "one")
    done = launch("train", *flags, "--micro-batch", 2, "--out", "two", processes=2)
    assert done.returncode == 0, done.stderr
    for one, two in zip(log("one"), log("two"), strict=True):
        assert two == pytest.approx(one, rel=1e-3, abs=1e-4)
    # Adam would hide a gradient of the wrong scale from the weights, but not from its moments.
    one, two = (
        {k: v for k, v in results(name)[0].items() if k.startswith("exp_avg/")}
        for name in ("one", "two")
    )
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-2)


def test_the_schedule_warms_up_then_falls_to_its_floor():
    rates = [train.learning_rate(step, TrainConfig()) for step in range(1, 4001)]
    assert [rates[i] for i in (0, 99, 199, -1)] == pytest.approx([5e-6, 5e-4, 1e-3, 1e-4])
    assert rates[199:] == sorted(rates[199:], reverse=True)


def test_the_best_validation_is_kept_and_outlives_a_loss_that_is_not_finite(tiny, monkeypatch):
    scores, forward = iter([0.1, 0.5, 0.3]), train.CCMPObjective.forward
    monkeypatch.setattr(PairValidation, "scores", lambda *_: {"val_iou": next(scores)})
    scales = iter([1, 1, 1, 1, float("nan")])
    monkeypatch.setattr(
        train.CCMPObjective, "forward", lambda *a: {"loss": forward(*a)["loss"] * next(scales)}
    )
    with pytest.raises(UserError, match="not finite at step 5"):
        run("train", *tiny, "--steps", 9, "--out", "out")
    state, facts = read_tensors(Path("out/model.safetensors"), "ccmp")
    assert facts["step"] == 2 and all(value.isfinite().all() for value in state.values())
    assert read_tensors(Path("out/last.safetensors"), "ccmp")[1]["step"] == 4


def test_each_ablation_is_one_flag_that_changes_the_run(tiny, videos):
    ablations = [
        "",
        "--cycle-weight=0",
        "--aux-weight=0",
        "--cycle-dice=5",
        "--dice-weight=0",
        "--head=cosine",
        "--no-cue",
        "--no-same-view",
        "--no-relaxed",
    ]
    flags, losses = [*tiny, "--data", videos, "--steps", 1, "--batch", 8, "--val-count", 1], set()
    for i, ablation in enumerate(ablations):
        run("train", *flags, *ablation.split(), "--out", i)
        losses.add(log(str(i))[1]["loss"])
    assert len(losses) == len(ablations)


def test_with_no_absence_in_the_data_tuning_leaves_the_visibility_head_alone(photos, capsys):
    for scene in ("a", "b"):
        shutil.copytree(photos / "scene-0-0000", f"rig/{scene}")
        shutil.copy(f"rig/{scene}/masks/ego.png", f"rig/{scene}/masks/exo.png")
        shutil.copy(f"rig/{scene}/views/ego.jpg", f"rig/{scene}/views/exo.jpg")
    flags = "--stage 2 --data rig --size 56 --steps 2 --batch 2 --val-count 1 --weight-decay 0"
    run("train", *flags.split(), "--lr", 0.01, "--out", "out")
    before, after = load_file(SHIPPED_CCMP), load_file("out/last.safetensors")
    changed = {key.partition(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert "mask_head" in changed and "visibility_head" not in changed
    assert "no visibility loss" in capsys.readouterr().out


def test_a_checkpoint_knows_the_scenes_of_all_its_stages_wherever_they_move(tiny, photos, videos):
    one, two = ([*tiny, "--steps", 1, "--val-data", photos / f"scene-0-000{i}"] for i in (0, 1))
    run("train", *one, "--out", "one")
    run("train", *two, "--stage", 2, "--checkpoint", "one/last.safetensors", "--out", "two")
    moved = read_folders(shutil.copytree(photos, Path("moved"))).scenes
    names = [scene.name for scene in moved]
    assert seen_by(Path("one/last.safetensors"), moved) == (names, names[:1])
    assert seen_by(Path("two"), moved) == (names, names[:2])
    namesakes = read_folders(videos).scenes
    namesakes = [replace(scene, name=name) for scene, name in zip(namesakes, names, strict=False)]
    assert seen_by(Path("two"), namesakes) == seen_by(SHIPPED_CCMP, moved) == ([], [])
