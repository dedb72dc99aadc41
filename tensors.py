"""Our own safetensors files. Each carries its kind, its settings and a format version."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from errors import Refusal
from formats.files import atomic
from pretrained.weights import State, read_safetensors

FORMAT = 1


def checkpoint_file(path: Path) -> Path:
    """A training folder stands for its model."""
    return path / "model.safetensors" if path.is_dir() else path


def write_tensors(path: Path, state: State, facts: dict[str, Any]) -> None:
    tensors = {key: value.detach().cpu().contiguous() for key, value in state.items()}
    with atomic(path) as partial:
        save_file(tensors, partial, {"crossview": json.dumps({"format": FORMAT, **facts})})


def read_tensors(path: Path, method: str) -> tuple[State, dict[str, Any]]:
    state, metadata = read_safetensors(path)
    facts = json.loads(metadata.get("crossview", "{}"))
    if facts.get("format", 0) > FORMAT:
        raise Refusal(f"{path} has format {facts['format']}, newer than this crossview; upgrade")
    if facts.get("method") != method:
        raise Refusal(f"{path} is of another architecture, not a crossview {method} checkpoint")
    return state, facts


def round_up(pixels: int, step: int) -> int:
    return -(-pixels // step) * step
