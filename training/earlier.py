"""The training runs in runs/, and how each differs from the one that a command asks for."""

from dataclasses import dataclass, fields
from pathlib import Path

from common.files import fingerprint, stamp
from common.flags import Overrides
from common.masks import round_up
from common.runs import RECORD, Settings, as_json, read_record
from common.source import methods_fingerprint
from formats.splits import DataConfig
from small.ccmp import SmallConfig, SmallLossConfig
from small.pairs import SmallPairConfig
from small.xtrack import SmallClipConfig, SmallFlowLossConfig, SmallXTrackConfig
from training.checkpoint import patch_side
from training.idle import idle_settings
from training.inputs import PRETRAINED, data_contents, weights_fingerprint
from training.optimizers import OptimizerConfig

CONFIGS: dict[str, list[type]] = {  # of each method's model, losses and examples
    "ccmp": [SmallConfig, SmallLossConfig, SmallPairConfig, OptimizerConfig],
    "xtrack": [SmallXTrackConfig, SmallFlowLossConfig, SmallClipConfig, OptimizerConfig],
}
DERIVED = ("scenes", "trains_visibility", "clip_frames")  # settings that no config has
ADJUSTED = ("size", "crop", "warmup", "visibility_weight")  # recorded as used, not as asked for


def defaults(method: str) -> Settings:
    return {name: value for config in CONFIGS[method] for name, value in vars(config()).items()}


def flagged(method: str) -> list[str]:
    """The settings among those that a user can type."""
    return [field.name for config in CONFIGS[method] for field in fields(config) if field.metadata]


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Settings  # its run.json

    @property
    def model(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def settings(self) -> Settings:
        """One that is newer than the run takes its default."""
        held = self.record["settings"]
        return defaults(held["method"]) | held

    @property
    def first_start(self) -> Settings:
        """Empty for version 0.3.1, as are `contents`."""
        return self.record.get("starts", [{}])[0]

    @property
    def typed(self) -> Overrides:
        return self.first_start.get("typed", {})

    @property
    def contents(self) -> Settings:
        return self.record.get("contents", {})

    def reads_from(self, data: DataConfig) -> bool:
        """Whether its --data was these folders, however either is spelled."""
        theirs = [Path(root).resolve() for root in self.settings.get("data", [])]
        return theirs == [root.resolve() for root in data.data]

    def has_data(self, data: DataConfig) -> bool:
        if not self.contents:
            return self.reads_from(data)
        ours = data_contents(data)
        return all(self.contents[name] == ours[name] for name in ("data", "splits"))

    def began_with(self, weights: Path) -> bool:
        if self.contents:
            return self.contents["checkpoint"] == fingerprint(weights)
        return self.settings.get("checkpoint") == stamp(weights)

    def has(self, name: str, value: object) -> bool:
        """Whether asking for this value of a setting would have given the run's own."""
        theirs = self.settings[name]
        if theirs == value:
            return True
        if name in PRETRAINED and isinstance(value, str):
            return self.contents.get(name) == weights_fingerprint(value)
        if name in ("size", "crop") and isinstance(value, int):
            return theirs == round_up(value, patch_side(self.model))
        return False

    def difference(self, asked: Settings, typed: Overrides, data: DataConfig) -> str | None:
        """How its model, losses or data differ from those asked for. Its length and rate may."""
        if not self.model.exists():
            return f"it has no {self.model.name}"
        settings = self.settings
        ignored = {"frames", *idle_settings(settings)}  # frames count only in the last stage
        if settings["checkpoint"] and "size" not in typed | self.typed:
            ignored.add("size")  # which its starting weights decided
        for name in [*flagged(settings["method"]), "probe"]:
            if name not in ignored and not self.has(name, asked[name]):
                return f"its {name} is {settings[name]}"
        for name in settings:
            if name not in asked and name not in DERIVED:
                return f"it is a fork's, with {name}"
        if self.first_start.get("methods") not in (None, methods_fingerprint()):
            return "the code of its model, losses or data differs"
        return None if self.has_data(data) else "its data differs"

    def is_retyped(self, recipe: Overrides, typed: Overrides, data: DataConfig) -> bool:
        """Whether it was begun by this command, which has no --checkpoint."""
        if "checkpoint" in self.typed:
            return False
        held = self.record["settings"]
        asked = as_json(defaults(held["method"]) | recipe | typed)
        compared = (asked.keys() & held.keys()) - {*ADJUSTED, *PRETRAINED, *vars(data), "val_data"}
        return all(held[name] == asked[name] for name in compared) and self.has_data(data)


def training_runs(method: str, stage: int, finished: bool, out: Path | None = None) -> list[Run]:
    """Those in runs/, or with `out` only the one there."""
    in_runs = [path.parent for path in sorted(Path("runs").glob(f"*/{RECORD}"))]
    found = []
    for folder in [out] if out else in_runs:
        record = read_record(folder)
        settings = record.get("settings", {})
        same_stage = settings.get("method") == method and settings.get("stage") == stage
        is_training = "preset" in settings
        if same_stage and is_training and record.get("finished", False) == finished:
            found.append(Run(folder, record))
    return found
