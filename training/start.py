"""From train.py's flags to where a run starts: its preset, its weights and its data.

The weights are, in this order: those of --checkpoint; fresh ones, for a first stage; those of the
stage before, if runs/ has just one that fits; or the shipped model's, if it has none at all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from torch import nn

from common.errors import UserError
from common.flags import Overrides, flag, override
from common.runs import Settings
from flow import XTrack
from formats.record import Split
from formats.splits import DataConfig, describe, training_splits, underlying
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
    read_metadata,
    read_tensors,
)
from training.earlier import Run, defaults, training_runs
from training.inputs import PRETRAINED

# A preset goes on from its own runs, and has no shipped model, unless these tables say otherwise.
GOES_ON_FROM = {"small": ["small", "tune"], "tune": []}
SHIPPED = {  # by method and preset
    ("ccmp", "small"): SHIPPED_CCMP,
    ("ccmp", "tune"): SHIPPED_CCMP,
    ("xtrack", "small"): SHIPPED_XTRACK,
}
AS_SHIPPED = {  # a shipped model stands in for the stage before only if these are its preset's
    "ccmp": CCMP_STRUCTURE,
    "xtrack": (*XTRACK_STRUCTURE, "base", "align_weight", "negative_weight"),
}
BUILT_IN = {  # the scenes to train and to validate on, by method and whether the preset is nano
    ("ccmp", False): ("train", "val"),
    ("ccmp", True): ("train photos", "val"),
    ("xtrack", False): ("train videos", "val videos"),
    ("xtrack", True): ("train still lifes", "val still lifes"),
}
Recipes = Callable[[str, int], Overrides]  # a preset and a stage -> its recipe


@dataclass(frozen=True)
class TrainFlags:
    """What to train"""

    method: Literal["ccmp", "xtrack"] = flag("ccmp", "which paper; --help follows it")
    stage: Literal[1, 2, 3, 4] = flag(1, "see above")
    preset: Literal["nano", "small", "tune", "paper"] | None = flag(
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


@dataclass(frozen=True)
class Origin:
    """Where the starting weights come from."""

    path: Path | None  # None for fresh ones
    description: str
    settings: Settings | None = None  # of the earlier run, if it was found in runs/
    fresh: list[str] = field(default_factory=list)  # the tensors that the file did not have

    def __str__(self) -> str:
        text = self.description
        if self.path and read_metadata(self.path).get("step") == 0:
            text += " (its run's starting weights, which its training did not improve)"
        if self.fresh:
            text += f"\nfresh weights, which that file lacks: {', '.join(self.fresh)}"
        return text

    def check_trained(self, model: nn.Module) -> None:
        """Fresh weights that stayed frozen would spoil the model for good."""
        for name, weight in model.named_parameters():
            if name in self.fresh and not weight.requires_grad:
                raise UserError(
                    f"{self.path} lacks {name}, which this stage does not train; "
                    "start with a stage that does"
                )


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
    runs = training_runs("ccmp", 1, finished=True) + training_runs("ccmp", 2, False, out)
    small = [run for run in runs if run.settings["preset"] == "small"]
    return not any(run.reads_from(data) or run.has_data(data) for run in small)


# The weights. A checkpoint keeps its own settings, except for those that were typed.


def with_absolute_paths(typed: Overrides) -> Overrides:
    """A checkpoint must find its pretrained weights from any directory."""
    names = [name for name in PRETRAINED if name in typed]
    local = [name for name in names if Path(typed[name]).exists()]
    return typed | {name: str(Path(typed[name]).resolve()) for name in local}


def typed_for(config: object, typed: Overrides) -> Overrides:
    return {name: value for name, value in typed.items() if name in vars(config)}


def find_origin(
    flags: TrainFlags, preset: str, recipes: Recipes, typed: Overrides
) -> Origin | None:
    """None for fresh weights."""
    if flags.checkpoint:
        path = checkpoint_file(flags.checkpoint)
        return Origin(path, str(path))
    shipped = SHIPPED.get((flags.method, preset))
    presets = GOES_ON_FROM.get(preset, [preset])
    if not flags.continues:
        return None
    if not presets:
        return from_shipped(shipped)

    before = flags.stage - 1
    runs = training_runs(flags.method, before, finished=True)
    origins = {run.folder: from_run(run) for run in runs}
    candidates = [*origins.values(), from_shipped(shipped)]
    resumed = origin_to_resume(flags, preset, recipes, typed, candidates)
    if resumed:
        return resumed
    if runs:
        return origins[only_fitting(runs, flags, presets, recipes, typed).folder]

    usual = defaults(flags.method) | recipes(preset, before)
    if shipped and all(typed.get(n, usual[n]) == usual[n] for n in AS_SHIPPED[flags.method]):
        return Origin(shipped, f"the shipped small model, as runs/ has no finished stage {before}")
    way_round = ", or skip it with --no-probe" if flags.stage == 2 else ""
    raise UserError(
        f"stage {flags.stage} starts from stage {before}: train that first with the same model "
        f"flags, or give --checkpoint{way_round}"
    )


def from_run(run: Run) -> Origin:
    stage = f"stage {run.settings['stage']}, {run.settings['steps']} steps"
    return Origin(run.model, f"{run.model}, from {stage}", run.settings)


def from_shipped(path: Path | None) -> Origin:
    return Origin(path, "the shipped small model")


def origin_to_resume(
    flags: TrainFlags, preset: str, recipes: Recipes, typed: Overrides, origins: list[Origin]
) -> Origin | None:
    """A killed run keeps the weights that it began with, whatever has finished since."""
    data = override(DataConfig(), typed)
    for run in training_runs(flags.method, flags.stage, False, typed.get("out")):
        if run.settings["preset"] == preset and run.is_retyped(
            recipes(preset, flags.stage), typed, data
        ):
            for origin in origins:
                if origin.path and run.began_with(origin.path):
                    return origin
    return None


def only_fitting(
    runs: list[Run], flags: TrainFlags, presets: list[str], recipes: Recipes, typed: Overrides
) -> Run:
    """The one run that this command, typed for the stage before, would have made."""
    before = flags.stage - 1
    data = override(DataConfig(), typed)
    differences = {}
    for run in runs:
        preset = run.settings["preset"]
        differences[run.folder] = f"its preset is {preset}"
        if preset in presets:
            asked = vars(flags) | vars(data) | defaults(flags.method)
            asked |= recipes(preset, before) | typed
            differences[run.folder] = run.difference(asked, typed, data) or ""
    fitting = [run for run in runs if not differences[run.folder]]
    if len(fitting) == 1:
        return fitting[0]
    entries = []
    for run in runs:
        verdict = differences[run.folder] or f"it fits, with {run.settings['steps']} steps"
        entries.append(f"{run.folder} ({verdict})")
    raise UserError(
        f"stage {flags.stage} starts from stage {before}, and runs/ has {len(fitting)} with this "
        f"model, losses and data; choose with --checkpoint: {', '.join(entries)}"
    )


def starting_ccmp(
    flags: TrainFlags, preset: str, recipes: Recipes, typed: Overrides
) -> tuple[CCMP, Origin]:
    typed = with_absolute_paths(typed)
    wanted = override(SmallConfig(), recipes(preset, flags.stage), typed)
    origin = find_origin(flags, preset, recipes, typed)
    if origin and origin.path:
        changes = typed_for(wanted, typed)
        return load_ccmp(origin.path, typed.get("backbone"), origin.fresh, **changes), origin
    return new_ccmp(wanted), Origin(None, f"{wanted.backbone} with fresh heads")


def starting_xtrack(
    flags: TrainFlags, preset: str, recipes: Recipes, typed: Overrides
) -> tuple[XTrack, Origin]:
    typed = with_absolute_paths(typed)
    wanted = override(SmallXTrackConfig(), recipes(preset, flags.stage), typed)
    origin = find_origin(flags, preset, recipes, typed)
    if origin and origin.path:
        return load_xtrack(origin.path, fresh=origin.fresh, **typed_for(wanted, typed)), origin
    if wanted.base == "none":
        return new_xtrack(wanted), Origin(None, "a small DiT, from nothing")
    path = override(XTrackFlags(), typed).prompt
    if not path.is_file():
        raise UserError(
            f"{path} does not exist; run `crossview prepare_wan` once, and give --prompt its file"
        )
    tensors, _ = read_tensors(path, "prompt")
    description = f"{wanted.base} with LoRA" if wanted.rank else "Wan's DiT, from nothing"
    return new_xtrack(wanted, tensors["prompt"]), Origin(None, description)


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
    for_training, for_validation = BUILT_IN[flags.method, flags.preset == "nano"]
    return TrainingData(
        training or [rendered(for_training)], validation or [rendered(for_validation)]
    )
