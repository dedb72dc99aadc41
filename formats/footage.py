"""One video as the trackers see it, and the masks that they find in it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from common.errors import UserError
from formats import rle
from formats.images import size_text


def read_at_size(
    name: str, read: Callable[[int], np.ndarray], shape: tuple[int, int], frame: int
) -> np.ndarray:
    picture = read(frame)
    if picture.shape[:2] != shape:
        raise UserError(
            f"frame {frame} of {name} is {size_text(picture)}, unlike its first; give all frames "
            "one size"
        )
    return picture


class Footage:
    """Frames on a clock."""

    def __init__(self, name: str, read: Callable[[int], np.ndarray], times: np.ndarray) -> None:
        """times: of each frame, in seconds, on a clock that both videos share."""
        self.name = name
        self.times = times
        self.shape: tuple[int, int] = read(0).shape[:2]
        self.read: Callable[[int], np.ndarray] = partial(read_at_size, name, read, self.shape)

    def nearest(self, time: float) -> int:
        after = min(int(self.times.searchsorted(time)), len(self.times) - 1)
        before = max(after - 1, 0)
        return min(before, after, key=lambda i: abs(self.times[i] - time))

    def at(self, time: float) -> int | None:
        """The frame that shows this instant, if the camera was running."""
        first = self.times[0]
        last = self.times[-1]
        interval = (last - first) / max(1, len(self.times) - 1)
        slack = interval / 2 + 1e-6
        if first - slack <= time <= last + slack:
            return self.nearest(time)
        return None


class Sighting(NamedTuple):
    """One object in one frame."""

    mask: rle.RLE | None  # None for "not visible"
    confidence: float  # from 0 to 1: that the object is there, and that this is its mask


Kind = TypeVar("Kind", bound=Footage, covariant=True)


@dataclass
class Masklet(Generic[Kind]):
    """One object's masks in some frames of one video. A later answer replaces an earlier one."""

    footage: Kind
    frames: range
    on_write: Callable[[int], object] = lambda frame: None
    found: dict[int, rle.RLE | None] = field(default_factory=dict)  # None for "not visible"
    confidence: dict[int, float] = field(default_factory=dict)

    def put(self, frame: int, seen: Sighting) -> None:
        is_news = frame not in self.found or self.found[frame] != seen.mask
        self.found[frame] = seen.mask
        self.confidence[frame] = seen.confidence
        if is_news:
            self.on_write(frame)

    def __setitem__(self, frame: int, mask: np.ndarray | None) -> None:
        """For a mask that is given, or from a method that has no doubts."""
        code = None if mask is None else rle.encode_unless_empty(mask)
        self.put(frame, Sighting(code, float(code is not None)))

    def __getitem__(self, frame: int) -> np.ndarray:
        code = self.found.get(frame)
        return rle.decode(code) if code else np.zeros(self.footage.shape, bool)

    def shows(self, frame: int) -> bool:
        return self.found.get(frame) is not None

    def beyond(self, frame: int, step: int) -> range:
        """The frames after this one, or with a step of -1 those before it."""
        stop = self.frames.stop if step > 0 else self.frames.start - 1
        return range(frame + step, stop, step)
