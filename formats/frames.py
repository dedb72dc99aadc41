"""A photo, a frame folder or a video, as one kind of thing: numbered frames with times."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from common.errors import UserError
from common.files import listing
from formats.images import SUFFIXES, read_photo

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg")


class Frames(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> np.ndarray:
        """(H, W, 3) uint8, as displayed."""

    @property
    def times(self) -> np.ndarray | None:
        """Seconds from the first frame; None where the files do not say."""


@dataclass(frozen=True)
class Stills:
    paths: list[Path]
    times = None

    @staticmethod
    def files(folder: Path) -> list[Path]:
        return [path for path in listing(folder) if path.suffix.lower() in SUFFIXES]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_photo(self.paths[index])


def is_photo(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() not in VIDEO_SUFFIXES


def open_frames(path: Path) -> Frames:
    if is_photo(path):
        return Stills([path])
    if path.is_dir():
        files = Stills.files(path)
        if not files:
            raise UserError(f"{path} holds no frames; expected pictures such as 00000.jpg in it")
        return Stills(files)
    from formats.video import Video  # photos need not wait for FFmpeg to load

    return Video(path)


def clock(frames: Frames, other: Frames, fps: float | None) -> np.ndarray:
    """Seconds for each frame. A frame folder runs at --fps, or else as the other video does."""
    if frames.times is not None:
        return frames.times
    if not fps and other.times is not None and len(other) > 1:
        fps = (len(other) - 1) / other.times[-1]
    return np.arange(len(frames)) / (fps or 30)
