"""Read any frame of a video exactly, and write videos, with PyAV.

A header's frame count and rate cannot be trusted, so frames are found by their timestamps.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter

from common.errors import UserError
from common.files import atomic, cache_folder, fingerprint

KEEP_INDEX_ABOVE = 50_000_000  # bytes: indexing reads the whole file, which is slow for large ones
EXACT_COLOUR = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def open_video(path: Path) -> InputContainer:
    """Opens the file and checks what its header alone can tell."""
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    try:
        container = av.open(str(path.resolve()), metadata_errors="ignore")
    except av.FFmpegError:
        raise UserError(
            f"{path} is cut short or is not a video: it has no index; copy it again"
        ) from None
    if not container.streams.video:
        raise UserError(f"{path} holds no video stream")
    stream = container.streams.video[0]
    if any(entry.pos + entry.size > path.stat().st_size for entry in stream.index_entries[-1:]):
        raise UserError(
            f"{path} is cut short: its header promises {stream.frames} frames but the data ends "
            "early; copy it again"
        )
    stream.thread_count = 1  # FFmpeg's threads do not survive the fork of a DataLoader worker
    return container


def index_frames(path: Path) -> dict[str, np.ndarray]:
    """Reads every packet, and decodes none."""
    shown = []
    keyframes = []
    end = 0.0  # in seconds, of any stream: sound may outlast the pictures
    with open_video(path) as container:
        stream = container.streams.video[0]
        unit = float(stream.time_base or 0)
        promised_end = (container.duration or 0) / av.time_base
        # AVI stamps frames in the order of decoding, which B-frames change.
        reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
        try:
            for packet in container.demux():
                is_picture = packet.stream.index == stream.index
                if is_picture and packet.size and (packet.pts is None or reordered):
                    raise UserError(f"{path} does not time its frames; export it as MP4")
                if packet.pts is None:
                    continue
                packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
                end = max(end, float(packet_end))
                if is_picture and packet.is_keyframe:
                    keyframes.append(packet.pts)
                # A trimmed clip still holds the frames before the cut, marked to be discarded.
                if is_picture and keyframes and not packet.is_discard:
                    shown.append(packet.pts)
        except av.FFmpegError as error:
            raise UserError(f"{path} is damaged ({error.strerror}); copy it again") from None
    if not shown:
        raise UserError(f"{path} has no frames; copy it again")
    if end < promised_end - 0.5:  # Matroska keeps its index at the lost end
        raise UserError(f"{path} is cut short at {end:.1f} s of a longer video; copy it again")
    stamps = np.unique(shown)
    stamps = stamps[stamps >= keyframes[0]]  # earlier ones refer to pictures that were cut off
    return {"frames": stamps, "keyframes": np.sort(keyframes), "unit": np.array(unit)}


class Video:
    """Frames by number. It holds no open file, so it can be sent to any worker."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def index(self) -> dict[str, np.ndarray]:
        """The sorted timestamps of the frames shown and of the keyframes, and their unit."""
        kept = cache_folder() / "video-index" / f"{fingerprint(self.path)}.npz"
        if kept.exists():
            return dict(np.load(kept))
        index = index_frames(self.path)
        if self.path.stat().st_size > KEEP_INDEX_ABOVE:
            with atomic(kept) as partial:
                np.savez(partial, allow_pickle=False, **index)
        return index

    @property
    def times(self) -> np.ndarray:
        """Seconds from the first frame."""
        return (self.index["frames"] - self.index["frames"][0]) * self.index["unit"]

    def __len__(self) -> int:
        return len(self.index["frames"])

    def __getitem__(self, number: int) -> np.ndarray:
        """(H, W, 3) uint8, as displayed."""
        stamp = int(self.index["frames"][number])
        keyframes = self.index["keyframes"]
        try:
            decoder = decoder_for(self, os.getpid(), threading.get_ident())
            frame = decoder.find(stamp, keyframes[keyframes <= stamp])
        except av.FFmpegError:
            decoder_for.cache_clear()
            frame = None
        if frame is None:
            raise UserError(f"{self.path} is damaged or cut short at frame {number}; copy it again")
        rgb = decoder.reformatter.reformat(
            frame, format="rgb24", interpolation=EXACT_COLOUR, threads=1
        )
        quarter_turns = round(frame.rotation / 90)
        return np.rot90(rgb.to_ndarray(), quarter_turns).copy()


class Decoder:
    """An open file, and the position in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.container = open_video(path)
        self.reformatter = VideoReformatter()  # PyAV's shared one deadlocks after a fork
        self.frames = self.decode()
        self.current: av.VideoFrame | None = None

    def decode(self) -> Iterator[av.VideoFrame]:
        started = False  # a seek in a transport stream can land between keyframes
        for packet in self.container.demux(video=0):
            started = started or packet.is_keyframe
            if started:
                yield from (f for f in packet.decode() if isinstance(f, av.VideoFrame))

    def read_on(self, stamp: int) -> av.VideoFrame | None:
        """Decode up to `stamp`. None if the frames pass it by."""
        self.current = next((f for f in self.frames if (f.pts or 0) >= stamp), None)
        return self.current if self.current and self.current.pts == stamp else None

    def find(self, stamp: int, keyframes: np.ndarray) -> av.VideoFrame | None:
        """keyframes: those at or before `stamp`."""
        position = self.current.pts if self.current else None
        if position == stamp:
            return self.current
        if position is not None and keyframes[-1] <= position < stamp:  # a seek would gain nothing
            frame = self.read_on(stamp)
            if frame:
                return frame
        for keyframe in keyframes[::-1][:3]:  # a seek can overshoot; then go back one more
            self.container.seek(int(keyframe), stream=self.container.streams.video[0])
            self.frames = self.decode()
            frame = self.read_on(stamp)
            if frame:
                return frame
        self.container = open_video(self.path)
        self.frames = self.decode()
        return self.read_on(stamp)


@lru_cache(maxsize=4)  # an open 4K decoder holds about 100 MB
def decoder_for(video: Video, process: int, thread: int) -> Decoder:
    """Processes and threads never share an open file."""
    return Decoder(video.path)


@contextmanager
def write_video(
    path: Path, fps: float, keyframe_every: int = 10
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends one (H, W, 3) uint8 frame to an H.264 file."""
    with atomic(path) as partial, av.open(str(partial.resolve()), "w") as container:
        stream = container.add_stream(
            "libx264",
            rate=Fraction(fps).limit_denominator(1001),
            options={"crf": "18", "preset": "veryfast", "g": str(keyframe_every)},
        )
        stream.thread_count = 1  # also makes the bytes the same on every machine
        reformatter = VideoReformatter()

        def append(rgb: np.ndarray) -> None:
            # H.264 needs even sides.
            rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = rgb.shape[:2]
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            yuv = reformatter.reformat(frame, format="yuv420p", threads=1)
            container.mux(stream.encode(yuv))

        yield append
        container.mux(stream.encode())
