"""bench.py's row for loading training pairs, on one core, from videos of Ego-Exo4D's sizes.

CCMP's release reads JPEGs that were extracted before training. We store the same JPEGs, each when
it is first drawn. So only the start should differ.
"""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.files import cached
from common.masks import nearest
from common.runtime import Runtime
from data import PairConfig, Pairs
from formats import rle
from formats.annotations import Take
from formats.egoexo import ExtractedFrames, read_stored_frame
from formats.images import write_image
from formats.record import Scene, Track
from formats.video import write_video
from render.dataset import make_world
from scripts.stopwatch import BenchFlags, Row

CAMERAS = {"aria01": ("ego", 1408, 1408), "cam01": ("exo", 2160, 3840)}
LABELLED = np.arange(15, 120, 30)  # each halfway between two keyframes
TAKES = 3  # all of the same two videos


def filmed_take() -> tuple[Path, Take]:
    """The folder of its videos, and its labels."""
    shot = make_world(0, 0).shoot(0)  # each view's photo and object ids

    def film(folder: Path) -> None:
        for camera, (view, height, width) in CAMERAS.items():
            still = np.array(Image.fromarray(shot[view][0]).resize((width, height)))
            with write_video(folder / f"{camera}.mp4", 30, keyframe_every=30) as append:
                for frame in range(120):
                    append(np.roll(still, 3 * frame, axis=1))

    def track(view: str, height: int, width: int) -> Track:
        code = rle.encode(nearest(shot[view][1] > 0, height, width))
        return Track(LABELLED, LABELLED, lambda frame: rle.decode(code))

    tracks = {camera: track(*view_and_size) for camera, view_and_size in CAMERAS.items()}
    return cached("bench/4k", film), Take("", "", {"things": tracks})


def loader_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """One update's pairs, once the frames are stored and also from the videos alone."""
    videos, take = filmed_take()
    scratch = TemporaryDirectory()  # it goes when the row does

    def open_takes(side: str) -> list[dict[str, ExtractedFrames]]:
        """Each take's cameras, with no frame stored yet."""
        root = Path(scratch.name, side)
        shutil.rmtree(root, ignore_errors=True)
        takes: list[dict[str, ExtractedFrames]] = [{} for _ in range(TAKES)]
        for number, views in enumerate(takes):
            for camera in CAMERAS:
                views[camera] = ExtractedFrames(videos / f"{camera}.mp4", take, camera)
                views[camera].folder = root / str(number) / camera
        return takes

    def extract(views: dict[str, ExtractedFrames]) -> dict:
        """The release's preprocessing. Each view is then a folder of JPEGs."""
        for frames in views.values():
            for frame in LABELLED.tolist():
                write_image(frames.folder / f"{frame}.jpg", frames.decode(frame))
        return {camera: partial(read_stored_frame, views[camera].folder) for camera in views}

    def draw(takes: list[dict]) -> Tensor:
        scenes = [Scene(str(number), views, take.tracks) for number, views in enumerate(takes)]
        pairs = Pairs([scenes], PairConfig(), flags.size or 512, seed=0)
        return torch.stack([pairs[i]["target"] for i in range(flags.batch)]).float()

    def extract_then_draw() -> Tensor:
        return draw([extract(views) for views in open_takes("baseline from cold")])

    def draw_at_once() -> Tensor:
        return draw(open_takes("ours from cold"))

    labelled = TAKES * len(CAMERAS) * len(LABELLED)
    return Row(
        baseline=partial(draw, [extract(views) for views in open_takes("baseline")]),
        ours=partial(draw, open_takes("ours")),
        first_update=(extract_then_draw, draw_at_once),
        note=f"before its first update the baseline extracts every labelled frame, here {labelled}",
    )
