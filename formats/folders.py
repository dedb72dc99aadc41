"""The folder layout for users' own data, which `crossview scenes` also writes (docs/data.md).

<scene>/views/<view>.jpg        masks/<view>.png          a photo
<scene>/views/<view>.mp4        masks/<view>/00000.png    a video, with masks on any frames
<scene>/views/<view>/00000.jpg  masks/<view>/00000.png    the same as a frame folder
"""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.files import listing
from formats.frames import VIDEO_SUFFIXES, Frames, Stills, open_frames
from formats.images import SUFFIXES, check_mask_size, object_ids, read_ids
from formats.record import Scene, Split, Track


def read_folders(root: Path, skip_bad: bool = False) -> Split:
    """Every scene under `root`, which may also be one scene itself."""
    folders = [folder for folder in [root, *listing(root)] if (folder / "views").is_dir()]
    if not folders:
        raise UserError(f"{root} holds no scenes; expected <scene>/views and <scene>/masks in it")
    split = Split(root.resolve().name, "folders", [])
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(read_scene, folder) for folder in folders]
        for folder, future in zip(folders, futures, strict=True):
            try:
                split.scenes.append(future.result())
            except UserError as error:
                if not skip_bad:
                    pool.shutdown(cancel_futures=True)
                    raise
                split.skipped[folder.resolve().name] = f"damaged: {error}"
    return split


def read_scene(folder: Path) -> Scene:
    views = {name: open_frames(path) for name, path in by_name(folder / "views").items()}
    check_in_step(views.values())
    files: dict[str, dict[int, Path]] = {}
    for name, path in by_name(folder / "masks").items():
        if name not in views:
            raise UserError(f"{path} has no view of that name in {folder / 'views'}; rename one")
        files[name] = number_masks(path, views[name]) if path.is_dir() else {0: path}

    shown = {name: ids_by_frame(masks, views[name]) for name, masks in files.items()}
    objects: set[int] = set()
    for frames in shown.values():
        for ids in frames.values():
            objects.update(ids)
    if {1, 255} <= objects:  # white alone is object 1, but beside other greys it is 255
        raise UserError(
            f"{folder} uses white as one of several objects; save its ids as 1, 2, 3, ..."
        )

    tracks: dict[str, dict[str, Track]] = {}
    for object_id in sorted(objects):
        tracks[str(object_id)] = {
            name: track_of(object_id, frames, files[name]) for name, frames in shown.items()
        }
    return Scene(
        name=folder.resolve().name,
        views={name: view.__getitem__ for name, view in views.items()},
        tracks=tracks,
    )


def ids_by_frame(masks: dict[int, Path], view: Frames) -> dict[int, list[int]]:
    """The objects in each of one view's masks."""
    shown = {}
    checked_shape = None  # so that a video is not decoded for every mask
    for frame, path in sorted(masks.items()):
        ids = read_ids(path)
        if ids.shape != checked_shape:
            check_mask_size(ids, view[frame], str(path), "its view")
            checked_shape = ids.shape
        shown[frame] = object_ids(ids)
    return shown


def track_of(object_id: int, shown: dict[int, list[int]], masks: dict[int, Path]) -> Track:
    visible = [frame for frame, ids in shown.items() if object_id in ids]
    return Track(
        visible=np.array(visible, int),
        known=np.array(list(shown), int),
        mask=partial(read_object, masks, object_id),
    )


def by_name(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} does not exist; a scene needs both views/ and masks/")
    found: dict[str, Path] = {}
    for path in listing(folder):
        if path.is_dir() or path.suffix.lower() in SUFFIXES + VIDEO_SUFFIXES:
            name = path.name if path.is_dir() else path.stem
            if name in found:
                raise UserError(f"{found[name]} and {path.name} name the same view; remove one")
            found[name] = path
    return found


def number(path: Path) -> int | str:
    digits = re.findall(r"\d+", path.stem)
    return int(digits[-1]) if digits else path.stem


def check_in_step(views: Iterable[Frames]) -> None:
    """Frame folders are paired by position, so one dropped frame would shift all the rest."""
    folders = [view.paths for view in views if isinstance(view, Stills)]
    for a, b in combinations(folders, 2):
        if number(a[0]) != number(b[0]):  # each camera has a numbering of its own
            continue
        for here, there in zip(a, b, strict=False):
            if number(here) != number(there):
                raise UserError(f"{here} would be paired with {there}; give both the same frames")


def number_masks(folder: Path, view: Frames) -> dict[int, Path]:
    """A mask belongs to the frame file with its number, or to that frame of a video, from 0."""
    frames: dict[int | str, int] = {i: i for i in range(len(view))}
    if isinstance(view, Stills) and len(view) > 1:
        frames = {number(path): i for i, path in enumerate(view.paths)}
        frames |= {path.stem: i for i, path in enumerate(view.paths)}
    masks = {}
    for path in Stills.files(folder):
        frame = frames.get(path.stem, frames.get(number(path)))
        if frame is None:
            raise UserError(f"{path} matches none of its view's {len(view)} frames; rename it")
        masks[frame] = path
    return masks


def read_object(files: dict[int, Path], object_id: int, frame: int) -> np.ndarray:
    return read_ids(files[frame]) == object_id
