"""One video as the trackers see it, and the masks that they find in it."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from formats import rle
from formats.files import cache_folder
from pretrained.sam import VideoSam

if TYPE_CHECKING:
    from match import Picture

KEPT = 600  # frames whose SAM 2 features wait on disk for other objects and the way back
READ_BACK = 16  # frames decoded together when time runs backwards, since video only plays forwards


class Footage:
    """Frames on a clock."""

    def __init__(self, name: str, read: Callable[[int], np.ndarray], times: np.ndarray) -> None:
        """times: of each frame, in seconds, on a clock that both videos share."""
        self.name, self.read, self.times = name, read, times
        self.shape: tuple[int, int] = read(0).shape[:2]

    def nearest(self, time: float) -> int:
        after = min(int(self.times.searchsorted(time)), len(self.times) - 1)
        return min(max(after - 1, 0), after, key=lambda i: abs(self.times[i] - time))

    def at(self, time: float) -> int | None:
        """The frame that shows this instant, if the camera was running."""
        slack = (self.times[-1] - self.times[0]) / max(1, len(self.times) - 1) / 2 + 1e-6
        return (
            self.nearest(time) if self.times[0] - slack <= time <= self.times[-1] + slack else None
        )


class SamFootage(Footage):
    """Memory does not grow with its length: `kept` frames' features wait in a file."""

    picture: Callable[[int], "Picture"]  # a frame as the matcher sees it, where there is one

    def __init__(
        self,
        name: str,
        read: Callable[[int], np.ndarray],
        times: np.ndarray,
        sam: VideoSam,
        kept: int = KEPT,
    ) -> None:
        super().__init__(name, read, times)
        self.sam, self.kept = sam, kept
        cache_folder().mkdir(parents=True, exist_ok=True)
        self.store = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self.store.close)
        self.held: dict[int, int] = {}  # place in the file -> frame
        self.size = 0  # of one frame's features, in bytes

    def features(self, frame: int, backwards: bool = False) -> Tensor:
        if self.held.get(frame % self.kept) != frame:
            for i in range(max(0, frame - READ_BACK + 1) if backwards else frame, frame + 1):
                if self.held.get(i % self.kept) != i:
                    flat = self.sam.encode(self.read(i)).cpu().numpy()
                    self.size, self.held[i % self.kept] = flat.nbytes, i
                    self.store.seek(i % self.kept * self.size)
                    self.store.write(flat.data)
        self.store.seek(frame % self.kept * self.size)
        return torch.frombuffer(bytearray(self.store.read(self.size)), dtype=torch.float16)

    def follow(self, start: int, mask: np.ndarray, frames: Iterable[int]) -> Iterator[np.ndarray]:
        """The masks in `frames` of the object that `mask` marks in frame `start`."""
        encoded = (self.features(i, backwards=i < start) for i in chain([start], frames))
        for logits in self.sam.track(encoded, mask):
            yield (F.interpolate(logits[None, None], self.shape, mode="bilinear")[0, 0] > 0).numpy()


Kind = TypeVar("Kind", bound=Footage, covariant=True)


@dataclass
class Masklet(Generic[Kind]):
    """One object's masks in some frames of one video. A later answer replaces an earlier one."""

    footage: Kind
    frames: range
    on_write: Callable[[int, np.ndarray], object] = lambda frame, mask: None
    found: dict[int, rle.RLE | None] = field(default_factory=dict)  # None for "not visible"

    def __setitem__(self, frame: int, mask: np.ndarray | None) -> None:
        self.found[frame] = rle.encode(mask) if mask is not None and mask.any() else None
        self.on_write(frame, self[frame] if mask is None else mask)

    def __getitem__(self, frame: int) -> np.ndarray:
        code = self.found.get(frame)
        return rle.decode(code) if code else np.zeros(self.footage.shape, bool)

    def shows(self, frame: int) -> bool:
        return self.found.get(frame) is not None

    def beyond(self, frame: int, step: int) -> range:
        """The frames after this one, or with a step of -1 those before it."""
        return range(frame + step, self.frames.stop if step > 0 else self.frames.start - 1, step)
