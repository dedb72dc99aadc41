"""What predict.py writes for two videos, and for whole scenes (docs/predict.md)."""

import csv
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.errors import UserError
from common.files import atomic, read_json, write_json
from common.runs import DESKTOP_FILES, RECORD
from common.written import files_in, own_files, remove_own
from formats import rle
from formats.coco import CocoImage, write_coco
from formats.footage import Masklet
from formats.frames import Frames, Stills, frame_names, is_photo
from formats.images import write_ids, write_image
from formats.marks import MarkedScene
from formats.numbering import folded
from formats.objects import NAMES_FILE
from formats.overlay import FOUND, QUERY, Panel, colour_of, write_overlay
from formats.tracks import Tracks

RESULT = "result.json"
COCO = "coco.json"
REVIEW = "review.csv"
SCENE_FILES = [RESULT, "masks", "views", NAMES_FILE, COCO, "overlay.mp4", "overlay.png"]


def coco_images(tracks: Tracks, files: dict[str, list[str]]) -> Iterator[CocoImage]:
    """files: the name of each frame's picture, by view."""
    for view, masklets in tracks.masklets.items():
        for frame, file in enumerate(files[view]):
            ids = tracks.ids(view, frame)
            found = {
                name: (rle.encode(ids == name), masklet.confidence[frame])
                for name, masklet in masklets.items()
                if masklet.shows(frame)
            }
            yield CocoImage(file, view, frame, ids.shape, found)


def picture_files(path: Path, frames: Frames) -> list[str]:
    """From the folder that holds `path`. A video's frames are named as if they were extracted."""
    if is_photo(path, frames):
        return [path.name]
    if isinstance(frames, Stills):
        return [f"{path.name}/{file.name}" for file in frames.paths]
    return [f"{path.stem}/{name}.jpg" for name in frame_names(path, frames)]


def view_result(tracks: Tracks, view: str, names: list[str]) -> dict[str, Any]:
    return {"names": names, "times": tracks.footage(view).times.round(4).tolist()}


def object_result(tracks: Tracks, view: str, object_id: int) -> dict[str, Any]:
    """null stands for a frame that has not been reached."""
    masklet = tracks.masklets[view][object_id]
    visible = [masklet.shows(i) if i in masklet.found else None for i in masklet.frames]
    return {"visible": visible, "confidence": tracks.confidence(view, object_id)}


def review_result(tracks: Tracks, names: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Frames go by their masks' names, as a correction does."""
    return [
        {
            "view": moment.view,
            "frame": names[moment.view][moment.frame],
            "object": tracks.names[moment.object],
            "doubt": moment.doubt,
            "why": moment.why,
        }
        for moment in tracks.review()
    ]


def review_lines(moments: list[dict[str, Any]]) -> list[str]:
    lines = []
    for moment in moments:
        place = ", ".join(
            f"{key} {moment[key]}" for key in ("scene", "view", "frame") if key in moment
        )
        lines.append(f"look at {place}, object {moment['object']}: {moment['why']}")
    return lines


class PairWriter:
    """One object in a source and a target. Each mask is written as soon as it is found."""

    def __init__(
        self, tracks: Tracks, names: dict[str, list[str]], facts: dict[str, Any], out: Path
    ) -> None:
        """names: of each view's frames, which their masks take. facts: for result.json."""
        self.tracks = tracks
        self.names = names
        self.facts = facts
        self.out = out
        self.masklets: dict[str, Masklet] = {v: own[1] for v, own in tracks.masklets.items()}
        for view, masklet in self.masklets.items():
            masklet.on_write = partial(self.write_mask, view)
        self.bar = tqdm(total=sum(map(len, names.values())), unit="frame", disable=None)
        self.saved_at = 0.0

    def write_mask(self, view: str, frame: int) -> None:
        write_image(self.out / view / f"{self.names[view][frame]}.png", self.masklets[view][frame])
        self.bar.update(sum(len(masklet.found) for masklet in self.masklets.values()) - self.bar.n)
        if time.monotonic() - self.saved_at > 5:
            self.write_result(finished=False)

    def write_result(self, finished: bool) -> None:
        result = self.facts | {"finished": finished}
        for view, names in self.names.items():
            facts = view_result(self.tracks, view, names)
            result[view] = facts | object_result(self.tracks, view, 1)
        if finished:
            result["review"] = review_result(self.tracks, self.names)
        write_json(self.out / RESULT, result, indent=None)
        self.saved_at = time.monotonic()

    def finish(self) -> str:
        """Returns a few lines that sum the result up."""
        self.bar.close()
        self.write_result(finished=True)
        colours = {"source": QUERY, "target": FOUND}
        panels = [Panel(view, [("", m, colours[view])]) for view, m in self.masklets.items()]
        video = self.out / "overlay.mp4"
        write_overlay(video, panels)
        counts = []
        for view, masklet in self.masklets.items():
            shown = sum(masklet.shows(i) for i in masklet.frames)
            counts.append(f"{shown} of {len(masklet.frames)} {view} frames")
        lines = review_lines(review_result(self.tracks, self.names))
        return "\n".join([*lines, f"found in {' and '.join(counts)}; the video is {video}"])


def check_scene_names(folders: list[Path]) -> None:
    """Each scene's results need a folder of its name, which a link takes from its target."""
    seen: dict[str, Path] = {}
    for folder in folders:
        name = folder.resolve().name
        if folded(name) in (RECORD, REVIEW, NAMES_FILE, "views") or name.startswith("."):
            raise UserError(f"a scene cannot be named {name}; rename {folder.resolve()}")
        other = seen.setdefault(folded(name), folder)
        if other != folder:
            raise UserError(f"{other} and {folder} are both scenes named {name}; rename one")


def check_unedited(out: Path, scene: str) -> None:
    """A scene's results are about to be replaced, which must not cost the user any work."""
    files = [file for name in SCENE_FILES for file in files_in(out / scene / name)]
    if not files:  # the list of all the scenes' files is long
        return
    theirs = sorted(set(files) - set(own_files(out, files)))
    theirs = [file for file in theirs if not file.name.startswith(DESKTOP_FILES)]
    if theirs:
        raise UserError(
            f"{theirs[0]} has been edited, or is not from this run; to make it a correction, move "
            "it to the same place in the scene under --data"
        )


def mask_files(scene: MarkedScene, view: str) -> list[Path]:
    """Each frame's, from the scene's output folder."""
    path = scene.paths[view]
    if is_photo(path, scene.views[view]):
        return [Path("masks", f"{view}.png")]
    return [Path("masks", view, f"{name}.png") for name in frame_names(path, scene.views[view])]


def overlay_file(scene: MarkedScene) -> str:
    is_still = all(len(frames) == 1 for frames in scene.views.values())
    return "overlay.png" if is_still else "overlay.mp4"


def is_written(out: Path, scene: MarkedScene, inputs: str, coco: bool) -> bool:
    """Whether `out` holds the scene's whole result, for these inputs."""
    folder = out / scene.name
    files: list[Path | str] = [RESULT, "views", NAMES_FILE, overlay_file(scene)]
    if coco:
        files.append(COCO)
    for view in scene.views:
        files += mask_files(scene, view)
    is_whole = all((folder / file).exists() for file in files)
    return is_whole and read_json(folder / RESULT).get("inputs") == inputs


def write_scene(out: Path, scene: MarkedScene, tracks: Tracks, inputs: str, coco: bool) -> None:
    """In the folder layout. result.json comes last, and says that the rest is whole."""
    folder = out / scene.name
    if folder.exists():
        check_unedited(out, scene.name)
        (folder / RESULT).unlink(missing_ok=True)
        remove_own(out, *(folder / name for name in SCENE_FILES))
    with atomic(folder / "views") as link:
        link.symlink_to(next(iter(scene.paths.values())).parent.resolve(), target_is_directory=True)
    write_json(folder / NAMES_FILE, tracks.names)

    names = {}
    files = {}
    views = {}
    panels = []
    for view, path in scene.paths.items():
        names[view] = frame_names(path, scene.views[view])
        files[view] = [f"views/{file}" for file in picture_files(path, scene.views[view])]
        for frame, file in enumerate(mask_files(scene, view)):
            write_ids(folder / file, tracks.ids(view, frame))
        objects = {i: object_result(tracks, view, i) for i in tracks.names}
        views[view] = view_result(tracks, view, names[view]) | {"objects": objects}
        masklets = tracks.masklets[view]
        panels.append(Panel(view, [(tracks.names[i], masklets[i], colour_of(i)) for i in masklets]))

    write_overlay(folder / overlay_file(scene), panels)
    if coco:
        write_coco(folder / COCO, tracks.names, coco_images(tracks, files))
    review = review_result(tracks, names)
    result = {"inputs": inputs, "objects": tracks.names, "review": review, "views": views}
    write_json(folder / RESULT, result, indent=None)


def as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if str(cell).startswith(("=", "+", "-", "@")) else cell


def write_review(out: Path, scenes: list[str]) -> list[dict[str, Any]]:
    """All the scenes' moments in one table, the most doubtful first. Returns its rows."""
    rows = []
    for scene in scenes:
        rows += [{"scene": scene} | row for row in read_json(out / scene / RESULT)["review"]]
    rows.sort(key=lambda row: -row["doubt"])
    with (
        atomic(out / REVIEW) as path,
        open(path, "w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["scene", "view", "frame", "object", "doubt", "why"])
        writer.writerows([as_text(cell) for cell in row.values()] for row in rows)
    return rows
