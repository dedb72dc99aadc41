"""Score a model in training on held-out examples, and draw the first few."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from common.masks import jaccard, overlap
from common.runtime import Batch, Runtime
from flow import Prompt, SamplerConfig, XTrack, XTrackConfig, sample
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.record import Scene
from model import CCMP, Prediction, View
from scoring import metrics
from small.pairs import SmallPairConfig, SmallPairs
from small.threshold import diptych_masks
from small.xtrack import AS_AT_INFERENCE, SmallClips
from training.loader import SpeedConfig, load_batches, micro_batches

PREVIEWS = 8
KEPT_VIEWS = 48  # each takes a few megabytes
Row = dict[str, Any]  # what is found out about one example; "mask" is for its preview


def two_columns(pictures: list[np.ndarray]) -> np.ndarray:
    """Pictures of one height and any widths, on a white sheet."""
    height = len(pictures[0])
    width = max(picture.shape[1] for picture in pictures)
    sheet = np.full(((len(pictures) + 1) // 2 * height, 2 * width, 3), 255, np.uint8)
    for i, picture in enumerate(pictures):
        top = i // 2 * height
        left = i % 2 * width
        sheet[top : top + height, left : left + picture.shape[1]] = picture
    return sheet


class Validation(ABC):
    examples: Dataset[Batch]
    chosen_by = "val_iou"  # the score by which the best checkpoint is kept

    @abstractmethod
    def rows(self, batch: Batch) -> list[Row]: ...

    @abstractmethod
    def scores(self, rows: list[Row]) -> dict[str, float]: ...

    @abstractmethod
    def preview(self, example: Batch, row: Row) -> np.ndarray: ...

    @torch.no_grad()
    def run(
        self, count: int, speed: SpeedConfig, runtime: Runtime
    ) -> tuple[dict[str, float], np.ndarray]:
        """The scores of the first `count` examples, and a sheet of previews."""
        workers = speed.workers if count > 128 else 0  # starting them would take longer
        indices = micro_batches(count, speed.micro_batch, runtime)
        rows: list[Row] = []
        for batch in chain.from_iterable(load_batches(self.examples, indices, workers, runtime)):
            with runtime.autocast():
                rows += self.rows(batch)
            for row in rows[PREVIEWS:]:
                row.pop("mask", None)
        rows = [row for part in runtime.gather(rows) for row in part]

        pictures = [self.preview(self.examples[i], row) for i, row in enumerate(rows[:PREVIEWS])]
        return self.scores(rows), two_columns(pictures)


class PairValidation(Validation):
    """CCMP, on whole frames of one instant as at test time. A quarter lack the object."""

    def __init__(
        self, model: CCMP, datasets: list[list[Scene]], cfg: SmallPairConfig, chosen_by: str
    ) -> None:
        self.model = model
        self.chosen_by = chosen_by
        self.views: dict[bytes, View] = {}  # by the hash of the picture
        cfg = replace(cfg, same_view=False, relaxed=False, absent=0.25, augment="none")
        cfg = replace(cfg, synthetic=0, cameras=0)
        all_have_two_views = all(any(scene.queries() for scene in scenes) for scenes in datasets)
        if not all_have_two_views:
            cfg = replace(cfg, same_view=True, relaxed=True)
        self.examples = SmallPairs(datasets, cfg, model.cfg.size, seed=0)

    def view(self, picture: Tensor) -> View:
        """picture: (3, H, W) uint8. The first few are kept, with their frozen features."""
        key = hashlib.sha256(picture.cpu().numpy().tobytes()).digest()
        view = self.views.get(key) or self.model.view(picture[None] / 255)
        if len(self.views) < KEPT_VIEWS:
            self.views[key] = view
        return view

    def predict(self, batch: Batch) -> Prediction:
        queries = batch["query"] / 255  # (B, 1, H, W)
        if self.model.tunes_extractor:
            pair = self.model.pair(batch["source"] / 255, batch["target"] / 255)
            return self.model(pair, queries)
        # Pictures recur, for other objects and at every validation.
        each = []
        for source, query, target in zip(batch["source"], queries, batch["target"], strict=True):
            pair = self.model.pair_of(self.view(source), self.view(target))
            each.append(self.model(pair, query[None]))
        logits = torch.cat([one.logits for one in each])
        return Prediction(logits, torch.cat([one.visibility for one in each]))

    def rows(self, batch: Batch) -> list[Row]:
        prediction = self.predict(batch)
        masks = (prediction.logits[:, 0] > 0).cpu().numpy()  # (B, H, W)
        truths = (batch["mask"][:, 0] > 127).cpu().numpy()
        confidences = prediction.visibility.sigmoid().tolist()
        return [
            {
                "iou": metrics.iou(*overlap(truth, mask)),
                "visible": truth.any(),
                "confidence": confidence,
                "mask": mask,
            }
            for truth, mask, confidence in zip(truths, masks, confidences, strict=True)
        ]

    def scores(self, rows: list[Row]) -> dict[str, float]:
        ious = [row["iou"] for row in rows if row["visible"]] or [0.0]
        visible = [row["visible"] for row in rows]
        confidence = [row["confidence"] for row in rows]
        va = metrics.visibility_accuracy(visible, confidence)
        return {"val_iou": float(np.mean(ious)), "val_va": va}

    def preview(self, example: Batch, row: Row) -> np.ndarray:
        source = example["source"].permute(1, 2, 0).numpy()
        target = example["target"].permute(1, 2, 0).numpy()
        query = example["query"][0].numpy() > 127
        truth = example["mask"][0].numpy() > 127
        caption = f"IoU {row['iou']:.2f}" if row["visible"] else "absent"
        caption += f", confidence {row['confidence']:.2f}"
        return side_by_side(
            overlay(source, query, QUERY, 280),
            overlay(target, row["mask"], FOUND, 280, truth, caption),
        )


class ClipValidation(Validation):
    """XTrack, in the target view. It samples masks, since a model that only copies the outlines in
    z_t also has a low flow loss."""

    def __init__(self, model: XTrack, datasets: list[list[Scene]], net: XTrackConfig) -> None:
        self.model = model
        self.examples = SmallClips(datasets, AS_AT_INFERENCE, net, model.token, seed=0)

    def rows(self, batch: Batch) -> list[Row]:
        prompt = Prompt.of(batch)
        scores = sample(self.model, batch["video"], batch["split"], prompt, SamplerConfig())
        rows = []
        for i, split in enumerate(batch["split"].tolist()):
            masks = diptych_masks(scores[i, 0], split).cpu().numpy()  # (T, H, W)
            truths = (batch["masks"][i, 0] > 127).cpu().numpy()
            known = batch["known"][i, 0, :, 0, -1].cpu().numpy()  # (T,), in the target view
            pairs = zip(truths[known, :, split:], masks[known, :, split:], strict=True)
            frames = [(jaccard(truth, mask), truth.any(), mask.any()) for truth, mask in pairs]
            rows.append({"frames": frames, "mask": masks[-1]})
        return rows

    def scores(self, rows: list[Row]) -> dict[str, float]:
        ious, visible, found = np.array([frame for row in rows for frame in row["frames"]]).T
        iou = (ious * visible).sum() / max(1, visible.sum())
        return {"val_iou": float(iou), "val_va": metrics.visibility_accuracy(visible, found)}

    def preview(self, example: Batch, row: Row) -> np.ndarray:
        """The first frame with the query, and the last with the answer."""
        video = example["video"].permute(1, 2, 3, 0).numpy()  # (T, H, W, 3)
        query = example["mask"][0, 0].numpy() > 127
        truth = example["masks"][0, -1].numpy() > 127
        return side_by_side(
            overlay(video[0], query, QUERY, 160), overlay(video[-1], row["mask"], FOUND, 160, truth)
        )
