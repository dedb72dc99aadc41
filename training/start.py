"""From train.py's flags to where a run starts: its preset, its weights and its data.

The weights are, in this order: those of --checkpoint; fresh ones, for a first stage; those of the
stage before, from runs/; or the shipped model's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from common.errors import UserError
from common.flags import Overrides, flag, override
from common.runs import RECORD, read_record
from flow import XTrack
from formats.record import Split
from formats.splits import DataConfig, describe, training_splits, underlying
from losses import FlowLossConfig
from model import CCMP
from render.dataset import rendered
from small.ccmp import SmallConfig
from small.xtrack import SmallXTrackConfig
from training.checkpoint import (
    CCMP_STRUCTURE,
    SHIPPED_CCMP,
    SHIPPED_XTRACK,
    XTRACK_STRUCTURE,
    checkpoint_file,
    keys_to_record,
    load_ccmp,
    load_xtrack,
    new_ccmp,
    new_xtrack,
    read_tensors,
)

GROUNDING = ("align_weight", "negative_weight")  # with the crop, what tells Table 2's rows apart
Settings = dict[str, Any]  # of a run, as its run.json has them


@dataclass(frozen=True)
class TrainFlags:
    """What to train"""

    method: Literal["ccmp", "xtrack"] = flag("ccmp", "which paper; --help follows it")
    stage: Literal[1, 2, 3, 4] = flag(1, "see above")
    preset: Literal["small", "tune", "paper"] | None = flag(
        None, "default: paper for a benchmark, tune for stage 2 alone on your scenes, else small"
    )
    checkpoint: Path | None = flag(None, "weights to start from (default: the stage before's)")
    probe: bool = flag(True, "--no-probe starts stage 2 without stage 1 (CCMP's Table 7)")
    val_data: tuple[Path, ...] = flag((), "scenes to validate on (default: a tenth of --data)")

    @property
    def continues(self) -> bool:
        """Whether this stage goes on from the one before."""
        return self.stage > 2 or (self.stage == 2 and self.probe)


@dataclass(frozen=True)
class XTrackFlags:
    """XTrack's start"""

    row: Literal["I", "II", "III", "IV", "V"] = flag("IV", "of the paper's Table 2")
    prompt: Path = flag(Path("runs/prepare-wan/prompt.safetensors"), "what prepare_wan stored")


class Origin(NamedTuple):
    """Where the starting weights come from."""

    path: Path | None  # None for fresh ones
    description: str


# Earlier runs.


def same_data(settings: Settings, data: Sequence[Path]) -> bool:
    """Whether a run's --data is this one, however either is spelled."""
    theirs = [Path(root).resolve() for root in settings.get("data", [])]
    return theirs == [root.resolve() for root in data]


def training_runs(
    method: str, stage: int, data: Sequence[Path], finished: bool = True
) -> list[tuple[Path, Settings]]:
    """Those in runs/, with their settings: first the runs on this data, and the newest first."""
    found = []
    for path in sorted(Path("runs").glob(f"*/{RECORD}"), key=lambda p: -p.stat().st_mtime):
        record = read_record(path.parent)
        settings = record.get("settings", {})
        same_stage = settings.get("method") == method and settings.get("stage") == stage
        if same_stage and record.get("finished", False) == finished:
            found.append((path.parent, settings))
    return sorted(found, key=lambda run: not same_data(run[1], data))


# The preset.


def choose_preset(flags: TrainFlags, data: DataConfig, typed: Overrides) -> str:
    on_benchmark = any(underlying(root) != "folders" for root in data.data)
    if flags.preset:
        return flags.preset
    if on_benchmark or (flags.method == "xtrack" and on_wan(flags, typed)):
        return "paper"
    return "tune" if tunes(flags, data, typed.get("out")) else "small"


def on_wan(flags: TrainFlags, typed: Overrides) -> bool:
    """Whether the flags ask for Wan2.1, which the small preset's settings would ruin."""
    if flags.checkpoint:
        _, metadata = read_tensors(checkpoint_file(flags.checkpoint), "xtrack")
        return metadata["model"]["base"] != "none"
    return typed.get("base", "none") != "none"


def tunes(flags: TrainFlags, data: DataConfig, out: Path | None) -> bool:
    """Whether this is CCMP's stage 2 on one's own data, with nothing else to go on from."""
    is_stage_2 = flags.method == "ccmp" and flags.stage == 2 and flags.continues
    if not is_stage_2 or flags.checkpoint or not data.data:
        return False
    runs = training_runs("ccmp", 1, data.data) + training_runs("ccmp", 2, data.data, finished=False)
    earlier = [settings for _, settings in runs]
    held = read_record(out) if out else {}
    if held and not held.get("finished"):
        earlier.append(held["settings"])
    return not any(s.get("preset") == "small" and same_data(s, data.data) for s in earlier)


# The weights. A checkpoint keeps its own settings, except for those that were typed.


def with_absolute_paths(typed: Overrides) -> Overrides:
    """A checkpoint must find its pretrained weights from any directory."""
    names = [name for name in ("backbone", "extractor", "base") if name in typed]
    local = [name for name in names if Path(typed[name]).exists()]
    return typed | {name: str(Path(typed[name]).resolve()) for name in local}


def typed_for(config: object, typed: Overrides) -> Overrides:
    return {name: value for name, value in typed.items() if name in vars(config)}


def no_stage_before(stage: int) -> UserError:
    way_round = ", or skip it with --no-probe" if stage == 2 else ""
    return UserError(
        f"stage {stage} starts from stage {stage - 1}: train that first with the same model "
        f"flags, or give --checkpoint{way_round}"
    )


def starting_ccmp(
    flags: TrainFlags, preset: str, recipe: Overrides, typed: Overrides
) -> tuple[CCMP, Origin]:
    typed = with_absolute_paths(typed)
    wanted = override(SmallConfig(), recipe, typed)
    origin = ccmp_origin(flags, preset, recipe, typed)
    if origin.path:
        return load_ccmp(origin.path, typed.get("backbone"), **typed_for(wanted, typed)), origin
    return new_ccmp(wanted), origin


def ccmp_origin(flags: TrainFlags, preset: str, recipe: Overrides, typed: Overrides) -> Origin:
    wanted = vars(override(SmallConfig(), recipe, typed))
    if flags.checkpoint:
        path = checkpoint_file(flags.checkpoint)
        return Origin(path, str(path))
    if preset == "tune":
        return Origin(SHIPPED_CCMP, "the shipped small model")
    if not flags.continues:
        return Origin(None, f"{wanted['backbone']} with fresh heads")

    before = flags.stage - 1
    names = [*CCMP_STRUCTURE, *(name for name in ("backbone", "extractor") if name in typed)]
    for folder, settings in training_runs("ccmp", before, typed.get("data", ())):
        settings = vars(SmallConfig()) | settings
        same_size = (settings["preset"] == "paper") == (preset == "paper")
        if same_size and all(settings[name] == wanted[name] for name in names):
            path = folder / "model.safetensors"
            return Origin(path, f"{path}, from stage {before}")
    shipped = vars(override(SmallConfig(), recipe))
    if preset == "small" and all(shipped[name] == wanted[name] for name in CCMP_STRUCTURE):
        why = f"as runs/ has no finished stage {before}"
        return Origin(SHIPPED_CCMP, f"the shipped small model, {why}")
    raise no_stage_before(flags.stage)


def starting_xtrack(
    flags: TrainFlags, recipe: Overrides, typed: Overrides
) -> tuple[XTrack, Origin]:
    typed = with_absolute_paths(typed)
    wanted = override(SmallXTrackConfig(), recipe, typed)
    origin = xtrack_origin(flags, recipe, typed)
    if origin.path:
        return load_xtrack(origin.path, **typed_for(wanted, typed)), origin
    if wanted.base == "none":
        return new_xtrack(wanted), origin
    path = override(XTrackFlags(), typed).prompt
    if not path.is_file():
        raise UserError(
            f"{path} does not exist; run `crossview prepare_wan` once, and give --prompt its file"
        )
    tensors, _ = read_tensors(path, "prompt")
    return new_xtrack(wanted, tensors["prompt"]), origin


def xtrack_origin(flags: TrainFlags, recipe: Overrides, typed: Overrides) -> Origin:
    wanted = vars(override(SmallXTrackConfig(), recipe, typed))
    wanted = wanted | vars(override(FlowLossConfig(), recipe, typed))
    if flags.checkpoint:
        path = checkpoint_file(flags.checkpoint)
        return Origin(path, str(path))
    if not flags.continues:
        if wanted["base"] == "none":
            return Origin(None, "a small DiT, from nothing")
        if wanted["rank"]:
            return Origin(None, f"{wanted['base']} with LoRA")
        return Origin(None, "Wan's DiT, from nothing")

    for folder, settings in training_runs("xtrack", 1, typed.get("data", ())):
        settings = vars(SmallXTrackConfig()) | settings
        same_model = all(settings[name] == wanted[name] for name in ("base", *XTRACK_STRUCTURE))
        same_row = all(bool(settings[name]) == bool(wanted[name]) for name in GROUNDING)
        if same_model and same_row:
            path = folder / "model.safetensors"
            return Origin(path, f"{path}, from stage 1")
    as_shipped = not any(name in typed for name in (*XTRACK_STRUCTURE, *GROUNDING))
    if wanted["base"] == "none" and as_shipped:
        return Origin(SHIPPED_XTRACK, f"{SHIPPED_XTRACK}, as runs/ has no finished stage 1")
    raise no_stage_before(flags.stage)


# The data.


class TrainingData(NamedTuple):
    training: list[Split]
    validation: list[Split]

    @property
    def skipped(self) -> dict[str, str]:
        splits = self.training + self.validation
        return {name: why for split in splits for name, why in split.skipped.items()}

    def seen(self, origin: Origin) -> dict[str, list[str]]:
        trained = [scene for split in self.training for scene in split.scenes]
        chose = [scene for split in self.validation for scene in split.scenes]
        return keys_to_record(origin.path, trained, chose)

    def __str__(self) -> str:
        training = ", ".join(map(describe, self.training))
        validation = ", ".join(map(describe, self.validation))
        return f"data: {training}\nvalidation: {validation}"


def read_data(flags: TrainFlags, cfg: DataConfig) -> TrainingData:
    """Without --data, rendered scenes."""
    training, validation = training_splits(cfg, flags.val_data)
    kind = " videos" if flags.method == "xtrack" else ""
    return TrainingData(
        training or [rendered("train" + kind)], validation or [rendered("val" + kind)]
    )
