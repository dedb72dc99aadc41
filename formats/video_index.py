"""Which frames a video holds, when each is shown, and where decoding can start.

A header's frame count and rate cannot be trusted, so frames are found by their timestamps. Where
those are missing, repeat or start again, the frames are given new ones.
"""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from common.errors import UserError

NO_TIMESTAMPS = 0x80  # AVFMT_NOTIMESTAMPS, the flag of a bare stream such as raw H.264
CHECKED_PACKETS = 64  # at the start of a file whose header is believed


class Index(NamedTuple):
    frames: np.ndarray  # the sorted stamps of the frames that are shown
    keyframes: np.ndarray  # the same of those at which decoding can start
    times: np.ndarray  # of each frame, in seconds from the first
    new_stamps: np.ndarray = np.zeros(0, int)  # for each packet, if the file's own are of no use


def open_video(path: Path) -> InputContainer:
    """Opens the file and checks what its header alone can tell."""
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    try:
        container = av.open(str(path.resolve()), metadata_errors="ignore")
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # the disk's fault, and not the file's
            raise UserError(f"{path} cannot be read ({error.strerror}); try again") from error
        raise UserError(
            f"{path} is cut short, or is not a readable picture or video; copy it again, or "
            "export it as JPEG, PNG or MP4"
        ) from None
    # FFmpeg also opens text, and single pictures that Pillow does not know.
    kind = container.format.name
    is_still = kind in ("tty", "image2") or (kind.endswith("_pipe") and kind != "jpeg_pipe")
    if is_still or not container.streams.video:
        container.close()
        raise UserError(f"{path} is not a readable picture or video; export it as JPEG, PNG or MP4")
    stream = container.streams.video[0]
    if any(entry.pos + entry.size > path.stat().st_size for entry in stream.index_entries[-1:]):
        raise UserError(
            f"{path} is cut short: its header promises {stream.frames} frames but the data ends "
            "early; copy it again"
        )
    stream.thread_count = 1  # FFmpeg's threads do not survive the fork of a DataLoader worker
    return container


def index_from_header(path: Path) -> Index | None:
    """For an MP4 at a steady rate, whose header lists every frame. None for any other file."""
    with open_video(path) as container:
        stream = container.streams.video[0]
        entries = list(stream.index_entries)
        if "mp4" not in container.format.name or not 1 < len(entries) == stream.frames:
            return None
        steps = np.diff([entry.timestamp for entry in entries])
        if steps.min() != steps.max() or any(entry.is_discard for entry in entries):
            return None

        # The header times the decoding. That frames are shown at the same pace is checked at both
        # ends, where a cut would have left holes.
        packets = (packet for packet in container.demux(stream) if packet.size)
        head = [packet.pts or 0 for packet in islice(packets, CHECKED_PACKETS)]
        frames = head[0] + steps[0] * np.arange(len(entries))
        container.seek(int(frames[-1]), stream=stream)
        tail = [packet.pts or 0 for packet in container.demux(stream) if packet.size]
        if not entries[0].is_keyframe or not np.isin(head + tail, frames).all():
            return None
        keyframes = frames[[entry.is_keyframe for entry in entries]]
        return Index(frames, keyframes, (frames - frames[0]) * float(stream.time_base or 0))


def index_from_packets(path: Path) -> Index:
    """Reads the whole file, but decodes it only if its timestamps are of no use."""
    stamps = []  # of the pictures, in the order of decoding
    is_key = []
    end = 0.0  # in seconds, of any stream: sound may outlast the pictures
    with open_video(path) as container:
        stream = container.streams.video[0]
        unit = float(stream.time_base or 0)
        interval = 1 / float(stream.guessed_rate or 30)
        promised_end = (container.duration or 0) / av.time_base
        # AVI stamps frames in the order of decoding, which B-frames change.
        is_reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
        # FFmpeg makes up the stamps that these lack, and makes up others after a seek.
        is_bare = container.format.flags & NO_TIMESTAMPS
        is_guessed = container.format.name == "mpeg"
        keyframes = []
        for packet in container.demux():
            stamp = packet.dts if is_reordered else packet.pts
            if stamp is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index or not packet.size:
                continue
            if packet.is_keyframe:
                keyframes.append(stamp)
            # A trimmed clip still holds the frames before the cut, marked to be discarded.
            if keyframes and not packet.is_discard:
                stamps.append(stamp)
                is_key.append(packet.is_keyframe)
    if not stamps:
        raise UserError(f"{path} has no frames; copy it again")
    if not is_bare and end < promised_end - 0.5:  # Matroska keeps its index at the lost end
        raise UserError(f"{path} is cut short at {end:.1f} s of a longer video; copy it again")

    if is_bare or None in stamps + keyframes or starts_again(np.array(stamps), np.array(is_key)):
        return index_by_decoding(path, np.zeros(0), interval)
    frames = np.sort(np.array(stamps))
    frames = frames[frames >= keyframes[0]]  # earlier ones refer to pictures that were cut off
    times = (frames - frames[0]) * unit
    if is_reordered or is_guessed or not np.diff(frames).all():
        return index_by_decoding(path, times, interval)
    return Index(frames, np.sort(np.array(keyframes)), times)


def starts_again(stamps: np.ndarray, is_key: np.ndarray) -> bool:
    """Whether a keyframe is stamped before an earlier picture, as in files joined end to end."""
    return bool((stamps < np.maximum.accumulate(stamps))[is_key].any())


def index_by_decoding(path: Path, times: np.ndarray, interval: float) -> Index:
    """A frame's new stamp is its number. times: kept if there is one for each frame."""
    shown: list[int | None] = []  # each frame's packet
    is_key: list[bool] = []
    with open_video(path) as container:
        stream = container.streams.video[0]
        started = False
        for packet in container.demux(stream):
            started = started or packet.is_keyframe
            if packet.size:
                packet.pts = len(is_key)
                is_key.append(packet.is_keyframe)
            if started:
                shown += [frame.pts for frame in stream.decode(packet)]
    if not shown or None in shown or len(set(shown)) < len(shown):
        raise UserError(f"{path} does not time its frames; export it as MP4")
    frames = np.arange(len(shown))
    new_stamps = np.full(len(is_key), -1)  # -1 for a packet that shows nothing
    new_stamps[np.array(shown)] = frames
    keyframes = np.sort(new_stamps[is_key])

    if len(times) != len(frames):
        times = frames * interval
    # Frames that share a time are spread out, up to the next time.
    distinct, firsts = np.unique(times, return_index=True)
    end = distinct[-1] + (len(frames) - firsts[-1]) * interval
    times = np.interp(frames, [*firsts, len(frames)], [*distinct, end])
    return Index(frames, keyframes[keyframes >= 0], times, new_stamps)
