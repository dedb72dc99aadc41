"""What CCMP gives the training loop: its starting weights, its loss, and its validation."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

import metrics
from checkpoint import load_ccmp, new_ccmp, resized, save_ccmp
from config import SHIPPED_CCMP, LossConfig, ModelConfig, PairConfig
from data import Pairs
from errors import Refusal
from flags import Typed, override, refuse_changes
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.record import Scene
from losses import ccmp_loss, visibility_loss
from model import CCMP
from runs import training_runs
from tensors import checkpoint_file, round_up

Batch = dict[str, Tensor]
STRUCTURE = ("head", "condition_block", "cue", "cells")  # settings that change the weights' shapes


def starting_point(
    stage: int, preset: str, defaults: Typed, typed: Typed
) -> tuple[CCMP, Path | None, str]:
    """The model that a stage starts from, its file if it has one, and a line that says which."""
    for name in ("backbone", "extractor"):  # a checkpoint must find these from any directory
        if name in typed and Path(typed[name]).exists():
            typed = typed | {name: str(Path(typed[name]).resolve())}
    wanted = override(ModelConfig(), defaults, typed)

    def adopt(path: Path) -> CCMP:
        model = load_ccmp(path, typed.get("backbone"))
        refuse_changes(path, model.cfg, typed, STRUCTURE)
        if not model.cfg.condition_block:  # the file holds its own backbones
            refuse_changes(path, model.cfg, typed, ("backbone", "extractor"))
        model.cfg = override(model.cfg, typed)
        return resized(model, model.cfg.size)

    if path := typed.get("checkpoint"):
        path = checkpoint_file(path)
        return adopt(path), path, str(path)
    if preset == "tune":
        return adopt(SHIPPED_CCMP), SHIPPED_CCMP, "the shipped small model"
    if stage == 3 or (stage == 2 and typed.get("probe", True)):
        names = [*STRUCTURE, *(name for name in ("backbone", "extractor") if name in typed)]
        for folder, settings in training_runs("ccmp", stage - 1, typed.get("data", ())):
            same_size = (settings["preset"] == "paper") == (preset == "paper")
            if same_size and all(settings[n] == getattr(wanted, n) for n in names):
                path = folder / "model.safetensors"
                return adopt(path), path, f"{path}, from stage {stage - 1}"
        shipped = override(ModelConfig(), defaults)
        if preset == "small" and all(getattr(shipped, n) == getattr(wanted, n) for n in STRUCTURE):
            why = f"as runs/ has no finished stage {stage - 1}"
            return adopt(SHIPPED_CCMP), SHIPPED_CCMP, f"the shipped small model, {why}"
        raise Refusal(
            f"stage {stage} starts from stage {stage - 1}: train that first with the same model "
            "flags, or give --checkpoint" + ", or skip it with --no-probe" * (stage == 2)
        )
    return new_ccmp(wanted), None, f"{wanted.backbone} with fresh heads"


class CCMPObjective(nn.Module):
    """The network and its losses as one module, since DDP must see both passes of the cycle."""

    def __init__(self, model: CCMP, stage: int, defaults: Typed, typed: Typed) -> None:
        super().__init__()
        self.model, self.stage = model, stage
        self.loss_cfg = override(LossConfig(), defaults, typed)
        self.pair_cfg = override(PairConfig(), defaults, typed)
        self.settings = vars(model.cfg) | vars(self.loss_cfg) | vars(self.pair_cfg)
        self.chosen_by = "val_va" if stage == 3 else "val_iou"
        self.blocks = [*model.backbone.blocks]
        self.for_muon: list[nn.Parameter] = []
        model.set_stage(stage)
        model.backbone.recompute = model.extractor.recompute = typed.get("recompute", False)

    def examples(self, datasets: list[list[Scene]], seed: int, training: bool) -> Pairs:
        cfg = self.pair_cfg
        if not training:  # whole frames of one instant, as at test time
            cfg = replace(
                cfg, same_view=False, relaxed=False, absent=0.25, synthetic=0, augment="none"
            )
            if not all(any(scene.queries() for scene in scenes) for scenes in datasets):
                cfg = replace(cfg, same_view=True, relaxed=True)
        side = cfg.side if training and cfg.side else self.model.cfg.size
        pairs = Pairs(datasets, cfg, round_up(side, self.model.backbone.cfg.patch), seed)
        if training and not cfg.strangers and not any(hidden.groups for _, hidden in pairs.urns):
            # With no absence to learn from, the head would learn to say "visible" to everything.
            if self.stage == 3:
                raise Refusal("no object is hidden in any view of the data; raise --strangers")
            self.loss_cfg = replace(self.loss_cfg, visibility_weight=0.0)
        return pairs

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        source, query, target, mask = (
            batch[k] / 255 for k in ("source", "query", "target", "mask")
        )
        pair, visible = self.model.pair(source, target), mask.flatten(1).any(1).float()
        if self.stage == 3:
            predictions = self.model.with_auxiliary(pair, query)
            final, auxiliary = (visibility_loss(p.visibility, visible) for p in predictions)
            return {"loss": final + self.loss_cfg.aux_weight * auxiliary}
        return ccmp_loss(self.model, pair, query, mask, visible, self.loss_cfg)

    def validate(self, batch: Batch) -> list[dict]:
        """One row for each example."""
        source, query, target = (batch[key] / 255 for key in ("source", "query", "target"))
        prediction = self.model(self.model.pair(source, target), query)
        found, truth = (prediction.logits > 0).cpu().numpy(), (batch["mask"] > 127).cpu().numpy()
        return [
            {
                "iou": metrics.iou(*metrics.overlap(t, f)),
                "visible": t.any(),
                "confidence": c,
                "mask": f[0],
            }
            for t, f, c in zip(truth, found, prediction.visibility.sigmoid().tolist(), strict=True)
        ]

    def scores(self, rows: list[dict]) -> dict[str, float]:
        ious = [row["iou"] for row in rows if row["visible"]] or [0.0]
        va = metrics.visibility_accuracy(
            [r["visible"] for r in rows], [r["confidence"] for r in rows]
        )
        return {"val_iou": float(np.mean(ious)), "val_va": va}

    def preview(self, example: Batch, row: dict) -> np.ndarray:
        source, target = (example[key].permute(1, 2, 0).numpy() for key in ("source", "target"))
        query, truth = (example[key][0].numpy() > 127 for key in ("query", "mask"))
        caption = f"IoU {row['iou']:.2f}" if row["visible"] else "absent"
        caption += f", confidence {row['confidence']:.2f}"
        return side_by_side(
            overlay(source, query, QUERY, 280),
            overlay(target, row["mask"], FOUND, 280, truth, caption),
        )

    def save(self, path: Path, half: bool, **facts: object) -> None:
        save_ccmp(path, self.model, half, **facts)
