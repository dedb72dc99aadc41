"""Read any frame of a video exactly and as a player shows it, and write videos, with PyAV."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from common import files
from common.errors import UserError
from formats.display import orient, tone_map
from formats.video_index import Index, index_from_header, index_from_packets, open_video

LARGE = 50_000_000  # bytes, above which a file is too slow to read whole at every start
EXACT_COLOUR = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class Video:
    """Frames by number. It holds no open file, so it can be sent to any worker."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def index(self) -> Index:
        def keep(into: Path) -> None:
            np.savez(into, allow_pickle=False, **index_from_packets(self.path)._asdict())

        try:
            if not self.path.is_file() or self.path.stat().st_size <= LARGE:
                return index_from_packets(self.path)
            index = index_from_header(self.path)
            if index:
                return index
            name = f"video-index-2/{files.stamp(self.path)}.npz"
            with np.load(files.cached(name, keep)) as kept:
                return Index(**kept)
        except av.FFmpegError as error:
            raise UserError(f"{self.path} is damaged ({error.strerror}); copy it again") from error

    @property
    def times(self) -> np.ndarray:
        """Seconds from the first frame."""
        return self.index.times

    def __len__(self) -> int:
        return len(self.index.frames)

    def __getitem__(self, number: int) -> np.ndarray:
        """(H, W, 3) uint8, as displayed."""
        stamp = int(self.index.frames[number])
        try:
            decoder = decoder_for(self, os.getpid(), threading.get_ident())
            frame = decoder.find(stamp)
        except av.FFmpegError:
            decoder_for.cache_clear()
            frame = None
        if frame is None:
            raise UserError(f"{self.path} is damaged or cut short at frame {number}; copy it again")
        return decoder.display(frame)


class Decoder:
    """An open file, and the position in it."""

    def __init__(self, path: Path, index: Index) -> None:
        self.path = path
        self.index = index
        self.reformatter = VideoReformatter()  # PyAV's shared one deadlocks after a fork
        self.current: av.VideoFrame | None = None
        self.matrix: np.ndarray | None = None
        self.rewind()
        self.size = displayed_size(self.container.streams.video[0])

    def rewind(self, skip: int = 0) -> None:
        self.container = open_video(self.path)
        self.frames = self.decode(skip)

    def seek(self, keyframe: int) -> None:
        if len(self.index.new_stamps):  # FFmpeg cannot seek by these, so packets are counted
            self.rewind(skip=int(np.argmax(self.index.new_stamps == keyframe)))
        else:
            self.container.seek(keyframe, stream=self.container.streams.video[0])
            self.frames = self.decode()

    def decode(self, skip: int = 0) -> Iterator[av.VideoFrame]:
        """From the first keyframe after `skip` packets."""
        new_stamps = self.index.new_stamps
        stream = self.container.streams.video[0]
        started = False  # a seek in a transport stream can land between keyframes
        count = 0
        for packet in self.container.demux(stream):
            started = started or (packet.is_keyframe and count >= skip)
            if packet.size and len(new_stamps):
                packet.pts = int(new_stamps[count])
                count += 1
            if started:
                yield from stream.decode(packet)

    def read_on(self, stamp: int) -> av.VideoFrame | None:
        """Decode up to `stamp`. None if the frames pass it by."""
        self.current = next((f for f in self.frames if (f.pts or 0) >= stamp), None)
        return self.current if self.current and self.current.pts == stamp else None

    def find(self, stamp: int) -> av.VideoFrame | None:
        keyframes = self.index.keyframes[self.index.keyframes <= stamp]
        position = self.current.pts if self.current else None
        if position == stamp:
            return self.current
        if position is not None and position < stamp:
            # A seek gains nothing short of the next keyframe, and little if it must count packets.
            worth_seeking = 2 if len(self.index.new_stamps) else 1
            is_near = np.count_nonzero(keyframes > position) < worth_seeking
            frame = self.read_on(stamp) if is_near else None
            if frame:
                return frame
        for keyframe in keyframes[::-1][:3]:  # a seek can overshoot; then go back one more
            self.seek(int(keyframe))
            frame = self.read_on(stamp)
            if frame:
                return frame
        self.rewind()
        return self.read_on(stamp)

    def display(self, frame: av.VideoFrame) -> np.ndarray:
        if self.matrix is None:  # once, as a frame whose side data was read is freed late
            self.matrix = display_matrix(frame)
        rgb = self.reformatter.reformat(
            frame, *self.size, format="rgb24", interpolation=EXACT_COLOUR, threads=1
        )
        return orient(tone_map(rgb.to_ndarray(), frame.color_trc), self.matrix)


def displayed_size(stream: av.VideoStream) -> tuple[int, int]:
    """Width and height in square pixels, before any turn. Every frame is brought to it."""
    pixel_shape = float(stream.sample_aspect_ratio or 1)
    if abs(pixel_shape - 1) < 0.01:  # what a scaler leaves when it rounds a side
        pixel_shape = 1
    return round(stream.width * pixel_shape), stream.height


def display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """(2, 2), as `orient` takes it."""
    with suppress(KeyError, ValueError):  # it has none, or has side data that PyAV does not know
        matrix = bytes(frame.side_data["DISPLAYMATRIX"])
        return np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
    angle = np.radians(frame.rotation)
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


@lru_cache(maxsize=8)  # an open 4K decoder holds about 100 MB
def decoder_for(video: Video, process: int, thread: int) -> Decoder:
    """Processes and threads never share an open file."""
    return Decoder(video.path, video.index)


@contextmanager
def write_video(
    path: Path, fps: float, keyframe_every: int = 10, preset: str = "veryfast"
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends one (H, W, 3) uint8 frame to an H.264 file."""
    with files.atomic(path) as partial, av.open(str(partial.resolve()), "w") as container:
        stream = container.add_stream(
            "libx264",
            rate=Fraction(fps).limit_denominator(1001),
            options={"crf": "18", "preset": preset, "g": str(keyframe_every)},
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
