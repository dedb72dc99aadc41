"""What --data means: recognise each layout, and divide it for training, validation and testing."""

import hashlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

from config import DataConfig
from errors import Refusal
from formats.folders import read_folders
from formats.labels import read_manifest, with_labels
from formats.record import Split
from render.dataset import built_in


def recognise(root: Path) -> str:
    """download or segswap (both Ego-Exo4D), handal, folders, or curated labels for one of them."""
    if not root.is_dir():
        raise Refusal(f"{root} is not a folder; give --data the dataset's top folder")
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
        raise Refusal(f"{root} has nothing usable in its {split.name} split ({why})")
    return split


def hold_out(split: Split) -> tuple[Split, Split]:
    """About a tenth of the scenes, at least one, chosen by a hash of their names."""
    draws = [int(hashlib.sha256(s.recording.encode()).hexdigest(), 16) for s in split.scenes]
    held = {d for d in draws if d % 10 == 0}
    if not held or held == set(draws):
        held = {min(draws)}
    if held == set(draws):
        raise Refusal(f"{split.name} has one scene, and validation needs another; add --val-data")
    train, val = (
        [s for s, d in zip(split.scenes, draws, strict=True) if (d in held) == side]
        for side in (False, True)
    )
    return replace(split, scenes=train), Split(f"part of {split.name}", split.layout, val)


def rendered(name: str) -> Split:
    return replace(read_folders(built_in(name)), name=f"rendered {name}")


def training_splits(
    cfg: DataConfig, val_data: tuple[Path, ...], videos: bool = False
) -> tuple[list[Split], list[Split]]:
    """Nothing here reads a test split."""
    training, validation = [], [usable(read_split(p, "val", cfg.splits), p) for p in val_data]
    if not cfg.data:
        kind = " videos" * videos
        return [rendered("train" + kind)], validation or [rendered("val" + kind)]
    for root in cfg.data:
        split = usable(read_split(root, "train", cfg.splits), root)
        if not val_data:
            val = read_split(root, "val", cfg.splits) if split.layout == "egoexo" else None
            if not (val and val.scenes):
                split, val = hold_out(split)
            validation.append(val)
        training.append(split)
    return training, validation


def test_split(cfg: DataConfig, split: str | None, videos: bool = False) -> Split:
    """Everything under --data as one split. Ego-Exo4D without test annotations gives its val."""
    if not cfg.data:
        return rendered("test videos" if videos else "test")
    parts = []
    for root in cfg.data:
        part = read_split(root, split or "test", cfg.splits)
        if not (split or part.scenes or part.unread) and part.layout == "egoexo":
            part = read_split(root, "val", cfg.splits)
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    if any(part.layout != "folders" for part in parts):
        raise Refusal("a benchmark is scored alone; give --data once")
    scenes = [scene for part in parts for scene in part.scenes]
    if (most := Counter(scene.name for scene in scenes).most_common(1)[0])[1] > 1:
        raise Refusal(f"two --data folders hold a scene named {most[0]}; rename one")
    return Split(" + ".join(part.name for part in parts), "folders", scenes)


def describe(split: Split) -> str:
    text = f"{split.name} ({len(split.scenes)} scenes"
    reasons = Counter(why.partition(":")[0] for why in split.skipped.values())
    return text + "".join(f", {count} skipped as {why}" for why, count in reasons.items()) + ")"
