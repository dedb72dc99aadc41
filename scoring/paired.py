"""A run's score for each query or track, and the paired difference between two runs."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError
from common.files import atomic

# These columns say what was asked. The true mask's area tells apart datasets that share names.
QUESTION = ["recording", "scene", "object", "source", "target", "direction", "frame", "area"]

Row = dict[str, Any]


class Difference(NamedTuple):
    a: float  # each run's mean
    b: float
    change: float  # b - a
    error: float | None  # its standard error, which one scene cannot give
    queries: int  # or tracks
    scenes: int


def write_rows(out: Path, method: str, rows: list[Row]) -> None:
    columns = list(rows[0]) if rows else QUESTION
    path = out / "scores" / f"{method}.csv"
    with (
        atomic(path) as partial,
        open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


def scores_file(run: Path) -> Path:
    """An evaluation's folder stands for its only file of scores."""
    if run.is_file():
        return run
    files = sorted(run.glob("scores/*.csv"))
    if not files:
        raise UserError(f"{run} holds no scores; give the --out of a finished evaluate.py")
    if len(files) > 1:
        raise UserError(f"{run} scored several methods; give one file, such as {files[0]}")
    return files[0]


def read_rows(run: Path) -> dict[tuple[str, ...], Row]:
    """By what was asked. An empty cell is left out of its row."""
    path = scores_file(run)
    rows = {}
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            for cells in csv.DictReader(file):
                asked = {name: cells.pop(name) for name in QUESTION}
                measured = {name: float(text) for name, text in cells.items() if text}
                rows[tuple(asked.values())] = asked | measured
    except (KeyError, TypeError, ValueError, csv.Error):
        raise UserError(f"{path} is not a file of scores; give an evaluation's folder") from None
    return rows


def standard_error(changes: np.ndarray, scenes: Sequence[str]) -> float | None:
    """Of the mean change, by the jackknife: leave out one whole scene at a time.

    A scene's queries succeed and fail together, so taken one by one they would give too small an
    error. For scenes of equal size this is the deviation of their means over the root of their
    number.
    """
    _, scene = np.unique(scenes, return_inverse=True)
    counts = np.bincount(scene)
    if len(counts) < 2:
        return None
    sums = np.bincount(scene, weights=changes)
    means_without = (sums.sum() - sums) / (counts.sum() - counts)
    return float(np.sqrt((len(counts) - 1) * means_without.var()))


def difference(pairs: list[tuple[Row, Row]], measure: str) -> Difference:
    values = np.array([[a[measure], b[measure]] for a, b in pairs])  # (pairs, 2)
    scenes = [a["recording"] for a, _ in pairs]
    changes = values[:, 1] - values[:, 0]
    mean_a, mean_b = values.mean(0).tolist()
    error = standard_error(changes, scenes)
    return Difference(mean_a, mean_b, float(changes.mean()), error, len(pairs), len(set(scenes)))


def compare(run_a: Path, run_b: Path, direction: str | None = None) -> dict[str, Difference]:
    """Each measure's change from one evaluation to another, such as compare(a, b)["iou"].

    direction: only the queries of this one, such as "ego-exo".
    """
    rows_a = read_rows(run_a)
    rows_b = read_rows(run_b)
    unpaired = rows_a.keys() ^ rows_b.keys()
    if unpaired:
        scene = (rows_a | rows_b)[min(unpaired)]["scene"]
        raise UserError(
            f"{run_a} and {run_b} differ in their queries or true masks, as in {scene}; "
            "evaluate both on the same data"
        )
    by_measure: dict[str, list[tuple[Row, Row]]] = {}
    for question, a in rows_a.items():
        b = rows_b[question]
        if direction in (None, a["direction"]):
            for measure in a:
                if measure in b and measure not in QUESTION:
                    by_measure.setdefault(measure, []).append((a, b))
    if not by_measure:
        raise UserError(f"{run_a} has no {direction or 'scored'} queries to compare")
    return {measure: difference(by_measure[measure], measure) for measure in sorted(by_measure)}
