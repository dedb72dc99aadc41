"""XTrack's evaluation (its appendix, "Evaluation"): which tracks, their scores, and the table."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from common.masks import jaccard, nearest
from formats.footage import Masklet
from formats.record import Scene, Split, Track, direction
from formats.submission import DIRECTIONS
from scoring import metrics
from scoring.photos import at_scoring_size, completeness, mean, number, skipped_lines

MAX_FRAMES = 600  # of a video, in the paper's protocol
THRESHOLDS = (0.1, 0.3, 0.5, 0.7)  # the p of R@p
ENOUGH = 0.001  # of the picture: the size from which CCMP reports working (its Figure 4)


class Task(NamedTuple):
    """One object, one source and one target."""

    scene: str
    object: str
    source: str
    target: str | None  # None in a scene with one camera
    frame: int = -1  # of the query, once it is chosen


class FrameScore(NamedTuple):
    frame: int
    area: float  # the true mask's share of the picture
    visible: bool
    found: bool
    j: float
    f: float
    le: float


class Outcome(NamedTuple):
    method: str
    task: Task
    query: list[FrameScore]  # in the source, without the query's own frame
    target: list[FrameScore]

    @classmethod
    def from_json(cls, row: list[Any]) -> "Outcome":
        method, task, query, target = row
        in_source = [FrameScore(*score) for score in query]
        in_target = [FrameScore(*score) for score in target]
        return cls(method, Task(*task), in_source, in_target)


def sample_frames(scene: Scene, every_frame: bool, limit: int = MAX_FRAMES) -> np.ndarray:
    """At most `limit` frames, spread evenly: the labelled ones, then those between them."""
    known = [track.known for _, _, track in scene.each_track()]
    labelled = np.unique(np.concatenate([np.zeros(0, int), *known]))
    if len(labelled) > limit:
        return labelled[np.linspace(0, len(labelled) - 1, limit).round().astype(int)]
    if len(labelled) < 2 or not every_frame:
        return labelled
    if labelled[-1] - labelled[0] < limit:
        return np.arange(labelled[0], labelled[-1] + 1)
    steps = (limit - 1) // (len(labelled) - 1)
    between = np.linspace(labelled[:-1], labelled[1:], steps + 1)
    return np.unique(between.round().astype(int))


def list_tasks(scene: Scene, frames: np.ndarray, objects: int | None) -> list[Task]:
    tasks = []
    for name, tracks in list(scene.tracks.items())[:objects]:
        alone = [(camera, None) for camera in tracks if scene.has_one_camera]
        for source, target in [*scene.camera_pairs(name), *alone]:
            shown = np.intersect1d(tracks[source].visible, frames)
            if len(shown) and len(np.intersect1d(tracks[target or source].known, frames)) > 1:
                tasks.append(Task(scene.name, name, source, target))
    return tasks


def query_frame(track: Track, frames: np.ndarray) -> int:
    """The first frame with enough of the object to mark, or failing that the one with the most."""
    areas = {}
    for frame in np.intersect1d(track.visible, frames).tolist():
        areas[frame] = track.mask(frame).mean()
        if areas[frame] >= ENOUGH:
            return frame
    return max(areas, key=areas.__getitem__)


def score_masklet(
    scene: Scene, track: Track, masklet: Masklet, frames: np.ndarray, skip: int = -1
) -> list[FrameScore]:
    """Every labelled frame counts, as in DAVIS: where both masks are empty, J and F are 1."""
    scores = []
    for i in masklet.frames:
        if (frame := int(frames[i])) != skip and track.knows(frame):
            mask, visible = masklet[i], track.shows(frame)
            truth, diagonal = at_scoring_size(
                scene, track.mask(frame) if visible else np.zeros_like(mask)
            )
            mask = nearest(mask, *truth.shape)
            j, f = jaccard(truth, mask), metrics.contour_accuracy(truth, mask)
            le = metrics.location_error(truth, mask, diagonal)
            scores.append(
                FrameScore(frame, float(truth.mean()), visible, masklet.shows(i), j, f, le)
            )
    return scores


def figures(tracks: list[list[FrameScore]], sequence: int, knows_absence: bool) -> dict[str, Any]:
    """Means over frames, then over tracks. VA pools the frames: a track may lack one class."""
    tracks = [track for track in tracks if track]

    def average(value: Callable[[FrameScore], float], only_visible: bool = False) -> float | None:
        means = [
            mean([value(s) for s in track if s.visible or not only_visible]) for track in tracks
        ]
        return mean([m for m in means if m is not None])

    frames = [score for track in tracks for score in track]
    seen = [s.visible for s in frames], [float(s.found) for s in frames]
    pieces = [
        [s.j for s in track[i : i + sequence]]
        for track in tracks
        for i in range(0, len(track) - sequence + 1, sequence)
    ]
    recalls = {str(p): metrics.retention(pieces, p) for p in THRESHOLDS}
    return {
        "j": average(lambda s: s.j),
        "f": average(lambda s: s.f),
        "jf": average(lambda s: (s.j + s.f) / 2),
        "jf_visible": average(lambda s: (s.j + s.f) / 2, True),
        "iou": average(lambda s: s.j, True),
        "ca": average(lambda s: s.f, True),
        "le": average(lambda s: s.le, True),
        "va": metrics.visibility_accuracy(*seen) if frames and knows_absence else None,
        "recall": recalls,
        "mean_recall": mean([r for r in recalls.values() if r is not None]),
        "tracks": len(tracks),
    }


def subsets(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    """By direction; the smallest quarter (Table 3); and the two hard cases of Table 5."""

    def shown(scores: list[FrameScore]) -> set[int]:
        return {score.frame for score in scores if score.visible}

    def size(outcome: Outcome) -> float:
        return float(np.mean([score.area for score in outcome.target if score.visible]))

    ways = [o.task.target and direction(o.task.source, o.task.target) for o in outcomes]
    present = [o for o in outcomes if shown(o.target)]
    return {
        **{
            w: [o for o, way in zip(outcomes, ways, strict=True) if way == w]
            for w in sorted({*DIRECTIONS, *filter(None, ways)})
        },
        "all": outcomes,
        "small": sorted(present, key=size)[: math.ceil(len(present) / 4)],
        "late": [o for o in present if min(shown(o.target)) > o.task.frame],
        "disjoint": [o for o in present if not shown(o.target) & (shown(o.query) | {o.task.frame})],
    }


def summarise_tracks(
    split: Split, outcomes: list[Outcome], methods: list[str], expected: int, sequence: int
) -> dict[str, Any]:
    """metrics.json: the first method's figures at the top, and every method's under "methods"."""
    by_method = {
        method: {
            name: figures([o.target for o in part], sequence, split.knows_absence)
            | {"query_view": figures([o.query for o in part], sequence, split.knows_absence)}
            for name, part in subsets([o for o in outcomes if o.method == method]).items()
        }
        for method in methods
    }
    done = len(outcomes) // len(methods)
    cover = {
        "tracks": done,
        "expected_tracks": expected,
        "partial": done < expected or bool(split.skipped),
    }
    facts = {"split": split.name, "sequence": sequence, **cover, "skipped": split.skipped}
    return facts | by_method[methods[0]] | {"methods": by_method}


def track_table(summary: dict[str, Any]) -> str:
    columns = {
        "j": "J",
        "f": "F",
        "jf": "J&F",
        "jf_visible": "visible",
        "le": "LE",
        "va": "VA",
        "mean_recall": "mR",
    }
    cover = completeness(summary, "tracks")
    lines = [f"split: {summary['split']}, {cover}; R@p over {summary['sequence']} frames"]
    lines.append(" " * 30 + "".join(f"{title:>9}" for title in [*columns.values(), "tracks"]))
    for method, parts in summary["methods"].items():
        for name, row in (parts | {"query view": parts["all"]["query_view"]}).items():
            if row["tracks"]:
                numbers = "".join(number(row[key]) for key in columns)
                lines.append(f"{method:19}{name:11}{numbers}{row['tracks']:9}")
    return "\n".join(lines + skipped_lines(summary))
