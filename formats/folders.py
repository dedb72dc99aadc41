"""The folder layout for users' own data, which `crossview scenes` also writes (docs/data.md).

<scene>/views/<view>.jpg        masks/<view>.png          a photo
<scene>/views/<view>.mp4        masks/<view>/00000.png    a video, with masks on any frames
<scene>/views/<view>/00000.jpg  masks/<view>/00000.png    the same as a frame folder

A LabelMe file may stand in a mask's place, or beside its picture. marks.py reads the same layout
as a prompt.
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
from formats.labelme import is_json, is_labelme, read_labelme
from formats.numbering import WHOLE, folded, frame_number, numbers_in
from formats.objects import (
    ANY_ID,
    LARGEST_ID,
    Names,
    by_id,
    merge_names,
    number_objects,
    read_names,
)
from formats.record import Scene, Split, Track

RESULT_FILE = "result.json"  # a scene that has one is predict.py's output
MaskFiles = dict[str, dict[int, Path]]  # view -> frame -> its mask or LabelMe file
Shown = dict[int, dict[int, str]]  # frame -> id -> the object's label in that frame's file


def find_scenes(root: Path) -> tuple[list[Path], list[Path]]:
    """The scenes under `root`, which may also be one scene itself, and the other folders."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; give --data a scene, or a folder of scenes")
    inner = [path for path in entries(root) if path.is_dir()]
    folders = [folder for folder in [root, *inner] if part(folder, "views")]
    if not folders:
        raise UserError(f"{root} holds no scenes; expected <scene>/views and <scene>/masks in it")
    others = sorted(set(inner) - set(folders))
    if root in folders:
        others = [folder for folder in others if folded(folder.name) not in ("views", "masks")]
    return folders, others


def read_folders(root: Path, skip_bad: bool = False) -> Split:
    """Every scene under `root`, which may also be one scene itself."""
    folders, unread = find_scenes(root)
    split = Split(root.resolve().name, "folders", [])
    for folder in unread:
        if root not in folders and holds_footage(folder):
            split.skipped[folder.name] = "not a scene: it has no views folder"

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
    paths, views = find_views(folder, unread)
    files = find_masks(folder, paths, views, unread)
    if not files and not part(folder, "masks"):
        raise UserError(f"{folder / 'masks'} does not exist; a scene needs both views/ and masks/")
    names, shown = label_masks(folder, files, views, {}, as_prompt=False)

    tracks: dict[str, dict[str, Track]] = {}
    for object_id, name in names.items():
        own = {view: track_of(object_id, frames, files[view]) for view, frames in shown.items()}
        if any(len(track.visible) for track in own.values()):
            tracks[name] = own
    return Scene(
        name=folder.resolve().name,
        views={name: view.__getitem__ for name, view in views.items()},
        tracks=tracks,
    )


def find_views(folder: Path, unread: list[Path]) -> tuple[dict[str, Path], dict[str, Frames]]:
    """Where a scene's views are, and their frames, both by name."""
    view_folder = part(folder, "views")
    if not view_folder:
        raise UserError(f"{folder / 'views'} does not exist; put the scene's pictures in it")
    others: list[Path] = []
    paths = {view_name(path): path for path in by_name(view_folder, is_view, others).values()}
    views = {name: open_frames(path) for name, path in paths.items()}
    check_in_step({paths[name]: view for name, view in views.items()})
    beside: set[Path] = set()
    for view in views.values():
        if isinstance(view, Stills):
            others += view.unread
            beside.update(drawn_beside(view).values())
    unread += [path for path in others if path not in beside]
    return paths, views


def drawn_beside(view: Stills) -> dict[int, Path]:
    """By frame, the files that LabelMe has saved where it does by default."""
    files = {frame: path.with_suffix(".json") for frame, path in enumerate(view.paths)}
    return {frame: path for frame, path in files.items() if is_labelme(path)}


def find_masks(
    folder: Path, paths: dict[str, Path], views: dict[str, Frames], unread: list[Path]
) -> MaskFiles:
    files: MaskFiles = {}
    mask_folder = part(folder, "masks")
    if mask_folder:
        view_names = {folded(name): name for name in paths}
        for key, path in by_name(mask_folder, is_mask, unread).items():
            if key not in view_names:
                view_folder = part(folder, "views")
                raise UserError(f"{path} has no view of that name in {view_folder}; rename one")
            name = view_names[key]
            if path.is_dir():
                files[name] = number_masks(mask_files(path, unread), views[name])
            else:
                files[name] = {0: path}
        if not files and entries(mask_folder):
            raise no_masks(mask_folder)
    if (folder / RESULT_FILE).exists():  # what lies beside its pictures was the prompt
        return files
    for name, view in views.items():
        if isinstance(view, Stills):
            for frame, path in drawn_beside(view).items():
                add_mask(files.setdefault(name, {}), frame, path)
    return files


def label_masks(
    folder: Path, files: MaskFiles, views: dict[str, Frames], taken: Names, as_prompt: bool
) -> tuple[Names, dict[str, Shown]]:
    """Check a scene's masks. Returns all the ids in use, and by view what each mask shows.

    taken: ids that other scenes have given out.
    as_prompt: rectangles and points will do, and the ids must fit a palette.
    """
    scene_ids = SceneIds()
    labels = {}
    for name, masks in files.items():
        labels[name] = labels_by_frame(masks, views[name], scene_ids, as_prompt)
    own = read_names(folder)
    known = merge_names(taken, own, folder)
    scene_ids.check_names({i: name for i, name in known.items() if i in own or name != str(i)})
    used = [*map(str, scene_ids.objects), *scene_ids.labels]
    names = number_objects(used, known, folder, LARGEST_ID if as_prompt else ANY_ID)
    scene_ids.check(names)

    shown = {}
    for name, frames in labels.items():
        shown[name] = {i: by_id(found, names, files[name][i]) for i, found in frames.items()}
    return names, shown


def labels_by_frame(
    masks: dict[int, Path], view: Frames, scene_ids: SceneIds, as_prompt: bool
) -> dict[int, list[str]]:
    """The objects in each of one view's masks."""
    labels = {}
    checked_shape = None  # so that a frame is not decoded for every mask
    before = None
    for frame, path in sorted(masks.items()):
        if is_json(path):
            drawing = read_labelme(path)
            ids = drawing.ids
            labels[frame] = drawing.labels
            scene_ids.add_labels(path, drawing.labels)
            if not as_prompt:
                for label in drawing.labels:
                    drawing.require_outline(label, path)
        else:
            mask = read_mask(path, before=before)
            ids = mask.ids
            labels[frame] = [str(i) for i in scene_ids.add(path, mask)]
        before = ids
        fits = ids.shape == checked_shape
        if fits and isinstance(view, Stills):
            fits = view.sides(frame) == sorted(ids.shape)
        if not fits:
            check_mask_size(ids, view[frame], str(path), "its view")
            checked_shape = ids.shape
    return labels


def track_of(object_id: int, shown: Shown, masks: dict[int, Path]) -> Track:
    labels = {frame: found[object_id] for frame, found in shown.items() if object_id in found}
    return Track(
        visible=np.array(list(labels), int),
        known=np.array(list(shown), int),
        mask=partial(read_object, masks, labels),
    )


def view_name(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def is_view(path: Path) -> bool:
    if path.suffix.lower() in VIDEO_SUFFIXES or is_picture(path):
        return True
    if is_json(path):
        return False
    try:
        return len(open_frames(path)) > 0
    except UserError:
        return False


def is_mask(path: Path) -> bool:
    return is_labelme(path) or is_picture(path) or is_array_file(path)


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
        add_mask(masks, frame, path)
    return masks


def add_mask(masks: dict[int, Path], frame: int, path: Path) -> None:
    if frame in masks:
        other = path.name if path.parent == masks[frame].parent else path
        raise UserError(
            f"{masks[frame]} and {other} mark the same frame; keep one mask a frame, with an id "
            "for each object"
        )
    masks[frame] = path


def read_object(files: dict[int, Path], labels: dict[int, str], frame: int) -> np.ndarray:
    """labels: by frame, what its file calls the object, if it shows it."""
    path = files[frame]
    if is_json(path):
        drawing = read_labelme(path)
        return drawing.ids == drawing.outlined.get(labels.get(frame, ""), -1)
    return read_ids(path) == int(labels.get(frame, -1))
