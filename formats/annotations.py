"""Ego-Exo4D's annotations in their three forms, indexed once into a compact cache.

The JSON files take gigabytes and minutes to parse. The index (mask_index.py) keeps each mask's text
on disk, to be decoded when it is drawn, and 12 bytes of it in memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from common.files import cached, fingerprint, read_json, write_json
from formats.mask_index import Entry, IndexReader, IndexWriter, Masks, mask_line, write_index
from formats.record import Track

Labels = dict[str, dict[str, tuple[Masks, list[int]]]]  # object -> camera -> masks, labelled frames
Parsed = Iterator[tuple[str, str, str, Labels]]  # uid, name, scenario, labels


class Take(NamedTuple):
    name: str
    scenario: str
    tracks: dict[str, dict[str, Track]]


def compact(entry: dict[str, Any]) -> Any:
    """Shrinks each mask to one line as the JSON is parsed, dropping the annotators' clicks."""
    if "encodedMask" in entry:
        text = entry["encodedMask"]
        return mask_line(entry["height"], entry["width"], "lz", text) if text else None
    if "counts" in entry and "size" in entry:
        return mask_line(entry["size"][0], entry["size"][1], "rle", entry["counts"])
    return entry


def parse_relations(path: Path) -> Parsed:
    """annotations/relations_<split>.json, as downloaded."""
    for uid, take in read_json(path, compact)["annotations"].items():
        labels: Labels = {}
        for name, cameras in (take.get("object_masks") or {}).items():
            labels[name] = {}
            for camera, track in cameras.items():
                masks = track.get("annotation") or {}
                labelled = track.get("annotated_frames") or []
                labels[name][camera] = (masks, labelled)
        yield uid, take["take_name"], take.get("scenario") or "", labels


def labels_of(take: dict[str, Any]) -> Labels:
    """Without `annotated_frames`, only the frames that have a mask are known."""
    annotated = take.get("annotated_frames")
    labels: Labels = {}
    for name, cameras in take["masks"].items():
        labels[name] = {}
        for camera, masks in cameras.items():
            if annotated:
                labelled = annotated.get(name, {}).get(camera, [])
            else:
                labelled = [int(frame) for frame in masks]
            labels[name][camera] = (masks, labelled)
    return labels


def parse_segswap(path: Path) -> Parsed:
    """<take_uid>/annotation.json, as the official preprocessing writes it."""
    uid = path.parent.name
    yield uid, uid, "", labels_of(read_json(path, compact))


def parse_truth(path: Path) -> Parsed:
    """The challenge's correspondence-gt.json."""
    for uid, take in read_json(path, compact)["annotations"].items():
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
                raise UserError(f"{path} is not in Ego-Exo4D's format ({error!r})") from None
    write_json(folder / "takes.json", takes, indent=None)


def read_takes(paths: list[Path], parse: Callable[[Path], Parsed]) -> dict[str, Take]:
    """By uid."""
    folder = cached(f"annotations-1/{fingerprint(*paths)}", partial(build_index, paths, parse))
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
