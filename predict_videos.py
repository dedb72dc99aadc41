"""predict.py's work for videos and frame folders."""

import time
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from footage import Footage, Masklet
from formats.files import write_json
from formats.frames import Frames
from formats.images import write_image
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.video import write_video
from routes import Tracker

VIEWS = ("source", "target")


def clock(frames: Frames, other: Frames, fps: float | None) -> np.ndarray:
    """Seconds for each frame. A frame folder runs at --fps, or else as the other video does."""
    if frames.times is not None:
        return frames.times
    if not fps and other.times is not None and len(other) > 1:
        fps = (len(other) - 1) / other.times[-1]
    return np.arange(len(frames)) / (fps or 30)


def draw(path: Path, source: Masklet, target: Masklet) -> None:
    """Both videos on one clock, at the faster one's rate. A camera that is not running is dark."""
    clocks = [masklet.footage.times for masklet in (source, target)]
    fps = min(60, max((len(t) - 1) / (t[-1] - t[0]) if len(t) > 1 else 1 for t in clocks))
    spans = [np.arange(round(t[0] * fps), round(t[-1] * fps) + 1) for t in clocks]

    def panel(masklet: Masklet, view: str, colour: tuple[int, int, int], time: float) -> np.ndarray:
        frame = masklet.footage.nearest(time)
        caption = f"{view} {frame}" + ", not visible" * (not masklet.shows(frame))
        picture = overlay(masklet.footage.read(frame), masklet[frame], colour, 360, caption=caption)
        return (
            picture // 4
            if masklet.footage.at(time) is None and len(masklet.frames) > 1
            else picture
        )

    with write_video(path, fps) as append:
        for tick in tqdm(np.union1d(*spans), "drawing", unit="frame", disable=None):
            append(
                side_by_side(
                    panel(source, "source", QUERY, tick / fps),
                    panel(target, "target", FOUND, tick / fps),
                )
            )


def predict_videos(
    tracker: Tracker, method: str, videos: list[Footage], frame: int, query: np.ndarray, out: Path
) -> str:
    """Writes each mask as it is found. Returns a line that sums the result up."""
    bar, saved_at = tqdm(total=sum(len(v.times) for v in videos), unit="frame", disable=None), 0.0

    def save_result(finished: bool) -> None:
        result = {
            "method": method,
            "frame": frame,
            "query_area": int(query.sum()),
            "finished": finished,
        }
        for view, masklet in masklets.items():  # null for a frame that has not been reached
            visible = [masklet.shows(i) if i in masklet.found else None for i in masklet.frames]
            result[view] = {"visible": visible, "times": masklet.footage.times.round(4).tolist()}
        write_json(out / "result.json", result, indent=None)

    def save_mask(view: str, index: int, mask: np.ndarray) -> None:
        nonlocal saved_at
        write_image(out / view / f"{index:05d}.png", mask)
        bar.update(sum(len(masklet.found) for masklet in masklets.values()) - bar.n)
        if time.monotonic() - saved_at > 5:
            save_result(finished=False)
            saved_at = time.monotonic()

    masklets = {
        view: Masklet(video, range(len(video.times)), partial(save_mask, view))
        for view, video in zip(VIEWS, videos, strict=True)
    }
    finished = False
    try:
        with bar:
            tracker(method, masklets["source"], masklets["target"], frame, query)
        finished = True
    finally:
        save_result(finished)
    draw(out / "overlay.mp4", *masklets.values())
    counts = [
        f"{sum(map(m.shows, m.frames))} of {len(m.frames)} {view} frames"
        for view, m in masklets.items()
    ]
    return f"found in {' and '.join(counts)}; the video is {out / 'overlay.mp4'}"
