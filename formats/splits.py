"""What --data means: recognise each layout, and divide it for training, validation and testing."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.errors import UserError
from common.flags import flag
from formats.folders import read_folders
from formats.labels import read_manifest, with_labels
from formats.record import Split


@dataclass(frozen=True)
class DataConfig:
    """Data"""

    data: tuple[Path, ...] = flag(
        (), "scenes, Ego-Exo4D or HANDAL-X; repeatable (default: rendered)"
    )
    splits: Path | None = flag(None, "the Ego-Exo4D benchmark's split.json")


def recognise(root: Path) -> str:
    """download or segswap (both Ego-Exo4D), handal, folders, or curated labels for one of them."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; give --data the dataset's top folder")
    marks = {
        "curated": ["labels/*/*/*.jsonl"],
        "download": ["annotations/relations_*.json", "relations_*.json"],
        "handal": ["handal_*_visual.json"],
        "folders": ["views", "*/views"],
        "segswap": ["*/annotation.json"],
    }
    return next((kind for kind in marks if any(any(root.glob(m)) for m in marks[kind])), "folders")


def read_split(root: Path, split: str, splits: Path | None = None) -> Split:
    """A folder of scenes has no splits, and comes whole."""
    kind = recognise(root)
    if kind == "folders":
        return read_folders(root)
    if kind == "curated":
        data, own_splits = read_manifest(root)
        if recognise(data) == "folders":  # curation passed over the same scenes
            return with_labels(read_folders(data, skip_bad=True), root)
        return with_labels(read_split(data, split, splits or own_splits), root)
    from formats import egoexo, handal  # users' photos need not wait for FFmpeg to load

    if kind == "handal":
        return handal.read_handal(root, split)
    return (egoexo.read_download if kind == "download" else egoexo.read_segswap)(
        root, split, splits
    )


def underlying(root: Path) -> str:
    """The kind of dataset, looking through any curated labels."""
    kind = recognise(root)
    return recognise(read_manifest(root)[0]) if kind == "curated" else kind


def usable(split: Split, root: Path) -> Split:
    if not split.scenes:
        why = next(iter(split.skipped.values()), "it has no annotations")
        raise UserError(f"{root} has nothing usable in its {split.name} split ({why})")
    return split


def hold_out(split: Split) -> tuple[Split, Split]:
    """About a tenth of the scenes, at least one, chosen by a hash of their names."""
    draws = [int(hashlib.sha256(s.recording.encode()).hexdigest(), 16) for s in split.scenes]
    held = {d for d in draws if d % 10 == 0}
    if not held or held == set(draws):
        held = {min(draws)}
    if held == set(draws):
        raise UserError(f"{split.name} has one scene, and validation needs another; add --val-data")
    train, val = (
        [s for s, d in zip(split.scenes, draws, strict=True) if (d in held) == side]
        for side in (False, True)
    )
    return replace(split, scenes=train), Split(f"part of {split.name}", split.layout, val)


def training_splits(cfg: DataConfig, val_data: tuple[Path, ...]) -> tuple[list[Split], list[Split]]:
    """Nothing here reads a test split."""
    training, validation = [], [usable(read_split(p, "val", cfg.splits), p) for p in val_data]
    for root in cfg.data:
        split = usable(read_split(root, "train", cfg.splits), root)
        if not val_data:
            val = read_split(root, "val", cfg.splits) if split.layout == "egoexo" else None
            if not (val and val.scenes):
                split, val = hold_out(split)
            validation.append(val)
        training.append(split)
    return training, validation


def evaluation_split(cfg: DataConfig, split: str | None) -> Split:
    """Everything under --data as one split. Ego-Exo4D without test annotations gives its val."""
    parts = []
    for root in cfg.data:
        part = read_split(root, split or "test", cfg.splits)
        if not (split or part.scenes or part.unread) and part.layout == "egoexo":
            part = read_split(root, "val", cfg.splits)
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    if any(part.is_benchmark for part in parts):
        raise UserError("a benchmark is scored alone; give --data once")
    scenes = [scene for part in parts for scene in part.scenes]
    if (most := Counter(scene.name for scene in scenes).most_common(1)[0])[1] > 1:
        raise UserError(f"two --data folders hold a scene named {most[0]}; rename one")
    return Split(" + ".join(part.name for part in parts), "folders", scenes)


def read_videos(root: Path, names: Sequence[str], splits: Path | None) -> Split:
    """For curation: a folder's readable scenes, or these splits of Ego-Exo4D's download as one."""
    kind = recognise(root)
    if kind == "folders":
        return read_folders(root, skip_bad=True)
    if kind != "download":
        raise UserError(f"{root} holds no videos; give the folder layout or Ego-Exo4D's download")
    parts = [read_split(root, name, splits) for name in names]
    scenes = {scene.name: scene for part in parts for scene in part.scenes}
    skipped = {name: why for part in parts for name, why in part.skipped.items()}
    name = " and ".join(part.name for part in parts)
    return Split(name, "egoexo", list(scenes.values()), skipped)


def describe(split: Split) -> str:
    text = f"{split.name} ({len(split.scenes)} scenes"
    reasons = Counter(why.partition(":")[0] for why in split.skipped.values())
    return text + "".join(f", {count} skipped as {why}" for why, count in reasons.items()) + ")"
