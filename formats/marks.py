"""A scene as a prompt: what the user has said of its objects, in any frames of any views.

Unlike in training (folders.py), a mask that lacks an id says nothing about that object.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError
from formats import rle
from formats.folders import find_masks, find_scenes, find_views, label_masks, part
from formats.frames import Frames, Stills, name_unread
from formats.images import read_drawing, read_prompt, write_ids
from formats.labelme import Drawing
from formats.not_here import read_not_here
from formats.objects import Names, by_id, number_objects


class Mark(NamedTuple):
    """What the user says of one object in one frame. With no mask, clicks or box: "not here"."""

    object: int  # its id in the output masks, 1 to 254
    view: str
    frame: int  # index into the view, from 0
    mask: rle.RLE | None
    clicks: np.ndarray | None = None  # (n, 2) pixels on the object, of which SAM 2 makes the mask
    box: np.ndarray | None = None  # (2, 2) pixels; likewise


@dataclass
class MarkedScene:
    name: str
    paths: dict[str, Path]  # view name -> its photo, video or frame folder
    views: dict[str, Frames]
    marks: list[Mark]
    names: Names  # id -> name, of the objects that its marks speak of


def scene_folders(root: Path) -> list[Path]:
    """The scenes under `root`, which may also be one scene itself."""
    folders, others = find_scenes(root)
    name_unread(others)
    return folders


def read_marked_scene(folder: Path, names: Names | None = None) -> MarkedScene:
    """names: ids that are taken already, by a shared prompt or by an earlier run.

    Further marks of a scene's objects never change their ids. A new name may, unless the earlier
    ones are in `names`.
    """
    unread: list[Path] = []
    paths, views = find_views(folder, unread)
    if not views:
        raise UserError(f"{folder / 'views'} holds no photo, video or frame folder; put them in it")
    for view in views.values():
        if isinstance(view, Stills):
            view.check_sizes()
    files = find_masks(folder, paths, views, unread)
    name_unread(sorted(unread))
    names, shown = label_masks(folder, files, views, names or {}, as_prompt=True)

    marks = []
    for name, frames in shown.items():
        for frame, labels in frames.items():
            marks += marks_of(read_drawing(files[name][frame]), labels, name, frame)
    for (object_id, name, frame), place in read_not_here(folder, views, names).items():
        if object_id in shown.get(name, {}).get(frame, {}):
            raise UserError(
                f"{place} says that object {names[object_id]} is not there, but "
                f"{files[name][frame]} marks it; remove one"
            )
        marks.append(Mark(object_id, name, frame, None))
    marks.sort(key=lambda mark: (mark.view, mark.frame, mark.object))
    marked = sorted({mark.object for mark in marks})
    return MarkedScene(folder.resolve().name, paths, views, marks, {i: names[i] for i in marked})


def read_marks(path: Path, photo: np.ndarray, view: str, frame: int) -> tuple[list[Mark], Names]:
    """All the objects of one mask or LabelMe file. One that marks nothing is refused."""
    drawing = read_prompt(path, photo)
    names = number_objects(drawing.labels, {}, path)
    return marks_of(drawing, by_id(drawing.labels, names, path), view, frame), names


def marks_of(drawing: Drawing, labels: dict[int, str], view: str, frame: int) -> list[Mark]:
    marks = []
    for object_id, label in labels.items():
        mask = rle.encode(drawing.outline(label)) if label in drawing.outlined else None
        clicks = drawing.clicks.get(label)
        marks.append(Mark(object_id, view, frame, mask, clicks, drawing.boxes.get(label)))
    return marks


def save_marks(
    scene: Path, views: dict[str, Frames], marks: dict[tuple[str, int], np.ndarray]
) -> list[Path]:
    """Write (view, frame) -> (H, W) ids as the scene's masks, and return the files.

    If one of those frames has a mask already, nothing is written.
    """
    folder = scene / "masks"
    existing: dict[str, dict[int, Path]] = {}
    if scene.is_dir():
        folder = part(scene, "masks") or folder
        if part(scene, "views"):
            existing = find_masks(scene, *find_views(scene, []), [])
    files = {}
    for name, frame in marks:
        own = existing.get(name, {})
        path = mask_path(folder, name, views[name], frame)
        # A file directly in masks/ is its view's only one.
        rivals = [file for i, file in own.items() if i == frame or file.parent == folder]
        if rivals or path.exists():
            raise UserError(f"{[*rivals, path][0]} exists already; move it away, and mark again")
        files[name, frame] = path
    for key, path in files.items():
        write_ids(path, marks[key])
    return list(files.values())


def mask_path(folder: Path, name: str, view: Frames, frame: int) -> Path:
    if not isinstance(view, Stills):
        return folder / name / f"{frame:05d}.png"
    if len(view) == 1 and not (folder / name).is_dir():
        return folder / f"{name}.png"
    return folder / name / f"{view.paths[frame].stem}.png"
