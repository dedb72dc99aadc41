"""A scene's not-here.csv: lines of view,frame,object that say where an object is not."""

import codecs
import csv
import re
from collections.abc import Iterator
from pathlib import Path

from common.errors import UserError
from formats.folders import number_masks
from formats.frames import Frames, Stills, entries
from formats.numbering import WHOLE, folded
from formats.objects import Names, find_object, list_objects

NOT_HERE_FILE = "not-here.csv"
HEADER = ["view", "frame", "object"]


def find_not_here(scene: Path) -> Path | None:
    """Notepad adds .txt, and Excel prefers .xlsx. Passing over those would lose a correction."""
    alike = [path for path in entries(scene) if re.match(r"not.?here\.", folded(path.name))]
    for path in alike:
        if folded(path.name) == NOT_HERE_FILE:
            return path
    if alike:
        raise UserError(f"{alike[0]} is not read under that name; save it as {NOT_HERE_FILE}")
    return None


def read_text(path: Path) -> str:
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # Excel's plain CSV, in the West


def read_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line's place, for a message, and its cells. Excel's separator depends on the country."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        place = f"{path}, line {number},"
        separator = re.search("[,;\t]", re.sub('"[^"]*"', "", line))
        try:
            [row] = csv.reader(
                [line], delimiter=separator[0] if separator else ",", skipinitialspace=True
            )
        except csv.Error:
            raise UserError(f"{place} is not text; save the file as CSV") from None
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if not cells or [folded(cell) for cell in cells] == HEADER:
            continue
        if len(cells) != len(HEADER):
            raise UserError(f"{place} is {line!r:.60}; write view,frame,object, as in wrist,12,1")
        yield place, cells


def find_frame(text: str, view: Frames) -> int | None:
    """The frame that a mask of this name would mark."""
    syntax = WHOLE
    if isinstance(view, Stills):
        syntax = view.numbering.syntax
        for frame, path in enumerate(view.paths):
            if text in (path.stem, path.name):
                return frame
    if not re.fullmatch(syntax, text):
        return None
    try:
        [frame] = number_masks([Path(f"{text}.png")], view)
    except UserError:
        return None
    return frame


def read_not_here(
    scene: Path, views: dict[str, Frames], names: Names
) -> dict[tuple[int, str, int], str]:
    """(object, view, frame) -> the place that says so, for a message."""
    path = find_not_here(scene)
    if path is None:
        return {}
    view_names = {folded(name): name for name in views}
    absent = {}
    for place, (view_text, frame_text, label) in read_rows(path):
        view = view_names.get(folded(view_text))
        if view is None:
            raise UserError(f"{place} names no view {view_text!r:.40}; use {', '.join(views)}")
        frame = find_frame(frame_text, views[view])
        if frame is None:
            raise UserError(
                f"{place} has frame {frame_text!r:.40}, which is none of {view}'s "
                f"{len(views[view])}; number it as that frame's mask is numbered"
            )
        object_id = find_object(names, label)
        if object_id is None:
            advice = f"use {list_objects(names)}" if names else "mark it somewhere first"
            raise UserError(f"{place} names no marked object {label!r:.40}; {advice}")
        absent[object_id, view, frame] = place
    return absent
