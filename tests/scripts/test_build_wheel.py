"""The installed package, used from a folder whose own files have the names of ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, USER_FILES

from common.files import read_json
from scripts.build_wheel import prefixed

PHOTO, MASK = USER_FILES / "photos/plain.jpg", USER_FILES / "masks/binary_0_255.png"

PROGRAM = f"""
import gc, random, sys
from pathlib import Path
import numpy as np, torch, transformers
from torch.utils.data import DataLoader

def settings():
    logging = transformers.logging
    return (
        gc.get_threshold(), logging.get_verbosity(), logging.is_progress_bar_enabled(),
        torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
        torch.backends.cuda.matmul.allow_tf32, torch.is_grad_enabled(), list(sys.path),
    )

if __name__ == "__main__":
    import config, data, model
    before = settings()
    from crossview.predict import load
    match = load(device="cpu").find({str(PHOTO)!r}, {str(MASK)!r}, {str(PHOTO)!r})
    assert match.visible and 9000 < match.mask.sum() < 12000
    assert settings() == before
    assert model.MINE and config.MINE and data.MINE and "common" not in sys.modules

    from crossview.data import PairConfig, Pairs
    from crossview.formats.folders import read_folders
    pairs = Pairs([read_folders(Path(sys.argv[1])).scenes], PairConfig(), 32, seed=0)
    [example] = DataLoader(pairs, None, sampler=[0], num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(example["source"], pairs[0]["source"])
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Where pip has installed the wheel that it built from a copy of the repository."""
    folder = tmp_path_factory.mktemp("wheel")
    not_source = shutil.ignore_patterns(".*", "runs", "tests", "docs", "build", "*.egg-info")
    copy = shutil.copytree(ROOT, folder / "source", ignore=not_source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", copy]
    subprocess.run(pip, check=True)
    shutil.rmtree(copy)
    return folder / "site"


def as_user(site, *line):
    for name in ("model", "config", "data"):
        Path(f"{name}.py").write_text("MINE = True\n")
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    line = [sys.executable, *map(str, line)]
    done = subprocess.run(line, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_only_our_own_imports_are_prefixed():
    source = "import dit\nimport datasets\n    from data import x\nfrom dataclasses import y\n"
    assert prefixed(source, {"dit", "data"}) == (
        "from crossview import dit\nimport datasets\n"
        "    from crossview.data import x\nfrom dataclasses import y\n"
    )


def test_the_python_interface_is_silent_and_changes_nothing_and_workers_can_be_spawned(
    site, photos
):
    Path("program.py").write_text(PROGRAM)
    assert as_user(site, "program.py", photos) == ""
    assert {path.suffix for path in Path().iterdir()} == {".py"}


def test_the_command_renders_in_spawned_workers_and_predicts(site):
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "crossview"}
    command = site / "bin/crossview"
    as_user(site, command, "scenes", "--count", 2, "--scale", 0.2, "--out", "scenes")
    assert len(list(Path("scenes").glob("*/views/*.jpg"))) == 4
    pair = ["--source", PHOTO, "--mask", MASK, "--target", PHOTO, "--no-refine", "--size", 112]
    as_user(site, command, "predict", *pair, "--out", "out")
    assert read_json(Path("out/result.json"))["visible"]
