"""Tracks kept on disk, for labels that are too many to hold or to parse at every start.

masks.txt     a line for each mask, decoded when it is drawn: "height width packing text"
numbers.npy   for each track in turn: its visible frames, their lines' offsets, its known frames
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.errors import Unreadable
from formats import rle
from formats.record import Track

Masks = dict[str, str | None]  # frame -> its line; None if the mask was lost

# What finds one track again: where its lines start, how many frames are visible, how many are
# known, and then the masks' height and width if it has any. The caller stores these.
Entry = list[int]


def mask_line(height: object, width: object, packing: str, text: str) -> str:
    """packing: "rle" for COCO's run lengths, or "lz" if LZString has compressed them."""
    size = f"{height} {width} ".replace(".0 ", " ")  # some writers make floats of all numbers
    return f"{size}{packing} {text}"


class IndexWriter:
    def __init__(self, store: BinaryIO) -> None:
        self.store = store
        self.numbers = [np.zeros(0, np.int32)]

    def add(self, masks: Masks, labelled: list[int]) -> Entry:
        lines = {int(frame): line for frame, line in masks.items() if line}
        lost = {int(frame) for frame, line in masks.items() if not line}
        visible = sorted(lines)
        known = sorted(set(map(int, labelled)) - lost)

        start = self.store.tell()
        offsets = []
        for frame in visible:
            offsets.append(self.store.tell() - start)
            self.store.write(lines[frame].encode() + b"\n")
        self.numbers.append(np.array(visible + offsets + known, np.int32))

        entry = [start, len(visible), len(known)]
        if visible:
            height, width, _ = lines[visible[0]].split(" ", 2)
            entry += [int(height), int(width)]
        return entry


@contextmanager
def write_index(folder: Path, sources: list[Path]) -> Iterator[IndexWriter]:
    others = " and the rest" if len(sources) > 1 else ""
    print(f"indexing {sources[0]}{others}, once", flush=True)
    folder.mkdir()
    with open(folder / "masks.txt", "wb") as store:
        writer = IndexWriter(store)
        yield writer
    np.save(folder / "numbers.npy", np.concatenate(writer.numbers))


class IndexReader:
    """Gives the tracks back in the order in which they were added."""

    def __init__(self, folder: Path) -> None:
        self.store = folder / "masks.txt"
        self.numbers = np.asarray(np.load(folder / "numbers.npy", mmap_mode="r"))
        self.position = 0

    def next_numbers(self, count: int) -> np.ndarray:
        start = self.position
        self.position += count
        return self.numbers[start : self.position]

    def next_track(self, entry: Entry, origin: str) -> Track:
        """origin: where the masks came from, for the message about a damaged one."""
        start, n_visible, n_known, *size = entry
        visible = self.next_numbers(n_visible)
        offsets = self.next_numbers(n_visible)
        known = self.next_numbers(n_known)
        mask = partial(read_mask, self.store, start, visible, offsets, origin)
        shape = (size[0], size[1]) if size else None
        return Track(visible, known, mask, shape)


def read_mask(
    store: Path, start: int, visible: np.ndarray, offsets: np.ndarray, origin: str, frame: int
) -> np.ndarray:
    offset = int(offsets[np.searchsorted(visible, frame)])
    with open(store, "rb") as file:
        file.seek(start + offset)
        line = file.readline().decode().removesuffix("\n")
    height, width, packing, text = line.split(" ", 3)
    try:
        counts = rle.lz_decompress(text) if packing == "lz" else text
        return rle.decode({"size": [int(height), int(width)], "counts": counts})
    except ValueError as error:
        raise Unreadable(f"a mask of {origin}, frame {frame}, is damaged: {error}") from None
