"""Masks as text: COCO's run-length encoding, and the LZString layer that Ego-Exo4D puts on it."""

from typing import Any

import numpy as np
from pycocotools import mask as coco

from formats.images import MAX_PIXELS

RLE = dict[str, Any]  # {"size": [height, width], "counts": text}
ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+-"
BITS = {ord(letter): f"{value:06b}" for value, letter in enumerate(ALPHABET)}
BITS[ord(" ")] = BITS[ord("+")]  # in a URI, the two stand for each other


def encode(mask: np.ndarray) -> RLE:
    rle = coco.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": rle["counts"].decode()}


def encode_unless_empty(mask: np.ndarray) -> RLE | None:
    return encode(mask) if mask.any() else None


def area(rle: RLE | None) -> int:
    return int(coco.area(rle)) if rle else 0


def box(rle: RLE) -> np.ndarray:
    """(2, 2): the corners [[x0, y0], [x1, y1]] in pixels, the second exclusive."""
    return coco.toBbox(rle).reshape(2, 2).cumsum(axis=0)


def gap(a: RLE, b: RLE) -> float:
    """The pixels between their boxes, along the axis that has more. Negative if they overlap."""
    first, second = box(a), box(b)
    return float(np.maximum(first[0] - second[1], second[0] - first[1]).max())


def iou(a: RLE | None, b: RLE | None) -> float:
    """0 if either is None."""
    return float(coco.iou([a], [b], [0])[0, 0]) if a and b else 0.0


def parse_counts(text: str) -> np.ndarray:
    """COCO's compressed text -> run lengths.

    A number is groups of 5 bits, lowest first, one group a character. 0x20 means that another
    follows, and 0x10 in the last that the number is negative.
    """
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes[-1] & 0x20:
        raise ValueError("the run lengths are cut short")
    ends = np.flatnonzero((codes & 0x20) == 0)  # each number's last character
    lengths = np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    group = np.arange(len(codes)) - np.repeat(starts, lengths)  # within its number
    runs = np.add.reduceat((codes & 0x1F) << (5 * group), starts)
    sign_bit = (codes[ends] >> 4) & 1
    runs -= sign_bit << (5 * lengths)
    # From the fourth on, a number is the difference from the run two places back.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs


def run_lengths(rle: RLE) -> np.ndarray:
    """Runs of 0, 1, 0, ... down the columns. Raises ValueError unless they fill the mask exactly.

    pycocotools' own decoder leaves whatever was in memory where the runs fall short.
    """
    if isinstance(rle["counts"], list):
        runs = np.array(rle["counts"], np.int64)
    else:
        runs = parse_counts(rle["counts"])
    height, width = rle["size"]
    if not 0 < height * width <= MAX_PIXELS or runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"the run lengths do not fill {width}x{height} pixels")
    return runs


def decode(rle: RLE) -> np.ndarray:
    """(H, W) bool."""
    runs = run_lengths(rle)
    flat = np.zeros(runs.sum(), bool)
    start = runs[0]
    inner = runs[1 : len(runs) // 2 * 2]  # the long empty runs at both ends cost nothing
    values = np.arange(len(inner)) % 2 == 0  # 1, 0, 1, ...
    flat[start : start + inner.sum()] = np.repeat(values, inner)
    return flat.reshape(rle["size"], order="F")


def lz_decompress(text: str) -> str:
    """LZString's URI-component variant, which is LZW. Raises ValueError on corrupt input."""
    bits = text.translate(BITS)
    position = 0

    def read(width: int) -> int:
        """The next number, whose lowest bit comes first."""
        nonlocal position
        position += width
        if position > len(bits):
            raise ValueError("the compressed text is cut short")
        return int(bits[position - width : position][::-1], 2)

    table = ["", "", ""]  # codes 0 and 1 bring a new character of 8 or 16 bits, and 2 ends
    phrases = [""]
    while True:
        code = read(len(table).bit_length())
        if code == 2:
            break
        previous = phrases[-1]
        if code < 2:
            phrase = chr(read(8 if code == 0 else 16))
            table.append(phrase)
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
