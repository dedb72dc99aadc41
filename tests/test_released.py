"""What release 0.3.1 wrote still opens, and gives the numbers that it gave then."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, run
from released.make import RUNS, SHARED
from safetensors.torch import load_file

from common.files import read_json, write_json
from flow import Prompt, SamplerConfig, make_prompt, sample
from formats.splits import read_split
from small.xtrack import cut_out
from training.checkpoint import SHIPPED_CCMP, SHIPPED_XTRACK, load_ccmp, load_xtrack

RELEASED = ROOT / "tests/released"
EXPECTED = load_file(RELEASED / "outputs.safetensors")


@pytest.fixture(autouse=True)
def released_files(own_directory):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["shipped", "tiny"])
@torch.no_grad()
def test_ccmp_gives_the_same_logits(name):
    model = load_ccmp(SHIPPED_CCMP if name == "shipped" else Path("ccmp.safetensors"))
    source, query, target = (EXPECTED[key] / 255 for key in ("source", "query", "target"))
    for key, ours in model(model.pair(source, target), query)._asdict().items():
        torch.testing.assert_close(ours, EXPECTED[f"ccmp.{name}.{key}"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["shipped", "tiny"])
@torch.no_grad()
def test_xtrack_gives_the_same_scores(name):
    model = load_xtrack(
        SHIPPED_XTRACK if name == "shipped" else Path("xtrack.safetensors"), size=48
    )
    video = EXPECTED["video"]
    photo = video[0, :, 0, :, :48].permute(1, 2, 0).numpy()
    query = EXPECTED["query"][0, 0, :48, 12:60].numpy() > 0
    prompt = cut_out(make_prompt(photo, query, (48, 84), model.cfg), query, model.cfg)
    prompt = Prompt(*(part[None] for part in prompt))
    scores = sample(model, video, torch.tensor([48]), prompt, SamplerConfig(2, 2.0))
    expected = EXPECTED[f"xtrack.{name}.scores"]
    torch.testing.assert_close(scores[..., 1::3, 1::3], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("method", RUNS)
def test_an_unfinished_run_resumes_to_the_same_losses(method, capsys):
    out = Path(f"{method}-run")
    record = read_json(out / "run.json")
    # That release knew its starting weights by their file's place and time, which copying changes.
    weights = Path(f"{method}.safetensors").resolve()
    facts = [(weights, weights.stat().st_size, weights.stat().st_mtime_ns)]
    record["settings"]["checkpoint"] = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    if method == "ccmp":  # the other stays as a moved run's would
        write_json(out / "run.json", record)
    same_examples = ["--cameras", 0] if method == "ccmp" else []  # 0.3.1 had no such setting
    run("train", *RUNS[method].split(), *SHARED.split(), *same_examples, "--out", out)
    printed = capsys.readouterr().out
    assert "resuming after step 2" in printed
    assert ("is taken to have begun with" in printed) == (method == "xtrack")

    ours = (out / "log.jsonl").read_text().splitlines()
    theirs = Path(f"{method}-log.jsonl").read_text().splitlines()
    for line, expected in zip(map(json.loads, ours), map(json.loads, theirs), strict=True):
        assert line == pytest.approx(expected, rel=5e-3, abs=0.02 * ("val_iou" in line))


def test_curated_labels_open_whole():
    [scene] = read_split(Path("curated"), "train").scenes
    areas = {
        f"{view}/{name}": {
            str(i): track.mask(i).sum() if track.shows(i) else 0 for i in track.known
        }
        for name, view, track in scene.each_track()
    }
    assert areas == read_json(Path("curated-areas.json"))
