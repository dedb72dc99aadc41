"""Score answers against a split's labels, and sum them up by direction, size and scenario."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from common.masks import nearest, overlap
from formats import rle
from formats.record import Query, Scene, Split, direction
from formats.submission import DIRECTIONS, evaluation_shape
from scoring import metrics

Masks = Callable[[str, str], np.ndarray]  # (object, camera) -> its mask at one instant
SIZES = [f"{n / 10:.1f}-{(n + 1) / 10:.1f}%" for n in range(10)] + ["1% and up"]  # as in Figure 4


class Score(NamedTuple):
    iou: float
    le: float
    ca: float
    intersection: int
    union: int
    area: float  # the true mask's share of the picture


class Result(NamedTuple):
    query: Query
    mask: rle.RLE
    confidence: float
    visible: bool | None  # None where the target was not labelled, and nothing is scored
    score: Score | None  # where it is visible, whatever the confidence

    @classmethod
    def from_json(cls, row: list[Any]) -> "Result":
        query, mask, confidence, visible, score = row
        return cls(Query(*query), mask, confidence, visible, Score(*score) if score else None)


def instants(scene: Scene) -> Iterator[tuple[list[Query], Masks]]:
    """The queries of each frame, and that frame's masks. Each mask is decoded at most once."""

    def masks_at(frame: int) -> Masks:
        return cache(lambda name, camera: scene.tracks[name][camera].mask(frame))

    for frame, queries in groupby(scene.queries(), lambda query: query.frame):
        yield list(queries), masks_at(frame)


def answer_shape(scene: Scene, camera: str, photo: np.ndarray) -> tuple[int, int]:
    """The photo's own, except on the benchmarks, which take masks 480 pixels across."""
    shape = photo.shape[0], photo.shape[1]
    if not scene.is_benchmark:
        return shape
    labels = [tracks[camera].shape for tracks in scene.tracks.values() if camera in tracks]
    return evaluation_shape(*next(filter(None, labels), shape))


def at_scoring_size(scene: Scene, truth: np.ndarray) -> tuple[np.ndarray, float]:
    """The true mask as it is scored, and the length that LE is divided by."""
    if scene.layout == "egoexo":  # a tiny truth can vanish here, and still counts as visible
        return nearest(truth, *evaluation_shape(*truth.shape)), metrics.BENCHMARK_DIAGONAL
    return truth, math.hypot(*truth.shape)


def judge(scene: Scene, q: Query, masks: Masks, answer: rle.RLE, confidence: float) -> Result:
    track = scene.tracks[q.object][q.target]
    if not track.knows(q.frame):
        return Result(q, answer, confidence, None, None)
    if not track.shows(q.frame):
        return Result(q, answer, confidence, False, None)
    truth, diagonal = at_scoring_size(scene, masks(q.object, q.target))
    if (mask := rle.decode(answer)).shape != truth.shape:
        mask = nearest(mask, *truth.shape)
    pixels = overlap(truth, mask)
    le, ca = metrics.location_error(truth, mask, diagonal), metrics.contour_accuracy(truth, mask)
    score = Score(
        metrics.iou(*pixels), le, ca, *pixels, float(np.count_nonzero(truth) / truth.size)
    )
    return Result(q, answer, confidence, True, score)


def size_of(score: Score) -> str:
    return SIZES[min(int(score.area * 1000), 10)]


def mean(values: list[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def means_by(labelled: Iterable[tuple[str, Result]]) -> dict[str, Any]:
    """Only visible objects have a size, so of VA only its visible half can be split up."""
    groups: dict[str, list[tuple[Score, float]]] = {}
    for label, result in labelled:
        if label and result.score:
            groups.setdefault(label, []).append((result.score, result.confidence))
    return {
        label: {
            key: mean([getattr(score, key) for score, _ in group]) for key in ("iou", "le", "ca")
        }
        | {
            "visible_recall": mean([found for _, found in group]),
            "queries": len(group),
        }
        for label, group in sorted(groups.items())
    }


def summarise(split: Split, results: list[Result], above: float = 0.5) -> dict[str, Any]:
    """metrics.json. Every figure is a plain mean over queries. The benchmark's `above` is 0.5."""
    results = [r._replace(confidence=float(r.confidence > above)) for r in results]
    scenes = {scene.name: scene for scene in split.scenes + split.unread}
    expected = [
        direction(q.source, q.target)
        for scene in scenes.values()
        for q in scene.queries()
        if scene.tracks[q.object][q.target].knows(q.frame)
    ]
    unlabelled = split.skipped.keys() - scenes.keys()  # how many queries these had is not known

    def figures(way: str) -> dict[str, Any]:
        rows = [
            r for r in results if r.visible is not None and way in ("all", direction(*r.query[2:4]))
        ]
        scores = [r.score for r in rows if r.score]
        union = sum(s.union for s in scores)
        total = len(expected) if way == "all" else expected.count(way)
        seen = [bool(r.visible) for r in rows], [r.confidence for r in rows]
        return {
            "iou": mean([s.iou for s in scores]),
            "le": mean([s.le for s in scores]),
            "ca": mean([s.ca for s in scores]),
            "va": metrics.visibility_accuracy(*seen) if rows and split.knows_absence else None,
            "cumulative_iou": sum(s.intersection for s in scores) / union if union else None,
            "queries": len(rows),
            "visible_queries": len(scores),
            "expected_queries": total,
            "partial": len(rows) < total or bool(unlabelled),
            "by_size": means_by((size_of(r.score), r) for r in rows if r.score),
            "by_scenario": means_by((scenes[r.query.scene].scenario, r) for r in rows),
        }

    ways = [
        *DIRECTIONS,
        *sorted(set(expected) - set(DIRECTIONS) if split.layout == "folders" else []),
    ]
    summary: dict[str, Any] = {"split": split.name} | {way: figures(way) for way in [*ways, "all"]}
    both = [summary[way]["iou"] for way in DIRECTIONS]
    return summary | {"miou": None if None in both else mean(both), "skipped": split.skipped}


def number(value: float | None) -> str:
    return f"{'-' if value is None else format(value, '.4f'):>9}"


def completeness(figures: dict[str, Any], noun: str) -> str:
    """noun: queries or tracks."""
    return (
        f"{figures[noun]} of {figures['expected_' + noun]} {noun}"
        + ", PARTIAL" * figures["partial"]
    )


def skipped_lines(summary: dict[str, Any]) -> list[str]:
    """The first few; metrics.json has them all."""
    return [f"skipped {name} ({why})" for name, why in summary["skipped"].items()][:5]


def table(summary: dict[str, Any]) -> str:
    columns = {"iou": "IoU", "le": "LE", "ca": "CA", "va": "VA", "cumulative_iou": "cum. IoU"}
    lines = [f"split: {summary['split']}", " " * 8 + "".join(f"{c:>9}" for c in columns.values())]
    for way, row in summary.items():
        if way != "skipped" and isinstance(row, dict) and row["expected_queries"]:
            numbers = "".join(number(row[key]) for key in columns)
            lines.append(f"{way:8}{numbers}  {completeness(row, 'queries')}")
    if summary["miou"] is not None:
        lines.append(
            f"{'mIoU':8}{number(summary['miou'])}" + "  PARTIAL" * summary["all"]["partial"]
        )
    for key, title in (("by_size", "object size"), ("by_scenario", "scenario")):
        if groups := summary["all"][key]:
            lines.append(
                f"IoU by {title}: " + ", ".join(f"{k} {v['iou']:.2f}" for k, v in groups.items())
            )
    if (row := summary["all"])["va"] is not None and row["queries"] == row["visible_queries"]:
        lines.append('No object is absent in this data, so VA is only the recall of "visible".')
    return "\n".join(lines + skipped_lines(summary))
