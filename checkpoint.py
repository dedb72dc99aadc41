"""Where a CCMP comes from: pretrained backbones, one of our checkpoints, or the authors' file."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from config import DINOV3_CONVNEXT, ModelConfig
from errors import Refusal
from model import CCMP
from pretrained.convnext import ConvNeXt, ConvNeXtConfig
from pretrained.dino import convnext_from, load_dino, load_vit, vit_from_meta
from pretrained.vit import ViT, ViTConfig
from pretrained.weights import State, fill, read_pth, rename
from tensors import checkpoint_file, read_tensors, round_up, write_tensors

RELEASE_HEAD_KEYS = [
    (r"^(encoder|backbone)\.", None),  # dino.py has their tables
    (r"^final\.", "mask_head."),
    (r"^cls_branch\.classifier\.", "visibility_head."),
]


def new_ccmp(cfg: ModelConfig) -> CCMP:
    """Pretrained backbones, and fresh heads."""
    if cfg.cue and not cfg.condition_block:
        raise Refusal(
            "the cue reads the frozen blocks; add --no-cue, or a --condition-block above 0"
        )
    if cfg.extractor and cfg.condition_block:
        raise Refusal("a separate --extractor needs --condition-block 0 --no-cue")
    backbone = load_vit(cfg.backbone)
    if cfg.condition_block >= backbone.cfg.depth:
        raise Refusal(f"--condition-block must be below the backbone's {backbone.cfg.depth} blocks")
    name = cfg.extractor or (None if cfg.condition_block or backbone.cfg.table else DINOV3_CONVNEXT)
    return resized(CCMP(cfg, backbone, load_dino(name) if name else backbone), cfg.size)


def resized(model: CCMP, size: int) -> CCMP:
    """The weights fit any input size that is a whole number of patches."""
    model.cfg = replace(model.cfg, size=round_up(size, model.backbone.cfg.patch))
    return model


def save_ccmp(path: Path, model: CCMP, half: bool = False, **facts: Any) -> None:
    state = model.state_dict()
    if half:
        state |= {key: value.half() for key, value in model.named_parameters()}
    if model.cfg.condition_block:  # the frozen ViT stays on the hub; its class token identifies it
        state = rename(state, [(r"^extractor\.(?!embed\.cls)", None)])
    shapes = {"backbone": asdict(model.backbone.cfg), "extractor": asdict(model.extractor.cfg)}
    write_tensors(path, state, {"method": "ccmp", "model": asdict(model.cfg), **shapes, **facts})


def load_ccmp(path: Path, frozen_vit: str | None = None) -> CCMP:
    """path: a checkpoint, or a training folder. frozen_vit: where the backbone is, if it moved."""
    path = checkpoint_file(path)
    if path.suffix in (".pth", ".pt") and path.exists():
        return from_release(read_pth(path).get("encoder", {}), path)
    state, facts = read_tensors(path, "ccmp")
    cfg = ModelConfig(**facts["model"])
    if cfg.condition_block:
        cfg = replace(cfg, backbone=frozen_vit or cfg.backbone)
        frozen = load_vit(cfg.backbone).state_dict()
        ours, theirs = state["extractor.embed.cls"].float(), frozen["embed.cls"]
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-2, 1e-4):
            raise Refusal(
                f"{path} was trained on {facts['model']['backbone']}, not on {cfg.backbone}"
            )
        state |= {f"extractor.{key}": value for key, value in frozen.items()}
    with torch.device("meta"):
        shape = facts["extractor"]
        extractor = (
            ConvNeXt(ConvNeXtConfig(**shape)) if "widths" in shape else ViT(ViTConfig(**shape))
        )
        model = CCMP(cfg, ViT(ViTConfig(**facts["backbone"])), extractor)
    return fill(model, state, path)


def from_release(state: State, name: object) -> CCMP:
    """The state dict in the authors' best_test_miou.pth, with the numerics it was trained under."""

    def part(prefix: str) -> State:
        return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

    try:
        # Stock DINOv3 has eps 1e-5 and RoPE in float32.
        backbone = vit_from_meta(part("backbone."), name, eps=1e-6, rope_bf16=True)
        extractor = convnext_from(part("encoder."), name)
        heads = rename(state, RELEASE_HEAD_KEYS)
        heads["projector.weight"] = heads["projector.weight"].flatten(1)  # a 1x1 convolution there
    except KeyError:
        raise Refusal(
            f"{name} is of another architecture, not the authors' CCMP checkpoint"
        ) from None
    with torch.device("meta"):
        model = CCMP(ModelConfig(point_pool=True), backbone, extractor)
    loaded = rename(model.state_dict(), [(r"^(?!backbone\.|extractor\.)", None)])
    return fill(model, loaded | heads, name)
