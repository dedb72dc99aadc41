"""Where a run starts, when it resumes, and what it keeps."""

import io
import os
import shutil
import signal
import subprocess
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from conftest import EXACT, command, run
from helpers import log
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

import model
from common.errors import CannotWrite, UserError
from common.files import read_json, write_json
from formats.folders import read_folders
from render.dataset import SceneConfig, write_scene
from training import checkpoint, earlier, monitor
from training.checkpoint import load_ccmp, read_metadata, seen_by
from training.state import TrainingState
from training.validate import PairValidation

QUICK = ["--size", 50, "--condition-block", 2, "--batch", 1, "--val-count", 1, "--steps", 2, *EXACT]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, tiny_dino):
    """A folder with a backbone, scenes, and a finished stage 1."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(tiny_dino, folder / "dino")
    for number in range(3):
        write_scene(folder / "rig", SceneConfig(scale=0.2), "", number)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train()
    return folder


@pytest.fixture(autouse=True)
def moved_checkout(own_directory, checkout, monkeypatch):
    shutil.copytree(checkout, ".", dirs_exist_ok=True, copy_function=shutil.copy)
    monkeypatch.setattr(monitor, "draw_curves", lambda *_: None)  # most of a tiny run's time


def flags(*more):
    return [*QUICK, "--backbone", "dino", "--data", Path("rig").resolve(), *more]


def train(*more):
    run("train", *flags(*more))


def terminated(*more):
    """SIGTERM arrives during the first update."""
    update = TrainingState.update

    def signalled(state, lr):
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)
        update(state, lr)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(TrainingState, "update", signalled)
        train(*more)


def test_sigterm_saves_and_the_run_resumes_after_a_move_and_another_stage_1(monkeypatch, capsys):
    terminated("--stage", 2)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    train("--seed", 1)
    moved = shutil.copytree(".", f"{Path.cwd()}-moved", copy_function=shutil.copy)
    shutil.rmtree("dino")
    monkeypatch.chdir(moved)
    train("--stage", 2)
    assert "train-ccmp-stage2\nresuming after step 1" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["checkpoint", "data", "backbone"])
def test_a_run_does_not_resume_on_a_changed_input(name):
    shutil.copy("runs/train-ccmp-stage1/last.safetensors", "start.safetensors")
    same = ["--stage", 2, "--checkpoint", "start.safetensors", "--out", "out"]
    terminated(*same)
    if name == "data":
        shutil.copy("rig/scene-0-0001/masks/ego.png", "rig/scene-0-0000/masks/ego.png")
    else:
        path = Path("start.safetensors" if name == "checkpoint" else "dino/model.safetensors")
        path.write_bytes(path.read_bytes()[:-2] + bytes(2))
    with pytest.raises(UserError, match=f"its {name} differs"):
        train(*same)


def test_sigterm_to_every_process_under_torchrun_saves_the_step_reached():
    more = ["--steps", 10**6, "--val-every", 10**6, "--batch", 2, "--workers", 1, "--out", "out"]
    line = command("train", *flags(*more), processes=2)
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as torchrun:
        path = Path("out/log.jsonl")
        while torchrun.poll() is None and not (path.exists() and "loss" in path.read_text()):
            time.sleep(0.05)
        torchrun.terminate()  # which it passes on to each rank and its loader
        printed, _ = torchrun.communicate(timeout=60)
    step = read_metadata(Path("out/state.safetensors"))["step"]
    assert f"stopped after step {step};" in printed and log("out")[-1]["step"] == step


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"cycle_weight": 0.0}, "its cycle_weight is 0.0"),
        ({"size": 70}, "its size is 70"),
        ({"focal_weight": 20.0}, "it is a fork's, with focal_weight"),
        ({"preset": "paper"}, "its preset is paper"),
    ],
)
def test_a_stage_passes_over_a_newer_run_that_differs_and_never_falls_back_on_it(
    change, reason, capsys
):
    other = shutil.copytree("runs/train-ccmp-stage1", Path("runs/other"))
    record = read_json(other / "run.json")
    write_json(other / "run.json", record | {"settings": record["settings"] | change})
    train("--stage", 2, "--steps", 1)
    assert "stage1/model.safetensors, from stage 1, 2 steps" in capsys.readouterr().out
    shutil.rmtree("runs/train-ccmp-stage1")
    with pytest.raises(UserError, match=f"has 0 .*--checkpoint: runs/other \\({reason}\\)"):
        train("--stage", 2, "--preset", "small")


def test_a_stage_asks_between_two_that_fit_and_after_the_code_or_the_data_changed(monkeypatch):
    train("--steps", 1, "--out", "runs/trial")
    with pytest.raises(UserError, match="has 2 .*fits, with 2 steps.*trial .it fits, with 1 steps"):
        train("--stage", 2)
    shutil.rmtree("rig/scene-0-0002")
    with pytest.raises(UserError, match="its data differs"):
        train("--stage", 2)
    monkeypatch.setattr(earlier, "methods_fingerprint", lambda: "edited")
    with pytest.raises(UserError, match="the code of its model"):
        train("--stage", 2)


def test_a_run_that_only_did_harm_keeps_its_starting_weights_and_says_so(monkeypatch, capsys):
    scores = iter([0.5, 0.4, 0.3, 0.5, 0.5])
    monkeypatch.setattr(PairValidation, "scores", lambda *_: {"val_iou": next(scores)})
    start = Path("runs/train-ccmp-stage1/last.safetensors")
    shutil.copytree("rig", "new")
    write_scene(Path("new"), SceneConfig(scale=0.2), "", 3)
    more = ["--data", "new", "--val-data", "rig", "--val-every", 1, "--lr", 0.01, "--out", "harm"]
    train("--checkpoint", start, *more)
    assert "0.400, from 0.500 at the start, so training did not help" in capsys.readouterr().out
    kept, last = (load_file(f"harm/{name}.safetensors") for name in ("model", "last"))
    torch.testing.assert_close(kept, load_file(start), atol=0, rtol=0)
    assert not torch.equal(kept["projector.weight"], last["projector.weight"])
    new = read_folders(Path("new/scene-0-0003")).scenes
    assert not seen_by(Path("harm"), new).trained
    assert seen_by(Path("harm/last.safetensors"), new).trained

    train("--checkpoint", "harm", "--out", "tie")
    assert "which its training did not improve" in capsys.readouterr().out
    assert read_metadata(Path("tie"))["step"] == 2


def test_the_record_has_the_settings_that_were_used():
    for scene in Path("rig").iterdir():  # no view hides anything
        shutil.copy(scene / "masks/ego.png", scene / "masks/exo.png")
        shutil.copy(scene / "views/ego.jpg", scene / "views/exo.jpg")
    start = "runs/train-ccmp-stage1/model.safetensors"
    train("--checkpoint", start, "--strangers", 0, "--synthetic", 0, "--out", "out")
    record = read_json(Path("out/run.json"))
    used = {"warmup": 0, "size": 56, "visibility_weight": 0, "checkpoint": start}
    assert {name: record["settings"][name] for name in used} == used
    assert record["starts"][0]["device"] == "cpu, float32"


def test_new_layers_start_fresh_and_are_named_but_only_where_they_train(monkeypatch, capsys):
    add_heads = model.CCMP.add_heads

    def with_new_layers(self, channels):
        add_heads(self, channels)
        self.background = nn.Linear(2, 2, bias=False)
        self.visibility_head[-1].bias = nn.Parameter(torch.zeros(()))

    monkeypatch.setattr(model.CCMP, "add_heads", with_new_layers)
    start = Path("runs/train-ccmp-stage1/last.safetensors")
    train("--checkpoint", start, "--lr", 0, "--out", "out")
    names = "visibility_head.4.bias, background.weight"
    assert f"fresh weights, which that file lacks: {names}\n" in capsys.readouterr().out
    before, after = load_file(start), load_file("out/last.safetensors")
    assert after["background.weight"].all()
    assert torch.equal(after["projector.weight"], before["projector.weight"])
    with pytest.raises(UserError, match="lacks background.weight, which this stage does not"):
        train("--checkpoint", start, "--stage", 3)
    with pytest.raises(UserError, match="another architecture"):
        load_ccmp(start, "dino")


@pytest.mark.parametrize(
    "idle",
    [
        "--no-probe",
        "--no-probe --stage 2 --checkpoint runs/train-ccmp-stage1",
        "--dice-weight 1 --stage 3 --checkpoint runs/train-ccmp-stage1",
        "--cycle-dice 5 --cycle-weight 0",
        "--cells 2 --head cosine --no-cue",
        "--splits rig",
        "--no-relaxed",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(idle):
    with pytest.raises(UserError, match=f"{idle.split()[0]} would do nothing"):
        train(*idle.split(), "--out", "out")
    assert not Path("out").exists()


def test_a_full_disk_is_one_line_and_the_run_resumes(monkeypatch, capsys):
    def full(*_):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    terminated("--out", "out")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", full)
        with pytest.raises(CannotWrite, match="cannot write out/state.safetensors .*No space"):
            train("--out", "out")
    train("--out", "out")
    assert capsys.readouterr().out.count("resuming after step 1") == 2


def test_a_run_resumes_in_a_folder_whose_name_is_not_utf_8():
    out = os.fsdecode(b"K\xfcche")
    with redirect_stdout(io.StringIO()) as printed:
        terminated("--out", out)
        train("--out", out)
    assert "resuming after step 1" in printed.getvalue()
    assert read_metadata(Path(out, "last.safetensors"))["step"] == 2
