import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from formats.images import read_ids, write_ids
from pretrained.weights import read_pth
from render.dataset import SceneConfig, write_scenes
from scripts.__main__ import AT_THE_TOP

ROOT = Path(__file__).parent.parent
VECTORS, USER_FILES = ROOT / "tests/vectors", ROOT / "tests/user-files"
EXACT = ["--device", "cpu", "--precision", "fp32"]  # for runs that are compared with each other


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["CROSSVIEW_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def randomised(model):
    """Biases start at 0, norms at 1 and scales near 0, which would hide mistakes."""
    for p in model.parameters():
        p.data += torch.randn_like(p) * (0.3 if p.ndim == 1 else 0.05)
    return model.eval()


@pytest.fixture(scope="session")
def tiny_dino(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dino")
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=4, num_attention_heads=2, image_size=56
    )
    randomised(transformers.Dinov2Model(config)).save_pretrained(folder)
    return folder


def tiny_wan_parts(seed=0):
    import diffusers

    torch.manual_seed(seed)
    dit = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        text_dim=24,
        freq_dim=16,
        ffn_dim=48,
        num_layers=2,
    )
    return randomised(dit), randomised(diffusers.AutoencoderKLWan(base_dim=4))


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    """A folder as the hub has it, with the DiT in shards, and what prepare_wan.py makes of it."""
    folder, (dit, vae) = tmp_path_factory.mktemp("wan"), tiny_wan_parts()
    dit.save_pretrained(folder / "transformer", max_shard_size="60KB")
    vae.save_pretrained(folder / "vae")
    config = transformers.UMT5Config(
        vocab_size=8, d_model=24, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    transformers.UMT5EncoderModel(config).save_pretrained(folder / "text_encoder")
    run("prepare_wan", "--base", folder, "--out", folder / "prepared", *EXACT)
    return folder


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    write_scenes(folder, SceneConfig(seed=2, count=3, frames=6, scale=0.25))
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_scenes(folder, SceneConfig(count=4))
    return folder


@pytest.fixture(scope="session")
def sparse_photos(photos, tmp_path_factory):
    """With three objects a scene, since the second look's time grows with their square."""
    folder = tmp_path_factory.mktemp("sparse") / "photos"
    shutil.copytree(photos, folder)
    for masks in folder.glob("*/masks"):
        ids = read_ids(masks / "ego.png")
        largest = np.bincount(ids[ids > 0]).argsort()[-3:]
        for path in masks.glob("*.png"):
            ids = read_ids(path)
            write_ids(path, ids * np.isin(ids, largest))
    return folder


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    write_scenes(folder, SceneConfig(seed=1, count=2, frames=4, fps=0.7))
    return folder


@pytest.fixture(scope="session")
def release_state():
    return read_pth(VECTORS / "tiny_container.pth")["encoder"]


@pytest.fixture(scope="session")
def inputs():
    """The three samples of the reference vectors: source, query, target, mask, visible."""
    t = load_file(VECTORS / "tiny_inputs.safetensors")
    source, target = t["source_image"] / 255, t["target_image"] / 255
    return source, t["source_mask"].float(), target, t["target_mask"].float(), t["visible"]


def merged(script, flags):
    """A test may override a fixture's flag by giving it again, which a command would refuse."""
    repeatable = {"val-data", "drop", "redo", "only"} | {
        "train": {"data"},
        "evaluate": {"data", "method"},
        "curate": {"split"},
        "explain": {"checkpoint"},
    }.get(script, set())
    groups = {}
    key = None
    for i, word in enumerate(map(str, flags)):
        if word.startswith("--"):
            name = word[2:].partition("=")[0].removeprefix("no-")
            key = i if name in repeatable else name
            groups[key] = []
        groups.setdefault(key, []).append(word)
    return [word for group in groups.values() for word in group]


def run(script, *flags):
    """A script's main(), in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *merged(script, flags)])
        import_module(script if script in AT_THE_TOP else f"scripts.{script}").main()


def command(script, *flags, processes=1):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"]
    launcher = torchrun if processes > 1 else []
    return [sys.executable, *launcher, str(ROOT / f"{script}.py"), *merged(script, flags)]


def launch(script, *flags, processes=1, **environment):
    """A script as a user runs it."""
    line = command(script, *flags, processes=processes)
    return subprocess.run(
        line, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )
