"""Curated labels on disk (docs/curate.md). They add to a dataset's own, and never copy those.

labels.json                            the format's version, and where the dataset is
labels/<scene>/<view>/<object>.jsonl   a heading, then one line for each chunk
"""

import json
import os
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from common.errors import UserError
from common.files import file_name, read_json, remove, write_json
from common.masks import nearest
from formats.annotations import Labels, Parsed, compact, read_takes
from formats.images import write_image
from formats.record import Scene, Split, Track
from formats.rle import RLE

FORMAT = 1
MANIFEST = "labels.json"
Verdict = Literal["kept", "repaired", "discarded"]
KeptMasks = Callable[[int], RLE | None]  # a frame -> its mask, if it has one


class Label(NamedTuple):
    """One frame between two anchors."""

    frame: int
    verdict: Verdict
    agreement: float | None
    geometric: list[float | None]  # of the forward and the backward candidate
    semantic: list[float | None]
    mask: str | None  # COCO's run lengths; None if it is discarded, or kept as "not visible"


class Line(NamedTuple):
    """One chunk."""

    start: int
    stop: int
    agreement: float
    size: list[int]  # of its masks: height, width
    labels: list[Label]

    def masks(self) -> dict[int, RLE]:
        """Of the frames that are known to show the object."""
        shown = (label for label in self.labels if label.mask)
        return {label.frame: {"size": self.size, "counts": label.mask} for label in shown}


def write_manifest(out: Path, data: Path, splits: Path | None) -> None:
    places = {"data": str(data.resolve()), "splits": splits and str(splits.resolve())}
    write_json(out / MANIFEST, {"format": FORMAT, **places})


def read_manifest(out: Path) -> tuple[Path, Path | None]:
    """The dataset, and its list of splits. A relative path starts from the labels' folder."""
    manifest = read_json(out / MANIFEST)
    if manifest["format"] > FORMAT:
        raise UserError(
            f"{out} has format {manifest['format']}, newer than this crossview; upgrade"
        )
    if not (out / manifest["data"]).is_dir():
        raise UserError(f"{manifest['data']} has moved; put its new place in {out / MANIFEST}")
    return out / manifest["data"], manifest["splits"] and out / manifest["splits"]


def track_path(out: Path, scene: str, view: str, name: str) -> Path:
    return out / "labels" / file_name(scene) / file_name(view) / f"{file_name(name)}.jsonl"


def heading(scene: str, view: str, name: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, "scene": scene, "view": view, "object": name, "settings": settings}


def read_heading(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        return json.loads(file.readline())


def parse_line(text: bytes, path: Path) -> Line:
    try:
        start, stop, agreement, size, labels = json.loads(text)
    except ValueError:
        raise UserError(f"{path} is damaged; make it again with curate.py --redo") from None
    return Line(start, stop, agreement, size, [Label(*label) for label in labels])


def read_lines(path: Path) -> Iterator[Line]:
    with open(path, "rb") as file:
        yield from (parse_line(text, path) for text in islice(file, 1, None))


def look_up(path: Path) -> KeptMasks:
    """Holds only where each chunk's line is, and the one last read."""
    with open(path, "rb") as file:
        offsets = np.cumsum([len(text) for text in file]).tolist()
    starts = [line.start for line in read_lines(path)]

    @lru_cache(maxsize=1)
    def masks(chunk: int) -> dict[int, RLE]:
        with open(path, "rb") as file:
            file.seek(offsets[chunk])
            return parse_line(file.readline(), path).masks()

    return lambda frame: masks(max(0, bisect(starts, frame) - 1)).get(frame)


class Journal:
    """One track's file as it grows. It takes its name only when it is whole."""

    def __init__(self, path: Path, heading: dict[str, Any]) -> None:
        self.path, self.partial = path, path.with_suffix(".unfinished")
        path.parent.mkdir(parents=True, exist_ok=True)
        text = self.partial.read_bytes() if self.partial.exists() else b""
        first = json.dumps(heading)
        if text.startswith(f"{first}\n".encode()):  # a kill may have cut the last line short
            os.truncate(self.partial, text.rindex(b"\n") + 1)
        else:
            self.partial.write_bytes(f"{first}\n".encode())
        self.done = {line.start for line in read_lines(self.partial)}

    def add(self, line: Line) -> None:
        with open(self.partial, "ab") as file:
            file.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")

    def finish(self) -> None:
        self.partial.replace(self.path)


def parse_track(path: Path) -> Parsed:
    """For annotations.py's index. A discarded frame is left out, and so is unknown."""
    masks: dict[str, str | None] = {}
    known: list[int] = []
    for line in read_lines(path):
        known += [label.frame for label in line.labels if label.verdict != "discarded"]
        masks |= {str(frame): compact(mask) for frame, mask in line.masks().items()}
    labels: Labels = {"": {"": (masks, known)}}
    yield str(path), str(path), "", labels


def either_mask(anchors: Track, between: Track, frame: int) -> np.ndarray:
    if anchors.shows(frame):
        return anchors.mask(frame)
    mask = between.mask(frame)
    return nearest(mask, *anchors.shape) if anchors.shape else mask


def merged(anchors: Track, between: Track) -> Track:
    """The dataset's own label always wins, also one that was added since the curation."""
    visible = np.union1d(anchors.visible, np.setdiff1d(between.visible, anchors.known))
    known, mask = np.union1d(anchors.known, between.known), partial(either_mask, anchors, between)
    return Track(visible, known, mask, anchors.shape)


def with_labels(split: Split, out: Path) -> Split:
    """The split, with every finished track of `out` filled in."""
    paths = {
        (scene.name, view, name): path.resolve()
        for scene in split.scenes
        for name, view, _ in scene.each_track()
        if (path := track_path(out, scene.name, view, name)).exists()
    }
    index = read_takes([*paths.values()], parse_track) if paths else {}

    def filled(track: Track, *key: str) -> Track:
        return merged(track, index[str(paths[key])].tracks[""][""]) if key in paths else track

    scenes = [
        replace(
            scene,
            tracks={
                name: {
                    view: filled(track, scene.name, view, name) for view, track in tracks.items()
                }
                for name, tracks in scene.tracks.items()
            },
        )
        for scene in split.scenes
    ]
    return replace(split, name=f"{split.name}, curated", scenes=scenes)


def named_tracks(split: Split, names: tuple[str, ...]) -> list[Scene]:
    """The scenes, each with only its objects that are named, as SCENE/OBJECT or by SCENE alone."""
    every = {f"{scene.name}/{name}" for scene in split.scenes for name in scene.tracks}
    if unknown := set(names) - every - {scene.name for scene in split.scenes}:
        raise UserError(
            f"there is no track {min(unknown)}; give SCENE/OBJECT, such as {min(every)}"
        )
    scenes = [
        replace(
            s, tracks={k: v for k, v in s.tracks.items() if {s.name, f"{s.name}/{k}"} & {*names}}
        )
        for s in split.scenes
    ]
    return [scene for scene in scenes if scene.tracks]


def drop(scene: Scene, out: Path) -> None:
    """A person has rejected these tracks: every frame between their anchors becomes unknown."""
    for name, camera, _ in scene.each_track():
        if (path := track_path(out, scene.name, camera, name)).exists():
            remove(path.with_suffix(".unfinished"))
            journal = Journal(path, read_heading(path) | {"dropped": True})
            for line in read_lines(path):
                gone = [label._replace(verdict="discarded", mask=None) for label in line.labels]
                journal.add(line._replace(labels=gone))
            journal.finish()


def write_masks(split: Split, out: Path) -> None:
    """As PNGs, anchors too. A "not visible" frame is black, and an unknown one has no file."""
    for scene in with_labels(split, out).scenes:
        for name, camera, track in scene.each_track():
            folder = out / "masks" / file_name(scene.name) / file_name(f"{camera}-{name}")
            remove(folder)
            empty = np.zeros(track.shape or scene.views[camera](0).shape[:2], bool)
            for frame in track.labelled.tolist():
                mask = track.mask(frame) if track.shows(frame) else empty
                write_image(folder / f"{frame:05d}.png", mask)
