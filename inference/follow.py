"""One object through one video with SAM 2, from a mask in one frame.

`Follower` is SAM 2 as published: every frame, whole. `QuickFollower` is ours. It shows SAM 2 a
window that moves with the object, which keeps a small object's detail at a fraction of the cost,
and it leaves to optical flow (motion.py) the frames in which little happens.

Boxes and windows are (2, 2): the corners [[x0, y0], [x1, y1]], in pixels.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.flags import flag
from common.gpu import download
from common.pixels import mask_tensor
from formats import rle
from formats.footage import Footage, Sighting
from inference.motion import carry, has_moved, is_still, thumbnail
from pretrained.sam import Features
from pretrained.sam_video import Memory, Outline, Trace, VideoSam

READ_BACK = 16  # frames decoded together when time runs backwards, since video only plays forwards
KEPT_PIXELS = 2**26  # bytes of decoded frames, for each video
KEPT_FEATURES = 2**27  # bytes of whole frames' features; a GPU keeps a tenth of its memory

QUICK_SIZE = 448  # SAM 2's input; its own windows fit this exactly, and would pad 512
CONTEXT = 1.75  # a window's sides, in lengths of the object
SMALLEST_WINDOW = 64  # pixels
SMALL_SIZE = 320  # SAM 2's input for a window that is tiny, or small and easy
EASY = 0.9  # a confidence above which the next frame is taken to be easy
SHAKY = 0.6  # one below which the whole frame is searched too
SHAKY_PRESENCE = 2.0  # a logit below which the object may be leaving
BACK_PRESENCE = 3.0  # what it then needs to count as back, since a look-alike gets nearly as much
SURE_PRESENCE = 5.0  # above this, a mask is remembered as if it had no soft edge
PATIENCE = 8  # for every so many frames that the object has been lost, one more may be skipped
MOST_SKIPPED = 3


@dataclass(frozen=True)
class FollowConfig:
    """Following the object with SAM 2"""

    full_quality: bool | None = flag(
        None, "SAM 2's own 1024 pixels, on every whole frame (default: only on a GPU)"
    )
    memories: int | None = flag(
        None, "frames that SAM 2 remembers (default: 4, or its own 7 at full quality)", 2, 7
    )


class Lead(NamedTuple):
    """Where an earlier part of the same pass last saw the object."""

    frame: int
    mask: rle.RLE
    is_lost: bool  # since then


class SamFootage(Footage):
    """Keeps its latest frames, and their features, for other objects and the way back."""

    def __init__(
        self,
        name: str,
        read: Callable[[int], np.ndarray],
        times: np.ndarray,
        sam: VideoSam,
        size: int,
        quick: bool = False,
    ) -> None:
        """size: of SAM 2's input."""
        super().__init__(name, read, times)
        self.sam = sam
        self.size = size
        self.quick = quick
        self.whole = np.array([(0, 0), self.shape[::-1]])

        frame_bytes = 3 * self.shape[0] * self.shape[1]
        frames_kept = max(READ_BACK + MOST_SKIPPED, KEPT_PIXELS // frame_bytes)
        read = self.read = self.decoded = lru_cache(frames_kept)(self.read)
        room = KEPT_FEATURES
        if sam.device.type == "cuda":
            room = torch.cuda.get_device_properties(sam.device).total_memory // 10
        self.features_kept = room // (8 * size * size)  # four numbers a pixel, of two bytes
        self.features = lru_cache(self.features_kept)(lambda i: sam.encode(read(i), size))

    def forget(self) -> None:
        """Free what is kept, while other videos are worked on."""
        self.features.cache_clear()
        self.decoded.cache_clear()

    def follow(
        self,
        start: int,
        mask: np.ndarray,
        frames: range,
        lead: Lead | None = None,
        shared: "Windows | None" = None,
    ) -> Iterator[tuple[int, Sighting]]:
        """Each of `frames`, with the object that `mask` marks in frame `start`.

        shared: a dict, empty at first, through which a pass leaves its windows to the way back.
        """
        if not frames:
            return
        follower = (
            QuickFollower(self, start, mask, lead, shared)
            if self.quick
            else Follower(self, start, mask, lead)
        )
        yield from zip(frames, follower.through(self.reading(frames)), strict=True)

    def reading(self, frames: range) -> Iterable[int]:
        for i, frame in enumerate(frames):
            if frames.step < 0 and i % READ_BACK == 0:
                for earlier in frames[i : i + READ_BACK][::-1]:
                    self.read(earlier)
            yield frame


class Look(NamedTuple):
    """SAM 2's answer in one window of one frame."""

    window: np.ndarray
    features: Features
    outline: Outline
    seen: Sighting


Windows = dict[int, Look]  # by frame


def are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether one window can stand in for the other."""
    return bool((abs(a - b) < 0.15 * (a[1] - a[0])).all())


def inside(array: np.ndarray, window: np.ndarray) -> np.ndarray:
    (x0, y0), (x1, y1) = window
    return array[y0:y1, x0:x1]


def pixels_of(logits: Tensor, window: np.ndarray) -> Tensor:
    """(1, 1, h, w) -> the window's (H, W) bool, stored by columns as RLE runs."""
    width, height = (window[1] - window[0]).tolist()
    return (F.interpolate(logits.mT.contiguous(), (width, height), mode="bilinear")[0, 0] > 0).T


class Follower:
    def __init__(
        self, footage: SamFootage, start: int, mask: np.ndarray, lead: Lead | None
    ) -> None:
        self.footage = footage
        self.sam = footage.sam
        self.memory = Memory(self.trace_of(start, mask))
        if lead and lead.frame != start:
            self.memory = self.memory.after(self.trace_of(lead.frame, rle.decode(lead.mask)))

    def through(self, frames: Iterable[int]) -> Iterator[Sighting]:
        """Each frame is begun before the last one's mask is read, so that a GPU never waits."""
        for answer, _ in pairwise(chain(map(self.begin, frames), [None])):
            assert answer
            yield answer()

    def begin(self, frame: int) -> Callable[[], Sighting]:
        features = self.footage.features(frame)
        outline = self.sam.find(features, self.memory)
        self.memory = self.memory.after(self.sam.trace(features, outline))
        return self.sighting(outline, self.footage.whole)

    def sighting(self, outline: Outline, window: np.ndarray) -> Callable[[], Sighting]:
        """Call the result, once the answer is needed on the CPU."""
        wait = download(pixels_of(outline.logits, window), outline.presence, outline.quality)

        def answer() -> Sighting:
            pixels, presence, quality = wait()
            mask = self.placed(pixels, window)
            confidence = presence.sigmoid() * (quality if mask else 1)
            return Sighting(mask, round(confidence.item(), 3))

        return answer

    def placed(self, pixels: Tensor, window: np.ndarray) -> rle.RLE | None:
        """A window's mask, as the whole frame's."""
        mask = np.zeros(self.footage.shape, bool, order="F")
        inside(mask, window)[:] = pixels.numpy()
        return rle.encode(mask) if pixels.numpy().any() else None

    def is_whole(self, window: np.ndarray) -> bool:
        return np.array_equal(window, self.footage.whole)

    def encode(self, frame: int, window: np.ndarray, size: int) -> Features:
        if self.is_whole(window) and size == self.footage.size:
            return self.footage.features(frame)
        return self.sam.encode(inside(self.footage.read(frame), window), size)

    def window_for(self, mask: np.ndarray) -> np.ndarray:
        return self.footage.whole

    def trace_of(self, frame: int, mask: np.ndarray, window: np.ndarray | None = None) -> Trace:
        """SAM 2's memory of a mask that is given."""
        window = self.window_for(mask) if window is None else window
        size = self.footage.size
        cover = F.interpolate(
            mask_tensor(inside(mask, window)), size, mode="bilinear", antialias=True
        )
        return self.sam.prompt(self.encode(frame, window, size), cover > cover.max() / 2)


class QuickFollower(Follower):
    def __init__(
        self,
        footage: SamFootage,
        start: int,
        mask: np.ndarray,
        lead: Lead | None,
        shared: Windows | None,
    ) -> None:
        self.shared = shared
        self.extent = np.zeros(2)  # its width and height, which a cover shrinks only slowly
        super().__init__(footage, start, mask, lead)
        self.start = start, rle.encode(mask)
        self.last = (lead.frame, lead.mask) if lead else self.start  # where it was last visible
        self.is_lost = bool(lead and lead.is_lost)
        self.box = rle.box(self.last[1])
        self.extent = self.box[1] - self.box[0]
        self.velocity = np.zeros(2)  # in pixels a frame
        self.surprise = np.zeros(2)  # how far it has lately been from where it was expected

        self.key: Look | None = None  # SAM 2's last answer, which the flow carries on
        self.key_thumbnails: list[Tensor] = []
        self.wide_memory: Memory | None = None  # of whole frames, while the object is in doubt

    def through(self, frames: Iterable[int]) -> Iterator[Sighting]:
        """While the object stays lost, a copy of this follower looks a few frames ahead.

        If the copy sees nothing either, it takes over. Otherwise none of those frames is skipped.
        """
        follower = self
        frames = iter(frames)
        for frame in frames:
            away = abs(frame - follower.last[0]) if follower.is_lost else 0
            some = [frame, *islice(frames, min(away // PATIENCE, MOST_SKIPPED))]
            if len(some) > 1:
                scout = copy.copy(follower)
                seen = scout.step(some[-1])
                if not seen.mask:
                    follower = scout
                    yield from [seen] * len(some)
                    continue
            yield from map(follower.step, some)

    def step(self, frame: int) -> Sighting:
        seen = self.carried(frame) or self.found(frame)
        if seen.mask:
            box = rle.box(seen.mask)
            missed_by = abs(box - self.box - self.velocity).max(axis=0)
            self.surprise = np.maximum(missed_by, 0.7 * self.surprise) * (not self.is_lost)
            self.velocity = 0.7 * (box - self.box).mean(axis=0) * (not self.is_lost)
            self.extent = np.maximum(box[1] - box[0], 0.9 * self.extent)
            self.box = box
            self.last = frame, seen.mask
        self.is_lost = not seen.mask
        return seen

    def carried(self, frame: int) -> Sighting | None:
        """The last answer, if it still holds."""
        if not self.key:
            return None
        photo = self.footage.read(frame)
        window = self.key.window
        before = self.key_thumbnails
        after = thumbnail(inside(photo, window))
        if not self.key.seen.mask:
            unchanged = is_still(before[0], after) and is_still(before[1], thumbnail(photo))
            return self.key.seen if unchanged else None
        logits = self.key.outline.logits.cpu()
        moved = carry(logits, before[0], after)
        if moved is logits:
            return self.key.seen
        mask = None if moved is None else self.placed(pixels_of(moved, window), window)
        if not mask or self.is_cut_off(mask, window):
            return None
        return Sighting(mask, self.key.seen.confidence)

    def found(self, frame: int) -> Sighting:
        was_shaky = self.is_lost or bool(self.key and self.key.outline.presence < SHAKY_PRESENCE)
        photo = self.footage.read(frame)
        if self.is_lost and self.key and has_moved(self.key_thumbnails[1], thumbnail(photo)):
            look = self.look_everywhere(frame, None)  # where it was lost means nothing now
        else:
            look = self.look_nearby(frame)
            is_shaky = was_shaky or not look.seen.mask or look.seen.confidence < SHAKY
            if is_shaky and not self.is_whole(look.window):
                look = self.look_everywhere(frame, look)
            else:
                self.wide_memory = None
        if self.is_lost and look.seen.mask and look.outline.presence < BACK_PRESENCE:
            look = self.denied(look)

        self.memory = self.memory.after(self.trace_of_look(look))
        if self.shared is not None:
            self.shared[frame] = look
            if len(self.shared) > self.footage.features_kept:
                del self.shared[next(iter(self.shared))]
        self.key = look
        self.key_thumbnails = [thumbnail(inside(photo, look.window))]
        if not look.seen.mask:
            self.key_thumbnails.append(thumbnail(photo))
        return look.seen

    def look(self, frame: int, window: np.ndarray, memory: Memory, size: int) -> Look:
        earlier = self.shared.pop(frame, None) if self.shared else None
        if earlier and are_alike(window, earlier.window) and not self.is_whole(window):
            window, features = earlier.window, earlier.features
        else:
            features = self.encode(frame, window, size)
        outline = self.sam.find(features, memory)
        return Look(window, features, outline, self.sighting(outline, window)())

    def denied(self, look: Look) -> Look:
        return look._replace(outline=self.sam.nothing(look.outline), seen=Sighting(None, 0.4))

    def has_left(self, find: rle.RLE) -> bool:
        """Whether the object was last at an edge of the picture, and this find is far from it."""
        is_at_edge = (abs(self.box - self.footage.whole) <= 2).any()
        return bool(is_at_edge and rle.gap(self.last[1], find) > self.extent.max())

    def trace_of_look(self, look: Look) -> Trace:
        """At this size thin parts are faint, and a soft memory would wear them away."""
        outline = look.outline
        if outline.presence > SURE_PRESENCE:
            outline = outline._replace(logits=1000 * outline.logits)
        return self.sam.trace(look.features, outline)

    def window_round(self, box: np.ndarray, margin: np.ndarray | float = 0) -> np.ndarray:
        """SAM 2 stretches it to a square, so its sides differ by at most about two to one."""
        picture = self.footage.whole[1]
        extent = np.maximum(box[1] - box[0], self.extent)
        extent = np.maximum(extent, extent.max() / 2)
        sides = np.minimum(np.maximum(CONTEXT * extent + margin, SMALLEST_WINDOW), picture)
        if sides.prod() > 0.6 * picture.prod():  # the whole is as sharp, and objects share it
            return self.footage.whole
        sides = sides.astype(int)
        corner = (box.mean(axis=0) - sides / 2).clip(0, picture - sides).astype(int)
        return np.array([corner, corner + sides])

    def window_for(self, mask: np.ndarray) -> np.ndarray:
        return self.window_round(rle.box(rle.encode(mask)))

    def is_cut_off(self, mask: rle.RLE, window: np.ndarray) -> bool:
        """Whether it reaches an edge of the window that is not the picture's."""
        room = (rle.box(mask) - window) * [[1], [-1]]
        is_close = room <= 0.015 * (window[1] - window[0])
        return bool((is_close & (window != self.footage.whole)).any())

    def look_nearby(self, frame: int) -> Look:
        """Where the object should be by now, at the small size if that is enough."""
        if self.is_lost:
            window = self.window_round(self.box, margin=0.7 * self.extent.max())
        else:
            window = self.window_round(self.box + self.velocity, margin=1.5 * self.surprise)
        area = (window[1] - window[0]).prod()
        is_tiny = area < 2 * SMALLEST_WINDOW * 2 * SMALLEST_WINDOW
        is_small = area < self.footage.whole[1].prod() / 4
        was_easy = self.key and self.key.seen.mask and self.key.seen.confidence > EASY

        full_size = self.footage.size
        size = min(SMALL_SIZE, full_size) if is_tiny or (is_small and was_easy) else full_size
        look = self.look(frame, window, self.memory, size)
        if size < full_size and not is_tiny and look.seen.confidence < EASY - 0.1:
            size = full_size
            look = self.look(frame, window, self.memory, size)
        for _ in range(2):
            if look.seen.mask and self.is_cut_off(look.seen.mask, look.window):
                window = self.window_round(rle.box(look.seen.mask), 0.4 * self.extent.max())
                look = self.look(frame, window, self.memory, size)
        return look

    def wide_trace(self, frame: int, mask: rle.RLE) -> Trace:
        return self.trace_of(frame, rle.decode(mask), self.footage.whole)

    @cached_property
    def wide_prompt(self) -> Trace:
        return self.wide_trace(*self.start)

    def look_everywhere(self, frame: int, nearby: Look | None) -> Look:
        """The whole frame has a memory of its own. What it finds elsewhere is looked at closely."""
        if not self.wide_memory:
            self.wide_memory = Memory(self.wide_prompt)
            if self.last != self.start:
                self.wide_memory = self.wide_memory.after(self.wide_trace(*self.last))
        wide = self.look(frame, self.footage.whole, self.wide_memory, self.footage.size)
        self.wide_memory = self.wide_memory.after(self.trace_of_look(wide))
        if not wide.seen.mask:
            return nearby or wide
        is_near = nearby and nearby.seen.mask
        if (self.is_lost or not is_near) and wide.outline.presence > BACK_PRESENCE:
            # The memory is full of the object's absence, and would deny it.
            self.memory = self.memory._replace(recent=())
            return wide
        if nearby and rle.iou(wide.seen.mask, nearby.seen.mask) > 0.5:
            return nearby
        window = self.window_round(rle.box(wide.seen.mask))
        there = self.look(frame, window, self.memory, self.footage.size)
        # From close by, anything of its kind is like the memory, so both looks must be for it.
        presence = wide.outline.presence + there.outline.presence
        if self.has_left(wide.seen.mask) and presence < SHAKY_PRESENCE + SURE_PRESENCE:
            return nearby or self.denied(there)
        if not nearby or not nearby.seen.mask:
            return there
        is_better = there.seen.mask and there.seen.confidence > nearby.seen.confidence + 0.05
        return there if is_better else nearby
