"""The pictures that training and evaluation leave behind."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from common.files import atomic
from formats import rle
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.record import Split
from scoring.photos import SIZES, Result, completeness

PLAIN_TEXT: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def save(figure: Figure, path: Path) -> None:
    with atomic(path) as partial, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a name may use letters that the font lacks
        figure.savefig(partial, dpi=100)


@rc_context(PLAIN_TEXT)
def draw_curves(path: Path, log: list[dict[str, float]]) -> None:
    """Training losses on the left, validation scores on the right."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    for key in dict.fromkeys(key for line in log for key in line if key not in ("step", "lr")):
        steps, values = np.array([(line["step"], line[key]) for line in log if key in line]).T
        if key.startswith("val_"):
            scores.plot(steps, values, "o-", label=key.removeprefix("val_"))
        else:
            parts = np.array_split(np.arange(len(steps)), min(len(steps), 60))
            losses.plot(
                [steps[p].mean() for p in parts], [values[p].mean() for p in parts], ".-", label=key
            )
    for axes, title in ((losses, "training"), (scores, "validation")):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    save(figure, path)


def draw_bars(axes: Axes, summary: dict[str, Any], key: str, labels: list[str], title: str) -> None:
    ways = [
        way
        for way, row in summary.items()
        if isinstance(row, dict) and way != "skipped" and row[key]
    ]
    ways = [way for way in ways if way != "all"] or ways
    for i, way in enumerate(ways):
        groups = summary[way][key]
        places = [labels.index(label) + (i + 0.5) * 0.8 / len(ways) - 0.4 for label in groups]
        bars = axes.bar(places, [g["iou"] for g in groups.values()], 0.8 / len(ways), label=way)
        axes.bar_label(bars, [g["queries"] for g in groups.values()], fontsize=7)
    axes.set_xticks(range(len(labels)), labels, rotation=20, ha="right", fontsize=8)
    axes.set(title=f"IoU by {title} (queries above each bar)", ylim=(0, 1.1))
    if ways:
        axes.legend(ncols=len(ways), fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.2))


def draw_case(axes: Axes, split: Split, result: Result, rank: str) -> None:
    q = result.query
    scene = next(scene for scene in split.scenes if scene.name == q.scene)
    query, truth = (scene.tracks[q.object][camera].mask(q.frame) for camera in (q.source, q.target))
    asked = overlay(scene.views[q.source](q.frame), query, QUERY, 240)
    found = overlay(scene.views[q.target](q.frame), rle.decode(result.mask), FOUND, 240, truth)
    axes.imshow(side_by_side(asked, found))
    assert result.score
    title = f"{rank}: IoU {result.score.iou:.2f}, {q.source} to {q.target}, object {q.object[:30]}"
    axes.set_title(f"{title}\n{q.scene[-60:]}, frame {q.frame}", fontsize=9)


@rc_context(PLAIN_TEXT)
def draw_report(
    path: Path, split: Split, summary: dict[str, Any], results: list[Result], pictures: bool
) -> None:
    """IoU by size and scenario, as in CCMP's Figure 4, then the best, median and worst cases."""
    ranked = sorted(
        (r for r in results if r.score and pictures), key=lambda r: -r.score[0] if r.score else 0
    )
    figure = Figure(figsize=(16, 11.5 if ranked else 4), layout="constrained")
    grid, total = figure.add_gridspec(4 if ranked else 1, 6), summary["all"]
    cover = completeness(total, "queries")
    legend = ". Yellow: query. Blue: prediction. Pink: truth." if ranked else ""
    figure.suptitle(f"{split.name}: IoU {total['iou'] or 0:.3f} on {cover}{legend}")
    scenarios = list(total["by_scenario"])
    draw_bars(
        figure.add_subplot(grid[0, : 3 if scenarios else 6]),
        summary,
        "by_size",
        SIZES,
        "object size",
    )
    if scenarios:
        draw_bars(figure.add_subplot(grid[0, 3:]), summary, "by_scenario", scenarios, "scenario")
    middle = max(0, len(ranked) // 2 - 1)
    rows = {"best": ranked[:3], "median": ranked[middle : middle + 3], "worst": ranked[-3:]}
    for row, (rank, cases) in enumerate(rows.items(), start=1):
        for column, result in enumerate(cases):
            axes = figure.add_subplot(grid[row, 2 * column : 2 * column + 2])
            axes.set_axis_off()
            draw_case(axes, split, result, rank)
    save(figure, path)


@rc_context(PLAIN_TEXT)
def draw_track_report(path: Path, summary: dict[str, Any]) -> None:
    """Each method on each subset of the tracks."""
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    figure.suptitle(f"{summary['split']}: {completeness(summary, 'tracks')}")
    titles = {"jf": "J&F", "jf_visible": "J&F where the object is visible", "va": "VA"}
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        width = 0.8 / len(summary["methods"])
        for i, (method, parts) in enumerate(summary["methods"].items()):
            rows = parts | {"query view": parts["all"]["query_view"]}
            values = {name: row[key] or 0 for name, row in rows.items() if row["tracks"]}
            axes.bar(
                np.arange(len(values)) + (i + 0.5) * width - 0.4,
                list(values.values()),
                width,
                label=method,
            )
            axes.set_xticks(range(len(values)), list(values), rotation=30, ha="right")
        axes.set(title=title, ylim=(0, 1))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save(figure, path)
