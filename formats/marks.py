"""A scene as a prompt: what the user has said of its objects, in any frames of any views.

Unlike in training (folders.py), a mask that lacks an id says nothing about that object.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError
from formats import rle
from formats.folders import find_masks, find_scenes, find_views, label_masks, part
from formats.frames import Frames, Stills, VideoLike, name_unread, open_given
from formats.images import ImageLike, name_of, read_drawing, read_prompt, write_ids
from formats.labelme import Drawing
from formats.not_here import read_not_here
from formats.numbering import folded
from formats.objects import Names, by_id, find_object, list_objects, number_objects, read_names


class Mark(NamedTuple):
    """What the user says of one object in one frame. With no mask, clicks or box: "not here"."""

    object: int  # its id in the output masks, 1 to 254
    view: str
    frame: int  # index into the view, from 0
    mask: rle.RLE | None
    clicks: np.ndarray | None = None  # (n, 2) pixels on the object, of which SAM 2 makes the mask
    box: np.ndarray | None = None  # (2, 2) pixels; likewise

    @property
    def is_denial(self) -> bool:
        return self.mask is None and self.clicks is None and self.box is None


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


def read_marked_scene(
    folder: Path, names: Names | None = None, earlier: Names | None = None
) -> MarkedScene:
    """names: ids that a shared prompt has taken. earlier: those that an earlier run gave out.

    An object keeps its earlier id, unless the prompt or the scene's objects.json says otherwise.
    """
    names = names or {}
    names = still_free(earlier or {}, read_names(folder) | names) | names
    unread: list[Path] = []
    paths, views = find_views(folder, unread)
    if not views:
        raise UserError(f"{folder / 'views'} holds no photo, video or frame folder; put them in it")
    for view in views.values():
        if isinstance(view, Stills):
            view.check_sizes()
    files = find_masks(folder, paths, views, unread)
    name_unread(sorted(unread))
    names, shown = label_masks(folder, files, views, names, as_prompt=True)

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


def still_free(earlier: Names, taken: Names) -> Names:
    """The earlier objects of which neither the id nor the name is taken."""
    spellings = {folded(name) for name in taken.values()}
    return {i: n for i, n in earlier.items() if i not in taken and folded(n) not in spellings}


def read_marks(
    source: ImageLike, photo: np.ndarray, view: str, frame: int, known: Names | None = None
) -> tuple[list[Mark], Names]:
    """All the objects of one mask or LabelMe file, and their names with the `known` ones."""
    drawing = read_prompt(source, photo)
    names = number_objects(drawing.labels, known or {}, name_of(source))
    labels = by_id(drawing.labels, names, Path(name_of(source)))
    return marks_of(drawing, labels, view, frame), names


def given_scene(
    views: Mapping[str, VideoLike],
    masks: Mapping[tuple[str, int], ImageLike],
    not_here: Iterable[tuple[str, int, int | str]],
) -> MarkedScene:
    """From the Python interface's arguments."""
    opened = {view: open_given(view, frames) for view, frames in views.items()}

    def checked(place: object) -> tuple[str, int]:
        if not isinstance(place, tuple) or len(place) != 2 or place[0] not in opened:
            raise UserError(f"expected (view, frame) with a view of {list(opened)}, not {place!r}")
        view, frame = place
        if frame not in range(len(opened[view])):
            raise UserError(f"{view} has frames 0 to {len(opened[view]) - 1}, not {frame!r}")
        return view, int(frame)  # it may be NumPy's

    marks: list[Mark] = []
    names: Names = {}
    for place, mask in masks.items():
        view, frame = checked(place)
        own, names = read_marks(mask, opened[view][frame], view, frame, names)
        marks += own
    if not marks:
        raise UserError("no object is marked; give a mask for a (view, frame)")
    for *where, label in not_here:
        view, frame = checked(tuple(where))
        object_id = find_object(names, label)
        if object_id is None:
            raise UserError(f"no mask marks object {label!r}; they mark {list_objects(names)}")
        if any(mark[:3] == (object_id, view, frame) and not mark.is_denial for mark in marks):
            raise UserError(f"object {label!r} is both marked and not here in {view} {frame}")
        marks.append(Mark(object_id, view, frame, None))
    return MarkedScene("the scene", {}, opened, marks, names)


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
