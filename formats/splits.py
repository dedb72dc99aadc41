"""What --data means: recognise each layout, and divide it for training, validation and testing."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.errors import UserError
from common.flags import flag
from formats.folders import read_folders
from formats.labels import read_manifest, with_labels
from formats.record import Scene, Split
from formats.rigs import mark_workshop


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
    for kind, patterns in marks.items():
        for pattern in patterns:
            if any(root.glob(pattern)):
                return kind
    videos = [*root.glob("takes/*/frame_aligned_videos"), *root.glob("*/frame_aligned_videos")]
    return "download" if videos else "folders"  # its reader says how to get the annotations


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
    if kind == "download":
        return egoexo.read_download(root, split, splits)
    return egoexo.read_segswap(root, split, splits)


def underlying(root: Path) -> str:
    """The kind of dataset, looking through any curated labels."""
    kind = recognise(root)
    if kind != "curated":
        return kind
    data, _ = read_manifest(root)
    return recognise(data)


def to_train_with(root: Path, name: str, splits: Path | None) -> Split:
    split = read_split(root, name, splits)
    if not split.scenes:
        why = next(iter(split.skipped.values()), "it has no annotations")
        raise UserError(f"{root} has nothing usable in its {split.name} split ({why})")
    return mark_workshop(split, root)


def stable_hash(text: str) -> int:
    return int(hashlib.sha256(os.fsencode(text)).hexdigest(), 16)


def hold_out(split: Split) -> tuple[Split, Split]:
    """About a tenth of the scenes, at least one, chosen by a hash of their recordings' names."""
    recordings = {scene.recording for scene in split.scenes}
    held = {name for name in recordings if stable_hash(name) % 10 == 0}
    if not held or held == recordings:
        held = {min(recordings, key=stable_hash)}
    if held == recordings:
        raise UserError(f"{split.name} has one scene, and validation needs another; add --val-data")
    train = [scene for scene in split.scenes if scene.recording not in held]
    val = [scene for scene in split.scenes if scene.recording in held]
    return replace(split, scenes=train), Split(f"part of {split.name}", split.layout, val)


def training_splits(cfg: DataConfig, val_data: tuple[Path, ...]) -> tuple[list[Split], list[Split]]:
    """Nothing here reads a test split."""
    training = []
    validation = [to_train_with(root, "val", cfg.splits) for root in val_data]
    for root in cfg.data:
        split = to_train_with(root, "train", cfg.splits)
        if not val_data:
            val = read_split(root, "val", cfg.splits) if split.has_official_val else None
            if val is None or not val.scenes:
                split, val = hold_out(split)
            validation.append(val)
        training.append(split)
    return training, validation


def evaluation_split(cfg: DataConfig, split: str | None) -> Split:
    """Everything under --data as one split. Ego-Exo4D without test annotations gives its val."""
    parts = []
    for root in cfg.data:
        part = read_split(root, split or "test", cfg.splits)
        is_empty = not part.scenes and not part.unread
        if not split and is_empty and part.has_official_val:
            part = read_split(root, "val", cfg.splits)
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    if any(part.is_benchmark for part in parts):
        raise UserError("a benchmark is scored alone; give --data once")
    scenes = [scene for part in parts for scene in part.scenes]
    name, count = Counter(scene.name for scene in scenes).most_common(1)[0]
    if count > 1:
        raise UserError(f"two --data folders hold a scene named {name}; rename one")
    skipped = {name: why for part in parts for name, why in part.skipped.items()}
    return Split(" + ".join(part.name for part in parts), "folders", scenes, skipped)


def read_videos(root: Path, names: Sequence[str], splits: Path | None) -> Split:
    """For curation: a folder's readable scenes, or these splits of Ego-Exo4D's download as one."""
    kind = recognise(root)
    if kind == "folders":
        return read_folders(root, skip_bad=True)
    if kind != "download":
        raise UserError(f"{root} holds no videos; give the folder layout or Ego-Exo4D's download")
    parts = [read_split(root, name, splits) for name in names]
    scenes: dict[str, Scene] = {}
    skipped: dict[str, str] = {}
    for part in parts:
        scenes |= {scene.name: scene for scene in part.scenes}
        skipped |= part.skipped
    name = " and ".join(part.name for part in parts)
    return Split(name, "egoexo", list(scenes.values()), skipped)


def small_copies(split: Split) -> dict[str, list[str]]:
    """By scene, the cameras that are read from Ego-Exo4D's 448-pixel copies, which score lower."""
    found: dict[str, list[str]] = {}
    for scene in split.scenes:
        for camera, view in scene.views.items():
            if getattr(view, "is_small_copy", False):
                found.setdefault(scene.name, []).append(camera)
    return found


def describe(split: Split) -> str:
    counts = [f"{len(split.scenes)} scenes"]
    small = small_copies(split)
    if small:
        counts.append(f"{len(small)} of them with 448-pixel copies")
    reasons = Counter(why.partition(":")[0] for why in split.skipped.values())
    counts += [f"{count} skipped as {why}" for why, count in reasons.items()]
    return f"{split.name} ({', '.join(counts)})"
