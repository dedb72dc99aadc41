"""What the names of frames and masks say about their order and their time."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from common.errors import UserError

WHOLE = r"\d+"
DECIMAL = r"\d+(?:\.\d+)?"


def folded(name: str) -> str:
    """The same for names that differ only in letter case or in Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def number_syntax(stems: list[str]) -> str:
    """Whether a point joins two numbers. It does in 0.05 and 0.1, but not in take1.9, take1.10."""
    pairs = [pair for stem in stems for pair in re.findall(r"(\d+)\.(\d+)", stem)[-1:]]
    if len(pairs) == len(stems) and len({len(after) for _, after in pairs}) == 1:
        is_decimal = len({before for before, _ in pairs}) > 1
    else:
        is_decimal = not any(len(after) > 1 and after.endswith("0") for _, after in pairs)
    return DECIMAL if is_decimal else WHOLE


def numbers_in(stem: str, syntax: str) -> tuple[float, ...]:
    """Whole ones stay exact, since a float cannot hold a time in nanoseconds."""
    return tuple(float(text) if "." in text else int(text) for text in re.findall(syntax, stem))


@dataclass(frozen=True)
class Numbering:
    """A frame folder's files, in the order of time."""

    paths: list[Path]
    syntax: str
    numbers: np.ndarray | None  # the number that counts the frames, if a single one does

    @property
    def step(self) -> float:
        """From one frame's number to the next, where none was dropped."""
        if self.numbers is None or len(self.numbers) < 2:
            return 1
        return float(np.quantile(np.diff(self.numbers), 0.5, method="lower"))

    @property
    def ticks(self) -> np.ndarray:
        """Each frame's place in time, from 0, leaving room for the frames that were dropped."""
        if self.numbers is None:
            return np.arange(len(self.paths))
        intervals = np.maximum(1, np.round(np.diff(self.numbers) / self.step))
        return np.cumsum([0, *intervals])


def on_one_count(a: Numbering, b: Numbering) -> tuple[np.ndarray, np.ndarray] | None:
    """Both in frames since a's first. None if each camera has a numbering of its own."""
    if a.numbers is None or b.numbers is None or min(len(a.paths), len(b.paths)) < 2:
        return None
    if a.numbers[0] > b.numbers[-1] or b.numbers[0] > a.numbers[-1]:
        return None
    step = min(a.step, b.step)
    return (a.numbers - a.numbers[0]) / step, (b.numbers - a.numbers[0]) / step


def number_frames(paths: list[Path]) -> Numbering:
    """Refuses files that are not one sequence, such as frames with their masks beside them."""
    syntax = number_syntax([path.stem for path in paths])
    numbers = {path: numbers_in(path.stem, syntax) for path in paths}
    patterns = {path: re.sub(syntax, "#", folded(path.stem)) for path in paths}
    paths = sorted(paths, key=numbers.__getitem__)
    for before, after in pairwise(paths):
        if numbers[before] == numbers[after] or patterns[before] != patterns[after]:
            raise UserError(
                f"{before} and {after.name} are not frames of one sequence; keep one picture for "
                "each frame in that folder, with names that differ only in their numbers"
            )
    columns = [np.array(column) for column in zip(*map(numbers.__getitem__, paths), strict=True)]
    counters = [column for column in columns if (np.diff(column) > 0).all()]
    return Numbering(paths, syntax, counters[0] if counters else None)


def frame_number(mask: Path, syntax: str) -> float:
    """A name's only number, or its last if that is plainly a frame's, as in take1_00012.

    The view's own name does not count, so masks/cam1/cam1_012.png is frame 12.
    """
    stem = folded(mask.stem)
    view = folded(mask.parent.name)
    if view[:1].isalpha():
        stem = re.sub(rf"{re.escape(view)}(?!\d)", "_", stem)
    texts = re.findall(syntax, stem)
    lengths = [len(text) for text in texts]
    if not texts or (len(texts) > 1 and lengths[-1] <= max(3, *lengths[:-1])):
        raise UserError(
            f"the name of {mask} does not say which frame it marks; name it by that frame's "
            "number alone, as in 00012.png"
        )
    return numbers_in(stem, syntax)[-1]
