"""Find weights by hub name or local path, read them safely, and load them strictly."""

import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from common.errors import UserError
from common.files import read_json

State = dict[str, Tensor]
Network = TypeVar("Network", bound=nn.Module)

# The hub's commits, so that a later upload cannot change a result. Any other model is its newest.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "facebook/sam2.1-hiera-large": "665f8e2ad61cf5f53d65644ff27c8ee525124610",
}


def locate(name: str) -> Path:
    """A local file or folder as it is; a hub model's folder, downloaded on first use."""
    if Path(name).expanduser().exists():
        return Path(name).expanduser()
    config = fetch(name, "config.json")
    fetch(name, "model.safetensors")
    return config.parent


def fetch(name: str, file: str, optional: bool = False) -> Path:
    """One file of a local folder or a hub model. An optional one's path may not exist."""
    if Path(name).expanduser().exists():
        return Path(name).expanduser() / file
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.endswith((".pth", ".safetensors")):
        raise UserError(
            f"{name} does not exist; give a weights folder or a hub name like org/model"
        )
    import huggingface_hub as hub

    revision = REVISIONS.get(name)
    cached = hub.try_to_load_from_cache(name, file, revision=revision)  # needs no network
    if isinstance(cached, str):
        return Path(cached)
    if cached:  # the cache remembers that the model has no such file
        return Path(name, file)
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except hub.errors.RemoteEntryNotFoundError:
        if optional:
            return Path(name, file)
        raise UserError(f"{name} has no {file}; give a model of the kind asked for") from None
    except hub.errors.GatedRepoError:
        raise UserError(
            f"{name} is gated: accept its licence at https://huggingface.co/{name} and run "
            "`hf auth login`, or give a local folder"
        ) from None
    except hub.errors.RepositoryNotFoundError:
        raise UserError(f"{name} is neither a local folder nor a model on the hub") from None
    except Exception as error:  # the hub passes on its HTTP client's own exceptions
        if optional and isinstance(error, hub.errors.LocalEntryNotFoundError):
            return Path(name, file)  # offline, and the files that matter may all be here
        raise UserError(
            f"cannot download {name} ({type(error).__name__}): you are offline or have no access; "
            "connect once, or give a local folder"
        ) from None


def read_safetensors(path: Path) -> tuple[State, dict[str, str]]:
    """The tensors and the metadata."""
    if not path.is_file():
        raise UserError(f"{path} does not exist; check the path of the weights")
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except SafetensorError:
        raise UserError(f"{path} is cut short or is not a safetensors file; get it again") from None


def read_pth(path: Path) -> dict[str, Any]:
    """A `torch.save` file, without running code from it or reading more than is used."""
    # CCMP's checkpoint keeps its best scores as NumPy scalars, pickled under NumPy 1's name.
    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar")]
    try:
        with torch.serialization.safe_globals([*allowed, np.dtype, np.dtypes.Float64DType]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than weights and is not safe to load") from None
    except (RuntimeError, OSError):
        raise UserError(f"{path} is cut short or is not a PyTorch file; get it again") from None


def read_folder(folder: Path) -> tuple[dict[str, Any], State]:
    """The configuration and tensors of a model as transformers saves it."""
    config = read_json(folder / "config.json")
    state, _ = read_safetensors(folder / "model.safetensors")
    return config, state


def rename(state: State, table: Iterable[tuple[str, str | None]]) -> State:
    """Apply each (pattern, replacement) in turn to every key. A replacement of None drops it."""
    for pattern, new in table:
        if new is None:
            state = {key: value for key, value in state.items() if not re.search(pattern, key)}
        else:
            state = {re.sub(pattern, new, key): value for key, value in state.items()}
    return state


def load_strict(network: Network, state: State, name: object) -> Network:
    """Give `network`, usually built on the meta device, exactly these tensors in float32."""
    wanted = network.state_dict()
    faults = [f"{key} is missing" for key in wanted if key not in state]
    faults += [f"{key} is unexpected" for key in state if key not in wanted]
    for key, value in wanted.items():
        if key in state and state[key].shape != value.shape:
            faults.append(f"{key} is {list(state[key].shape)}, not {list(value.shape)}")
    if faults:
        raise UserError(
            f"{name} is of another architecture: {faults[0]} ({len(faults)} mismatches)"
        )
    network.load_state_dict({key: value.float() for key, value in state.items()}, assign=True)
    return network
