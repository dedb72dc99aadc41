"""Ego-Exo4D's annotations in their three forms, indexed once into a compact cache.

The JSON files take gigabytes and minutes to parse. The index (mask_index.py) keeps each mask's text
on disk, to be decoded when it is drawn, and 12 bytes of it in memory.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from common.files import cached, read_json, stamp, write_json
from formats.mask_index import Entry, IndexReader, IndexWriter, Masks, mask_line, write_index
from formats.record import Track

Labels = dict[str, dict[str, tuple[Masks, list[int]]]]  # object -> camera -> masks, labelled frames
Parsed = Iterator[tuple[str, str, str, Labels]]  # uid, name, scenario, labels


class Take(NamedTuple):
    name: str
    scenario: str
    tracks: dict[str, dict[str, Track]]


# A field that is not what it should be raises TypeError, which the file's reader turns into a line.


def whole(value: Any, what: str, least: int = 0) -> int:
    """Some writers make floats or text of all numbers."""
    if not re.fullmatch(r"\d{1,9}(\.0*)?", str(value)) or float(value) < least:
        raise TypeError(f"{what} is {value!r:.40}, not a whole number from {least}")
    return int(float(value))


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} is {value!r:.40}, not text")
    return value


def mask_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, list) or len(size) != 2:
        raise TypeError(f"a mask's size is {size!r:.40}, not [height, width]")
    return whole(size[0], "a mask's height", 1), whole(size[1], "a mask's width", 1)


def fault(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def compact(entry: dict[str, Any]) -> Any:
    """Shrinks each mask to one line as the JSON is parsed, dropping the annotators' clicks.

    A mask without its text was lost. It becomes None, which makes its frame unknown.
    """
    if "encodedMask" in entry:
        if not entry["encodedMask"]:
            return None
        height, width = mask_size([entry["height"], entry["width"]])
        return mask_line(height, width, "lz", text(entry["encodedMask"], "an encodedMask"))
    if "counts" in entry:
        if not entry["counts"]:
            return None
        height, width = mask_size(entry["size"])
        return mask_line(height, width, "rle", text(entry["counts"], "a mask's counts"))
    return entry


def track_labels(masks: dict[str, Any], annotated: Any) -> tuple[Masks, list[int]]:
    """Without a list of annotated frames, only those that have a mask are known."""
    lines: Masks = {}
    for frame, line in masks.items():
        if not isinstance(line, str | None):
            raise TypeError(f"the mask of frame {frame} has no encodedMask or counts")
        lines[str(whole(frame, "a frame"))] = line
    if annotated is None:
        annotated = list(lines)
    if not isinstance(annotated, list):
        raise TypeError(f"annotated_frames is {annotated!r:.40}, not a list")
    return lines, [whole(frame, "an annotated frame") for frame in annotated]


def parse_relations(path: Path) -> Parsed:
    """annotations/relations_<split>.json, as downloaded."""
    for uid, take in read_json(path, compact)["annotations"].items():
        labels: Labels = {}
        for name, cameras in (take.get("object_masks") or {}).items():
            labels[name] = {}
            for camera, track in cameras.items():
                masks = track.get("annotation") or {}
                labels[name][camera] = track_labels(masks, track.get("annotated_frames"))
        scenario = text(take.get("scenario") or "", "a scenario")
        yield uid, text(take["take_name"], "a take_name"), scenario, labels


def labels_of(take: dict[str, Any]) -> Labels:
    annotated = take.get("annotated_frames")
    labels: Labels = {}
    for name, cameras in take["masks"].items():
        labels[name] = {}
        for camera, masks in cameras.items():
            frames = annotated.get(name, {}).get(camera, []) if annotated else None
            labels[name][camera] = track_labels(masks, frames)
    return labels


def parse_segswap(path: Path) -> Parsed:
    """<take_uid>/annotation.json, as the official preprocessing writes it."""
    uid = path.parent.name
    yield uid, uid, "", labels_of(read_json(path, compact))


def parse_truth(path: Path) -> Parsed:
    """The challenge's correspondence-gt.json."""
    for uid, take in read_json(path, compact)["annotations"].items():
        if take["masks"] and not take["annotated_frames"]:  # VA would be of visible frames alone
            raise TypeError(f"take {uid} has no annotated_frames")
        yield uid, uid, "", labels_of(take)


def add_take(index: IndexWriter, labels: Labels) -> dict[str, dict[str, Entry]]:
    entries: dict[str, dict[str, Entry]] = {}
    for name, cameras in labels.items():
        entries[name] = {}
        for camera, (masks, labelled) in cameras.items():
            entries[name][camera] = index.add(masks, labelled)
    return entries


def build_index(paths: list[Path], parse: Callable[[Path], Parsed], folder: Path) -> None:
    takes = {}
    with write_index(folder, paths) as index:
        for path in paths:
            try:
                for uid, take_name, scenario, labels in parse(path):
                    takes[uid] = [take_name, scenario, add_take(index, labels)]
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                raise UserError(
                    f"{path} is not in Ego-Exo4D's format ({fault(error)}); get it again"
                ) from None
    write_json(folder / "takes.json", takes, indent=None)


def read_takes(paths: list[Path], parse: Callable[[Path], Parsed]) -> dict[str, Take]:
    """By uid."""
    folder = cached(f"annotations-2/{stamp(*paths)}", partial(build_index, paths, parse))
    index = IndexReader(folder)
    takes = {}
    for uid, (take_name, scenario, entries) in read_json(folder / "takes.json").items():
        origin = f"take {take_name}"
        tracks: dict[str, dict[str, Track]] = {}
        for name, cameras in entries.items():
            tracks[name] = {}
            for camera, entry in cameras.items():
                tracks[name][camera] = index.next_track(entry, origin)
        takes[uid] = Take(take_name, scenario, tracks)
    return takes
