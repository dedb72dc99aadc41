"""Curated labels on disk (docs/curate.md). They add to a dataset's own, and never copy those.

labels.json                            the format's version, and where the dataset is
labels/<scene>/<view>/<object>.jsonl   a heading, then one line for each chunk
"""

import json
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from common.errors import UserError
from common.files import cached, file_name, fingerprint, read_json, remove, write_json
from common.masks import nearest
from common.written import announce, remove_own
from formats import rle
from formats.checksums import digest, footage_digests, label_checksums
from formats.images import write_image
from formats.journal import Journal
from formats.mask_index import IndexReader, Masks, mask_line, write_index
from formats.record import Scene, Split, Track
from formats.rle import RLE

FORMAT = 1
MANIFEST = "labels.json"
Verdict = Literal["kept", "repaired", "discarded"]
Heading = dict[str, Any]  # a track's first line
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

    def known(self) -> list[int]:
        """A discarded frame is unknown."""
        return [label.frame for label in self.labels if label.verdict != "discarded"]

    def masks(self) -> dict[int, RLE]:
        """Of the frames that are known to show the object."""
        shown = (label for label in self.labels if label.mask)
        return {label.frame: {"size": self.size, "counts": label.mask} for label in shown}


def write_manifest(out: Path, data: Path, splits: Path | None) -> None:
    manifest = {
        "format": FORMAT,
        "data": str(data.resolve()),
        "splits": str(splits.resolve()) if splits else None,
    }
    write_json(out / MANIFEST, manifest)


def read_manifest(out: Path) -> tuple[Path, Path | None]:
    """The dataset, and its list of splits. A relative path starts from the labels' folder."""
    manifest = read_json(out / MANIFEST)
    if manifest["format"] > FORMAT:
        raise UserError(
            f"{out} has format {manifest['format']}, newer than this crossview; upgrade"
        )
    data = out / manifest["data"]
    if not data.is_dir():
        raise UserError(f"{manifest['data']} has moved; put its new place in {out / MANIFEST}")
    splits = out / manifest["splits"] if manifest["splits"] else None
    return data, splits


def track_path(out: Path, scene: str, view: str, name: str) -> Path:
    return out / "labels" / file_name(scene) / file_name(view) / f"{file_name(name)}.jsonl"


def headings(scene: Scene, settings: dict[str, Any]) -> dict[tuple[str, str], Heading]:
    """By object and camera. A track's inputs include the other cameras', which may check it."""
    footage = footage_digests(scene)
    result = {}
    for name, tracks in scene.tracks.items():
        anchors = {}
        for camera, track in tracks.items():
            frames = track.labelled.tolist()
            anchors[camera] = [frames, label_checksums(track, frames)]
        inputs = digest([[camera, anchors[camera], footage[name, camera]] for camera in tracks])
        for camera in tracks:
            names = {"format": FORMAT, "scene": scene.name, "view": camera, "object": name}
            made_from = {"settings": settings, "anchors": anchors[camera], "inputs": inputs}
            result[name, camera] = names | made_from
    return result


def read_heading(path: Path) -> Heading:
    with open(path, "rb") as file:
        try:
            return dict(json.loads(file.readline()))
        except (TypeError, ValueError):
            raise damaged(path) from None


def remove_outdated(out: Path, current: Iterable[Heading]) -> None:
    """The finished tracks that were made from other anchors or pictures."""
    for heading in current:
        path = track_path(out, heading["scene"], heading["view"], heading["object"])
        if path.exists() and read_heading(path).get("inputs") != heading["inputs"]:
            path.unlink()


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged; make it again with curate.py --redo")


def parse_line(text: bytes, path: Path) -> Line:
    try:
        start, stop, agreement, size, labels = json.loads(text)
    except ValueError:
        raise damaged(path) from None
    return Line(start, stop, agreement, size, [Label(*label) for label in labels])


def read_lines(path: Path) -> Iterator[Line]:
    with open(path, "rb") as file:
        for text in islice(file, 1, None):  # after the heading
            yield parse_line(text, path)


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

    def mask(frame: int) -> RLE | None:
        chunk = max(0, bisect(starts, frame) - 1)
        return masks(chunk).get(frame)

    return mask


class TrackJournal(Journal):
    """One track's file as it grows. It takes its name only when it is whole."""

    def __init__(self, path: Path, heading: Heading) -> None:
        super().__init__(path.with_suffix(".unfinished"), heading)
        self.done = {start for start, *_ in self.kept}

    def finish(self) -> None:
        whole = self.path.with_suffix(".jsonl")
        announce(self.path, whole)
        self.path.replace(whole)


def parse_track(path: Path) -> tuple[Masks, list[int]]:
    """Its masks and its known frames."""
    masks: Masks = {}
    known = []
    for line in read_lines(path):
        known += line.known()
        for frame, mask in line.masks().items():
            height, width = mask["size"]
            masks[str(frame)] = mask_line(height, width, "rle", mask["counts"])
    return masks, known


def build_index(paths: list[Path], folder: Path) -> None:
    entries = []
    with write_index(folder, paths) as index:
        for path in paths:
            try:
                masks, known = parse_track(path)
                entries.append(index.add(masks, known))
            except (TypeError, ValueError):
                raise damaged(path) from None
    write_json(folder / "tracks.json", entries, indent=None)


def read_tracks(paths: list[Path]) -> list[Track]:
    """The curated frames of each file. The files are parsed once, into the cache."""
    if not paths:
        return []
    folder = cached(f"labels-1/{fingerprint(*paths)}", partial(build_index, paths))
    index = IndexReader(folder)
    entries = read_json(folder / "tracks.json")
    return [index.next_track(entry, str(path)) for path, entry in zip(paths, entries, strict=True)]


def either_mask(anchors: Track, between: Track, frame: int) -> np.ndarray:
    if anchors.shows(frame):
        return anchors.mask(frame)
    mask = between.mask(frame)
    return nearest(mask, *anchors.shape) if anchors.shape else mask


def merged(anchors: Track, between: Track) -> Track:
    """The dataset's own label always wins, also one that was added since the curation."""
    visible = np.union1d(anchors.visible, np.setdiff1d(between.visible, anchors.known))
    known = np.union1d(anchors.known, between.known)
    return Track(visible, known, partial(either_mask, anchors, between), anchors.shape)


def check_anchors(path: Path, anchors: Track, out: Path) -> None:
    """Labels are only as good as the anchors that they came from. Adding others does no harm."""
    heading = read_heading(path)
    frames, checksums = heading.get("anchors", [[], []])  # 0.3.1 did not record them
    if label_checksums(anchors, frames) != checksums:
        track = f"{heading['scene']}/{heading['object']}"
        raise UserError(
            f"the anchors of {track} have changed since it was curated; "
            f"run curate.py --out {out} --redo {track}"
        )


def with_labels(split: Split, out: Path) -> Split:
    """The split, with every finished track of `out` filled in. Its name says how many those are."""
    paths = {}
    missing = 0
    for scene in split.scenes:
        for name, camera, anchors in scene.each_track():
            path = track_path(out, scene.name, camera, name)
            if not path.exists():
                missing += bool((np.diff(anchors.labelled) > 1).any())
                continue
            if not scene.is_benchmark:  # its masks are too many to decode, and nobody edits them
                check_anchors(path, anchors, out)
            paths[scene.name, name, camera] = path.resolve()
    curated = dict(zip(paths, read_tracks(list(paths.values())), strict=True))
    if split.scenes and not any(len(track.known) for track in curated.values()):
        raise UserError(
            f"{out} has no curated frame of {split.name}; curate that, choose another --split, "
            "or give the dataset itself"
        )

    scenes = []
    for scene in split.scenes:
        tracks = {name: dict(cameras) for name, cameras in scene.tracks.items()}
        for name, camera, anchors in scene.each_track():
            between = curated.get((scene.name, name, camera))
            if between is not None:
                tracks[name][camera] = merged(anchors, between)
        scenes.append(replace(scene, tracks=tracks))
    share = f"{len(paths)} of {len(paths) + missing} tracks curated" if missing else "curated"
    return replace(split, name=f"{split.name}, {share}", scenes=scenes)


def named_tracks(split: Split, names: tuple[str, ...]) -> list[Scene]:
    """The scenes, each with only its objects that are named, as SCENE/OBJECT or by SCENE alone."""
    every = {f"{scene.name}/{name}" for scene in split.scenes for name in scene.tracks}
    unknown = set(names) - every - {scene.name for scene in split.scenes}
    if unknown:
        raise UserError(
            f"there is no track {min(unknown)}; give SCENE/OBJECT, such as {min(every)}"
        )
    scenes = []
    for scene in split.scenes:
        tracks = {}
        for name, cameras in scene.tracks.items():
            if scene.name in names or f"{scene.name}/{name}" in names:
                tracks[name] = cameras
        if tracks:
            scenes.append(replace(scene, tracks=tracks))
    return scenes


def drop(scene: Scene, out: Path) -> None:
    """A person has rejected these tracks: every frame between their anchors becomes unknown."""
    for name, camera, _ in scene.each_track():
        path = track_path(out, scene.name, camera, name)
        if path.exists():
            remove(path.with_suffix(".unfinished"))
            journal = TrackJournal(path, read_heading(path) | {"dropped": True})
            for line in read_lines(path):
                gone = [label._replace(verdict="discarded", mask=None) for label in line.labels]
                journal.add(line._replace(labels=gone))
            journal.finish()


def in_memory(path: Path) -> Track:
    """One file's frames, without the cache."""
    masks: dict[int, RLE] = {}
    known = []
    for line in read_lines(path) if path.exists() else []:
        masks |= line.masks()
        known += line.known()
    visible = np.array(sorted(masks), int)
    return Track(visible, np.array(known, int), lambda frame: rle.decode(masks[frame]))


def write_masks(scene: Scene, out: Path) -> None:
    """As PNGs, anchors too. A "not visible" frame is black, and an unknown one has no file."""
    stale: list[Path] = []
    for name, camera, anchors in scene.each_track():
        track = merged(anchors, in_memory(track_path(out, scene.name, camera, name)))
        folder = out / "masks" / file_name(scene.name) / file_name(f"{camera}-{name}")
        if folder.exists():  # an earlier curation's frames may now be unknown
            unknown = np.setdiff1d(np.arange(track.first, track.last), track.labelled)
            stale += filter(Path.exists, (folder / f"{frame:05d}.png" for frame in unknown))
        empty = np.zeros(track.shape or scene.views[camera](0).shape[:2], bool)
        for frame in track.labelled.tolist():
            mask = track.mask(frame) if track.shows(frame) else empty
            write_image(folder / f"{frame:05d}.png", mask)
    if stale:
        remove_own(out, *stale)
    kept = [path for path in stale if path.exists()]
    if kept:
        print(f"kept {len(kept)} masks that are not from this curation, such as {kept[0]}")


def are_dense(split: Split) -> bool:
    """Whether every frame of its videos has a label already, as in predict.py's output."""
    frames = [track.labelled for scene in split.scenes for _, _, track in scene.each_track()]
    return bool(frames) and all(len(own) > 2 and np.ptp(own) < len(own) for own in frames)
