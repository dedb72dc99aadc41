"""A training run's folder: what its run.json records, and so when it resumes."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from common.errors import UserError
from common.files import fingerprint, stamp, write_json
from common.flags import Overrides, override
from common.runs import OutputConfig, Settings, open_run
from common.runtime import Runtime
from formats.splits import DataConfig
from training.checkpoint import recorded_keys
from training.idle import refuse_idle_flags
from training.inputs import PRETRAINED, data_contents, weights_fingerprint
from training.loader import SpeedConfig
from training.monitor import OUTPUTS, Destination
from training.start import SHIPPED, Origin, TrainFlags, TrainingData, XTrackFlags


@contextmanager
def open_training(
    used: Settings,
    typed: Overrides,
    origin: Origin,
    data: TrainingData,
    speed: SpeedConfig,
    runtime: Runtime,
) -> Iterator[Destination]:
    """used: the preset, and the settings of the loop, the model, the losses and the examples."""
    flags = override(TrainFlags(), typed)
    data_cfg = override(DataConfig(), typed)
    settings = vars(flags) | vars(data_cfg) | used | {"checkpoint": origin.path}
    settings["scenes"] = [len(split.scenes) for split in data.training + data.validation]
    refuse_idle_flags(typed, settings, origin.settings)
    refuse_idle_data_flags(typed, data)

    runtime.print0(f"{data}\npreset: {settings['preset']}, stage {flags.stage}")
    runtime.print0(f"weights: {origin}\ndevice: {runtime}")
    if settings.get("trains_visibility") is False:
        runtime.print0("no object is hidden in any view, so there is no visibility loss")

    output = override(OutputConfig(), typed)
    with open_run(
        output,
        f"train-{flags.method}-stage{flags.stage}",
        settings,
        OUTPUTS,
        inputs=[origin.path, *data_cfg.data, *flags.val_data],
        runtime=runtime,
        contents=input_contents(settings, typed, data),
        notes={"typed": typed, "device": str(runtime), **vars(speed)},
        upgrade=partial(from_0_3_1, settings, output),
    ) as out:
        runtime.print0(f"out: {out}")
        if data.skipped and runtime.is_main:
            write_json(out / "skipped.json", data.skipped)
            print(f"{out / 'skipped.json'} lists the {len(data.skipped)} skipped scenes")
        seen = data.seen(origin)
        inherited = recorded_keys(origin.path).get("trained", [])
        yield Destination(out, seen, seen | {"trained": inherited})


def refuse_idle_data_flags(typed: Overrides, data: TrainingData) -> None:
    if "splits" in typed and not any(s.has_official_val for s in data.training + data.validation):
        raise UserError("--splits would do nothing, as it lists Ego-Exo4D's takes; leave it out")
    scenes = [scene for split in data.training for scene in split.scenes]
    if typed.get("same_view", True) and typed.get("relaxed", True):
        return
    if not any(track.last for scene in scenes for _, _, track in scene.each_track()):
        raise UserError(
            "--no-same-view and --no-relaxed would do nothing, as photos have one instant; "
            "leave them out"
        )


def input_contents(settings: Settings, typed: Overrides, data: TrainingData) -> Settings:
    """The fingerprints of all that the run reads."""
    checkpoint = settings["checkpoint"]
    contents = data_contents(override(DataConfig(), typed))
    contents["val_data"] = data_contents(DataConfig(settings["val_data"]))
    contents["checkpoint"] = fingerprint(checkpoint) if checkpoint else None
    names = [[scene.name for scene in split.scenes] for split in data.training + data.validation]
    contents["scenes"] = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]

    in_checkpoint = checkpoint and settings.get("condition_block") == 0  # it has its own backbones
    for name in PRETRAINED:
        contents[name] = None if in_checkpoint else weights_fingerprint(settings.get(name))
    if not checkpoint and settings.get("base", "none") != "none":
        contents["prompt"] = fingerprint(override(XTrackFlags(), typed).prompt)
    return contents


def from_0_3_1(ours: Settings, output: OutputConfig, held: Settings) -> Settings:
    """That version recorded two settings as they were asked for, and only the place and time of
    the starting weights. If those differ, naming the run with --out vouches for the weights."""
    if "warmup" not in held:  # another command's
        return held
    held = held | {"warmup": min(held["warmup"], held["steps"] // 10)}
    if ours.get("trains_visibility") is False:
        held["visibility_weight"] = 0.0
    weights = ours["checkpoint"]
    if not weights or not held["checkpoint"]:
        return held
    if held["checkpoint"] == stamp(weights) or weights in SHIPPED.values():
        held["checkpoint"] = weights
    elif output.out and not output.overwrite:
        print(f"{output.out} is from version 0.3.1, and is taken to have begun with {weights}")
        held["checkpoint"] = weights
    return held
