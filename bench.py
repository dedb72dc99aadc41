"""Time our code against the published procedure, on the same model and in one process.

python bench.py                          every row at the paper's size, with random weights
python bench.py --only ttt --size 128    smaller, for a CPU

A baseline is the release's procedure written plainly: one pair at a time, everything recomputed,
and in test-time training gradients for all weights. A row fails if the two results disagree.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from config import (
    TTT_PRESETS,
    DeviceConfig,
    ModelConfig,
    OutputConfig,
    TrainConfig,
    TTTConfig,
)
from errors import Refusal, run_script
from flags import flag, override, parse
from formats.files import write_json
from losses import cycle_loss
from model import CCMP
from objective import CCMPObjective
from pretrained.convnext import ConvNeXt, ConvNeXtConfig
from pretrained.vit import ViT, ViTConfig
from runs import open_run
from runtime import Runtime, start
from state import TrainingState
from train import accumulate
from ttt import predict_with_ttt


@dataclass(frozen=True)
class Flags:
    """What to time"""

    only: Literal["ttt", "infer", "train"] | None = flag(None, "one row (default: all)")
    size: int = flag(512, "input size; a multiple of 16", least=32, most=2048)
    batch: int = flag(32, "pairs in the timed update; the paper's 256 over 8 GPUs", least=1)
    micro_batch: int = flag(2, "pairs that our side holds at once", least=1)
    recompute: bool = flag(False, "activation checkpointing on our side")
    repeats: int = flag(3, "timed runs after one to warm up; the fastest counts", least=1)


class Row(NamedTuple):
    baseline: Callable[[], Tensor]
    ours: Callable[[], Tensor]


def paper_model(runtime: Runtime) -> CCMP:
    torch.manual_seed(0)
    with runtime.device:
        return CCMP(ModelConfig(), ViT(ViTConfig()), ConvNeXt(ConvNeXtConfig()))


def random_inputs(
    pairs: int, queries: int, size: int, runtime: Runtime
) -> tuple[Tensor, Tensor, Tensor]:
    source, target = torch.rand(2, pairs, 3, size, size, device=runtime.device)
    blobs = (torch.rand(queries, 1, 8, 8, device=runtime.device) > 0.8).float()
    return source, torch.nn.functional.interpolate(blobs, size), target


def ttt_row(flags: Flags, runtime: Runtime) -> Row:
    """One Ego2Exo pair (K = 4, T = 2) and one Exo2Ego pair (K = 11, T = 6)."""
    model, (source, query, target) = paper_model(runtime), random_inputs(1, 1, flags.size, runtime)
    settings = TTTConfig(), override(TTTConfig(), TTT_PRESETS["exo-ego"])

    def published(cfg: TTTConfig) -> Tensor:
        tuned = model.backbone.blocks[-cfg.ttt_layers :]
        saved = copy.deepcopy(tuned.state_dict())
        optimizer = torch.optim.AdamW(tuned.parameters(), cfg.ttt_lr, weight_decay=1e-3)
        for _ in range(cfg.ttt_steps):
            with runtime.autocast():
                pair = model.pair(source, target)
                loss = cycle_loss(model, pair, query, model(pair, query).logits)
            loss.backward()
            optimizer.step()
            model.zero_grad()
        with torch.no_grad(), runtime.autocast():
            logits = model(model.pair(source, target), query).logits
        tuned.load_state_dict(saved)
        return logits

    def ours(cfg: TTTConfig) -> Tensor:
        return predict_with_ttt(model, model.pair(source, target), query, cfg, runtime).logits

    def change(adapt: Callable[[TTTConfig], Tensor]) -> Tensor:  # so that doing nothing disagrees
        return torch.cat([adapt(cfg) for cfg in settings]) - untuned

    untuned = ours(TTTConfig(ttt_steps=0))
    return Row(lambda: change(published), lambda: change(ours))


def infer_row(flags: Flags, runtime: Runtime) -> Row:
    """Four objects in one frame."""
    model, (source, queries, target) = (
        paper_model(runtime),
        random_inputs(1, 4, flags.size, runtime),
    )

    @torch.no_grad()
    def predict(some: Tensor) -> Tensor:
        with runtime.autocast():
            return model(model.pair(source, target), some).logits

    return Row(
        lambda: torch.cat([predict(query) for query in queries.split(1)]), lambda: predict(queries)
    )


def train_row(flags: Flags, runtime: Runtime) -> Row:
    """One update of stage 2, at a learning rate of 0 so that both sides see the same weights."""
    model = paper_model(runtime)
    source, query, target = random_inputs(flags.batch, flags.batch, flags.size, runtime)
    objective = CCMPObjective(model, 2, {}, {})
    state = TrainingState(objective, TrainConfig())
    batch = {
        "source": source * 255,
        "query": query * 255,
        "target": target * 255,
        "mask": query * 255,
    }

    def update(micro_batch: int, recompute: bool) -> Tensor:
        model.backbone.recompute = model.extractor.recompute = recompute
        starts = range(0, flags.batch, micro_batch)
        parts = ({key: value[i : i + micro_batch] for key, value in batch.items()} for i in starts)
        accumulate(objective, parts, len(starts), 1 / flags.batch, runtime)
        gradient = model.projector.weight.grad
        assert gradient is not None
        state.update(lr=0.0)
        return gradient

    return Row(lambda: update(2, False), lambda: update(flags.micro_batch, flags.recompute))


def measure(
    work: Callable[[], Tensor], repeats: int, runtime: Runtime
) -> tuple[Tensor, float, float | None]:
    """The result, the seconds, and on a GPU the peak gigabytes."""
    on_gpu, seconds = runtime.device.type == "cuda", []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = work().cpu()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return result, min(seconds[1:]), torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None


def compare(name: str, row: Row, repeats: int, runtime: Runtime) -> dict[str, float | None]:
    ours, ours_s, ours_gb = measure(row.ours, repeats, runtime)
    theirs, baseline_s, baseline_gb = measure(row.baseline, repeats, runtime)
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    if not difference < (1e-3 if runtime.dtype == torch.float32 else 5e-2):
        raise Refusal(f"{name}: our result differs from the baseline's by {difference:.1%}")
    return {
        "baseline_s": baseline_s,
        "ours_s": ours_s,
        "ratio": baseline_s / ours_s,
        "baseline_gb": baseline_gb,
        "ours_gb": ours_gb,
        "difference": difference,
    }


def main() -> None:
    typed = parse(__doc__, Flags, OutputConfig, DeviceConfig)
    flags, results = override(Flags(), typed), {}
    rows = {"ttt": ttt_row, "infer": infer_row, "train": train_row}
    with (
        start(override(DeviceConfig(), typed)) as runtime,
        open_run(override(OutputConfig(), typed), "bench", vars(flags), ["bench.json"]) as out,
    ):
        print(f"weights: random, at the paper's size; {flags.size} pixels\ndevice: {runtime}")
        for name in [flags.only] if flags.only else rows:
            results[name] = compare(name, rows[name](flags, runtime), flags.repeats, runtime)
            print(
                name,
                ", ".join(f"{k} {v:.3g}" for k, v in results[name].items() if v is not None),
                flush=True,
            )
            write_json(out / "bench.json", results)


if __name__ == "__main__":
    run_script(main)
