"""The pictures that training and evaluation leave behind."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec

from common.files import atomic
from formats import rle
from formats.overlay import FOUND, QUERY, overlay, side_by_side
from formats.record import Split
from scoring.photos import SIZES, Result, completeness, direction_rows
from scoring.videos import rows_to_show

PLAIN_TEXT: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
GROUP_WIDTH = 0.8  # of all the bars on one tick, where ticks are 1 apart


def save(figure: Figure, path: Path) -> None:
    with atomic(path) as partial, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a name may use letters that the font lacks
        figure.savefig(partial, dpi=100)


def smoothed(values: list[float], points: int = 60) -> list[float]:
    """The means of at most this many equal stretches."""
    stretches = np.array_split(values, min(len(values), points))
    return [stretch.mean() for stretch in stretches]


@rc_context(PLAIN_TEXT)
def draw_curves(path: Path, log: list[dict[str, float]]) -> None:
    """Training losses on the left, validation scores on the right."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    keys = dict.fromkeys(key for line in log for key in line)
    for key in keys:
        if key in ("step", "lr"):
            continue
        steps = [line["step"] for line in log if key in line]
        values = [line[key] for line in log if key in line]
        if key.startswith("val_"):
            scores.plot(steps, values, "o-", label=key.removeprefix("val_"))
        else:
            losses.plot(smoothed(steps), smoothed(values), ".-", label=key)
    for axes, title in ((losses, "training"), (scores, "validation")):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    save(figure, path)


def bar_offset(index: int, bars: int) -> float:
    """From a tick to the middle of one of the bars that stand side by side on it."""
    return GROUP_WIDTH * ((index + 0.5) / bars - 0.5)


def draw_bars(axes: Axes, summary: dict[str, Any], key: str, labels: list[str], title: str) -> None:
    ways = [way for way, row in direction_rows(summary).items() if row[key]]
    if len(ways) > 1:
        ways.remove("all")
    for i, way in enumerate(ways):
        groups = summary[way][key]
        positions = [labels.index(label) + bar_offset(i, len(ways)) for label in groups]
        heights = [group["iou"] for group in groups.values()]
        counts = [group["queries"] for group in groups.values()]
        bars = axes.bar(positions, heights, GROUP_WIDTH / len(ways), label=way)
        axes.bar_label(bars, counts, fontsize=7)
    axes.set_xticks(range(len(labels)), labels, rotation=20, ha="right", fontsize=8)
    axes.set(title=f"IoU by {title} (queries above each bar)", ylim=(0, 1.1))
    if ways:
        axes.legend(ncols=len(ways), fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.2))


def draw_calibration(axes: Axes, calibration: dict[str, Any]) -> None:
    """A reliability diagram of `metrics.calibration`. Honest chances lie on the diagonal."""
    bins = [row for row in calibration["bins"] if row["count"]]
    chances = [row["mean_confidence"] for row in bins]
    shares = [row["visible_share"] for row in bins]
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    axes.plot(chances, shares, "o-")
    for row in bins:
        count = str(row["count"])
        point = (row["mean_confidence"], row["visible_share"])
        axes.annotate(count, point, (0, 6), textcoords="offset points", ha="center", fontsize=8)
    title = "Calibration"
    if bins:
        title += f": error {calibration['expected_calibration_error']:.3f}"
    axes.set_title(f"{title}\n(queries above each point)")
    axes.set(xlabel="chance given that the object is there", xlim=(-0.05, 1.05))
    axes.set(ylabel="share that were there", ylim=(-0.05, 1.15))
    axes.grid(alpha=0.3)


def draw_charts(figure: Figure, area: SubplotSpec, summary: dict[str, Any]) -> None:
    """IoU by size and scenario, as in CCMP's Figure 4, and calibration, side by side."""
    scenarios = list(summary["all"]["by_scenario"])
    calibration = summary["all"]["calibration"]
    widths = [2]
    if scenarios:
        widths.append(2)
    if calibration:
        widths.append(1)
    grid = area.subgridspec(1, len(widths), width_ratios=widths)
    draw_bars(figure.add_subplot(grid[0]), summary, "by_size", SIZES, "object size")
    if scenarios:
        draw_bars(figure.add_subplot(grid[1]), summary, "by_scenario", scenarios, "scenario")
    if calibration:
        draw_calibration(figure.add_subplot(grid[-1]), calibration)


@rc_context(PLAIN_TEXT)
def draw_judge_report(path: Path, calibration: dict[str, Any]) -> None:
    figure = Figure(figsize=(5, 5), layout="constrained")
    draw_calibration(figure.subplots(), calibration)
    save(figure, path)


def draw_case(axes: Axes, split: Split, result: Result, rank: str) -> None:
    q = result.query
    scene = next(scene for scene in split.scenes if scene.name == q.scene)
    query = scene.tracks[q.object][q.source].mask(q.frame)
    truth = scene.tracks[q.object][q.target].mask(q.frame)
    asked = overlay(scene.views[q.source](q.frame), query, QUERY, 240)
    found = overlay(scene.views[q.target](q.frame), rle.decode(result.mask), FOUND, 240, truth)
    axes.imshow(side_by_side(asked, found))
    assert result.score
    title = f"{rank}: IoU {result.score.iou:.2f}, {q.source} to {q.target}, object {q.object[:30]}"
    axes.set_title(f"{title}\n{q.scene[-60:]}, frame {q.frame}", fontsize=9)


def draw_cases(figure: Figure, area: SubplotSpec, split: Split, results: list[Result]) -> None:
    """Three rows of three: the best, the median and the worst of these scored results."""
    ranked = sorted(results, key=lambda r: r.score.iou if r.score else 0, reverse=True)
    middle = max(0, len(ranked) // 2 - 1)
    rows = {"best": ranked[:3], "median": ranked[middle : middle + 3], "worst": ranked[-3:]}
    grid = area.subgridspec(3, 3)
    for row, (rank, cases) in enumerate(rows.items()):
        for column, result in enumerate(cases):
            axes = figure.add_subplot(grid[row, column])
            axes.set_axis_off()
            draw_case(axes, split, result, rank)


@rc_context(PLAIN_TEXT)
def draw_report(
    path: Path, split: Split, summary: dict[str, Any], results: list[Result], pictures: bool
) -> None:
    """A row of charts and, with `pictures`, some of the cases below it."""
    total = summary["all"]
    title = f"{split.name}: IoU {total['iou'] or 0:.3f} on {completeness(total, 'queries')}"
    scored = [result for result in results if result.score]
    if pictures and scored:
        figure = Figure(figsize=(16, 12.5), layout="constrained")
        figure.suptitle(f"{title}. Yellow: query. Blue: prediction. Pink: truth.")
        grid = figure.add_gridspec(2, 1, height_ratios=[1, 3])
        draw_cases(figure, grid[1], split, scored)
    else:
        figure = Figure(figsize=(16, 4), layout="constrained")
        figure.suptitle(title)
        grid = figure.add_gridspec(1, 1)
    draw_charts(figure, grid[0], summary)
    save(figure, path)


@rc_context(PLAIN_TEXT)
def draw_track_report(path: Path, summary: dict[str, Any]) -> None:
    """Each method on each subset of the tracks."""
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    figure.suptitle(f"{summary['split']}: {completeness(summary, 'tracks')}")
    titles = {"jf": "J&F", "jf_visible": "J&F where the object is visible", "va": "VA"}
    methods = summary["methods"]
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for i, method in enumerate(methods):
            rows = rows_to_show(methods[method])
            ticks = np.arange(len(rows))
            positions = ticks + bar_offset(i, len(methods))
            heights = [row[key] or 0 for row in rows.values()]
            axes.bar(positions, heights, GROUP_WIDTH / len(methods), label=method)
            axes.set_xticks(ticks, list(rows), rotation=30, ha="right")
        axes.set(title=title, ylim=(0, 1))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save(figure, path)
