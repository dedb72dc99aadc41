"""Where a model comes from: pretrained weights, one of our checkpoints, or CCMP's authors' file.

A checkpoint is one safetensors file. Its metadata holds its kind, a format version and the model's
settings, so that loading needs no flags. A setting that a file lacks takes its default, so a new
one must default to the old behaviour. The metadata may also say which scenes the model has seen.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from common.errors import UserError
from common.files import atomic, utf8_alias
from common.flags import Config, override
from common.masks import round_up
from dit import PATCH, DiT, DiTConfig, LoRA, add_lora, fresh_dit
from flow import XTrack
from formats.record import Scene
from model import CCMP
from pretrained.convnext import ConvNeXt, ConvNeXtConfig
from pretrained.dino import DINOV3_CONVNEXT, convnext_from, load_dino, load_vit, vit_from_meta
from pretrained.vae import WanVAE
from pretrained.vit import ViT, ViTConfig
from pretrained.wan import dit_state, load_vae, read_part
from pretrained.weights import State, load_strict, read_pth, read_safetensors, rename
from small.ccmp import SmallConfig, build_ccmp
from small.codec import PixelCodec
from small.xtrack import SMALL_DIT, SmallXTrackConfig, build_xtrack, from_nothing

FORMAT = 1
SHIPPED = Path(__file__).resolve().parents[1] / "checkpoints"
SHIPPED_CCMP = SHIPPED / "ccmp-small.safetensors"
SHIPPED_XTRACK = SHIPPED / "xtrack-small.safetensors"

# The settings that a trained model cannot change.
CCMP_STRUCTURE = ("head", "condition_block", "encoder_blocks", "cue", "cells")
XTRACK_STRUCTURE = ("rank", "noise", "cut_out", "crop", "crop_tokens", "cue")

RELEASE_HEAD_KEYS = [
    (r"^(encoder|backbone)\.", None),  # pretrained/dino.py has their tables
    (r"^final\.", "mask_head."),
    (r"^cls_branch\.classifier\.", "visibility_head."),
]


def checkpoint_file(path: Path) -> Path:
    """A training folder stands for its model."""
    return path / "model.safetensors" if path.is_dir() else path


def write_tensors(path: Path, state: State, metadata: dict[str, Any]) -> None:
    tensors = {key: value.detach().cpu().contiguous() for key, value in state.items()}
    header = {"crossview": json.dumps({"format": FORMAT, **metadata})}
    with atomic(path) as unfinished:
        try:
            save_file(tensors, unfinished, header)
        except SafetensorError as error:  # which is how it reports a full disk
            raise OSError(str(error)) from None


def parse_header(header: dict[str, str], path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(header.get("crossview", "{}")))
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"{path} has damaged settings; get it again") from None


def read_metadata(path: Path) -> dict[str, Any]:
    """Without the tensors. Empty for a file that is not ours, such as the authors'."""
    try:
        with utf8_alias(checkpoint_file(path)) as alias, safe_open(alias, "pt") as file:
            return parse_header(file.metadata() or {}, path)
    except SafetensorError:
        return {}


def read_tensors(path: Path, method: str) -> tuple[State, dict[str, Any]]:
    """method: the kind of file that is expected."""
    with utf8_alias(path) as alias:
        state, header = read_safetensors(alias)
    metadata = parse_header(header, path)
    version = metadata.get("format", 0)
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, newer than this crossview; upgrade")
    if metadata.get("method") != method:
        raise UserError(f"{path} is of another architecture, not a crossview {method} checkpoint")
    return state, metadata


def save_model(path: Path, model: CCMP | XTrack, half: bool = False, **metadata: Any) -> None:
    if isinstance(model, CCMP):
        save_ccmp(path, model, half, **metadata)
    else:
        save_xtrack(path, model, half, **metadata)


def patch_side(path: Path) -> int:
    """In pixels. A checkpoint's sizes were rounded up to multiples of it."""
    metadata = read_metadata(path)
    if metadata.get("method") == "xtrack":
        codec = PixelCodec if metadata["model"]["base"] == "none" else WanVAE
        return codec.stride[1] * PATCH
    return metadata.get("backbone", {}).get("patch", 1)


def stored(config: type[Config], settings: dict[str, Any], path: Path) -> Config:
    unknown = settings.keys() - vars(config()).keys()
    if unknown:
        raise UserError(f"{path} is a fork's, with {min(unknown)}; load it with that fork's code")
    return config(**settings)


def lacking(model: nn.Module, state: State) -> list[str]:
    """The model's tensors that `state` does not have, or has in another shape."""
    wanted = model.state_dict()
    return [key for key in wanted if key not in state or state[key].shape != wanted[key].shape]


def with_fresh(model: nn.Module, state: State, fresh: list[str]) -> State:
    """`state`, with the model's own values for what it lacks. Their names go into `fresh`."""
    fresh += lacking(model, state)
    return state | {key: value for key, value in model.state_dict().items() if key in fresh}


def changed(held: Config, changes: dict[str, Any], fixed: Iterable[str], path: object) -> Config:
    """A checkpoint's settings with some changed, unless those are among the fixed ones."""
    for name in fixed:
        trained = getattr(held, name)
        if changes.get(name, trained) != trained:
            raise UserError(f"{path} was trained with {name} {trained}; leave that flag out")
    return override(held, changes)


def same_weights(ours: Tensor, theirs: Tensor) -> bool:
    """The tolerance lets a copy in half precision through."""
    return ours.shape == theirs.shape and torch.allclose(ours.float(), theirs, 1e-2, 1e-4)


# The scenes that a checkpoint has seen, in its own stage or in one before.


class Seen(NamedTuple):
    """Names of scenes."""

    trained: list[str]  # the weights were fitted to these
    chose: list[str]  # the checkpoint was chosen for its score on these


def scene_key(scene: Scene) -> str:
    """It survives a move. Users' scene names recur between folders, so their pictures stand in."""
    if scene.is_benchmark:
        return hashlib.sha256(os.fsencode(scene.recording)).hexdigest()[:12]
    pictures = sorted(view(0).tobytes() for view in scene.views.values())
    return hashlib.sha256(b"".join(pictures)).hexdigest()[:12]


def recorded_keys(path: Path | None) -> dict[str, list[str]]:
    """By the fields of Seen. Empty for a file that does not say."""
    return read_metadata(path).get("seen", {}) if path else {}


def keys_to_record(
    origin: Path | None, trained: Iterable[Scene], chose: Iterable[Scene]
) -> dict[str, list[str]]:
    """The metadata's "seen": these scenes, and those of the checkpoint that the run began with."""
    earlier = recorded_keys(origin)
    return {
        role: sorted({*earlier.get(role, []), *map(scene_key, scenes)})
        for role, scenes in [("trained", trained), ("chose", chose)]
    }


def seen_by(path: Path, scenes: Iterable[Scene]) -> Seen:
    """Which of these scenes trained or chose a checkpoint. None did, if it has no record."""
    recorded = recorded_keys(path)
    if not recorded:
        return Seen([], [])
    keys = {scene.name: scene_key(scene) for scene in scenes}

    def names(role: str) -> list[str]:
        known = set(recorded[role])
        return [name for name, key in keys.items() if key in known]

    return Seen(names("trained"), names("chose"))


# CCMP.


def in_whole_patches(cfg: SmallConfig, vit: ViTConfig) -> SmallConfig:
    return replace(cfg, size=round_up(cfg.size, vit.patch))


def new_ccmp(cfg: SmallConfig) -> CCMP:
    """Pretrained backbones, and fresh heads."""
    if cfg.cue and not cfg.condition_block:
        raise UserError(
            "the cue reads the frozen blocks; add --no-cue, or a --condition-block above 0"
        )
    if cfg.encoder_blocks and not cfg.condition_block:
        raise UserError("--encoder-blocks needs a --condition-block above 0")
    if cfg.extractor and cfg.condition_block:
        raise UserError("a separate --extractor needs --condition-block 0 --no-cue")
    backbone = load_vit(cfg.backbone)
    depth = backbone.cfg.depth
    if cfg.condition_block >= depth:
        raise UserError(f"--condition-block must be below the backbone's {depth} blocks")

    extractor = None
    is_dinov3 = not backbone.cfg.table
    if cfg.extractor:
        extractor = load_dino(cfg.extractor)
    elif is_dinov3 and not cfg.condition_block:
        extractor = load_dino(DINOV3_CONVNEXT)
    return build_ccmp(in_whole_patches(cfg, backbone.cfg), backbone, extractor)


def save_ccmp(path: Path, model: CCMP, half: bool = False, **metadata: Any) -> None:
    state = model.state_dict()
    if half:
        state |= {key: value.half() for key, value in model.named_parameters()}
    if not model.tunes_extractor:  # the frozen ViT stays on the hub; its class token identifies it
        state = rename(state, [(r"^extractor\.(?!embed\.cls)", None)])
    settings = {
        "model": asdict(model.cfg),
        "backbone": asdict(model.backbone.cfg),
        "extractor": asdict(model.extractor.cfg),
    }
    write_tensors(path, state, {"method": "ccmp", **settings, **metadata})


def load_ccmp(path: Path, frozen_vit: str | None = None, fresh: Any = None, **changes: Any) -> CCMP:
    """path: a checkpoint, or a training folder. frozen_vit: where the backbone is, if it moved.

    fresh: a list, if tensors that are new or reshaped may start afresh. It receives their names.
    changes: to the stored settings, such as another size.
    """
    path = checkpoint_file(path)
    if path.suffix in (".pth", ".pt") and path.exists():
        return from_release(read_pth(path).get("encoder", {}), path, fresh, **changes)
    state, metadata = read_tensors(path, "ccmp")
    held = stored(SmallConfig, metadata["model"], path)
    vit = ViTConfig(**metadata["backbone"])
    cfg = changed_ccmp(held, changes, vit, path)

    if cfg.condition_block:
        cfg = replace(cfg, backbone=frozen_vit or cfg.backbone)
        frozen = load_vit(cfg.backbone).state_dict()
        if not same_weights(state["extractor.embed.cls"], frozen["embed.cls"]):
            raise UserError(f"{path} was trained on {held.backbone}, not on {cfg.backbone}")
        state |= {f"extractor.{key}": value for key, value in frozen.items()}

    def build() -> CCMP:
        extractor: ViT | ConvNeXt
        if "widths" in metadata["extractor"]:
            extractor = ConvNeXt(ConvNeXtConfig(**metadata["extractor"]))
        else:
            extractor = ViT(ViTConfig(**metadata["extractor"]))
        return build_ccmp(cfg, ViT(vit), extractor)

    with torch.device("meta"):
        model = build()
    if fresh is not None and lacking(model, state):
        model = build()  # with real starting values
        state = with_fresh(model, state, fresh)
    return load_strict(model, state, path)


def changed_ccmp(
    held: SmallConfig, changes: dict[str, Any], vit: ViTConfig, path: object
) -> SmallConfig:
    fixed = list(CCMP_STRUCTURE)
    if not held.condition_block:  # the file holds its own backbones
        fixed += ["backbone", "extractor"]
    return in_whole_patches(changed(held, changes, fixed, path), vit)


def from_release(
    state: State, name: object, fresh: list[str] | None = None, **changes: Any
) -> CCMP:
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
        raise UserError(
            f"{name} is of another architecture, not the authors' CCMP checkpoint"
        ) from None
    cfg = changed_ccmp(SmallConfig(point_pool=True), changes, backbone.cfg, name)
    with torch.device("meta"):
        model = CCMP(cfg, backbone, extractor)
    backbones = rename(model.state_dict(), [(r"^(?!backbone\.|extractor\.)", None)])
    state = backbones | heads
    if fresh is not None and lacking(model, state):
        model = CCMP(cfg, backbone, extractor)  # with real starting values
        state = with_fresh(model, state, fresh)
    return load_strict(model, state, name)


# XTrack. A checkpoint holds only what was trained, the prompt's embedding, and enough of the base
# model to know it again.


def in_whole_tokens(cfg: SmallXTrackConfig, codec: type[WanVAE | PixelCodec]) -> SmallXTrackConfig:
    if cfg.frames % 4 != 1:
        raise UserError(f"--frames must be 1 + 4k, such as {cfg.frames // 4 * 4 + 1}")
    token = codec.stride[1] * PATCH
    return replace(cfg, size=round_up(cfg.size, token), crop=round_up(cfg.crop, token))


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
        raise UserError(f"{name} is of another architecture; give Wan2.1's weights") from None
    with torch.device("meta"):
        dit = DiT(cfg, len(prompt))
    return load_strict(dit, dit_state(state) | {"prompt": prompt}, name)


def new_xtrack(
    cfg: SmallXTrackConfig, prompt: Tensor | None = None, small: DiTConfig = SMALL_DIT
) -> XTrack:
    """Wan2.1 with fresh LoRA, given its prompt's embedding; or a DiT of shape `small`."""
    if cfg.base == "none":
        if cfg.rank:
            raise UserError("LoRA needs a base model; with --base none, give --rank 0")
        return from_nothing(in_whole_tokens(cfg, PixelCodec), small)
    assert prompt is not None
    cfg = in_whole_tokens(cfg, WanVAE)
    dit = wan_dit(*read_part(cfg.base, "transformer"), prompt, cfg.base)
    if cfg.rank:
        add_lora(dit, cfg.rank)
    else:  # Table 2, row V
        dit = fresh_dit(dit.cfg)
        dit.prompt = prompt
    return build_xtrack(cfg, dit, load_vae(cfg.base))


def signature(dit: DiT) -> Tensor:
    """A few weights of every layer that LoRA adapts."""
    layers = [layer.base for layer in dit.modules() if isinstance(layer, LoRA)]
    return torch.cat([torch.zeros(0), *(layer.weight[0, :16].cpu() for layer in layers)])


def own_tensors(model: XTrack) -> State:
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    return {k: v for k, v in model.state_dict().items() if k in trained or k == "dit.prompt"}


def save_xtrack(path: Path, model: XTrack, half: bool = False, **metadata: Any) -> None:
    state = own_tensors(model)
    if half:
        state = {key: value.half() for key, value in state.items()}
    state["signature"] = signature(model.dit)
    settings = {"model": asdict(model.cfg), "dit": asdict(model.dit.cfg)}
    write_tensors(path, state, {"method": "xtrack", **settings, **metadata})


def load_xtrack(path: Path, base: str | None = None, fresh: Any = None, **changes: Any) -> XTrack:
    """path: a checkpoint, or a training folder. base: where Wan2.1 is, if it has moved.

    fresh, changes: as for load_ccmp.
    """
    path = checkpoint_file(path)
    state, metadata = read_tensors(path, "xtrack")
    held = stored(SmallXTrackConfig, metadata["model"], path)
    if base and (base == "none") != (held.base == "none"):
        raise UserError(f"{path} was trained with --base {held.base}; leave that flag out")
    cfg = changed(held, changes | {"base": base or held.base}, XTRACK_STRUCTURE, path)
    model = new_xtrack(cfg, state.get("dit.prompt"), DiTConfig(**metadata["dit"]))
    if not same_weights(state.pop("signature"), signature(model.dit)):
        raise UserError(f"{path} was trained on {held.base}, and {cfg.base} differs")
    own = own_tensors(model)
    frozen = {key: value for key, value in model.state_dict().items() if key not in own}
    state = frozen | state
    if fresh is not None:
        state = with_fresh(model, state, fresh)
    return load_strict(model, state, path)
