"""What XTrack gives the training loop: its starting weights, its loss, and its validation."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import metrics
from clips import Clips
from config import (
    AS_AT_INFERENCE,
    SHIPPED_XTRACK,
    ClipConfig,
    FlowLossConfig,
    SamplerConfig,
    XTrackConfig,
)
from diptych import Prompt
from dit import Probe
from errors import Refusal
from flags import Typed, override, refuse_changes
from flow import Clip, Query, XTrack, interpolate, masks_of
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.record import Scene
from losses import alignment_loss, flow_loss, latent_cycle_loss, negative_loss
from runs import training_runs
from tensors import checkpoint_file, read_tensors
from xtrack_checkpoint import load_xtrack, new_xtrack, resized, save_xtrack

Batch = dict[str, Tensor]
Parts = TypeVar("Parts", Clip, Prompt, Query)
STRUCTURE = ("rank", "noise", "cut_out", "crop", "crop_tokens", "cue")  # fixed once trained
GROUNDING = ("align_weight", "negative_weight")  # with the crop, what tells Table 2's rows apart


def on_wan(typed: Typed) -> bool:
    """Whether the flags ask for Wan2.1, which the small preset's settings would ruin."""
    if path := typed.get("checkpoint"):
        return read_tensors(checkpoint_file(path), "xtrack")[1]["model"]["base"] != "none"
    return typed.get("base", "none") != "none"


def starting_point(stage: int, defaults: Typed, typed: Typed) -> tuple[XTrack, Path | None, str]:
    """The model that a stage starts from, its file if it has one, and a line that says which."""
    if "base" in typed and Path(typed["base"]).exists():  # to be found from any directory
        typed = typed | {"base": str(Path(typed["base"]).resolve())}
    wanted = override(XTrackConfig(), defaults, typed)

    def adopt(path: Path, why: str = "") -> tuple[XTrack, Path, str]:
        model = load_xtrack(path, typed.get("base"))
        refuse_changes(path, model.cfg, typed, STRUCTURE)
        model.cfg = override(model.cfg, typed)
        return resized(model, model.cfg.size), path, f"{path}{why}"

    if path := typed.get("checkpoint"):
        return adopt(checkpoint_file(path))
    if stage == 2 and typed.get("probe", True):
        row = vars(wanted) | vars(override(FlowLossConfig(), defaults, typed))
        for folder, settings in training_runs("xtrack", 1, typed.get("data", ())):
            settings = vars(XTrackConfig()) | settings
            same = all(settings[name] == row[name] for name in ("base", *STRUCTURE))
            if same and all(bool(settings[name]) == bool(row[name]) for name in GROUNDING):
                return adopt(folder / "model.safetensors", ", from stage 1")
        if wanted.base == "none" and not {*STRUCTURE, *GROUNDING} & set(typed):
            return adopt(SHIPPED_XTRACK, ", as runs/ has no finished stage 1")
        raise Refusal(
            "stage 2 starts from stage 1: train that first with the same model flags, or give "
            "--checkpoint, or skip it with --no-probe"
        )
    if wanted.base == "none":
        return new_xtrack(wanted), None, "a small DiT, from nothing"
    if not (path := typed.get("prompt", Path("runs/prepare-wan/prompt.safetensors"))).is_file():
        raise Refusal(f"{path} does not exist; run prepare_wan.py once, and give --prompt its file")
    model = new_xtrack(wanted, read_tensors(path, "prompt")[0]["prompt"])
    return model, None, f"{wanted.base} with LoRA" if wanted.rank else "Wan's DiT, from nothing"


def some(parts: Parts, chosen: Tensor) -> Parts:
    return type(parts)(*(part[chosen] for part in parts))


def foreground_probe(cover: Tensor, left: Tensor) -> tuple[Probe, Tensor]:
    """F and w of Eq. 6: a probe, and which of its rows (B, R) are in F and not padding.

    cover: (B, 1, Tz, rows, columns), the share of each token that the object covers. Each view's
    is scaled to a peak of 1, or an object that fills no token by half would have no F.
    """
    w, there = ((cover * side).flatten(1) for side in (left, ~left))
    w, there = (x / x.amax(1, keepdim=True).clamp(min=1e-6) for x in (w, there))
    inside = (there > 0.5) & w.any(1, keepdim=True)
    count = 32 * (1 + int(inside.sum(1).max()) // 32)  # few shapes, for torch.compile
    rows = there.topk(min(count, there.shape[1])).indices
    return Probe(rows, w), inside.gather(1, rows)


class XTrackObjective(nn.Module):
    """The network and its losses as one module, since DDP must see all three passes."""

    chosen_by = "val_iou"

    def __init__(self, model: XTrack, stage: int, defaults: Typed, typed: Typed) -> None:
        super().__init__()
        self.model, self.stage = model, stage
        self.loss_cfg = override(FlowLossConfig(), defaults, typed)
        self.clip_cfg = override(ClipConfig(), defaults, typed)
        self.settings = vars(model.cfg) | vars(self.loss_cfg) | vars(self.clip_cfg)
        self.blocks = list(model.dit.blocks)
        model.dit.recompute = (defaults | typed).get("recompute", False)
        matrices = [p for p in model.dit.blocks.parameters() if p.ndim == 2 and p.requires_grad]
        self.for_muon = matrices if self.loss_cfg.muon else []

    def examples(self, datasets: list[list[Scene]], seed: int, training: bool) -> Clips:
        net = replace(self.model.cfg, frames=1) if self.stage == 1 else self.model.cfg
        cfg = self.clip_cfg if training else AS_AT_INFERENCE
        return Clips(datasets, cfg, net, self.model.token, seed)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        model, cfg, split, t = self.model, self.loss_cfg, batch["split"], batch["t"]
        clip = model.clip(batch["video"], split, batch["seed"].tolist())
        z_mask, masks = model.encode(batch["masks"], split), batch["masks"] / 255
        query = model.query(Prompt.of(batch), batch["video"], split)
        labelled = batch["known"].expand_as(masks).float()
        known, cover = model.pool(labelled, model.cell) == 1, model.pool(masks, model.cell)
        left = model.on_left(split, z_mask.shape[-1], model.cell)

        probe = None
        if cfg.align_weight:
            tokens = model.pool(masks * labelled, model.token)
            probe, inside = foreground_probe(tokens, left[..., ::2])
        z_t = interpolate(clip.z_0, z_mask, t)
        v, p = model(z_t, t, clip, query.times(batch["asked"]), probe)
        weight = known * (1 + (cfg.object_weight - 1) * (cover > 0))
        terms = {"flow": flow_loss(v, clip.z_0, z_mask, weight)}
        if probe:
            terms["align"] = alignment_loss(p, inside, cfg.gamma) * batch["asked"]

        # Later than t = 0 the input shows the answer, so only examples at 0 get a second pass.
        estimate = z_t + v
        if cfg.negative_weight:
            terms["negative"] = torch.zeros_like(t)
            others = model.pool(batch["other_masks"] / 255, model.cell)
            objects = torch.maximum(cover, others) * known * ~left
            if (chosen := batch["has_other"] & objects.flatten(1).any(1)).any():
                prompt = some(Prompt.of(batch, "other_"), chosen)
                other = model.query(prompt, batch["video"][chosen], split[chosen])
                wrong = model.estimate(some(clip, chosen), other)
                terms["negative"][chosen] = negative_loss(
                    estimate[chosen], wrong, objects[chosen], cfg.margin
                )
        if cfg.cycle_weight:
            terms["cycle"] = torch.zeros_like(t)
            if (chosen := batch["second_pass"] & (cover * ~left)[:, :, 0].flatten(1).any(1)).any():
                back, asked_back = model.turned_round(
                    some(clip, chosen), some(query, chosen), estimate[chosen]
                )
                home = model.swap(model.estimate(back, asked_back), back.split)
                terms["cycle"][chosen] = latent_cycle_loss(
                    home, z_mask[chosen], (left * weight)[chosen]
                )
        weights = {"align": cfg.align_weight, "negative": cfg.negative_weight}
        weights |= {"flow": 1.0, "cycle": cfg.cycle_weight}
        return {"loss": torch.stack([weights[k] * terms[k] for k in terms]).sum(0), **terms}

    def validate(self, batch: Batch) -> list[dict]:
        """One row for each example, from sampled masks. A low flow loss can be mere tracing."""
        prompt = Prompt.of(batch)
        scores = self.model.predict(batch["video"], batch["split"], prompt, SamplerConfig())
        rows = []
        for i, at in enumerate(batch["split"].tolist()):
            masks = masks_of(scores[i, 0], at).cpu()
            known = batch["known"][i, 0, :, 0, -1].cpu()
            found, truth = (
                x[known, :, at:].numpy() for x in (masks, batch["masks"][i, 0].cpu() > 127)
            )
            frames = [
                (metrics.jaccard(t, f), t.any(), f.any()) for t, f in zip(truth, found, strict=True)
            ]
            rows.append({"frames": frames, "mask": masks[-1].numpy()})
        return rows

    def scores(self, rows: list[dict]) -> dict[str, float]:
        """In the target view, at the diptych's size."""
        ious, visible, found = np.array([frame for row in rows for frame in row["frames"]]).T
        iou = (ious * visible).sum() / max(1, visible.sum())
        return {"val_iou": float(iou), "val_va": metrics.visibility_accuracy(visible, found)}

    def preview(self, example: Batch, row: dict) -> np.ndarray:
        """The first frame with the query, and the last with the answer."""
        first, last = example["video"][:, [0, -1]].permute(1, 2, 3, 0).numpy()
        query, truth = (example[key][0, -1].numpy() > 127 for key in ("mask", "masks"))
        return side_by_side(
            overlay(first, query, QUERY, 160), overlay(last, row["mask"], FOUND, 160, truth)
        )

    def save(self, path: Path, half: bool, **facts: object) -> None:
        save_xtrack(path, self.model, half, **facts)
