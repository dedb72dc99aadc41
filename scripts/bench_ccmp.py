"""bench.py's rows for CCMP. A baseline is the release's procedure, written plainly on our model."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from common.runtime import Batch, Runtime
from inference.match import MatchConfig, Matcher
from losses import LossConfig, cycle_loss
from model import CCMP, ModelConfig
from pretrained.convnext import ConvNeXt, ConvNeXtConfig
from pretrained.vit import ViT, ViTConfig
from scripts.stopwatch import BenchFlags, Row
from train import CCMPObjective, TrainConfig, accumulate
from training.loader import pairs_at_once
from training.optimizers import OptimizerConfig, make_optimizers
from training.state import TrainingState
from ttt import TTT_BY_TASK, TTTConfig


def paper_model(flags: BenchFlags, runtime: Runtime) -> CCMP:
    torch.manual_seed(0)
    with runtime.device:
        model = CCMP(ModelConfig(), ViT(ViTConfig()), ConvNeXt(ConvNeXtConfig()))
    if flags.compile:
        for block in model.backbone.blocks:
            block.compile()
    return model


def random_inputs(
    pairs: int, queries: int, size: int, runtime: Runtime
) -> tuple[Tensor, Tensor, Tensor]:
    """Sources (pairs, 3, size, size), queries (queries, 1, size, size), and targets."""
    source, target = torch.rand(2, pairs, 3, size, size, device=runtime.device)
    blobs = (torch.rand(queries, 1, 8, 8, device=runtime.device) > 0.8).float()
    return source, F.interpolate(blobs, size), target


def our_predictor(
    model: CCMP, source: Tensor, target: Tensor, runtime: Runtime
) -> Callable[[Tensor, TTTConfig | None], Tensor]:
    """From queries to logits, as evaluate.py goes."""
    matcher = Matcher(model, MatchConfig(refine=False), runtime)

    @torch.no_grad()
    def predict(queries: Tensor, ttt: TTTConfig | None) -> Tensor:
        with runtime.autocast():
            return matcher.predict(model.pair(source, target), queries, ttt).logits

    return predict


def ttt_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """One Ego2Exo pair (K = 4, T = 2) and one Exo2Ego pair (K = 11, T = 6)."""
    model = paper_model(flags, runtime)
    source, query, target = random_inputs(1, 1, flags.size or 512, runtime)
    settings = TTT_BY_TASK["ego-exo"], TTT_BY_TASK["exo-ego"]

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

    ours = partial(our_predictor(model, source, target, runtime), query)
    untuned = ours(TTTConfig(ttt_steps=0))

    def change(adapt: Callable[[TTTConfig], Tensor]) -> Tensor:  # so that doing nothing disagrees
        return torch.cat([adapt(cfg) for cfg in settings]) - untuned

    return Row(baseline=partial(change, published), ours=partial(change, ours))


def infer_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """Four objects in one frame."""
    model = paper_model(flags, runtime).requires_grad_(False)  # as inference/start.py loads it
    source, queries, target = random_inputs(1, 4, flags.size or 512, runtime)

    @torch.no_grad()
    def one_by_one() -> Tensor:
        with runtime.autocast():
            return torch.cat([model(model.pair(source, target), q[None]).logits for q in queries])

    ours = partial(our_predictor(model, source, target, runtime), queries, None)
    return Row(baseline=one_by_one, ours=ours)


def train_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """One update of stage 2, at a learning rate of 0 so that both sides see the same weights."""
    model = paper_model(flags, runtime)
    source, query, target = random_inputs(flags.batch, flags.batch, flags.size or 512, runtime)
    objective = CCMPObjective(model, 2, LossConfig())
    blocks = model.backbone.blocks
    optimizers = make_optimizers(model, blocks, TrainConfig.weight_decay, OptimizerConfig())
    state = TrainingState(objective, optimizers, TrainConfig.ema)
    batch = {
        "source": source * 255,
        "query": query * 255,
        "target": target * 255,
        "mask": query * 255,
    }

    def rows_of_batch(start: int, count: int) -> Batch:
        return {key: value[start : start + count] for key, value in batch.items()}

    def update(micro_batch: int, recompute: bool) -> Tensor:
        model.backbone.recompute = recompute
        model.extractor.recompute = recompute
        starts = range(0, flags.batch, micro_batch)
        parts = ([rows_of_batch(start, micro_batch)] for start in starts)
        accumulate(objective, parts, len(starts), 1 / flags.batch, runtime)
        gradient = model.projector.weight.grad
        assert gradient is not None
        state.update(lr=0.0)
        return gradient

    ours = partial(update, flags.micro_batch or pairs_at_once(runtime), flags.recompute)
    ours()  # makes Adam's moments. Memory grows again in the next update, which is the warm-up
    return Row(baseline=partial(update, micro_batch=2, recompute=False), ours=ours)
