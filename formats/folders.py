"""The folder layout for users' own data, which `crossview scenes` also writes (docs/data.md).

<scene>/views/<view>.jpg        masks/<view>.png          a photo
<scene>/views/<view>.mp4        masks/<view>/00000.png    a video, with masks on any frames
<scene>/views/<view>/00000.jpg  masks/<view>/00000.png    the same as a frame folder
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from common.errors import UserError
from formats.agreement import SceneIds, check_in_step
from formats.frames import (
    PICTURE_SUFFIXES,
    VIDEO_SUFFIXES,
    Frames,
    Stills,
    entries,
    is_picture,
    name_unread,
    open_frames,
)
from formats.images import check_mask_size, is_array_file, read_ids, read_mask
from formats.numbering import WHOLE, folded, frame_number, numbers_in
from formats.record import Scene, Split, Track


def read_folders(root: Path, skip_bad: bool = False) -> Split:
    """Every scene under `root`, which may also be one scene itself."""
    inner = [path for path in entries(root) if path.is_dir()]
    folders = [folder for folder in [root, *inner] if part(folder, "views")]
    if not folders:
        raise UserError(f"{root} holds no scenes; expected <scene>/views and <scene>/masks in it")
    split = Split(root.resolve().name, "folders", [])
    unread: list[Path] = []
    for folder in sorted(set(inner) - set(folders)):
        if root not in folders and holds_footage(folder):
            split.skipped[folder.name] = "not a scene: it has no views folder"
        if root not in folders or folded(folder.name) not in ("views", "masks"):
            unread.append(folder)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(read_scene, folder, unread) for folder in folders]
        for folder, future in zip(folders, futures, strict=True):
            try:
                split.scenes.append(future.result())
            except UserError as error:
                if not skip_bad:
                    pool.shutdown(cancel_futures=True)
                    raise
                split.skipped[folder.resolve().name] = f"damaged: {error}"
    name_unread(sorted(unread))
    return split


def part(scene: Path, name: str) -> Path | None:
    """Its views or masks folder, in any letter case."""
    found = [path for path in scene.iterdir() if folded(path.name) == name and path.is_dir()]
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1].name} differ only in case; merge them")
    return found[0] if found else None


def holds_footage(folder: Path) -> bool:
    suffixes = PICTURE_SUFFIXES + VIDEO_SUFFIXES
    return any(path.suffix.lower() in suffixes for path in folder.rglob("*"))


def read_scene(folder: Path, unread: list[Path]) -> Scene:
    """unread: gains the files that are neither views nor masks."""
    view_folder = part(folder, "views")
    mask_folder = part(folder, "masks")
    if not view_folder or not mask_folder:
        raise UserError(f"{folder / 'masks'} does not exist; a scene needs both views/ and masks/")
    paths = by_name(view_folder, is_view, unread)
    views = {path: open_frames(path) for path in paths.values()}
    for view in views.values():
        if isinstance(view, Stills):
            unread += view.unread
    check_in_step(views)

    files: dict[str, dict[int, Path]] = {}
    shown: dict[str, dict[int, list[int]]] = {}
    scene_ids = SceneIds()
    for key, path in by_name(mask_folder, is_mask, unread).items():
        if key not in paths:
            raise UserError(f"{path} has no view of that name in {view_folder}; rename one")
        name = view_name(paths[key])
        view = views[paths[key]]
        files[name] = number_masks(mask_files(path, unread), view) if path.is_dir() else {0: path}
        shown[name] = ids_by_frame(files[name], view, scene_ids)
    if not files and entries(mask_folder):
        raise no_masks(mask_folder)
    scene_ids.check()

    tracks: dict[str, dict[str, Track]] = {}
    for object_id in sorted(scene_ids.objects):
        tracks[str(object_id)] = {
            name: track_of(object_id, frames, files[name]) for name, frames in shown.items()
        }
    return Scene(
        name=folder.resolve().name,
        views={view_name(path): view.__getitem__ for path, view in views.items()},
        tracks=tracks,
    )


def ids_by_frame(masks: dict[int, Path], view: Frames, scene_ids: SceneIds) -> dict[int, list[int]]:
    """The objects in each of one view's masks."""
    shown = {}
    checked_shape = None  # so that a frame is not decoded for every mask
    before = None
    for frame, path in sorted(masks.items()):
        mask = read_mask(path, before=before)
        before = mask.ids
        fits = mask.ids.shape == checked_shape
        if fits and isinstance(view, Stills):
            fits = view.sides(frame) == sorted(mask.ids.shape)
        if not fits:
            check_mask_size(mask.ids, view[frame], str(path), "its view")
            checked_shape = mask.ids.shape
        shown[frame] = scene_ids.add(path, mask)
    return shown


def track_of(object_id: int, shown: dict[int, list[int]], masks: dict[int, Path]) -> Track:
    visible = [frame for frame, ids in shown.items() if object_id in ids]
    return Track(
        visible=np.array(visible, int),
        known=np.array(list(shown), int),
        mask=partial(read_object, masks, object_id),
    )


def view_name(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def is_view(path: Path) -> bool:
    if path.suffix.lower() in VIDEO_SUFFIXES or is_picture(path):
        return True
    try:
        return len(open_frames(path)) > 0
    except UserError:
        return False


def is_mask(path: Path) -> bool:
    return is_picture(path) or is_array_file(path)


def by_name(folder: Path, is_wanted: Callable[[Path], bool], unread: list[Path]) -> dict[str, Path]:
    """The folders and the wanted files in it, by their views' folded names."""
    found: dict[str, Path] = {}
    for path in entries(folder):
        key = folded(view_name(path))
        if not path.is_dir() and not is_wanted(path):
            unread.append(path)
        elif key in found:
            raise UserError(f"{found[key]} and {path.name} name the same view; remove one")
        else:
            found[key] = path
    return found


def no_masks(folder: Path) -> UserError:
    return UserError(f"{folder} holds nothing that can be read as a mask; save them as PNG or .npy")


def mask_files(folder: Path, unread: list[Path]) -> list[Path]:
    masks = []
    for path in entries(folder):
        if path.is_dir():
            raise UserError(
                f"{path} is a folder; put each frame's objects into one mask, with an id for each, "
                f"directly in {folder}"
            )
        if is_mask(path):
            masks.append(path)
        else:
            unread.append(path)
    if not masks and entries(folder):
        raise no_masks(folder)
    return masks


def number_masks(paths: list[Path], view: Frames) -> dict[int, Path]:
    """A mask belongs to the frame file with its numbers, or to that frame of a video, from 0."""
    syntax = WHOLE
    by_numbers: dict[tuple[float, ...], int] = {}
    by_counter: dict[float, int] = {i: i for i in range(len(view))}
    if isinstance(view, Stills):
        syntax = view.numbering.syntax
        by_numbers = {numbers_in(path.stem, syntax): i for i, path in enumerate(view.paths)}
        if len(view) > 1:
            counters = view.numbering.numbers
            by_counter = {} if counters is None else {n: i for i, n in enumerate(counters.tolist())}

    masks: dict[int, Path] = {}
    for path in paths:
        frame = by_numbers.get(numbers_in(path.stem, syntax))
        if frame is None:
            frame = by_counter.get(frame_number(path, syntax))
        if frame is None:
            raise UserError(f"{path} matches none of its view's {len(view)} frames; rename it")
        if frame in masks:
            raise UserError(
                f"{masks[frame]} and {path.name} mark the same frame; keep one mask a frame, with "
                "an id for each object"
            )
        masks[frame] = path
    return masks


def read_object(files: dict[int, Path], object_id: int, frame: int) -> np.ndarray:
    return read_ids(files[frame]) == object_id
