"""Rendered scenes on disk, in the folder layout: the user's, and the built-in ones."""

import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from tqdm import tqdm

from common.files import atomic, cached
from common.flags import flag
from common.host import keep_freed_memory, usable_cores
from common.light import another_camera
from formats.folders import read_folders
from formats.images import write_ids, write_image
from formats.record import Split
from render.still_life import StillLife
from render.workshop import Workshop
from render.world import STORIES, World


@dataclass(frozen=True)
class SceneConfig:
    """What to render"""

    seed: int = flag(0, "another seed gives other scenes")
    count: int = flag(10, "number of scenes", least=1)
    frames: int = flag(1, "frames of each view: 1 gives photos, and more give videos", least=1)
    fps: float = flag(6.0, "frames a second", least=0.1, most=240)
    scale: float = flag(1.0, "of the pictures: 1 is 384x384 and 640x360", least=0.1, most=6)
    kind: Literal["table", "workshop", "still-life"] = flag(
        "table", "the shipped models know only the table"
    )
    cameras: bool = flag(False, "give each camera its own colour, exposure, blur and noise")


WORLDS = {"table": World, "workshop": Workshop, "still-life": StillLife}
BUILT_IN = {
    "train": SceneConfig(count=48, frames=3, fps=0.5),
    "val": SceneConfig(count=16),
    "test": SceneConfig(count=8),
    "train videos": SceneConfig(count=48, frames=13, scale=0.33),
    "val videos": SceneConfig(count=9, frames=13, scale=0.33),
    "test videos": SceneConfig(seed=1, count=21, frames=24),
    "train photos": SceneConfig(count=240, scale=0.625),
    "train still lifes": SceneConfig(count=500, frames=5, scale=0.2, kind="still-life"),
    "val still lifes": SceneConfig(count=24, frames=5, scale=0.2, kind="still-life"),
    "demo": SceneConfig(count=1),
    "demo videos": SceneConfig(count=1, frames=13),
}


def make_world(
    seed: int, number: int, split: str = "", story: str = "plain", kind: str = "table"
) -> World:
    """A built-in split's name is part of the seed, so that no two sets share a scene."""
    rng = np.random.default_rng([seed, number, *split.encode()])
    return WORLDS[kind](rng, story)


def scene_name(seed: int, number: int) -> str:
    return f"scene-{seed}-{number:04d}"


def write_scene(root: Path, cfg: SceneConfig, split: str, number: int) -> None:
    story = STORIES[number % 3] if cfg.frames > 1 else "plain"
    path = root / scene_name(cfg.seed, number)
    world = make_world(cfg.seed, number, split, story, cfg.kind)
    if path.exists():  # from before an interruption
        return

    def shoot(time: float) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for i, (view, (picture, ids)) in enumerate(world.shoot(time, cfg.scale).items()):
            if cfg.cameras:
                rng = np.random.default_rng([cfg.seed, number, i, 1])  # one camera for all frames
                picture = np.array(another_camera(rng, Image.fromarray(picture)))
            yield view, picture, ids

    with atomic(path) as folder, ExitStack() as videos:
        if cfg.frames == 1:
            for view, picture, ids in shoot(0):
                write_image(folder / "views" / f"{view}.jpg", picture)
                write_ids(folder / "masks" / f"{view}.png", ids)
            return
        from formats.video import write_video  # photos need not wait for FFmpeg to load

        append = {
            view: videos.enter_context(write_video(folder / "views" / f"{view}.mp4", cfg.fps))
            for view in ("ego", "exo")
        }
        for frame in range(cfg.frames):
            for view, picture, ids in shoot(frame / cfg.fps):
                append[view](picture)
                write_ids(folder / "masks" / view / f"{frame:05d}.png", ids)


def start_workers(count: int) -> Pool:
    # They inherit deafness to Ctrl-C, or each would print a traceback.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return multiprocessing.get_context("spawn").Pool(count, keep_freed_memory)
    finally:
        signal.signal(signal.SIGINT, handler)


def write_scenes(root: Path, cfg: SceneConfig, split: str = "") -> None:
    write = partial(write_scene, root, cfg, split)
    if cfg.count == 1:
        return write(0)
    workers = min(cfg.count, usable_cores(), 32)
    with ExitStack() as stack:
        done: Iterator[None] = map(write, range(cfg.count))
        if workers > 1:  # each takes seconds to start
            pool = stack.enter_context(start_workers(workers))
            done = pool.imap_unordered(write, range(cfg.count))
        for _ in tqdm(done, f"rendering {split}".strip(), cfg.count, unit="scene", disable=None):
            pass


def built_in(split: str) -> Path:
    """The folder of one built-in split, rendered on first use."""
    return cached(f"scenes-1/{split}", lambda root: write_scenes(root, BUILT_IN[split], split))


def rendered(name: str) -> Split:
    return replace(read_folders(built_in(name)), name=f"rendered {name}")
