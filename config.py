"""Every setting, declared once. A run takes these defaults, then its preset, then typed flags.

The defaults are the paper's. flags.py turns each field into a flag.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from flags import Typed, flag

Method = Literal["ccmp", "joint", "match-then-track", "track-then-match", "xtrack"]

SHIPPED = Path(__file__).resolve().parent / "checkpoints"
SHIPPED_CCMP = SHIPPED / "ccmp-small.safetensors"
SHIPPED_XTRACK = SHIPPED / "xtrack-small.safetensors"
DINOV3_VIT = "facebook/dinov3-vitl16-pretrain-lvd1689m"
DINOV3_CONVNEXT = "facebook/dinov3-convnext-large-pretrain-lvd1689m"
WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


@dataclass(frozen=True)
class OutputConfig:
    """Output"""

    out: Path | None = flag(None, "folder for the results (default: a new one under runs/)")
    overwrite: bool = flag(False, "replace the run that --out holds")


@dataclass(frozen=True)
class DeviceConfig:
    """Device"""

    device: Literal["auto", "cpu", "cuda", "mps"] = flag("auto", "where to compute")
    precision: Literal["auto", "fp32", "bf16"] = flag(
        "auto", "auto is bf16 where the device has it"
    )


@dataclass(frozen=True)
class DataConfig:
    """Data"""

    data: tuple[Path, ...] = flag(
        (), "scenes, Ego-Exo4D or HANDAL-X; repeatable (default: rendered)"
    )
    splits: Path | None = flag(None, "the Ego-Exo4D benchmark's split.json")


@dataclass(frozen=True)
class ModelConfig:
    """CCMP's network (Sec. 3.1)"""

    backbone: str = flag(DINOV3_VIT, "the ViT, by hub name or path; DINOv2 gives Table 5's row")
    extractor: str | None = flag(
        None, "source features (default: ConvNeXt-L for DINOv3, else the ViT)"
    )
    size: int = flag(512, "side of the network's input, in pixels", least=32, most=2048)
    head: Literal["conv", "cosine"] = flag("conv", "the mask head; cosine is Appendix D's")
    condition_block: int = flag(0, "the block at which the query enters; those before are frozen")
    cue: bool = flag(False, "also give each target patch its dense match with the query")
    cells: int = flag(1, "mask logits along each side of a patch", least=1, most=16)
    letterbox: bool = flag(True, "pad pictures to a square at test time, as the release does")
    point_pool: bool = flag(False, "shrink the query as the release does, which loses small ones")


@dataclass(frozen=True)
class LossConfig:
    """CCMP's losses (Eq. 1 to 4)"""

    dice_weight: float = flag(5.0, "lambda_dice (Table 10)")
    aux_weight: float = flag(1.0, "lambda_aux; 0 removes the auxiliary loss (Table 3)")
    cycle_weight: float = flag(10.0, "lambda_cycle; 0 removes the cycle loss (Table 3)")
    cycle_dice: float = flag(0.0, "weight of a Dice term in the cycle loss (Table 6)")
    visibility_weight: float = flag(1.0, "weight of the visibility loss")
    dice_smoothing: float = flag(
        1.0, "epsilon of Eq. 3; the paper says 1e-6 and its release uses 1"
    )
    absent_masks: bool = flag(
        True, "apply the mask and cycle losses where the object is absent too"
    )


@dataclass(frozen=True)
class PairConfig:
    """Training pairs (Sec. 4.1)"""

    same_view: bool = flag(True, "include ego-ego and exo-exo pairs (Table 4)")
    relaxed: bool = flag(True, "include pairs of different instants (Table 4)")
    absent: float = flag(0.0, "share of pairs whose target lacks the object", most=1)
    strangers: float = flag(0.5, "share of the absent pairs that span two scenes", most=1)
    synthetic: float = flag(0.0, "share of two-view pairs replaced by synthesised ones", most=1)
    side: int | None = flag(None, "of the training pictures, if not --size", least=32, most=2048)
    augment: Literal["crop", "warp", "none"] = flag("crop", "crop is the release's")


@dataclass(frozen=True)
class XTrackConfig:
    """XTrack's network (Sec. 4); its --size is the diptych's height, 448 in the paper"""

    base: str = flag(WAN, "Wan2.1, by hub name or path; 'none' is a small DiT on pixels")
    rank: int = flag(64, "of LoRA, which the paper omits; 0 trains the whole DiT from nothing")
    size: int = flag(448, "the diptych's height, in pixels", least=32, most=2048)
    frames: int = flag(29, "frames in a clip: 1 + 4k", least=1)
    crop: int = flag(224, "side of the local crop, in pixels; 0 for none")
    crop_tokens: bool = flag(True, "show the DiT the crop; without, only the cue reads it")
    small_below: float = flag(0.01, "share of its view under which an object gets a crop", most=1)
    cut_out: bool = flag(False, "grey out the crop round the object")
    cue: bool = flag(False, "also tell each token how its colours match the crop's")
    condition_tokens: int = flag(0, "keep only so many, where the query is; 0 keeps all")
    noise: bool = flag(False, "flow from noise, with the video as a condition (Figure 8b)")


@dataclass(frozen=True)
class FlowLossConfig:
    """XTrack's losses (Eq. 4 to 11); its --cycle-weight is 1 in stage 1"""

    align_weight: float = flag(0.5, "lambda_align")
    gamma: float = flag(2.0, "the focal exponent of Eq. 7")
    negative_weight: float = flag(0.5, "lambda_neg")
    margin: float = flag(1.0, "m of Eq. 9, which the paper omits")
    cycle_weight: float = flag(1.0, "lambda_cycle")
    object_weight: float = flag(1.0, "how much more the flow loss counts on the object", least=1)
    muon: bool = flag(False, "update the blocks' matrices by Muon in place of AdamW")


@dataclass(frozen=True)
class ClipConfig:
    """XTrack's training clips; the paper gives none of these shares"""

    at_start: float = flag(0.5, "share at t = 0, the only time that hides the answer", most=1)
    second_pass: float = flag(1.0, "share of those that get a negative and the cycle", most=1)
    rough_prompts: float = flag(0.4, "share of queries that are coarse or a box", most=1)
    crop_dropout: float = flag(0.2, "share of local crops that are left out", most=1)
    query_dropout: float = flag(0.1, "share without any query, for guidance", most=1)
    jumps: float = flag(0.1, "share whose first frame is from another time", most=1)
    recolour: bool = flag(False, "shuffle the colour channels, in both views alike")


@dataclass(frozen=True)
class SamplerConfig:
    """XTrack's sampler"""

    steps: int = flag(1, "Euler steps", least=1)
    guidance: float = flag(1.0, "scale of classifier-free guidance; 1 for none")
    paper_sampler: bool = flag(False, "the paper's 50 steps at a guidance of 3.5")


@dataclass(frozen=True)
class TrainConfig:
    """Optimisation (Appendix B)"""

    steps: int = flag(4000, "optimiser updates", least=1)
    batch: int = flag(256, "examples an update, over all processes", least=1)
    lr: float = flag(1e-3, "peak learning rate")
    final_lr: float = flag(0.1, "the last learning rate, as a share of the peak", most=1)
    warmup: int = flag(200, "updates of linear warm-up; at most a tenth of --steps")
    weight_decay: float = flag(1e-3, "AdamW's, on all parameters")
    clip: float = flag(0.0, "largest gradient norm; 0 for no clipping")
    ema: float = flag(0.9998, "decay of the averaged weights that are saved; 0 for none", most=1)
    val_every: int = flag(200, "updates between validations", least=1)
    val_count: int = flag(1024, "examples in a validation", least=1)
    half: bool = flag(False, "store model.safetensors in float16")
    seed: int = flag(42, "for the fresh weights and the order of the data")


@dataclass(frozen=True)
class SpeedConfig:
    """Time and memory; a run may resume with other values"""

    micro_batch: int = flag(2, "examples a process holds at once; the rest accumulate", least=1)
    recompute: bool = flag(False, "activation checkpointing: less memory, more time")
    compile: bool = flag(False, "torch.compile the blocks: a slow start, then faster steps")
    workers: int | None = flag(None, "loader processes for each rank (default: its spare cores)")
    save_seconds: float = flag(600.0, "longest time between saves of the state to resume from")


@dataclass(frozen=True)
class TTTConfig:
    """Test-time training (Sec. 3.2.2); K and T follow the direction unless given"""

    ttt_layers: int = flag(4, "K, the last blocks that adapt", least=1)
    ttt_steps: int = flag(2, "T, the updates for each pair")
    ttt_lr: float = flag(5e-6, "learning rate")
    cycle_dice: float = flag(0.0, "weight of a Dice term in the cycle loss (Table 6)")


@dataclass(frozen=True)
class MatchConfig:
    """Finding the object"""

    checkpoint: Path | None = flag(
        None, "a model.safetensors or the authors' .pth (default: shipped)"
    )
    size: int | None = flag(None, "input size (default: the checkpoint's)", least=32, most=2048)
    ttt: bool = flag(False, "adapt to each pair before predicting")
    refine: bool = flag(True, "sharpen masks with SAM 2; off by default on the benchmarks")
    second_look: bool = flag(True, "a small model checks its answer, and looks closer")
    sam: str = flag("facebook/sam2.1-hiera-tiny", "SAM 2, by hub name or path")
    memories: int = flag(4, "frames that SAM 2 remembers; its own 7 are slower", least=2, most=7)
    visible_above: float = flag(
        0.5, "an object counts as not visible below this confidence", most=1
    )
    backbone: str | None = flag(None, "where a checkpoint's frozen ViT or Wan2.1 is, if it moved")


@dataclass(frozen=True)
class CurateConfig:
    """Curation's networks (XTrack Sec. 5)"""

    sam: str = flag("facebook/sam2.1-hiera-large", "SAM 2, by hub name or path")
    size: int = flag(1024, "SAM 2's input size; a multiple of 256", least=256, most=2048)
    memories: int = flag(7, "frames that SAM 2 remembers", least=2, most=7)
    vggt: str = flag("facebook/VGGT-1B", "non-commercial weights; 'none' uses --dino in its place")
    vggt_layer: int = flag(
        -1, "whose features to compare, which the paper omits", least=-24, most=23
    )
    dino: str = flag(DINOV3_VIT, "the ViT of the semantic check")
    longest: int = flag(300, "anchors more frames apart are left as they are", least=2, most=599)


@dataclass(frozen=True)
class VerifyConfig:
    """Curation's checks; the paper gives no thresholds, and calibrate.py measures them"""

    agree_above: float = flag(0.7, "IoU of the two passes from which a chunk is reliable", most=1)
    geometric: bool = flag(True, "check a doubtful ego mask against the exo view")
    geometric_above: float = flag(0.3, "the score that it needs there", most=1)
    semantic: bool = flag(True, "check a doubtful mask against its anchors")
    semantic_above: float = flag(0.75, "the cosine that it needs there", most=1)


CURATE_PRESETS: dict[str, Typed] = {
    "paper": {},
    "small": {
        "sam": "facebook/sam2.1-hiera-tiny",
        "size": 512,
        "memories": 3,
        "vggt": "none",
        "dino": "facebook/dinov2-small",
    },
}

# Sec. 3.3. Other directions take the defaults, which are Ego2Exo's. HANDAL-X's are the release's.
TTT_PRESETS: dict[str, Typed] = {
    "exo-ego": {"ttt_layers": 11, "ttt_steps": 6},
    "handal": {"ttt_layers": 6, "ttt_steps": 6},
}

SMALL: Typed = {
    "backbone": "facebook/dinov2-small",
    "size": 336,
    "condition_block": 10,
    "cue": True,
    "cells": 4,
    "letterbox": False,
    "absent_masks": False,
    "absent": 0.15,
    "synthetic": 0.1,
    "augment": "warp",
    "steps": 150,
    "batch": 8,
    "micro_batch": 4,
    "weight_decay": 0.05,
    "clip": 1.0,
    "ema": 0.995,
    "val_every": 25,
    "val_count": 64,
    "half": True,
    "save_seconds": 30.0,
}
# The shipped model on a few pairs from one rig, in minutes. Its other scenes may show the very same
# objects, so they give neither absences nor backdrops. The cycle would take a quarter of the time.
TUNE: Typed = {
    "steps": 160,
    "lr": 4e-5,
    "side": 336,
    "cycle_weight": 0.0,
    "strangers": 0.0,
    "synthetic": 0.0,
    "val_every": 80,
    "val_count": 48,
}
CCMP_PRESETS: dict[tuple[str, int], Typed] = {
    ("paper", 1): {},
    ("paper", 2): {"steps": 40_000, "lr": 1e-5},
    ("paper", 3): {"steps": 6000, "absent": 0.5},
    ("small", 1): SMALL,
    ("small", 2): SMALL | {"lr": 2e-5},
    ("tune", 2): SMALL | TUNE,
    ("small", 3): SMALL | {"lr": 3e-4, "absent": 0.3, "steps": 100},
}
# The updates of ten epochs. Appendix B gives a peak of 2e-4; the release's 2e-5 is more plausible.
HANDAL_FINE_TUNING: Typed = {
    "steps": 13_782,
    "batch": 32,
    "lr": 2e-5,
    "warmup": 1378,
    "weight_decay": 1e-4,
    "visibility_weight": 0.0,
    "dice_smoothing": 1e-6,
    "augment": "none",
}

AS_AT_INFERENCE = ClipConfig(1, 0, 0, 0, 0, 0)  # at t = 0, with the true mask and its crop
PAPER_SAMPLER: Typed = {"steps": 50, "guidance": 3.5}
# The paper gives neither the length of a stage nor any schedule.
PAPER_XTRACK: Typed = {
    "steps": 10_000,
    "batch": 16,
    "micro_batch": 1,
    "recompute": True,
    "lr": 1e-5,
    "final_lr": 1.0,
    "weight_decay": 0.01,
    "clip": 1.0,
    "ema": 0.0,
    "val_every": 500,
    "val_count": 128,
}
SMALL_XTRACK: Typed = {
    "base": "none",
    "rank": 0,
    "size": 120,
    "frames": 5,
    "crop": 48,
    "small_below": 1.0,
    "cut_out": True,
    "cue": True,
    "condition_tokens": 16,
    "align_weight": 0.001,
    "negative_weight": 0.01,
    "cycle_weight": 0.1,
    "object_weight": 4.0,
    "muon": True,
    "at_start": 0.9,
    "second_pass": 0.03,
    "rough_prompts": 0.1,
    "crop_dropout": 0.03,
    "query_dropout": 0.03,
    "recolour": True,
    "steps": 300,
    "batch": 16,
    "micro_batch": 16,
    "lr": 4e-3,
    "final_lr": 0.05,
    "warmup": 30,
    "weight_decay": 0.02,
    "clip": 1.0,
    "ema": 0.99,
    "val_every": 100,
    "val_count": 128,
    "half": True,
    "save_seconds": 30.0,
}
SMALL_CLIPS: Typed = {"steps": 60, "batch": 4, "micro_batch": 1, "lr": 3e-4}
XTRACK_PRESETS: dict[tuple[str, int], Typed] = {
    ("paper", 1): PAPER_XTRACK,
    ("paper", 2): PAPER_XTRACK | {"cycle_weight": 0.0},
    ("small", 1): SMALL_XTRACK,
    ("small", 2): SMALL_XTRACK
    | SMALL_CLIPS
    | {"cycle_weight": 0.0, "val_every": 20, "val_count": 32},
}
TABLE_2: dict[str, Typed] = {
    "I": {"align_weight": 0.0, "negative_weight": 0.0, "crop": 0},
    "II": {"negative_weight": 0.0, "crop": 0},
    "III": {"crop": 0},
    "IV": {},
    "V": {"rank": 0},
}
