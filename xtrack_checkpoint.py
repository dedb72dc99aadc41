"""Where an XTrack comes from: Wan2.1 with fresh LoRA, nothing at all, or one of our checkpoints.

A checkpoint holds only what was trained, the prompt's embedding, and enough of the base model to
know it again.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from codec import PixelCodec
from config import XTrackConfig
from dit import DiT, DiTConfig, LoRA, add_lora
from errors import Refusal
from flow import XTrack
from pretrained.wan import dit_state, load_vae, read_part
from pretrained.weights import State, fill
from tensors import checkpoint_file, read_tensors, round_up, write_tensors

SMALL_DIT = DiTConfig(width=128, depth=5, heads=2, ffn=512, channels=12, text=0, waves=32)


def wan_dit(config: dict[str, Any], state: State, prompt: Tensor, name: object) -> DiT:
    """From the settings and tensors that Diffusers saves."""
    try:
        cfg = DiTConfig(
            width=config["num_attention_heads"] * config["attention_head_dim"],
            depth=config["num_layers"],
            heads=config["num_attention_heads"],
            ffn=config["ffn_dim"],
            channels=config["in_channels"],
            text=config["text_dim"],
            waves=config["freq_dim"],
        )
    except KeyError:
        raise Refusal(f"{name} is of another architecture; give Wan2.1's weights") from None
    with torch.device("meta"):
        dit = DiT(cfg, len(prompt))
    return fill(dit, dit_state(state) | {"prompt": prompt}, name)


def fresh_dit(cfg: DiTConfig) -> DiT:
    """Every block starts with its gates open, and with no regard for the time."""
    dit = DiT(cfg)
    for name, p in dit.named_parameters():
        if name.startswith(("time2", "time_to_blocks.bias", "head")):
            nn.init.zeros_(p)
    for block in dit.blocks:
        block.get_parameter("modulation").data[:, [2, 5]] = 1
    return dit


def new_xtrack(
    cfg: XTrackConfig, prompt: Tensor | None = None, small: DiTConfig = SMALL_DIT
) -> XTrack:
    if cfg.base == "none":
        if cfg.rank:
            raise Refusal("LoRA needs a base model; with --base none, give --rank 0")
        model = XTrack(cfg, fresh_dit(small), PixelCodec())
        nn.init.normal_(model.kinds, std=0.5)  # there is no pretraining to leave undisturbed
        for layer in [model.dit.patches, *([model.cue_projector] if cfg.cue else [])]:
            layer.weight.data *= 4  # or those would drown what the tokens show
        empty = model.encode_view(torch.zeros(1, 1, 1, model.cell, model.cell)).flatten()
        model.dit.head.bias.data = empty.repeat(4)  # it starts by finding nothing
        return resized(model, cfg.size)
    assert prompt is not None
    dit = wan_dit(*read_part(cfg.base, "transformer"), prompt, cfg.base)
    if cfg.rank:
        add_lora(dit, cfg.rank)
    else:  # Table 2, row V
        dit = fresh_dit(dit.cfg)
        dit.prompt = prompt
    return resized(XTrack(cfg, dit, load_vae(cfg.base)), cfg.size)


def resized(model: XTrack, size: int) -> XTrack:
    """The weights fit any canvas and crop that are a whole number of tokens."""
    if model.cfg.frames % 4 != 1:
        raise Refusal(f"--frames must be 1 + 4k, such as {model.cfg.frames // 4 * 4 + 1}")
    size, crop = (round_up(n, model.token) for n in (size, model.cfg.crop))
    model.cfg = replace(model.cfg, size=size, crop=crop)
    return model


def signature(dit: DiT) -> Tensor:
    """A few weights of every layer that LoRA adapts."""
    layers = [layer.base for layer in dit.modules() if isinstance(layer, LoRA)]
    return torch.cat([torch.zeros(0), *(layer.weight[0, :16].cpu() for layer in layers)])


def own_tensors(model: XTrack) -> State:
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    return {k: v for k, v in model.state_dict().items() if k in trained or k == "dit.prompt"}


def save_xtrack(path: Path, model: XTrack, half: bool = False, **facts: Any) -> None:
    state = {key: value.half() if half else value for key, value in own_tensors(model).items()}
    shapes = {"model": asdict(model.cfg), "dit": asdict(model.dit.cfg)}
    write_tensors(
        path, state | {"signature": signature(model.dit)}, {"method": "xtrack", **shapes, **facts}
    )


def load_xtrack(path: Path, base: str | None = None) -> XTrack:
    """path: a checkpoint, or a training folder. base: where Wan2.1 is, if it has moved."""
    path = checkpoint_file(path)
    state, facts = read_tensors(path, "xtrack")
    cfg = XTrackConfig(**facts["model"])
    if base and (base == "none") != (cfg.base == "none"):
        raise Refusal(f"{path} was trained with --base {cfg.base}; leave that flag out")
    cfg = replace(cfg, base=base or cfg.base)
    model = new_xtrack(cfg, state.get("dit.prompt"), DiTConfig(**facts["dit"]))
    ours, theirs = state.pop("signature"), signature(model.dit)
    # The tolerance lets a copy of the base in bfloat16 through.
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-2, 1e-4):
        raise Refusal(f"{path} was trained on {facts['model']['base']}, and {cfg.base} differs")
    own = own_tensors(model)
    frozen = {key: value for key, value in model.state_dict().items() if key not in own}
    return fill(model, frozen | state, path)
