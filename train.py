"""Train either paper's model, one stage a run.

CCMP: stage 1 probes, stage 2 tunes everything, stage 3 fits the visibility head.
XTrack: stage 1 learns from images, with the cycle, and stage 2 from clips.

python train.py [--method xtrack]                          rendered scenes, on a laptop
torchrun --nproc_per_node=8 train.py --stage 2 --data DIR  the same loop, on many GPUs

Defaults in brackets are the paper's; config.py has each preset. A killed run resumes when the same
command is typed again.
"""

import commands

if __name__ == "__main__":  # before torch loads
    commands.check(__doc__, commands.TRAIN)

import json
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import config
import objective as ccmp
import xtrack_objective as xtrack
from commands import OWN_FLAGS, TrainFlags, XTrackFlags
from config import DataConfig, DeviceConfig, OutputConfig, SpeedConfig, TrainConfig
from errors import Refusal, run_script
from flags import Typed, override, parse
from formats.files import atomic, fingerprint, write_json
from formats.images import write_image
from objective import Batch, CCMPObjective
from report import draw_curves
from runs import open_run, read_record, same_data, training_runs
from runtime import Runtime, start
from splits import describe, training_splits, underlying
from state import TrainingState
from xtrack_objective import XTrackObjective

OUTPUTS = [
    "model.safetensors",
    "state.safetensors",
    "log.jsonl",
    "curves.png",
    "preview.png",
    "skipped.json",
]
PREVIEWS = 8


Objective = CCMPObjective | XTrackObjective


def learning_rate(step: int, cfg: TrainConfig) -> float:
    """Linear warm-up, then a cosine, in each stage (Appendix B). step counts from 1."""
    warmup = min(cfg.warmup, cfg.steps // 10)
    if step <= warmup:
        return cfg.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - 1 - warmup) / max(1, cfg.steps - 1 - warmup))) / 2
    return cfg.lr * (cfg.final_lr + (1 - cfg.final_lr) * cosine)


def share(count: int, micro_batch: int, runtime: Runtime) -> list[range]:
    """This rank's part of `count` examples, in micro-batches. It may be empty."""
    first, last = (count * rank // runtime.world for rank in (runtime.rank, runtime.rank + 1))
    return [range(i, min(i + micro_batch, last)) for i in range(first, last, micro_batch)]


def load(
    examples: Dataset[Batch], indices: Any, speed: SpeedConfig, runtime: Runtime
) -> Iterator[Batch]:
    """indices: one range for each micro-batch."""
    workers = runtime.spare_cores() if speed.workers is None else speed.workers
    pin = runtime.device.type == "cuda"
    for batch in DataLoader(examples, batch_sampler=indices, num_workers=workers, pin_memory=pin):
        yield {key: value.to(runtime.device, non_blocking=pin) for key, value in batch.items()}


def accumulate(
    network: nn.Module, batches: Iterator[Batch], count: int, weight: float, runtime: Runtime
) -> dict[str, torch.Tensor]:
    """Add up the gradients of `count` micro-batches. Returns the sums of the losses, weighted."""
    sums: dict[str, torch.Tensor] = {}
    for i in range(count):
        wait = isinstance(network, DistributedDataParallel) and i < count - 1  # exchange only once
        with network.no_sync() if wait else nullcontext():  # type: ignore[operator]
            with runtime.autocast():
                losses = network(next(batches))
            (losses["loss"].sum() * weight * runtime.world).backward()  # DDP divides by the ranks
        sums = {
            key: sums.get(key, 0) + value.detach().sum() * weight for key, value in losses.items()
        }
    return sums


@torch.no_grad()
def validate(
    objective: Objective,
    examples: Dataset[Batch],
    count: int,
    speed: SpeedConfig,
    runtime: Runtime,
) -> tuple[dict[str, float], np.ndarray]:
    """The scores, and a picture of the first few examples."""
    rows: list[dict] = []
    if count <= 128:  # starting workers would take longer
        speed = replace(speed, workers=0)
    for batch in load(examples, share(count, speed.micro_batch, runtime), speed, runtime):
        with runtime.autocast():
            rows += objective.validate(batch)
        for row in rows[PREVIEWS:]:
            row.pop("mask", None)
    rows = [row for part in runtime.gather(rows) for row in part]
    pictures = [objective.preview(examples[i], row) for i, row in enumerate(rows[:PREVIEWS])]
    pictures += [np.full_like(pictures[0], 255)] * (len(pictures) % 2)
    sheet = np.vstack([np.hstack(pictures[i : i + 2]) for i in range(0, len(pictures), 2)])
    return objective.scores(rows), sheet


def train(
    objective: Objective,
    examples: Dataset[Batch],
    held_out: Dataset[Batch],
    cfg: TrainConfig,
    speed: SpeedConfig,
    runtime: Runtime,
    out: Path,
) -> None:
    state, chief = TrainingState(objective, cfg, objective.for_muon), runtime.rank == 0
    if (out / "state.safetensors").exists():
        state.load(out / "state.safetensors")
        runtime.say(f"resuming after step {state.step}")
    if len(set(runtime.gather(state.step))) > 1:
        raise Refusal(f"not every node sees {out}; put --out on a shared disk")
    for block in objective.blocks if speed.compile else ():
        block.compile()  # the blocks are alike, so one compilation serves them all
    network: nn.Module = objective
    if runtime.world > 1:
        network = DistributedDataParallel(
            objective, broadcast_buffers=False, gradient_as_bucket_view=True
        )

    def record(line: dict[str, float]) -> None:
        state.log.append(line)
        if chief:
            with open(out / "log.jsonl", "a") as file:
                print(json.dumps(line), file=file)

    def check_progress() -> None:
        """Validate the averaged weights, and keep them if they are the best so far."""
        with state.averaged():
            scores, picture = validate(objective, held_out, cfg.val_count, speed, runtime)
            best = state.step > 0 and scores[objective.chosen_by] > state.best
            state.best = scores[objective.chosen_by] if best else state.best
            if chief and best:
                objective.save(out / "model.safetensors", cfg.half, step=state.step, **scores)
        record({"step": state.step, **scores})
        if chief:
            figures = ", ".join(f"{key} {value:.3f}" for key, value in scores.items())
            tqdm.write(f"step {state.step}: {figures}" + " (saved)" * best)
            write_image(out / "preview.png", picture)
            draw_curves(out / "curves.png", state.log)

    if chief:  # the log may have run ahead of the state
        with atomic(out / "log.jsonl") as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in state.log))
    if state.step == 0:
        check_progress()

    # With more ranks than examples, an idle rank still joins the exchange, at no weight.
    mine = share(cfg.batch, speed.micro_batch, runtime)
    mine, weight = (mine, 1 / cfg.batch) if mine else ([range(1)], 0.0)
    steps, saved_at = range(state.step, cfg.steps), time.monotonic()
    indices = ([step * cfg.batch + i for i in part] for step in steps for part in mine)
    batches = load(examples, indices, speed, runtime)
    bar = tqdm(steps, initial=state.step, total=cfg.steps, disable=None if chief else True)
    for _ in bar:
        sums = accumulate(network, batches, len(mine), weight, runtime)
        norm = nn.utils.clip_grad_norm_(state.weights.values(), cfg.clip or math.inf)
        parts = runtime.gather(torch.stack([*sums.values()]).tolist())
        losses = dict(zip(sums, np.sum(parts, axis=0).tolist(), strict=True))
        if not math.isfinite(losses["loss"] + norm.item()):
            raise Refusal(
                f"the loss is not finite at step {state.step + 1}; the last good checkpoint "
                f"stays in {out}; try a lower --lr"
            )
        state.update(lr := learning_rate(state.step + 1, cfg))
        record({"step": state.step, "lr": lr, **losses})
        bar.set_postfix(loss=f"{losses['loss']:.3f}", refresh=False)

        if due := state.step % cfg.val_every == 0 or state.step == cfg.steps:
            check_progress()
        if chief and (due or time.monotonic() - saved_at > speed.save_seconds):
            state.save(out / "state.safetensors")
            saved_at = time.monotonic()

    before = state.log[0][objective.chosen_by]
    verdict = "" if state.best > before else ", so training did not help"
    scores = f"{objective.chosen_by} {state.best:.3f}, from {before:.3f} at the start"
    runtime.say(f"{out / 'model.safetensors'}: {scores}{verdict}")


def tunes(flags: TrainFlags, data: DataConfig, out: Path | None) -> bool:
    """Whether this is CCMP's stage 2 on one's own data, with nothing else to go on from."""
    if (flags.method, flags.stage) != ("ccmp", 2) or flags.checkpoint or not flags.probe:
        return False
    earlier = training_runs("ccmp", 1, data.data) + training_runs("ccmp", 2, data.data, False)
    records = [settings for _, settings in earlier]
    if out and not (held := read_record(out)).get("finished"):
        records.append(held.get("settings", {}))
    presets = {settings.get("preset") for settings in records if same_data(settings, data.data)}
    return bool(data.data) and "small" not in presets


def preset_of(flags: TrainFlags, data: DataConfig, typed: Typed) -> tuple[str, Typed]:
    """Its name, and its settings for this stage."""
    own = {method: {k for c in OWN_FLAGS[method] for k in vars(c())} for method in OWN_FLAGS}
    others = (own["ccmp"] | own["xtrack"]) - own[flags.method]
    if foreign := set(typed) & others:
        name = min(foreign).replace("_", "-")
        raise Refusal(f"--{name} is not a setting of {flags.method}; check --method")
    if flags.method == "xtrack" and flags.stage == 3:
        raise Refusal("XTrack has two stages; give --stage 1 or 2")
    kinds = {underlying(root) for root in data.data}
    if kinds - {"folders"} or (flags.method == "xtrack" and xtrack.on_wan(typed)):
        preset = flags.preset or "paper"
    else:
        preset = flags.preset or ("tune" if tunes(flags, data, typed.get("out")) else "small")
    presets = config.XTRACK_PRESETS if flags.method == "xtrack" else config.CCMP_PRESETS
    if (preset, flags.stage) not in presets:
        raise Refusal("--preset tune is for --method ccmp --stage 2 only; leave it out")
    settings = presets[preset, flags.stage]
    if (flags.method, preset, flags.stage, kinds) == ("ccmp", "paper", 2, {"handal"}):
        settings = settings | config.HANDAL_FINE_TUNING
    if "size" in typed:  # which then holds for the training pictures too
        settings = settings | {"side": None}
    return preset, settings


def make_objective(
    flags: TrainFlags, preset: str, defaults: Typed, typed: Typed
) -> tuple[Objective, Path | None, str]:
    """With the file that its weights come from, if any, and a line about them."""
    if flags.method == "ccmp":
        model, origin, weights = ccmp.starting_point(flags.stage, preset, defaults, typed)
        return CCMPObjective(model, flags.stage, defaults, typed), origin, weights
    typed = config.TABLE_2[override(XTrackFlags(), typed).row] | typed
    network, origin, weights = xtrack.starting_point(flags.stage, defaults, typed)
    return XTrackObjective(network, flags.stage, defaults, typed), origin, weights


def main() -> None:
    typed = parse(__doc__, *commands.TRAIN)
    flags, data = override(TrainFlags(), typed), override(DataConfig(), typed)
    preset, defaults = preset_of(flags, data, typed)
    cfg, speed = override(TrainConfig(), defaults, typed), override(SpeedConfig(), defaults, typed)

    with start(override(DeviceConfig(), typed), gradients=True) as runtime:
        if (flags.method, preset) == ("ccmp", "paper"):
            speed = override(speed, {"micro_batch": runtime.pairs_at_once()}, typed)
        torch.manual_seed(cfg.seed)
        objective, origin, weights = make_objective(flags, preset, defaults, typed)
        objective.to(runtime.device)
        training, validation = training_splits(data, flags.val_data, flags.method == "xtrack")
        runtime.say(f"data: {', '.join(map(describe, training))}")
        runtime.say(f"validation: {', '.join(map(describe, validation))}")
        runtime.say(f"preset: {preset}, stage {flags.stage}\nweights: {weights}\ndevice: {runtime}")
        seed = cfg.seed * 4 + flags.stage  # each stage sees other examples
        examples = objective.examples([s.scenes for s in training], seed, training=True)
        held_out = objective.examples([s.scenes for s in validation], 0, training=False)

        settings = vars(flags) | vars(data) | vars(cfg) | objective.settings
        settings |= {"preset": preset, "checkpoint": origin and fingerprint(origin)}
        settings |= {"scenes": [len(split.scenes) for split in training + validation]}
        name, output = f"train-{flags.method}-stage{flags.stage}", override(OutputConfig(), typed)
        inputs = [origin, *data.data, *flags.val_data]
        with open_run(output, name, settings, OUTPUTS, inputs, runtime) as out:
            runtime.say(f"out: {out}")
            skipped = {k: v for split in training + validation for k, v in split.skipped.items()}
            if skipped and runtime.rank == 0:
                write_json(out / "skipped.json", skipped)
                runtime.say(f"{out / 'skipped.json'} lists the {len(skipped)} skipped scenes")
            train(objective, examples, held_out, cfg, speed, runtime, out)


if __name__ == "__main__":
    run_script(main)
