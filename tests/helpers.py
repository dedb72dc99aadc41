"""What several files of tests share."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from conftest import USER_FILES, VECTORS
from safetensors.torch import load_file

from formats.record import Scene, Track
from pretrained.sam_video import Outline
from small.ccmp import SmallConfig
from training.checkpoint import from_release, new_ccmp


def on_meta(name):
    keys = json.loads((VECTORS / name).read_text())["keys"]
    return {key: torch.empty(entry["shape"], device="meta") for key, entry in keys.items()}


def reference(state, rope):
    model = from_release({key: value.clone() for key, value in state.items()}, "tiny")
    model.backbone.cfg = replace(model.backbone.cfg, rope_bf16=rope == "bf16")
    return model, load_file(VECTORS / f"tiny_expected_rope_{rope}.safetensors")


def small(tiny_dino, **changes):
    cfg = SmallConfig(
        str(tiny_dino), size=56, condition_block=2, cue=True, cells=2, letterbox=False
    )
    return new_ccmp(replace(cfg, **changes))


def results(folder):
    return [load_file(f"{folder}/{name}.safetensors") for name in ("state", "model")]


def log(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


class Still:
    """Repeats its prompt, so that its two passes disagree wherever the object has moved."""

    encoded = 0
    device = torch.device("cpu")

    def __init__(self, *_):
        pass

    def encode(self, photo, size):
        Still.encoded += 1
        return []

    def prompt(self, features, mask):
        return mask.float() - 0.5

    def find(self, features, memory):
        return Outline(memory.prompt, torch.tensor(9.0), torch.tensor(1.0), None)

    def trace(self, features, outline):
        return None


USER_FILES_EXPECTED = json.loads((USER_FILES / "expected.json").read_bytes())


def coded_scene(number, frames=8, cameras=("ego", "exo"), hidden=()):
    """A pixel's colour says: scene, camera, frame."""

    def mask(frame):
        square = np.zeros((80, 120), bool)
        square[20:50, 30 + frame : 70 + frame] = True
        return square

    def view(camera):
        return lambda frame: np.full((80, 120, 3), (number, camera, frame), np.uint8)

    known = np.arange(frames)
    tracks = {
        c: Track(np.setdiff1d(known, hidden if c == "exo" else []).astype(int), known, mask)
        for c in cameras
    }
    return Scene(str(number), {c: view(i) for i, c in enumerate(cameras)}, {"1": tracks})
