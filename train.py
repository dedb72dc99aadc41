"""Train either paper's model, one stage a run.

CCMP: stage 1 trains what is new, stage 2 everything, and stage 3 the visibility head.
The small CCMP has a stage 4, which is not in the paper: see inference/fit_judge.py.
XTrack: stage 1 learns from images, with the cycle, and stage 2 from clips.

python train.py --preset nano [--method xtrack]            a paper alone, in minutes on a laptop
python train.py [--method xtrack]                          the same with our additions
torchrun --nproc_per_node=8 train.py --stage 2 --data DIR  the same loop, on many GPUs

Defaults in brackets are the paper's; small/presets.py has the laptop's. A killed run resumes when
the same command is typed again.
"""

from common.startup import before_imports

if __name__ == "__main__":
    before_imports()  # before torch loads

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import Dataset
from tqdm import tqdm

from common.errors import UserError, run_script
from common.flags import Overrides, flag, override, parse, peek
from common.masks import round_up
from common.runs import OutputConfig
from common.runtime import Batch, DeviceConfig, Runtime, start
from flow import XTrack, xtrack_loss
from formats.record import Scene, Split
from formats.splits import DataConfig, underlying
from inference.fit_judge import JudgeConfig, fit_judge
from losses import FlowLossConfig, LossConfig, ccmp_loss, deep_visibility_loss
from model import CCMP
from small.ccmp import SmallConfig, SmallLossConfig
from small.pairs import SmallPairConfig, SmallPairs
from small.presets import SMALL_PRESETS
from small.xtrack import (
    SmallClipConfig,
    SmallClips,
    SmallFlowLossConfig,
    SmallXTrackConfig,
)
from training.loader import SpeedConfig, load_batches, micro_batches, pairs_at_once
from training.monitor import Monitor
from training.optimizers import OptimizerConfig, make_optimizers
from training.record import open_training
from training.start import (
    TrainFlags,
    TrainingData,
    XTrackFlags,
    choose_preset,
    find_origin,
    read_data,
    starting_ccmp,
    starting_xtrack,
)
from training.state import TrainingState
from training.validate import ClipValidation, PairValidation, Validation


@dataclass(frozen=True)
class TrainConfig:
    """Optimisation; the defaults are CCMP's stage 1 (its Appendix B)"""

    steps: int = flag(4000, "optimiser updates", least=1)
    batch: int = flag(256, "examples an update, over all processes", least=1)
    lr: float = flag(1e-3, "peak learning rate")
    final_lr: float = flag(0.1, "the last learning rate, as a share of the peak", most=1)
    warmup: int = flag(200, "updates of linear warm-up; at most a tenth of --steps")
    weight_decay: float = flag(1e-3, "AdamW's, on all parameters")
    clip: float = flag(0.0, "largest gradient norm; 0 for no clipping")
    ema: float = flag(
        0.9998, "decay of the EMA of the weights, which is what is saved; 0 for none", most=1
    )
    val_every: int = flag(200, "updates between validations", least=1)
    val_count: int = flag(1024, "examples in a validation", least=1)
    half: bool = flag(False, "store model.safetensors in float16")
    seed: int = flag(42, "for the fresh weights and the order of the data")

    @property
    def warmup_steps(self) -> int:
        return min(self.warmup, self.steps // 10)

    def validates_after(self, step: int) -> bool:
        return step % self.val_every == 0 or step == self.steps


# The papers' recipes, as changes to the defaults of each config.

XTRACK_RECIPE: Overrides = {  # the paper gives neither the length of a stage nor any schedule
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
RECIPES: dict[tuple[str, str, int], Overrides] = {  # by method, preset and stage
    # Appendix B counts 64K and 640K iterations of 16 pairs, and updates once in 16 iterations.
    # So an update has 16 x 16 = 256 pairs.
    ("ccmp", "paper", 1): {"steps": 4000, "lr": 1e-3},
    ("ccmp", "paper", 2): {"steps": 40_000, "lr": 1e-5},
    # Stage 3's steps and absent share are those of the authors' code, and its rate is stage 1's.
    ("ccmp", "paper", 3): {"steps": 6000, "lr": 1e-3, "absent": 0.5},
    ("xtrack", "paper", 1): XTRACK_RECIPE,
    ("xtrack", "paper", 2): XTRACK_RECIPE | {"cycle_weight": 0.0},
    **SMALL_PRESETS,
}
HANDAL_FINE_TUNING: Overrides = {  # CCMP's stage 2 on HANDAL-X
    "steps": 13_782,  # ten epochs
    "batch": 32,
    "lr": 2e-5,  # as in the authors' code; Appendix B says 2e-4
    "warmup": 1378,
    "weight_decay": 1e-4,
    "visibility_weight": 0.0,
    "dice_smoothing": 1e-6,
    "augment": "none",
}
TABLE_2: dict[str, Overrides] = {  # XTrack's ablations, by --row
    "I": {"align_weight": 0.0, "negative_weight": 0.0, "crop": 0},
    "II": {"negative_weight": 0.0, "crop": 0},
    "III": {"crop": 0},
    "IV": {},
    "V": {"rank": 0},  # no LoRA and no pretrained weights: the whole DiT, from nothing
}


# What each stage trains and optimises. An objective is the network and its loss as one module,
# since DDP must see every pass of the cycle and the negative.


class CCMPObjective(nn.Module):
    """CCMP's stages (Sec. 3.3): the first two optimise CCMP Eq. 1, and the third visibility."""

    def __init__(self, model: CCMP, stage: int, cfg: LossConfig) -> None:
        super().__init__()
        self.model = model
        self.stage = stage
        self.cfg = cfg
        if stage == 1:  # linear probing: the projector and the heads, on frozen backbones
            model.requires_grad_(True)
            model.backbone.requires_grad_(False)
            model.extractor.requires_grad_(False)
        elif stage == 2:  # everything
            model.requires_grad_(True)
            model.extractor.requires_grad_(model.tunes_extractor)
        else:  # the visibility head alone
            model.requires_grad_(False)
            model.visibility_head.requires_grad_(True)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        pair = self.model.pair(batch["source"] / 255, batch["target"] / 255)
        query = batch["query"] / 255  # (B, 1, H, W), in the source
        mask = batch["mask"] / 255  # (B, 1, H, W), the truth in the target
        visible = mask.flatten(1).any(1).float()  # (B,)
        if self.stage == 3:
            final, auxiliary = self.model.with_auxiliary(pair, query)
            return {"loss": deep_visibility_loss(final, auxiliary, visible, self.cfg)}
        return ccmp_loss(self.model, pair, query, mask, visible, self.cfg)


class XTrackObjective(nn.Module):
    """XTrack's Training section: both stages optimise flow.xtrack_loss.

    They train the LoRA of dit.add_lora and the type embedding, or with --rank 0 the whole DiT.
    """

    def __init__(self, model: XTrack, cfg: FlowLossConfig) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return xtrack_loss(self.model, batch, self.cfg)


@dataclass
class Stage:
    """All that the loop needs to know of a method."""

    model: CCMP | XTrack
    objective: nn.Module  # a batch -> "loss" and its terms, each (B,)
    optimizers: list[Optimizer]
    examples: Dataset[Batch]
    validation: Validation
    blocks: nn.ModuleList  # what --compile compiles
    settings: dict[str, Any]  # for run.json; a run resumes only if they are unchanged


# SmallPairs and SmallClips below are data.Pairs and data.Clips with the laptop's extras, and each
# Small*Config extends the paper's likewise. With the paper's recipe, they add nothing.


def ccmp_stage(model: CCMP, number: int, data: TrainingData, chosen: Overrides) -> Stage:
    """chosen: the recipe, with the typed flags on top."""
    cfg = override(TrainConfig(), chosen)
    loss_cfg = override(SmallLossConfig(), chosen)
    pair_cfg = override(SmallPairConfig(), chosen)
    optimizer_cfg = override(OptimizerConfig(), chosen)  # the paper's is AdamW

    side = round_up(pair_cfg.side or model.cfg.size, model.backbone.cfg.patch)
    pairs = SmallPairs(scenes_of(data.training), pair_cfg, side, data_seed(cfg, number))
    if not pairs.has_absences:  # the head would learn to say "visible" to everything
        if number == 3:
            raise UserError("no object is hidden in any view of the data; raise --strangers")
        loss_cfg = replace(loss_cfg, visibility_weight=0.0)
    settings = vars(model.cfg) | vars(loss_cfg) | vars(pair_cfg) | vars(optimizer_cfg)
    settings["trains_visibility"] = pairs.has_absences

    recompute = override(SpeedConfig(), chosen).recompute
    model.backbone.recompute = recompute
    model.extractor.recompute = recompute
    objective = CCMPObjective(model, number, loss_cfg)
    optimizers = make_optimizers(model, model.backbone.blocks, cfg.weight_decay, optimizer_cfg)
    chosen_by = "val_va" if number == 3 else "val_iou"
    validation = PairValidation(model, scenes_of(data.validation), pair_cfg, chosen_by)
    return Stage(model, objective, optimizers, pairs, validation, model.backbone.blocks, settings)


def xtrack_stage(model: XTrack, number: int, data: TrainingData, chosen: Overrides) -> Stage:
    cfg = override(TrainConfig(), chosen)
    loss_cfg = override(SmallFlowLossConfig(), chosen)
    clip_cfg = override(SmallClipConfig(), chosen)
    optimizer_cfg = override(OptimizerConfig(), chosen)  # the paper's is AdamW
    settings = vars(model.cfg) | vars(loss_cfg) | vars(clip_cfg) | vars(optimizer_cfg)

    net = replace(model.cfg, frames=1) if number == 1 else model.cfg  # images first, then clips
    settings["clip_frames"] = net.frames
    clips = SmallClips(scenes_of(data.training), clip_cfg, net, model.token, data_seed(cfg, number))

    model.dit.recompute = override(SpeedConfig(), chosen).recompute
    objective = XTrackObjective(model, loss_cfg)
    optimizers = make_optimizers(model, model.dit.blocks, cfg.weight_decay, optimizer_cfg)
    validation = ClipValidation(model, scenes_of(data.validation), net)
    return Stage(model, objective, optimizers, clips, validation, model.dit.blocks, settings)


def scenes_of(splits: list[Split]) -> list[list[Scene]]:
    return [split.scenes for split in splits]


def data_seed(cfg: TrainConfig, stage: int) -> int:
    return cfg.seed * 4 + stage  # no two seeds or stages (1 to 3) share their examples


# The loop. It is the same on a CPU, on one GPU and under torchrun.


def learning_rate(step: int, cfg: TrainConfig) -> float:
    """Linear warm-up, then a cosine, in each stage (CCMP's Appendix B). step counts from 1."""
    warmup = cfg.warmup_steps
    if step <= warmup:
        return cfg.lr * step / warmup
    angle = math.pi * (step - 1 - warmup) / max(1, cfg.steps - 1 - warmup)
    cosine = (1 + math.cos(angle)) / 2  # from 1 to 0
    return cfg.lr * (cfg.final_lr + (1 - cfg.final_lr) * cosine)


def accumulate(
    network: nn.Module, batches: Iterator[list[Batch]], count: int, weight: float, runtime: Runtime
) -> dict[str, Tensor]:
    """Add up the gradients of `count` micro-batches, with `weight` for each example.

    Returns this rank's part of each loss.
    """
    sums: dict[str, Tensor] = {}
    for i in range(count):
        pieces = next(batches)  # several only if its examples differ in shape
        for batch in pieces:
            is_last = i == count - 1 and batch is pieces[-1]  # only then do the ranks exchange
            wait = isinstance(network, DistributedDataParallel) and not is_last
            with network.no_sync() if wait else nullcontext():  # type: ignore[operator]
                with runtime.autocast():
                    losses = network(batch)
                loss = losses["loss"].sum() * weight
                (loss * runtime.world).backward()  # DDP divides by the number of ranks
            for key, value in losses.items():
                sums[key] = sums.get(key, 0) + value.detach().sum() * weight
    return sums


def sum_over_ranks(values: dict[str, Tensor], runtime: Runtime) -> dict[str, float]:
    by_rank = runtime.gather(torch.stack(list(values.values())).tolist())
    return dict(zip(values, np.sum(by_rank, axis=0).tolist(), strict=True))


def train(stage: Stage, cfg: TrainConfig, monitor: Monitor, runtime: Runtime) -> None:
    state = monitor.state
    speed = monitor.speed
    if speed.compile:
        for block in stage.blocks:
            block.compile()  # the blocks are alike, so one compilation serves them all
    network = stage.objective
    if runtime.world > 1:
        network = DistributedDataParallel(
            network, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    if cfg.validates_after(state.step):
        monitor.validate(stage.model, cfg.val_count, cfg.half)

    # Step s takes examples s * batch onwards, and each rank its own part of those.
    parts = micro_batches(cfg.batch, speed.micro_batch, runtime)
    weight = 1 / cfg.batch
    if not parts:  # with more ranks than examples, an idle one still joins the exchange
        parts = [range(1)]
        weight = 0.0
    steps = range(state.step, cfg.steps)
    indices = ([step * cfg.batch + i for i in part] for step in steps for part in parts)
    batches = load_batches(stage.examples, indices, speed.workers, runtime)

    bar = tqdm(steps, initial=state.step, total=cfg.steps, disable=runtime.hides_bars)
    for step in bar:
        own_losses = accumulate(network, batches, len(parts), weight, runtime)
        norm = nn.utils.clip_grad_norm_(state.weights.values(), cfg.clip or math.inf)
        losses = sum_over_ranks(own_losses, runtime)
        if not (math.isfinite(losses["loss"]) and math.isfinite(norm.item())):
            raise UserError(
                f"the loss is not finite at step {step + 1}; the last good checkpoint "
                f"stays in {monitor.out.folder}; try a lower --lr"
            )
        lr = learning_rate(step + 1, cfg)
        state.update(lr)  # optimizer.step(), then the EMA's update (training/state.py)

        monitor.log(lr=lr, **losses)
        bar.set_postfix(loss=f"{losses['loss']:.3f}", refresh=False)
        monitor.save_state(now=cfg.validates_after(state.step))
        if cfg.validates_after(state.step):
            monitor.validate(stage.model, cfg.val_count, cfg.half)
    runtime.print0(monitor.summary())


# The command.


def parse_flags() -> Overrides:
    of_ccmp: list[type] = [SmallConfig, SmallLossConfig, SmallPairConfig]
    of_xtrack: list[type] = [XTrackFlags, SmallXTrackConfig, SmallFlowLossConfig, SmallClipConfig]
    method = peek("method", default="ccmp")[-1]
    own = of_xtrack if method == "xtrack" else of_ccmp
    other = of_ccmp if method == "xtrack" else of_xtrack
    shared = TrainFlags, DataConfig, OutputConfig, TrainConfig, SpeedConfig
    typed = parse(__doc__, *shared, *own, DeviceConfig, foreign=other, method=method)
    return TABLE_2[typed.get("row", "IV")] | typed


def choose_recipe(method: str, typed: Overrides, preset: str, stage: int) -> Overrides:
    if method == "xtrack" and stage > 2:
        raise UserError("XTrack has two stages; give --stage 1 or 2")
    key = method, preset, stage
    if key not in RECIPES:
        raise UserError(f"--preset {preset} is not for {method}'s stage {stage}")
    recipe = vars(TrainConfig()) | RECIPES[key]
    data = override(DataConfig(), typed)
    if key == ("ccmp", "paper", 2) and {underlying(root) for root in data.data} == {"handal"}:
        recipe = recipe | HANDAL_FINE_TUNING
    if "size" in typed:  # which then holds for the training pictures too
        recipe = recipe | {"side": None}
    return recipe


def small_stage_4() -> None:
    """Not in the paper. It fits a few weights in one go, and so has none of the loop's flags."""
    configs = TrainFlags, DataConfig, JudgeConfig, OutputConfig, DeviceConfig
    of_loop = TrainConfig, SpeedConfig, SmallConfig, SmallLossConfig, SmallPairConfig
    typed = parse(__doc__, *configs, without=["probe"], foreign=of_loop, method="stage 4")
    flags = override(TrainFlags(), typed)
    if flags.method != "ccmp" or flags.preset not in (None, "small"):
        raise UserError("only the small CCMP has a stage 4; check --method and --preset")
    origin = find_origin(flags, "small", partial(choose_recipe, "ccmp", typed), typed)
    assert origin  # only the first two stages can start afresh
    data = read_data(flags, override(DataConfig(), typed))
    with start(override(DeviceConfig(), typed)) as runtime:
        runtime.print0(f"{data}\nweights: {origin}\ndevice: {runtime}")
        fit_judge(origin.path, data.training, data.validation, typed, runtime)


def main() -> None:
    if peek("stage", default="1")[-1] == "4":
        return small_stage_4()
    typed = parse_flags()
    flags = override(TrainFlags(), typed)
    data_cfg = override(DataConfig(), typed)
    preset = choose_preset(flags, data_cfg, typed)
    recipes = partial(choose_recipe, flags.method, typed)
    recipe = recipes(preset, flags.stage)

    with start(override(DeviceConfig(), typed), gradients=True) as runtime:
        if flags.method == "ccmp" and preset == "paper":
            recipe = recipe | {"micro_batch": pairs_at_once(runtime)}
        chosen = recipe | typed
        cfg = override(TrainConfig(), chosen)
        torch.manual_seed(cfg.seed)
        if flags.method == "ccmp":
            ccmp, origin = starting_ccmp(flags, preset, recipes, typed)
            data = read_data(flags, data_cfg)
            stage = ccmp_stage(ccmp.to(runtime.device), flags.stage, data, chosen)
        else:
            xtrack, origin = starting_xtrack(flags, preset, recipes, typed)
            data = read_data(flags, data_cfg)
            stage = xtrack_stage(xtrack.to(runtime.device), flags.stage, data, chosen)
        origin.check_trained(stage.model)

        speed = override(SpeedConfig(), chosen)
        state = TrainingState(stage.objective, stage.optimizers, cfg.ema)
        used = vars(cfg) | stage.settings | {"preset": preset, "warmup": cfg.warmup_steps}
        with (
            open_training(used, typed, origin, data, speed, runtime) as out,
            Monitor(out, state, stage.validation, speed, runtime) as monitor,
        ):
            train(stage, cfg, monitor, runtime)


if __name__ == "__main__":
    run_script(main)
