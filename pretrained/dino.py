"""Load DINOv2, DINOv3 ViT and DINOv3 ConvNeXt, from transformers' folders or Meta's files."""

from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from pretrained.convnext import ConvNeXt, ConvNeXtConfig
from pretrained.vit import ViT, ViTConfig, rope_periods
from pretrained.weights import (
    State,
    load_strict,
    locate,
    read_folder,
    read_pth,
    read_safetensors,
    rename,
)

DINOV3_VIT = "facebook/dinov3-vitl16-pretrain-lvd1689m"
DINOV3_CONVNEXT = "facebook/dinov3-convnext-large-pretrain-lvd1689m"

HUB_VIT_KEYS = [
    (r"^embeddings\.mask_token", None),
    (r"^embeddings\.cls_token", "embed.cls"),
    (r"^embeddings\.register_tokens", "embed.registers"),
    (r"^embeddings\.position_embeddings", "embed.table"),
    (r"^embeddings\.patch_embeddings(\.projection)?", "embed.patches"),
    (r"^(encoder\.|model\.)?layer\.", "blocks."),
    (r"attention\.attention\.([qkv])\w+", r"\1"),  # DINOv2
    (r"attention\.([qkv])_proj", r"\1"),  # DINOv3
    (r"attention\.(output\.dense|o_proj)", "proj"),
    (r"layer_scale(\d)\.lambda1", r"scale\1"),
    (r"mlp\.(fc1|up_proj|weights_in)", "fc1"),
    (r"mlp\.(fc2|down_proj|weights_out)", "fc2"),
    (r"mlp\.gate_proj", "gate"),
    (r"^layernorm", "norm"),
]
META_VIT_KEYS = [
    (r"^(mask_token|local_cls_norm)", None),
    (r"^cls_token", "embed.cls"),
    (r"^storage_tokens", "embed.registers"),
    (r"^patch_embed\.proj", "embed.patches"),
    (r"^rope_embed\.", ""),
    (r"attn\.qkv\.bias_mask", "bias_mask"),
    (r"ls(\d)\.gamma", r"scale\1"),
    (r"mlp\.w1", "gate"),
    (r"mlp\.w2", "fc1"),
    (r"mlp\.w3", "fc2"),
    (r"(attn|mlp)\.", ""),
]
CONVNEXT_KEYS = [  # we keep Meta's names
    (r"^(model\.)?stages\.(\d)\.downsample_layers", r"downsample_layers.\2"),
    (r"^(model\.)?stages\.(\d)\.layers", r"stages.\2"),
    (r"depthwise_conv", "dwconv"),
    (r"pointwise_conv", "pwconv"),
    (r"layer_norm", "norm"),
    (r"^(stages\.3|downsample_layers\.3|norms?)\.", None),  # CCMP stops after the third stage
]


def normalise(image: Tensor) -> Tensor:
    """(..., 3, H, W) in [0, 1] -> what DINO and SAM 2 expect (ImageNet's mean and deviation)."""
    mean = (0.485, 0.456, 0.406)
    std = (0.229, 0.224, 0.225)
    channels = [(image[..., c, :, :] - mean[c]) / std[c] for c in range(3)]
    return torch.stack(channels, dim=-3)


def load_dino(name: str) -> ViT | ConvNeXt:
    """name: a hub name, a folder that transformers saved, or one of Meta's DINOv3 files."""
    path = locate(name)
    if path.name == "model.safetensors":
        path = path.parent
    try:
        if path.is_dir():
            config, state = read_folder(path)
            if config["model_type"] in ("dinov2", "dinov2_with_registers", "dinov3_vit"):
                return vit_from_hub(config, state, name)
        else:
            state = read_safetensors(path)[0] if path.suffix == ".safetensors" else read_pth(path)
            if "cls_token" in state:
                return vit_from_meta(state, name)
        return convnext_from(state, name)
    except KeyError:
        raise UserError(
            f"{name} is of another architecture; give DINOv2 or DINOv3 weights"
        ) from None


def load_vit(name: str) -> ViT:
    vit = load_dino(name)
    if not isinstance(vit, ViT):
        raise UserError(f"{name} is of another architecture: give a DINO ViT")
    return vit


def vit_from_hub(config: dict[str, Any], state: State, name: str) -> ViT:
    state = rename(state, HUB_VIT_KEYS)
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    for i in range(config["num_hidden_layers"]):  # q, k and v become one matrix
        parts = [f"blocks.{i}.{part}" for part in "qkv"]
        has_bias = torch.tensor([f"{part}.bias" in state for part in parts])
        biases = [state.pop(f"{part}.bias", torch.zeros(width)) for part in parts]
        weights = [state.pop(f"{part}.weight") for part in parts]
        state[f"blocks.{i}.qkv.weight"] = torch.cat(weights)
        state[f"blocks.{i}.qkv.bias"] = torch.cat(biases)
        state[f"blocks.{i}.bias_mask"] = has_bias.repeat_interleave(width)
    if "embed.table" not in state:
        state["periods"] = rope_periods(width // heads, config.get("rope_theta", 100.0))
    return vit_from(state, name, heads=heads, eps=config["layer_norm_eps"])


def vit_from_meta(state: State, name: object, **numerics: Any) -> ViT:
    state = rename(state, META_VIT_KEYS)
    head_width = 4 * len(state["periods"])
    heads = state["embed.cls"].shape[-1] // head_width
    return vit_from(state, name, heads=heads, **numerics)


def vit_from(state: State, name: object, **given: Any) -> ViT:
    """Build the ViT whose tensors these are. `given` holds what their shapes cannot tell."""
    for gate in [key for key in state if ".gate." in key]:  # gate and up become one matrix
        up = gate.replace(".gate.", ".fc1.")
        state[up] = torch.cat([state.pop(gate), state[up]])
    if "embed.registers" in state and state["embed.registers"].numel() == 0:
        del state["embed.registers"]
    width, mlp = state["blocks.0.fc2.weight"].shape
    table_side = 0
    if "embed.table" in state:  # (1, 1 + side * side, D)
        table_side = int((state["embed.table"].shape[1] - 1) ** 0.5)
    cfg = ViTConfig(
        width=width,
        depth=sum(key.endswith("scale1") for key in state),
        mlp=mlp,
        gated=len(state["blocks.0.fc1.weight"]) == 2 * mlp,
        patch=state["embed.patches.weight"].shape[-1],
        registers=state["embed.registers"].shape[1] if "embed.registers" in state else 0,
        table=table_side,
        **given,
    )
    with torch.device("meta"):
        vit = ViT(cfg)
    return load_strict(vit, state, name)


def convnext_from(state: State, name: object) -> ConvNeXt:
    state = rename(state, CONVNEXT_KEYS)
    scales = [key for key in state if key.endswith("gamma")]  # one a block
    widths = []
    depths = []
    for stage in range(3):
        widths.append(len(state[f"stages.{stage}.0.gamma"]))
        depths.append(sum(key.startswith(f"stages.{stage}.") for key in scales))
    cfg = ConvNeXtConfig(tuple(widths), tuple(depths))
    with torch.device("meta"):
        convnext = ConvNeXt(cfg)
    return load_strict(convnext, state, name)
