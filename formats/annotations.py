"""Ego-Exo4D's annotations in their three forms, indexed once into a compact cache.

The JSON files take gigabytes and minutes to parse. The index keeps each mask's text on disk, to be
decoded when it is drawn, and 12 bytes of it in memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import Unreadable, UserError
from common.files import cached, fingerprint, read_json, write_json
from formats import rle
from formats.record import Track

Masks = dict[str, str | None]  # frame -> "height width packing text"; None if it was lost
Labels = dict[str, dict[str, tuple[Masks, list[int]]]]  # object -> camera -> masks, labelled frames
Parsed = Iterator[tuple[str, str, str, Labels]]  # uid, name, scenario, labels


class Take(NamedTuple):
    name: str
    scenario: str
    tracks: dict[str, dict[str, Track]]


def mask_line(height: object, width: object, code: str) -> str:
    return f"{height} {width} ".replace(".0 ", " ") + code  # some writers make floats of all


def compact(entry: dict[str, Any]) -> Any:
    """Shrinks each mask to one line as the JSON is parsed, dropping the annotators' clicks."""
    if "encodedMask" in entry:
        text = entry["encodedMask"]
        return mask_line(entry["height"], entry["width"], f"lz {text}") if text else None
    if "counts" in entry and "size" in entry:
        return mask_line(entry["size"][0], entry["size"][1], f"rle {entry['counts']}")
    return entry


def parse_relations(path: Path) -> Parsed:
    """annotations/relations_<split>.json, as downloaded."""
    for uid, take in read_json(path, compact)["annotations"].items():
        labels = {
            name: {
                camera: (track.get("annotation") or {}, track.get("annotated_frames") or [])
                for camera, track in cameras.items()
            }
            for name, cameras in (take.get("object_masks") or {}).items()
        }
        yield uid, take["take_name"], take.get("scenario") or "", labels


def labels_of(take: dict[str, Any]) -> Labels:
    """Without `annotated_frames`, only the frames that have a mask are known."""
    known = take.get("annotated_frames")
    return {
        name: {
            camera: (masks, known.get(name, {}).get(camera, []) if known else list(map(int, masks)))
            for camera, masks in cameras.items()
        }
        for name, cameras in take["masks"].items()
    }


def parse_segswap(path: Path) -> Parsed:
    """<take_uid>/annotation.json, as the official preprocessing writes it."""
    yield path.parent.name, path.parent.name, "", labels_of(read_json(path, compact))


def parse_truth(path: Path) -> Parsed:
    """The challenge's correspondence-gt.json."""
    for uid, take in read_json(path, compact)["annotations"].items():
        yield uid, uid, "", labels_of(take)


def build_index(paths: list[Path], parse: Callable[[Path], Parsed], folder: Path) -> None:
    print(f"indexing {paths[0]}{' and the rest' if paths[1:] else ''}, once", flush=True)
    folder.mkdir()
    takes: dict[str, Any] = {}
    numbers = [np.zeros(0, np.int32)]  # each track's visible frames, offsets and known frames
    with open(folder / "masks.txt", "wb") as store:

        def add(masks: Masks, known: list[int]) -> list[int]:
            lines = {int(frame): line for frame, line in masks.items() if line}
            visible, start, offsets = sorted(lines), store.tell(), []
            for frame in visible:
                offsets.append(store.tell() - start)
                store.write(lines[frame].encode() + b"\n")
            lost = {int(frame) for frame, line in masks.items() if not line}
            known = sorted(set(map(int, known)) - lost)
            numbers.append(np.array(visible + offsets + known, np.int32))
            shape = lines[visible[0]].split(" ", 2)[:2] if visible else []
            return [start, len(visible), len(known), *map(int, shape)]

        for path in paths:
            try:
                for uid, name, scenario, labels in parse(path):
                    counts = {o: {c: add(*labels[o][c]) for c in labels[o]} for o in labels}
                    takes[uid] = [name, scenario, counts]
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                raise UserError(f"{path} is not in Ego-Exo4D's format ({error!r})") from None
    np.save(folder / "numbers.npy", np.concatenate(numbers))
    write_json(folder / "takes.json", takes, indent=None)


def read_takes(paths: list[Path], parse: Callable[[Path], Parsed]) -> dict[str, Take]:
    """By uid."""
    folder = cached(f"annotations-1/{fingerprint(*paths)}", partial(build_index, paths, parse))
    numbers = np.asarray(np.load(folder / "numbers.npy", mmap_mode="r"))
    store = folder / "masks.txt"
    takes, place = {}, 0
    for uid, (name, scenario, objects) in read_json(folder / "takes.json").items():
        tracks: dict[str, dict[str, Track]] = {}
        for thing, cameras in objects.items():
            tracks[thing] = {}
            for camera, (start, n, labelled, *shape) in cameras.items():
                visible, offsets, known = np.split(
                    numbers[place : place + 2 * n + labelled], [n, 2 * n]
                )
                place += 2 * n + labelled
                mask = partial(read_mask, store, start, visible, offsets, name)
                tracks[thing][camera] = Track(visible, known, mask, tuple(shape) or None)
        takes[uid] = Take(name, scenario, tracks)
    return takes


def read_mask(
    store: Path, start: int, visible: np.ndarray, offsets: np.ndarray, take: str, frame: int
) -> np.ndarray:
    with open(store, "rb") as file:
        file.seek(start + int(offsets[np.searchsorted(visible, frame)]))
        height, width, packing, text = file.readline().decode()[:-1].split(" ", 3)
    try:
        counts = rle.lz_decompress(text) if packing == "lz" else text
        return rle.decode({"size": [int(height), int(width)], "counts": counts})
    except ValueError as error:
        raise Unreadable(f"a mask of take {take}, frame {frame}, is damaged: {error}") from None
