"""Masks as text: COCO's run-length encoding, and the LZString layer that Ego-Exo4D puts on it."""

from typing import Any

import numpy as np
from pycocotools import mask as coco

from formats.images import MAX_PIXELS

RLE = dict[str, Any]  # {"size": [height, width], "counts": text}
ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+-"
BITS = {ord(letter): f"{value:06b}" for value, letter in enumerate(ALPHABET)} | {32: f"{62:06b}"}


def encode(mask: np.ndarray) -> RLE:
    rle = coco.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": rle["counts"].decode()}


def run_lengths(rle: RLE) -> np.ndarray:
    """Runs of 0, 1, 0, ... down the columns. Raises ValueError unless they fill the mask exactly.

    pycocotools' own decoder leaves whatever was in memory where the runs fall short.
    """
    if isinstance(rle["counts"], list):
        runs = np.array(rle["counts"], np.int64)
    else:
        # A number is groups of 5 bits, lowest first. 0x20 means that another follows, and 0x10 in
        # the last that it is negative. From the fourth on, it adds to the run two places back.
        codes = np.frombuffer(rle["counts"].encode("ascii"), np.uint8).astype(np.int64) - 48
        if not len(codes) or codes[-1] & 0x20:
            raise ValueError("the run lengths are cut short")
        ends = np.flatnonzero(codes & 0x20 == 0)
        lengths = np.diff(ends, prepend=-1)
        starts = ends + 1 - lengths
        places = np.arange(len(codes)) - np.repeat(starts, lengths)
        runs = np.add.reduceat((codes & 0x1F) << 5 * places, starts)
        runs -= (codes[ends] >> 4 & 1) << 5 * lengths
        runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    height, width = rle["size"]
    if not 0 < height * width <= MAX_PIXELS or runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"the run lengths do not fill {width}x{height} pixels")
    return runs


def decode(rle: RLE) -> np.ndarray:
    """(H, W) bool."""
    runs = run_lengths(rle)
    flat, first = np.zeros(runs.sum(), bool), runs[0]
    inner = runs[1 : len(runs) // 2 * 2]  # the long empty runs at both ends cost nothing
    flat[first : first + inner.sum()] = np.repeat(np.arange(len(inner)) % 2 == 0, inner)
    return flat.reshape(rle["size"], order="F")


def lz_decompress(text: str) -> str:
    """LZString's URI-component variant, which is LZW. Raises ValueError on corrupt input."""
    bits, place = text.translate(BITS), 0

    def read(width: int) -> int:
        nonlocal place
        place += width
        if place > len(bits):
            raise ValueError("the compressed text is cut short")
        return int(bits[place - width : place][::-1], 2)

    table, phrases = ["", "", ""], [""]  # codes 0 and 1 bring a new character, and 2 ends
    while (code := read(len(table).bit_length())) != 2:
        previous = phrases[-1]
        if code < 2:
            table.append(phrase := chr(read(16 if code else 8)))
        elif code < len(table):
            phrase = table[code]
        elif code == len(table) and previous:
            phrase = previous + previous[0]
        else:
            raise ValueError("the compressed text is corrupt")
        if previous:
            table.append(previous + phrase[0])
        phrases.append(phrase)
    return "".join(phrases)
