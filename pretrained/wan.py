"""Wan2.1's files, as Diffusers lays them out: transformer/, vae/, text_encoder/ and tokenizer/."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from common.files import read_json
from pretrained.vae import VAEConfig, WanVAE
from pretrained.weights import State, fetch, load_strict, read_safetensors, rename

DIT_KEYS = [
    (r"^patch_embedding", "patches"),
    (r"^condition_embedder\.(time|text)_embedder\.linear_", r"\1"),
    (r"^condition_embedder\.time_proj", "time_to_blocks"),
    (r"scale_shift_table", "modulation"),
    (r"attn1", "attention"),
    (r"attn2", "text_attention"),
    (r"norm2", "text_norm"),
    (r"to_out\.0", "o"),
    (r"to_([qkv])", r"\1"),
    (r"ffn\.net\.0\.proj", "fc1"),
    (r"ffn\.net\.2", "fc2"),
    (r"^proj_out", "head"),
]
VAE_KEYS = [
    (r"mid_block\.resnets\.0", "mid_block.0"),
    (r"mid_block\.attentions\.0", "mid_block.1"),
    (r"mid_block\.resnets\.1", "mid_block.2"),
    (r"\.resnets", ""),
    (r"upsamplers\.0", "up"),
]


def part_files(base: str, part: str, stem: str) -> list[Path]:
    """A part's config.json, then its weights: one file, or the shards that an index lists."""
    config = fetch(base, f"{part}/config.json")
    if not config.is_file():
        raise UserError(f"{base} has no {part}/config.json; give Wan2.1 in the Diffusers layout")
    index = fetch(base, f"{part}/{stem}.safetensors.index.json", optional=True)
    shards = set(read_json(index)["weight_map"].values()) if index.exists() else set()
    names = sorted(shards) or [f"{stem}.safetensors"]
    weights = [fetch(base, f"{part}/{Path(name).name}") for name in names]
    return [config, *weights]


def read_part(base: str, part: str) -> tuple[dict[str, Any], State]:
    """The tensors are mapped from their files, so the network's are the only copy in memory."""
    config, *shards = part_files(base, part, "diffusion_pytorch_model")
    settings = read_json(config)
    state: State = {}
    for shard in shards:
        tensors, _ = read_safetensors(shard)
        state |= tensors
    return settings, state


def dit_state(state: State) -> State:
    """Diffusers' tensors under dit.py's names."""
    state = rename(state, DIT_KEYS)
    if "patches.weight" in state:  # Wan's strided convolution is a linear layer here
        state["patches.weight"] = state["patches.weight"].flatten(1)
    return state


def vae_from(config: dict[str, Any], state: State, name: object) -> WanVAE:
    state = rename(state, VAE_KEYS)
    for key, value in state.items():  # these have axes of length 1 that we do without
        if key.endswith("gamma") or "mid_block.1" in key:
            state[key] = value.squeeze()
    state["mean"] = torch.tensor(config["latents_mean"]).view(-1, 1, 1, 1)
    state["deviation"] = torch.tensor(config["latents_std"]).view(-1, 1, 1, 1)
    widths = tuple(config["base_dim"] * factor for factor in config["dim_mult"])
    with torch.device("meta"):
        vae = WanVAE(VAEConfig(widths, config["num_res_blocks"], config["z_dim"]))
    return load_strict(vae, state, name).requires_grad_(False)


def load_vae(base: str) -> WanVAE:
    try:
        config, state = read_part(base, "vae")
        return vae_from(config, state, base)
    except KeyError:
        raise UserError(f"{base} is of another architecture; give Wan2.1's weights") from None


@torch.no_grad()
def embed_empty_prompt(base: str) -> Tensor:
    """umT5's one row (1, 4096) for no text at all. The paper names no prompt."""
    folder = part_files(base, "text_encoder", "model")[0].parent
    from transformers import UMT5EncoderModel  # takes seconds

    encoder = UMT5EncoderModel.from_pretrained(folder, dtype=torch.bfloat16)  # as Wan runs it
    input_ids = torch.tensor([[encoder.config.eos_token_id]])  # (1, 1)
    return encoder(input_ids).last_hidden_state[0].float()
