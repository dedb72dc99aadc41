"""Each script's own flags, and which of config.py's settings it takes.

They are kept apart from the scripts, so that --help and a mistyped flag need not wait for torch.
"""

import atexit
import gc
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from config import (
    WAN,
    ClipConfig,
    CurateConfig,
    DataConfig,
    DeviceConfig,
    FlowLossConfig,
    LossConfig,
    MatchConfig,
    Method,
    ModelConfig,
    OutputConfig,
    PairConfig,
    SamplerConfig,
    SpeedConfig,
    TrainConfig,
    TTTConfig,
    VerifyConfig,
    XTrackConfig,
)
from errors import run_script
from flags import flag, parse


def check(description: str | None, configs: tuple[type, ...]) -> None:
    """What a script does before torch loads. Exits if asked for help, or if a flag is wrong."""
    run_script(lambda: parse(description, *configs))
    # torch and transformers make many objects that never die. Searching them all for garbage,
    # again and again while they load and once more at exit, is a fifth of a short run.
    gc.set_threshold(700, 10, 500)
    atexit.register(gc.freeze)


@dataclass(frozen=True)
class PredictFlags:
    """What to find, and where"""

    source: Path | None = flag(
        None, "the photo, video or frame folder in which you mark the object"
    )
    target: Path | None = flag(None, "the one to search")
    mask: Path | None = flag(None, "the object's mask in the source")
    object: int | None = flag(None, "which id of the mask, if it holds several", least=1)
    box: str | None = flag(None, "X0,Y0,X1,Y1 round the object, in pixels from the top left")
    point: str | None = flag(None, "X,Y on the object")
    method: Method | None = flag(None, "default: ccmp for two photos, else joint")
    frame: int = flag(0, "the source's frame that the query marks, counted from 0")
    offset: float = flag(
        0.0, "seconds by which the target started after the source", least=-math.inf
    )
    fps: float | None = flag(
        None, "a frame folder's rate (default: the other video's, or 30)", least=0.01
    )


@dataclass(frozen=True)
class TrainFlags:
    """What to train"""

    method: Literal["ccmp", "xtrack"] = flag("ccmp", "which paper")
    stage: Literal[1, 2, 3] = flag(1, "see above")
    preset: Literal["small", "tune", "paper"] | None = flag(
        None, "default: paper for a benchmark, tune for stage 2 alone on your scenes, else small"
    )
    checkpoint: Path | None = flag(
        None, "weights to start from (default: the stage before, in runs/)"
    )
    probe: bool = flag(True, "--no-probe starts stage 2 without stage 1 (CCMP's Table 7)")
    val_data: tuple[Path, ...] = flag((), "scenes to validate on (default: a tenth of --data)")


@dataclass(frozen=True)
class XTrackFlags:
    """XTrack's start"""

    row: Literal["I", "II", "III", "IV", "V"] = flag("IV", "of the paper's Table 2")
    prompt: Path | None = flag(None, "what prepare_wan.py stored (default: the one in runs/)")


@dataclass(frozen=True)
class EvaluateFlags:
    """What to score"""

    method: tuple[Method, ...] = flag(
        (), "repeat it to compare (default: joint for folders of videos)"
    )
    split: Literal["train", "val", "test"] | None = flag(None, "of a benchmark (default: test)")
    save_masks: bool = flag(False, "write every predicted mask as a PNG")
    elsewhere: bool = flag(False, "for VA, also ask other scenes, which must lack the object")
    objects: int | None = flag(None, "video methods: only each scene's first few objects", least=1)
    sequence: int = flag(13, "video methods: labelled frames in one sequence of R@p", least=1)
    score: Path | None = flag(None, "a submission file to score, in place of running a model")
    truth: Path | None = flag(None, "the challenge's ground truth for --score (default: --data)")


@dataclass(frozen=True)
class CurateFlags:
    """What to curate"""

    data: Path | None = flag(None, "videos in the folder layout, or Ego-Exo4D as downloaded")
    splits: Path | None = flag(None, "the Ego-Exo4D benchmark's split.json")
    split: tuple[Literal["train", "val", "test"], ...] = flag(
        (), "of Ego-Exo4D; repeatable (default: train and val)"
    )
    preset: Literal["small", "paper"] | None = flag(
        None, "default: paper for Ego-Exo4D, else small"
    )
    save_masks: bool = flag(False, "also write each mask that is kept as a PNG")
    drop: tuple[str, ...] = flag((), "SCENE[/OBJECT] to reject in --out, leaving only its anchors")
    redo: tuple[str, ...] = flag((), "SCENE[/OBJECT] to make again in --out, with any new settings")


@dataclass(frozen=True)
class CalibrateFlags:
    """What to measure"""

    data: Path | None = flag(None, "videos in the folder layout, with a mask on every frame")
    every: int = flag(30, "frames from one anchor to the next", least=2)
    objects: int | None = flag(None, "only each scene's first few objects", least=1)
    preset: Literal["small", "paper"] = flag("small", "which networks and thresholds")


@dataclass(frozen=True)
class ExplainFlags:
    """What to draw"""

    method: Literal["xtrack", "ccmp"] = flag("xtrack", "which paper")
    checkpoint: tuple[Path, ...] = flag((), "repeatable for xtrack (default: the shipped one)")
    example: int = flag(0, "another number gives another clip, or other objects")
    steps: int = flag(4, "Euler steps to show", least=1, most=10)


@dataclass(frozen=True)
class PrepareWanFlags:
    """What to prepare"""

    base: str = flag(WAN, "Wan2.1, by hub name or path")
    embed: bool = flag(True, "store the empty prompt's embedding")


@dataclass(frozen=True)
class AblateFlags:
    """What to compare"""

    table: Literal["ccmp", "ttt", "xtrack"] = flag("ccmp", "see above")
    seeds: int = flag(3, "runs of each row", least=1)
    steps: int | None = flag(None, "updates in each stage (default: the table's)", least=1)
    jobs: int = flag(1, "seeds to run at once, sharing the cores", least=1)


@dataclass(frozen=True)
class BenchFlags:
    """What to time"""

    only: tuple[
        Literal["ttt", "infer", "train", "xtrack", "xtrack-train", "curate", "loader"], ...
    ] = flag((), "a row; repeatable (default: all)")
    size: int | None = flag(
        None, "a multiple of 16 (default: 512, or XTrack's 448)", least=32, most=2048
    )
    batch: int = flag(32, "pairs in the timed update; the paper's 256 over 8 GPUs", least=1)
    micro_batch: int | None = flag(
        None, "pairs that our side holds at once (default: as train.py)", least=1
    )
    recompute: bool = flag(False, "activation checkpointing on our side of `train`")
    compile: bool = flag(False, "torch.compile the blocks on our side")
    repeats: int = flag(3, "timed runs after one to warm up; the fastest counts", least=1)


PREDICT = (PredictFlags, MatchConfig, TTTConfig, SamplerConfig, OutputConfig, DeviceConfig)
OWN_FLAGS = {
    "ccmp": (ModelConfig, LossConfig, PairConfig),
    "xtrack": (XTrackFlags, XTrackConfig, FlowLossConfig, ClipConfig),
}
TRAIN = (
    TrainFlags,
    DataConfig,
    OutputConfig,
    TrainConfig,
    SpeedConfig,
    *OWN_FLAGS["ccmp"],
    *OWN_FLAGS["xtrack"],
    DeviceConfig,
)
EVALUATE = (
    EvaluateFlags,
    DataConfig,
    MatchConfig,
    TTTConfig,
    SamplerConfig,
    OutputConfig,
    DeviceConfig,
)
CURATE = (CurateFlags, CurateConfig, VerifyConfig, OutputConfig, DeviceConfig)
CALIBRATE = (CalibrateFlags, CurateConfig, VerifyConfig, OutputConfig, DeviceConfig)
EXPLAIN = (ExplainFlags, DataConfig, OutputConfig, DeviceConfig)
PREPARE_WAN = (PrepareWanFlags, OutputConfig, DeviceConfig)
ABLATE = (AblateFlags, OutputConfig)
BENCH = (BenchFlags, OutputConfig, DeviceConfig)
