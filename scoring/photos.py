"""Score answers against a split's labels, and sum them up by direction, size and scenario."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    le: float  # location error
    ca: float  # contour accuracy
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
    for tracks in scene.tracks.values():
        label_shape = tracks[camera].shape if camera in tracks else None
        if label_shape:
            return evaluation_shape(*label_shape)
    return evaluation_shape(*shape)


def at_scoring_size(scene: Scene, truth: np.ndarray) -> tuple[np.ndarray, float]:
    """The true mask as it is scored, and the length that LE is divided by."""
    if scene.has_submission:  # a tiny truth can vanish here, and still counts as visible
        return nearest(truth, *evaluation_shape(*truth.shape)), metrics.BENCHMARK_DIAGONAL
    return truth, math.hypot(*truth.shape)


def judge(scene: Scene, q: Query, masks: Masks, answer: rle.RLE, confidence: float) -> Result:
    track = scene.tracks[q.object][q.target]
    if not track.knows(q.frame):
        return Result(q, answer, confidence, None, None)
    if not track.shows(q.frame):
        return Result(q, answer, confidence, False, None)
    truth, diagonal = at_scoring_size(scene, masks(q.object, q.target))
    mask = rle.decode(answer)
    if mask.shape != truth.shape:
        mask = nearest(mask, *truth.shape)
    intersection, union = overlap(truth, mask)
    score = Score(
        iou=metrics.iou(intersection, union),
        le=metrics.location_error(truth, mask, diagonal),
        ca=metrics.contour_accuracy(truth, mask),
        intersection=intersection,
        union=union,
        area=float(np.count_nonzero(truth) / truth.size),
    )
    return Result(q, answer, confidence, True, score)


def question(scene: Scene, name: str, source: str, target: str, frame: int) -> dict[str, Any]:
    """The first columns of a row of scores."""
    return {
        "recording": scene.recording,
        "scene": scene.name,
        "object": name,
        "source": source,
        "target": target,
        "direction": direction(source, target),
        "frame": frame,
    }


def query_row(scene: Scene, result: Result, above: float) -> dict[str, Any]:
    """One labelled query's share of the figures. Each column's mean is the figure of its name."""
    q = result.query
    score = result.score
    found = result.confidence > above
    return {
        **question(scene, q.object, q.source, q.target, q.frame),
        "area": f"{score.area:.6g}" if score else 0,
        "iou": score.iou if score else None,
        "delivered_iou": (score.iou if found else 0.0) if score else None,
        "le": score.le if score else None,
        "ca": score.ca if score else None,
        "visible_recall": int(found) if score else None,
        "absent_recall": None if score else int(not found),
    }


def size_of(score: Score) -> str:
    thousandths = int(score.area * 1000)
    return SIZES[min(thousandths, len(SIZES) - 1)]


def mean(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def mean_scores(scores: list[Score]) -> dict[str, Any]:
    return {
        "iou": mean([score.iou for score in scores]),
        "le": mean([score.le for score in scores]),
        "ca": mean([score.ca for score in scores]),
    }


def means_by(labelled: Iterable[tuple[str, Result]], above: float) -> dict[str, Any]:
    """Only visible objects have a size, so of VA only its visible half can be split up."""
    groups: dict[str, list[Result]] = {}
    for label, result in labelled:
        if label and result.score:
            groups.setdefault(label, []).append(result)
    means = {}
    for label in sorted(groups):
        group = groups[label]
        means[label] = {
            **mean_scores([r.score for r in group if r.score]),
            "visible_recall": mean([r.confidence > above for r in group]),
            "queries": len(group),
        }
    return means


def figures(results: list[Result], above: float, knows_absence: bool) -> dict[str, Any]:
    """The figures of some labelled queries. An answer says "visible" beyond `above`."""
    scores = [r.score for r in results if r.score]
    intersection = sum(score.intersection for score in scores)
    union = sum(score.union for score in scores)
    # IoU counts the mask of an object that is called absent, though a user never gets that mask.
    delivered = [r.score.iou if r.confidence > above else 0.0 for r in results if r.score]
    found = [r.confidence > above for r in results if r.visible]
    refused = [r.confidence <= above for r in results if not r.visible]
    va = None
    if results and knows_absence:
        visible = [bool(r.visible) for r in results]
        called_visible = [r.confidence > above for r in results]
        va = metrics.visibility_accuracy(visible, called_visible)
    return {
        **mean_scores(scores),
        "va": va,
        "cumulative_iou": intersection / union if union else None,
        "delivered_iou": mean(delivered),
        "visible_recall": mean(found),
        "absent_recall": mean(refused) if knows_absence else None,
        "queries": len(results),
        "visible_queries": len(scores),
        "absent_queries": len(refused),
    }


def direction_of(query: Query) -> str:
    return direction(query.source, query.target)


def count_labelled(scenes: Iterable[Scene]) -> Counter[str]:
    """How many queries of each direction have a label to be scored against."""
    counts: Counter[str] = Counter()
    for scene in scenes:
        for q in scene.queries():
            if scene.tracks[q.object][q.target].knows(q.frame):
                counts[direction_of(q)] += 1
    return counts


def summarise(
    split: Split, results: list[Result], above: float = 0.5, caveats: Sequence[str] = ()
) -> dict[str, Any]:
    """metrics.json. Every figure is a plain mean over queries. The benchmark's `above` is 0.5."""
    scenes = {scene.name: scene for scene in split.scenes + split.unread}
    expected = count_labelled(scenes.values())
    uncounted = split.skipped.keys() - scenes.keys()  # how many queries these had is not known
    labelled = [r for r in results if r.visible is not None]

    def summary_row(part: list[Result], expected_queries: int) -> dict[str, Any]:
        sizes = [(size_of(r.score), r) for r in part if r.score]
        scenarios = [(scenes[r.query.scene].scenario, r) for r in part]
        return {
            **figures(part, above, split.knows_absence),
            "expected_queries": expected_queries,
            "partial": len(part) < expected_queries or bool(uncounted),
            "by_size": means_by(sizes, above),
            "by_scenario": means_by(scenarios, above),
        }

    ways = list(DIRECTIONS)
    if not split.is_benchmark:
        ways += sorted(set(expected) - set(DIRECTIONS))
    summary: dict[str, Any] = {"split": split.name}
    for way in ways:
        part = [r for r in labelled if direction_of(r.query) == way]
        summary[way] = summary_row(part, expected[way])

    summary["all"] = summary_row(labelled, expected.total())
    summary["all"]["calibration"] = None
    if split.knows_absence:
        visible = [bool(r.visible) for r in labelled]
        confidence = [r.confidence for r in labelled]
        summary["all"]["calibration"] = metrics.calibration(visible, confidence)

    both = [summary[way]["iou"] for way in DIRECTIONS]
    summary["miou"] = None if None in both else mean(both)
    summary["skipped"] = split.skipped
    summary["caveats"] = list(caveats)
    return summary


def direction_rows(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The figures of each direction, and last those of "all"."""
    others = ("split", "miou", "skipped", "caveats")
    return {way: row for way, row in summary.items() if way not in others}


def number(value: float | None) -> str:
    text = "-" if value is None else f"{value:.4f}"
    return text.rjust(9)


def completeness(figures: dict[str, Any], noun: str) -> str:
    """noun: queries or tracks."""
    text = f"{figures[noun]} of {figures['expected_' + noun]} {noun}"
    return f"{text}, PARTIAL" if figures["partial"] else text


def skipped_lines(skipped: dict[str, str]) -> list[str]:
    """The first few; the JSON file has them all."""
    return [f"skipped {name} ({why})" for name, why in skipped.items()][:5]


def closing_lines(summary: dict[str, Any]) -> list[str]:
    return skipped_lines(summary["skipped"]) + [f"caveat: {text}" for text in summary["caveats"]]


def benchmark_lines(summary: dict[str, Any]) -> list[str]:
    columns = {"iou": "IoU", "le": "LE", "ca": "CA", "va": "VA", "cumulative_iou": "cum. IoU"}
    lines = [" " * 8 + "".join(title.rjust(9) for title in columns.values())]
    for way, row in direction_rows(summary).items():
        if row["expected_queries"]:
            numbers = "".join(number(row[key]) for key in columns)
            lines.append(f"{way:8}{numbers}  {completeness(row, 'queries')}")
    if summary["miou"] is not None:
        warning = "  PARTIAL" if summary["all"]["partial"] else ""
        lines.append(f"{'mIoU':8}{number(summary['miou'])}{warning}")
    return lines


def delivered_lines(summary: dict[str, Any]) -> list[str]:
    """What is left once answers of "not visible" are acted on, and the two halves of VA."""
    columns = {
        "delivered_iou": "delivered IoU",
        "visible_recall": "visible found",
        "absent_recall": "absent refused",
    }
    lines = [" " * 8 + "".join(title.rjust(16) for title in columns.values())]
    for way, row in direction_rows(summary).items():
        if row["expected_queries"]:
            numbers = "".join(number(row[key]).rjust(16) for key in columns)
            counts = f"{row['visible_queries']} visible, {row['absent_queries']} absent"
            lines.append(f"{way:8}{numbers}  {counts}")
    lines.append("Delivered IoU scores 0 for a visible object that is called absent.")
    return lines


def list_lines(heading: str, entries: list[str], width: int = 100) -> list[str]:
    """A heading and a list with commas, broken only between entries."""
    lines = [heading]
    for entry in entries:
        if len(f"{lines[-1]} {entry},") > width:
            lines.append(" ")
        lines[-1] += f" {entry},"
    lines[-1] = lines[-1].removesuffix(",")
    return lines


def table(summary: dict[str, Any]) -> str:
    total = summary["all"]
    lines = [f"split: {summary['split']}", *benchmark_lines(summary), *delivered_lines(summary)]
    for key, title in (("by_size", "object size"), ("by_scenario", "scenario")):
        entries = [f"{label} {group['iou']:.2f}" for label, group in total[key].items()]
        if entries:
            lines += list_lines(f"IoU by {title}:", entries)
    if total["va"] is not None and not total["absent_queries"]:
        lines.append('No object is absent in this data, so VA is only the recall of "visible".')
    return "\n".join(lines + closing_lines(summary))
