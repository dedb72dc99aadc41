"""Mark an object in one photo or video; get its mask in another.

python predict.py                                              a rendered pair
python predict.py --method xtrack                              two rendered videos
python predict.py --source a.jpg --mask a.png --target b.jpg   or --box X0,Y0,X1,Y1 or --point X,Y
python predict.py --source a.mp4 --point 410,260 --frame 30 --target b.mp4

Photos give mask.png, overlay.png and result.json. Videos and frame folders give a mask a frame in
source/ and target/, overlay.mp4 and result.json.
"""

import commands

if __name__ == "__main__":  # before torch loads
    commands.check(__doc__, commands.PREDICT)

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from commands import PredictFlags
from config import DeviceConfig, MatchConfig, OutputConfig, SamplerConfig, TTTConfig
from errors import Refusal, run_script
from flags import override, parse
from formats.files import fingerprint, write_json
from formats.frames import is_photo, open_frames
from formats.images import read_ids, read_query, size_text, write_image
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.record import direction
from match import Matcher
from pretrained.sam import load_image_sam
from render.dataset import built_in, scene_name
from routes import check_flags, make_tracker
from runs import open_run
from runtime import Runtime, start
from sharpen import mask_from_box, mask_from_point


def with_demo(flags: PredictFlags) -> PredictFlags:
    """With no inputs: the largest object of a rendered ego view, to be found in the exo view."""
    if flags.source or flags.target or flags.mask or flags.box or flags.point:
        return flags
    if flags.method in (None, "ccmp"):
        scene, names = built_in("demo"), ("masks/ego.png", "views/ego.jpg", "views/exo.jpg")
    else:
        scene = built_in("demo videos")
        names = f"masks/ego/{flags.frame:05d}.png", "views/ego.mp4", "views/exo.mp4"
    mask, source, target = (scene / scene_name(0, 0) / name for name in names)
    largest = int(np.bincount(read_ids(mask).ravel())[1:].argmax()) + 1
    return replace(flags, source=source, mask=mask, target=target, object=flags.object or largest)


def coordinates(text: str, form: str, photo: np.ndarray) -> np.ndarray:
    """form: X,Y or X0,Y0,X1,Y1. Returns them as (n, 2)."""
    try:
        points = np.array(text.split(","), float).reshape(form.count("X"), 2)
    except ValueError:
        raise Refusal(f"expected {form} in pixels, not {text}") from None
    inside = points.clip(0, photo.shape[1::-1])  # a box may overhang the edge
    if not (np.ptp(inside, axis=0).min() >= 1 if len(points) == 2 else (inside == points).all()):
        raise Refusal(
            f"{text} marks nothing in the {size_text(photo)} source; give {form} in pixels"
        )
    return np.sort(inside, axis=0)


@torch.no_grad()
def read_marked(flags: PredictFlags, photo: np.ndarray, sam: str, runtime: Runtime) -> np.ndarray:
    """The query as a mask. SAM 2 makes one of a box or a point."""
    if flags.mask:
        return read_query(flags.mask, photo, flags.object)
    points = coordinates(
        flags.box or flags.point or "", "X0,Y0,X1,Y1" if flags.box else "X,Y", photo
    )
    segment = mask_from_box if flags.box else mask_from_point
    with runtime.autocast():
        query = segment(load_image_sam(sam, runtime.device), photo, points)
    if not query.any():
        raise Refusal(f"SAM 2 found no object at {flags.box or flags.point}; give --mask instead")
    return query


def predict_photo(
    matcher: Matcher,
    source: np.ndarray,
    query: np.ndarray,
    target: np.ndarray,
    task: str,
    out: Path,
) -> str:
    [match] = matcher(matcher.picture(source), [query], matcher.picture(target), task)
    visible, confidence = matcher.believes(match), match.confidence
    mask = match.mask if visible else np.zeros_like(match.mask)
    verdict = f"{'found' if visible else 'not visible'}, confidence {confidence:.2f}"
    panels = (
        overlay(source, query, QUERY, 540, caption="query"),
        overlay(target, mask, FOUND, 540, caption=verdict),
    )
    write_image(out / "mask.png", mask)
    write_image(out / "overlay.png", side_by_side(*panels))
    write_json(
        out / "result.json",
        {"visible": visible, "confidence": confidence, "query_area": int(query.sum())},
    )
    return f"{verdict}; the picture is {out / 'overlay.png'}"


def main() -> None:
    typed = parse(__doc__, *commands.PREDICT)
    flags, cfg = with_demo(override(PredictFlags(), typed)), override(MatchConfig(), typed)
    if (
        not flags.source
        or not flags.target
        or sum(map(bool, (flags.mask, flags.box, flags.point))) != 1
    ):
        raise Refusal("give --source, --target and one of --mask, --box and --point")
    if flags.object and not flags.mask:
        raise Refusal("--object chooses an id of --mask; leave it out with --box or --point")
    method = flags.method or (
        "ccmp" if is_photo(flags.source) and is_photo(flags.target) else "joint"
    )
    check_flags([method], typed)
    source, target = open_frames(flags.source), open_frames(flags.target)
    if method == "ccmp" and len(target) > 1:
        raise Refusal("ccmp searches one photo; for a video use --method joint or track-then-match")
    if flags.frame >= len(source):
        raise Refusal(f"--frame {flags.frame} is past the source's last frame, {len(source) - 1}")
    marked, searched, names = source[flags.frame], target[0], (flags.source.stem, flags.target.stem)

    with start(override(DeviceConfig(), typed)) as runtime:
        query = read_marked(flags, marked, cfg.sam, runtime)
        print(f"data: {flags.source} to {flags.target}")
        if method == "ccmp":
            outputs = ["mask.png", "overlay.png", "result.json"]
            matcher = Matcher(cfg, runtime, typed)
            print(f"method: {matcher}")
            work = partial(predict_photo, matcher, marked, query, searched, direction(*names))
        else:
            from predict_videos import clock, predict_videos  # photos need not wait for FFmpeg

            outputs = ["source", "target", "overlay.mp4", "result.json"]
            tracker = make_tracker(method, cfg, typed, runtime)
            print(f"method: {method}, by {tracker}")
            videos = [
                tracker.footage(names[0], source.__getitem__, clock(source, target, flags.fps)),
                tracker.footage(
                    names[1], target.__getitem__, clock(target, source, flags.fps) + flags.offset
                ),
            ]
            work = partial(predict_videos, tracker, method, videos, flags.frame, query)
        inputs = [path for path in (flags.source, flags.target, flags.mask, cfg.checkpoint) if path]
        settings = vars(flags) | vars(cfg) | vars(override(SamplerConfig(), typed))
        settings |= {name: typed.get(name) for name in vars(TTTConfig())}
        settings |= {"inputs": fingerprint(*inputs)}
        with open_run(
            override(OutputConfig(), typed), f"predict-{method}", settings, outputs, inputs
        ) as out:
            print(work(out))


if __name__ == "__main__":
    run_script(main)
