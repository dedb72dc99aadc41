"""Mark an object in one photo or video; get its mask in another.

python predict.py                                              a rendered pair
python predict.py --method xtrack                              two rendered videos
python predict.py --source a.jpg --mask a.png --target b.jpg   or --box X0,Y0,X1,Y1 or --point X,Y
python predict.py --source a.mp4 --point 410,260 --frame 30 --target b.mp4

Photos give mask.png, overlay.png and result.json. Videos and frame folders give a mask a frame in
source/ and target/, overlay.mp4 and result.json.

The defaults add to the papers: for photos, a second look and SAM 2's outlines; for videos, `joint`,
which is CCMP and SAM 2 checking each other. Both are in inference/.

In Python: load().find(source, mask, target), with `load` from this file.
"""

from common.startup import before_imports

if __name__ == "__main__":
    before_imports()

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from common.errors import UserError, run_script
from common.files import fingerprint, write_json
from common.flags import Overrides, flag, override, parse, peek, spelling
from common.masks import bounding_box
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, Runtime, choose_runtime, start
from formats.footage import Footage, Masklet
from formats.frames import Frames, clocks, frame_names, is_photo, open_input
from formats.images import ImageLike, read_ids, read_photo, read_query, size_text, write_image
from formats.overlay import draw_answer, write_overlay_video
from formats.record import direction
from inference.match import Match, MatchConfig, Matcher
from inference.sharpen import mask_from_box, mask_from_point
from inference.start import (
    Method,
    Tracker,
    describe_ttt,
    load_matcher,
    load_tracker,
    method_configs,
    method_settings,
)
from pretrained.sam import load_image_sam
from render.dataset import built_in, scene_name
from training.checkpoint import SHIPPED_XTRACK
from ttt import TTTConfig

# The Python interface.


class Answer(NamedTuple):
    mask: np.ndarray  # (H, W) bool, at the target's size; empty if the object is not visible
    visible: bool
    confidence: float  # the chance that it is there, from 0 to 1
    best_guess: np.ndarray  # (H, W) bool; the same as `mask` if it is visible
    runner_up: Match | None  # a close second: its `mask`, and its own chance as `confidence`


class Finder:
    """Finds objects in photos. `load` makes one, which can be asked any number of times.

    A photo or a mask is a path, a Pillow image or an array. Bad input raises UserError.
    """

    def __init__(self, matcher: Matcher, ttt: TTTConfig | None = None) -> None:
        self.matcher = matcher
        self.ttt = ttt

    def find(self, source: ImageLike, mask: ImageLike, target: ImageLike) -> Answer:
        """Where is the object that `mask` marks in `source`, in `target`?"""
        [answer] = self.find_all(source, [mask], target)
        return answer

    def find_all(
        self, source: ImageLike, masks: Sequence[ImageLike], target: ImageLike
    ) -> list[Answer]:
        """The same for several objects, which share the work. Separate ones get separate things."""
        matcher = self.matcher
        here = matcher.picture(read_photo(source))
        there = matcher.picture(read_photo(target))
        queries = [read_query(mask, here.photo) for mask in masks]
        answers = []
        for match in matcher(here, queries, there, self.ttt):
            visible = matcher.believes(match)
            mask = match.mask if visible else np.zeros_like(match.mask)
            answers.append(Answer(mask, visible, match.confidence, match.mask, match.runner_up))
        return answers


def load(checkpoint: str | Path | None = None, device: str = "auto") -> Finder:
    """checkpoint: a CCMP's file or training folder; the default is the shipped model.

    device: auto, cpu, cuda or mps. The first call on a machine downloads the pretrained weights.
    """
    cfg = MatchConfig(checkpoint=Path(checkpoint) if checkpoint else None)
    runtime = choose_runtime(override(DeviceConfig(), {"device": str(device)}))
    return Finder(load_matcher(cfg, runtime))


# The command.


@dataclass(frozen=True)
class PredictFlags:
    """What to find, and where"""

    source: Path | None = flag(None, "the photo, video or frame folder that the query marks")
    target: Path | None = flag(None, "the one to search")
    mask: Path | None = flag(None, "the object's mask in the source")
    object: int | None = flag(None, "which id of the mask, if it holds several", least=1)
    box: str | None = flag(None, "X0,Y0,X1,Y1 round the object, in pixels from the top left")
    point: str | None = flag(None, "X,Y on the object")
    sam: str = flag(MatchConfig.sam, "SAM 2, by hub name or path")
    method: Method | None = flag(None, "default: ccmp for photos, else joint; --help follows it")
    frame: int = flag(0, "the source's frame that the query marks, counted from 0")
    offset: float | None = flag(None, "seconds by which the target started later", least=-math.inf)
    fps: float | None = flag(
        None, "a frame folder's rate (default: the other video's, or 30)", least=0.01
    )


def with_demo(flags: PredictFlags) -> PredictFlags:
    """With no inputs: the largest object of a rendered ego view, to be found in the exo view."""
    if flags.source or flags.target or flags.mask or flags.box or flags.point:
        return flags
    if flags.method in (None, "ccmp"):
        scene = built_in("demo") / scene_name(0, 0)
        mask = scene / "masks/ego.png"
        suffix = ".jpg"
    else:
        scene = built_in("demo videos") / scene_name(0, 0)
        mask = scene / f"masks/ego/{flags.frame:05d}.png"
        suffix = ".mp4"
    areas = np.bincount(read_ids(mask).ravel())  # by id; 0 is the background
    largest = 1 + int(areas[1:].argmax())
    source = scene / f"views/ego{suffix}"
    target = scene / f"views/exo{suffix}"
    return replace(flags, source=source, mask=mask, target=target, object=flags.object or largest)


def coordinates(text: str, form: str, photo: np.ndarray) -> np.ndarray:
    """form: X,Y or X0,Y0,X1,Y1. Returns them as (n, 2)."""
    is_box = form != "X,Y"
    try:
        points = np.array(text.split(","), float).reshape(2 if is_box else 1, 2)
    except ValueError:
        raise UserError(f"expected {form} in pixels, not {text}") from None
    height, width = photo.shape[:2]
    if (abs(points) <= 1).all() and (is_box or (points % 1).any()):
        raise UserError(
            f"{text} looks like fractions; give {form} in pixels of the {size_text(photo)} source"
        )
    if (points[-1] < points[0]).any():
        raise UserError(
            f"the second corner of {text} is before the first; give {form}, the top left and "
            "then the bottom right, and not a width and height"
        )
    inside = points.clip(0, (width, height))
    usable = (inside == points).all()
    if is_box:  # it may overhang the edge, so long as a pixel is left
        usable = np.ptp(inside, axis=0).min() >= 1
    if not usable:
        raise UserError(
            f"{text} marks nothing in the {size_text(photo)} source; give {form} in pixels"
        )
    return inside


@torch.no_grad()
def read_marked(flags: PredictFlags, photo: np.ndarray, runtime: Runtime) -> np.ndarray:
    """The query as a mask. SAM 2 makes one of a box or a point."""
    if flags.mask:
        return read_query(flags.mask, photo, flags.object, chooser="--object")
    text = flags.box or flags.point or ""
    points = coordinates(text, "X0,Y0,X1,Y1" if flags.box else "X,Y", photo)
    segment = mask_from_box if flags.box else mask_from_point
    with runtime.autocast():
        query = segment(load_image_sam(flags.sam, runtime.device), photo, points)
    if not query.any():
        raise UserError(f"SAM 2 found no object at {text}; give --mask instead")
    return query


def predict_photo(
    finder: Finder, source: np.ndarray, query: np.ndarray, target: np.ndarray, out: Path
) -> str:
    """Returns a line that sums the result up."""
    answer = finder.find(source, query, target)
    percent = round(np.clip(100 * answer.confidence, 1, 99))
    verdict = f"{'found' if answer.visible else 'not found'}: {percent}% chance that it is there"
    result: dict[str, object] = {
        "visible": answer.visible,
        "confidence": answer.confidence,
        "query_area": int(query.sum()),
        "box": bounding_box(answer.best_guess),
        "runner_up": None,
    }
    second = answer.runner_up
    other = second.mask if second else None
    if second:
        result["runner_up"] = {"confidence": second.confidence, "box": bounding_box(second.mask)}
        verdict += f"\n{second.confidence:.0%} that it is the runner-up, in orange"
    picture = draw_answer(source, query, target, answer.best_guess, answer.visible, other, verdict)
    write_image(out / "mask.png", answer.mask)
    write_image(out / "overlay.png", picture)
    write_json(out / "result.json", result)
    return f"{verdict}\nthe picture is {out / 'overlay.png'}"


def predict_videos(
    tracker: Tracker,
    method: str,
    videos: list[Footage],
    names: dict[str, list[str]],
    frame: int,
    query: np.ndarray,
    out: Path,
) -> str:
    """Writes each mask as it is found. Returns a line that sums the result up.

    A Footage is a video's frames with their times, and a Masklet is the object's masks in one.
    names: of the source's frames and of the target's, which their masks take.
    """
    bar = tqdm(total=sum(len(video.times) for video in videos), unit="frame", disable=None)
    masklets: dict[str, Masklet] = {}
    saved_at = 0.0

    def save_result(finished: bool) -> None:
        area = int(query.sum())
        result = {"method": method, "frame": frame, "query_area": area, "finished": finished}
        for view, masklet in masklets.items():  # null for a frame that has not been reached
            visible = [masklet.shows(i) if i in masklet.found else None for i in masklet.frames]
            times = masklet.footage.times.round(4).tolist()
            result[view] = {"names": names[view], "visible": visible, "times": times}
        write_json(out / "result.json", result, indent=None)

    def save_mask(view: str, index: int, mask: np.ndarray) -> None:
        nonlocal saved_at
        write_image(out / view / f"{names[view][index]}.png", mask)
        done = sum(len(masklet.found) for masklet in masklets.values())
        bar.update(done - bar.n)
        if time.monotonic() - saved_at > 5:
            save_result(finished=False)
            saved_at = time.monotonic()

    for view, video in zip(("source", "target"), videos, strict=True):
        masklets[view] = Masklet(video, range(len(video.times)), on_write=partial(save_mask, view))
    finished = False
    try:
        with bar:
            tracker(method, masklets["source"], masklets["target"], frame, query)
        finished = True
    finally:
        save_result(finished)
    write_overlay_video(out / "overlay.mp4", masklets["source"], masklets["target"])
    counts = []
    for view, masklet in masklets.items():
        shown = sum(masklet.shows(i) for i in masklet.frames)
        counts.append(f"{shown} of {len(masklet.frames)} {view} frames")
    return f"found in {' and '.join(counts)}; the video is {out / 'overlay.mp4'}"


def parse_flags() -> Overrides:
    method = peek("method", default="ccmp")[-1]
    own, other = method_configs(method)
    configs = PredictFlags, *own, OutputConfig, DeviceConfig
    return parse(__doc__, *configs, foreign=other, method=method)


def check_flags_act(typed: Overrides, method: str, source: Frames, target: Frames) -> None:
    """Refuses a flag that would do nothing."""
    is_video = method != "ccmp"
    has_prompt = "box" in typed or "point" in typed
    sam_tracks = is_video and method != "xtrack"
    sam_refines = not is_video and typed.get("refine", True)
    has_folder = any(frames.times is None and len(frames) > 1 for frames in (source, target))
    conditions = {
        "object": (not has_prompt, "with --mask"),
        "offset": (is_video, "with a video method"),
        "fps": (is_video and has_folder, "on a frame folder, with a video method"),
        "memories": (sam_tracks, "where SAM 2 tracks through a video"),
        "sam": (has_prompt or sam_tracks or sam_refines, "where SAM 2 outlines or tracks"),
    }
    for name, (acts, where) in conditions.items():
        if name in typed and not acts:
            raise UserError(f"{spelling(name)} acts only {where}; leave it out")


def main() -> None:
    typed = parse_flags()
    flags = with_demo(override(PredictFlags(), typed))
    cfg = override(MatchConfig(), typed)
    marks = [mark for mark in (flags.mask, flags.box, flags.point) if mark]
    if not flags.source or not flags.target or len(marks) != 1:
        raise UserError("give --source, --target and one of --mask, --box and --point")
    if flags.method == "xtrack" and "source" in typed and not cfg.checkpoint:
        raise UserError(
            "the shipped XTrack knows rendered scenes only; leave --method out, or name a "
            f"--checkpoint (the shipped one is {SHIPPED_XTRACK})"
        )

    source = open_input(flags.source)
    target = open_input(flags.target)
    two_photos = is_photo(flags.source, source) and is_photo(flags.target, target)
    method = flags.method or ("ccmp" if two_photos else "joint")
    check_flags_act(typed, method, source, target)
    if method == "ccmp" and len(target) > 1:
        raise UserError("ccmp searches one photo; for a video use --method joint")
    if flags.frame >= len(source):
        raise UserError(f"--frame {flags.frame} is past the source's last frame, {len(source) - 1}")
    marked = source[flags.frame]
    searched = target[0]

    with start(override(DeviceConfig(), typed)) as runtime:
        query = read_marked(flags, marked, runtime)
        print(f"data: {flags.source} to {flags.target}")
        task = direction(flags.source.stem, flags.target.stem)  # for TTT's K and T
        if method == "ccmp":
            matcher = load_matcher(cfg, runtime, typed)
            cfg = matcher.cfg  # with the defaults that follow the model
            print(f"method: {matcher}")
            if cfg.ttt:
                print(describe_ttt(matcher, {task}))
            finder = Finder(matcher, matcher.ttt.get(task))
            work = partial(predict_photo, finder, marked, query, searched)
            outputs = ["mask.png", "overlay.png", "result.json"]
        else:
            tracker = load_tracker(method, typed, runtime)
            print(f"method: {method}, by {tracker}")
            if cfg.ttt:
                print(
                    describe_ttt(tracker, {task, direction(flags.target.stem, flags.source.stem)})
                )
            source_times, target_times = clocks(source, target, flags.fps, flags.offset)
            videos = [
                tracker.footage(flags.source.stem, source.__getitem__, source_times),
                tracker.footage(flags.target.stem, target.__getitem__, target_times),
            ]
            names = {
                "source": frame_names(flags.source, source),
                "target": frame_names(flags.target, target),
            }
            work = partial(predict_videos, tracker, method, videos, names, flags.frame, query)
            outputs = ["source", "target", "overlay.mp4", "result.json"]

        inputs = [path for path in (flags.source, flags.target, flags.mask, cfg.checkpoint) if path]
        settings = vars(flags) | method_settings(cfg, typed) | {"inputs": fingerprint(*inputs)}
        output = override(OutputConfig(), typed)
        with open_run(output, f"predict-{method}", settings, outputs, inputs) as out:
            print(work(out))


if __name__ == "__main__":
    run_script(main)
