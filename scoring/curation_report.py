"""What curation kept, and a picture of its most doubtful chunks for a person to screen."""

import heapq
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from common.files import read_json, write_json
from formats import rle
from formats.labels import Label, Line, Verdict, read_lines, track_path
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.record import Scene, Split
from scoring.photos import skipped_lines
from scoring.report import PLAIN_TEXT, save

VERDICTS = get_args(Verdict)
CHUNKS_SHOWN = 8
FRAMES_SHOWN = 5  # of each chunk, between its anchors


class CuratedChunk(NamedTuple):
    scene: Scene
    view: str
    object: str
    line: Line


def every_chunk(split: Split, out: Path) -> Iterator[CuratedChunk]:
    for scene in split.scenes:
        for name, view, _ in scene.each_track():
            path = track_path(out, scene.name, view, name)
            if path.exists():
                for line in read_lines(path):
                    yield CuratedChunk(scene, view, name, line)


def doubt(chunk: CuratedChunk) -> tuple[int, float]:
    """Repairs count first: a repair can be wrong, while a discarded frame harms nobody."""
    repaired = [label for label in chunk.line.labels if label.verdict == "repaired"]
    return len(repaired), -chunk.line.agreement


def strip(chunk: CuratedChunk) -> np.ndarray:
    """Both anchors, and frames between them: the doubtful ones, if there are enough."""
    line = chunk.line
    read = chunk.scene.views[chunk.view]
    track = chunk.scene.tracks[chunk.object][chunk.view]
    nothing = np.zeros(line.size, bool)

    def anchor(frame: int) -> np.ndarray:
        mask = track.mask(frame) if track.shows(frame) else nothing
        return overlay(read(frame), mask, QUERY, 200, caption=f"{frame} anchor")

    def between(label: Label) -> np.ndarray:
        mask = rle.decode({"size": line.size, "counts": label.mask}) if label.mask else nothing
        absent = label.verdict == "kept" and not label.mask
        caption = f"{label.frame} {'not visible' if absent else label.verdict}"
        return overlay(read(label.frame), mask, FOUND, 200, caption=caption)

    doubtful = [label for label in line.labels if label.verdict != "kept"]
    labels = doubtful if len(doubtful) >= FRAMES_SHOWN else line.labels
    evenly_spaced = np.linspace(0, len(labels) - 1, FRAMES_SHOWN).round().astype(int)
    panels = [anchor(line.start)]
    panels += [between(labels[i]) for i in np.unique(evenly_spaced)]
    panels.append(anchor(line.stop))
    return side_by_side(*panels)


@rc_context(PLAIN_TEXT)
def draw(path: Path, title: str, chunks: list[CuratedChunk]) -> None:
    figure = Figure(figsize=(16, 0.6 + 2.1 * max(1, len(chunks))), layout="constrained")
    figure.suptitle(title)
    for row, chunk in enumerate(chunks, start=1):
        axes = figure.add_subplot(len(chunks), 1, row)
        axes.imshow(strip(chunk))
        axes.set_axis_off()
        name = f"{chunk.scene.name}/{chunk.object} in {chunk.view}"
        axes.set_title(f"{name}: the passes agree by {chunk.line.agreement:.2f}", fontsize=10)
    save(figure, path)


def earlier_failures(out: Path, redone: list[Scene]) -> dict[str, str]:
    """What the report lists as skipped stays on record, unless it is being made again."""
    if not (out / "report.json").exists():
        return {}
    names = {scene.name for scene in redone}
    skipped = read_json(out / "report.json")["skipped"]
    return {name: why for name, why in skipped.items() if name not in names}


def report(split: Split, out: Path) -> str:
    """Writes report.json and report.png. Returns a summary."""
    tracks: dict[str, Counter[str]] = {}
    for chunk in every_chunk(split, out):
        counts = tracks.setdefault(f"{chunk.scene.name}/{chunk.object}", Counter())
        counts.update(label.verdict for label in chunk.line.labels)
    total = sum(tracks.values(), Counter[str]())
    shares = {verdict: total[verdict] / max(1, total.total()) for verdict in VERDICTS}
    facts = {"frames": total.total(), **shares, "skipped": split.skipped, "tracks": tracks}
    write_json(out / "report.json", facts)

    summary = f"{total.total()} labels between anchors: "
    summary += ", ".join(f"{share:.1%} {verdict}" for verdict, share in shares.items())
    readable = (c for c in every_chunk(split, out) if c.scene.name not in split.skipped)
    picture = out / "report.png"
    draw(picture, summary, heapq.nlargest(CHUNKS_SHOWN, readable, key=doubt))
    advice = f"screen the doubtful chunks in {picture}"
    return "\n".join([summary, *skipped_lines(split.skipped), advice])
