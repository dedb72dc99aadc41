"""A training run's inputs, known by what they hold, so that they may move but not change."""

from pathlib import Path

from common.files import fingerprint
from common.runs import Settings
from formats.labels import read_manifest
from formats.splits import DataConfig, recognise

VIEWS = "[Vv][Ii][Ee][Ww][Ss]"  # a scene's folders are read in any letter case
MASKS = "[Mm][Aa][Ss][Kk][Ss]"
# By the kind of dataset. A benchmark's terabytes of pictures are taken to stay as they came.
DATA_FILES = {
    "folders": [VIEWS, MASKS, f"*/{VIEWS}", f"*/{MASKS}"],
    "download": ["relations_*.json", "annotations/relations_*.json"],
    "segswap": ["split.json", "*/annotation.json"],
    "handal": ["handal_*_visual.json"],
}
PRETRAINED = ("backbone", "extractor", "base")  # the settings that name weights


def dataset_fingerprint(root: Path) -> str:
    patterns = DATA_FILES.get(recognise(root), ["[!.]*"])
    return fingerprint(*(path for pattern in patterns for path in sorted(root.glob(pattern))))


def data_contents(cfg: DataConfig) -> Settings:
    """Curated labels count as their dataset, with the labels apart."""
    datasets = []
    labels = []
    splits = cfg.splits
    for root in cfg.data:
        if recognise(root) == "curated":
            labels.append(fingerprint(root / "labels"))
            root, own_splits = read_manifest(root)
            splits = splits or own_splits
        datasets.append(dataset_fingerprint(root))
    return {"data": datasets, "labels": labels, "splits": fingerprint(splits) if splits else None}


def weights_fingerprint(name: str | None) -> str | None:
    """A hub model is known by its name."""
    if not name or not Path(name).expanduser().exists():
        return name
    path = Path(name).expanduser()
    if (path / "transformer").is_dir():  # Wan2.1, whose text encoder training never reads
        return fingerprint(path / "transformer", path / "vae")
    if path.is_dir():
        return fingerprint(path / "config.json", path / "model.safetensors")
    return fingerprint(path)
