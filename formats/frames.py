"""A photo, a frame folder, an animation or a video, as one kind of thing: frames with times.

A file is what Pillow or FFmpeg finds it to be, whatever its suffix.
"""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from common.errors import UserError
from common.files import listing
from formats.images import ImageLike, identify, is_animated, open_header, read_photo, reading
from formats.numbering import Numbering, number_frames, on_one_count

# In a folder, a file with one of these is read without a look inside, and is refused if damaged.
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg")
LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")  # that file managers leave
VideoLike = ImageLike | Sequence[ImageLike]  # a path, a picture, a list of them, or (T, H, W, 3)


class Frames(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> np.ndarray:
        """(H, W, 3) uint8, as displayed."""

    @property
    def times(self) -> np.ndarray | None:
        """Seconds from the first frame; None where the files do not say."""


@dataclass(frozen=True)
class Stills:
    """A frame folder, or one photo."""

    numbering: Numbering
    unread: tuple[Path, ...] = ()  # what else the folder holds
    times = None

    @property
    def paths(self) -> list[Path]:
        return self.numbering.paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_photo(self.paths[index])

    def sides(self, index: int) -> list[int]:
        """From the header alone, so the shorter first: EXIF may turn the picture."""
        with reading(self.paths[index]), open_header(self.paths[index]) as image:
            return sorted(image.size)

    def check_sizes(self) -> None:
        first = self.sides(0)
        for index, path in enumerate(self.paths):
            if self.sides(index) != first:
                raise UserError(
                    f"{path} differs in size from {self.paths[0].name}; give all frames one size"
                )


@dataclass(frozen=True)
class InMemory:
    pictures: Sequence[ImageLike] | np.ndarray
    times = None

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_photo(self.pictures[index])


class Animation:
    """An animated GIF, PNG, WebP or AVIF, or a TIFF's stack of pages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), open_header(path) as image:
            poster = int(image.info.get("default_image", 0))  # a PNG's, which is never played
            self.pages = range(poster, getattr(image, "n_frames", 1))

    def page(self, number: int) -> Image.Image:
        with reading(self.path):
            image = animation_for(self, os.getpid(), threading.get_ident())
            if number < image.tell():  # a frame may be drawn over the ones before it
                animation_for.cache_clear()
                return self.page(number)
            image.seek(number)
            return image.copy()

    @cached_property
    def times(self) -> np.ndarray | None:
        durations = [self.page(number).info.get("duration", 0) for number in self.pages[:-1]]
        return np.cumsum([0, *durations]) / 1000 if all(durations) else None

    def __len__(self) -> int:
        return len(self.pages)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_photo(self.page(self.pages[index]))


@lru_cache(maxsize=4)
def animation_for(animation: Animation, process: int, thread: int) -> Image.Image:
    """Processes and threads never share an open file."""
    return open_header(animation.path)


def entries(folder: Path) -> list[Path]:
    return [path for path in listing(folder) if path.name.lower() not in LITTER]


def is_picture(path: Path) -> bool:
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return True
    return path.is_file() and open_picture(path) is not None


def open_picture(path: Path) -> Frames | None:
    """None if it is not Pillow's to read."""
    with reading(path):
        image = identify(path)
        if image is None:
            return None
        with image:
            # Pillow knows these two kinds of video, but gives one frame at most.
            if image.format == "MPEG" or path.suffix.lower() in (".mjpeg", ".mjpg"):
                return None
            return Animation(path) if is_animated(image) else Stills(number_frames([path]))


def open_folder(folder: Path) -> Stills:
    pictures = []
    unread = []
    for path in entries(folder):
        if is_picture(path):
            pictures.append(path)
        else:
            unread.append(path)
    if not pictures:
        raise UserError(f"{folder} holds no frames; expected pictures such as 00000.jpg in it")
    return Stills(number_frames(pictures), tuple(unread))


def open_frames(path: Path) -> Frames:
    if path.is_dir():
        return open_folder(path)
    picture = open_picture(path)
    if picture is not None:
        return picture
    from formats.video import Video  # photos need not wait for FFmpeg to load

    return Video(path)


def name_unread(paths: list[Path]) -> None:
    if paths:
        more = f", and {len(paths) - 10} more" if len(paths) > 10 else ""
        print(f"not read: {', '.join(map(str, paths[:10]))}{more}")


def open_input(path: Path) -> Frames:
    """A source or a target, with a folder checked before any work is done on it."""
    frames = open_frames(path)
    if isinstance(frames, Stills):
        frames.check_sizes()
        name_unread(list(frames.unread))
        missing = int(ticks(frames)[-1]) + 1 - len(frames)
        if missing:
            print(f"{path} skips numbers, which are taken for {missing} dropped frames")
    return frames


def open_given(name: str, source: VideoLike) -> Frames:
    """A view, as the Python interface takes it."""
    if isinstance(source, str | Path):
        frames = open_frames(Path(source))
        if isinstance(frames, Stills):
            frames.check_sizes()
        return frames
    if isinstance(source, Image.Image) or (isinstance(source, np.ndarray) and source.ndim < 4):
        return InMemory([source])
    if not isinstance(source, Sequence | np.ndarray) or not len(source):
        raise UserError(f"view {name} has no frames; give a path, or a list of pictures")
    return InMemory(source)


def is_photo(path: Path, frames: Frames) -> bool:
    return isinstance(frames, Stills) and not path.is_dir()


def frame_names(path: Path, frames: Frames) -> list[str]:
    """A folder's own, without their suffixes. Those of a file are numbered from 00000."""
    if isinstance(frames, Stills) and path.is_dir():
        return [frame.stem for frame in frames.paths]
    return [f"{i:05d}" for i in range(len(frames))]


def ticks(frames: Frames) -> np.ndarray:
    return frames.numbering.ticks if isinstance(frames, Stills) else np.arange(len(frames))


def clock(frames: Frames, other: Frames, fps: float | None) -> np.ndarray:
    """Seconds for each frame. A frame folder runs at --fps, or else as the other video does."""
    if frames.times is not None:
        return frames.times
    if not fps and other.times is not None and len(other) > 1:
        fps = (len(other) - 1) / other.times[-1]
    return ticks(frames) / (fps or 30)


def clocks(
    source: Frames, target: Frames, fps: float | None, offset: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Both on the source's clock. Unless there is an offset, two folders pair by their numbers."""
    if offset is None and isinstance(source, Stills) and isinstance(target, Stills):
        counts = on_one_count(source.numbering, target.numbering)
        if counts:
            if abs(counts[1][0]) >= 0.5:
                print("frames are paired by number; add --offset 0 if both began together")
            return counts[0] / (fps or 30), counts[1] / (fps or 30)
    return clock(source, target, fps), clock(target, source, fps) + (offset or 0)
