"""XTrack's evaluation (its appendix, "Evaluation"): which tracks, their scores, and the table."""

import math
from typing import Any, NamedTuple

import numpy as np

from common.masks import jaccard, nearest
from formats.footage import Masklet
from formats.record import Scene, Split, Track, direction
from formats.submission import DIRECTIONS
from scoring import metrics
from scoring.photos import at_scoring_size, closing_lines, completeness, mean, number, question

MAX_FRAMES = 600  # of a track, in the paper's protocol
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
    j: float  # DAVIS's region measure, the IoU
    f: float  # its boundary measure
    le: float  # location error

    @property
    def jf(self) -> float:
        return (self.j + self.f) / 2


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


def list_tasks(scene: Scene, objects: int | None = None) -> list[Task]:
    """Each object and pair of cameras with a mask to ask with, and two labelled frames to score."""
    tasks = []
    for name, tracks in list(scene.tracks.items())[:objects]:
        pairs: list[tuple[str, str | None]] = list(scene.camera_pairs(name))
        if scene.has_one_camera:
            pairs += [(camera, None) for camera in tracks]
        for source, target in pairs:
            if len(tracks[source].visible) > 0 and len(tracks[target or source].known) > 1:
                tasks.append(Task(scene.name, name, source, target))
    return tasks


def readable_frames(scene: Scene, every_frame: bool) -> np.ndarray:
    """From the scene's first label to its last. every_frame: or else only the labelled ones."""
    by_track = [track.labelled for _, _, track in scene.each_track()]
    labelled = np.unique(np.concatenate([np.zeros(0, int), *by_track]))
    return np.arange(labelled[0], labelled[-1] + 1) if every_frame and len(labelled) else labelled


def tracks_of(scene: Scene, task: Task) -> list[Track]:
    """In the source and in any target."""
    return [scene.tracks[task.object][camera] for camera in (task.source, task.target) if camera]


def labelled_places(scene: Scene, task: Task, frames: np.ndarray) -> np.ndarray:
    """Where in `frames` either camera has a label of the task's object."""
    labelled = np.concatenate([track.labelled for track in tracks_of(scene, task)])
    return frames.searchsorted(np.unique(labelled))


def whole_track(scene: Scene, task: Task, every_frame: bool) -> range:
    labelled = labelled_places(scene, task, readable_frames(scene, every_frame))
    return range(labelled[0], labelled[-1] + 1)


def query_frame(track: Track) -> int:
    """The first frame with enough of the object to mark, or failing that the one with the most."""
    areas = {}
    for frame in track.visible.tolist():
        areas[frame] = track.mask(frame).mean()
        if areas[frame] >= ENOUGH:
            return frame
    return max(areas, key=lambda frame: areas[frame])


def window(scene: Scene, task: Task, frames: np.ndarray, limit: int = MAX_FRAMES) -> range:
    """The part of `frames` to track through: a short track whole, and `limit` frames of a long one.

    The paper's text thins a long track evenly, but the model is trained on consecutive frames, and
    those are what the authors' result videos show. Ours start at the query, or end with the track.
    """
    labelled = labelled_places(scene, task, frames)
    query = frames.searchsorted(task.frame)
    start = min(query, labelled[-1] + 1 - limit)
    inside = labelled[(start <= labelled) & (labelled < start + limit)]
    # Where labels are very sparse, it grows until there are two to score.
    scored = frames.searchsorted(tracks_of(scene, task)[-1].known)
    if np.isin(scored, inside).sum() < 2:
        nearest_first = scored[np.abs(scored - query).argsort(kind="stable")]
        inside = np.union1d(inside, nearest_first[:2])
    return range(inside[0], inside[-1] + 1)


def score_masklet(
    scene: Scene, track: Track, masklet: Masklet, frames: np.ndarray, skip: int = -1
) -> list[FrameScore]:
    """Every labelled frame counts, as in DAVIS: where both masks are empty, J and F are 1."""
    scores = []
    for i in masklet.frames:
        frame = int(frames[i])
        if frame == skip or not track.knows(frame):
            continue
        mask = masklet[i]
        visible = track.shows(frame)
        truth = track.mask(frame) if visible else np.zeros_like(mask)
        truth, diagonal = at_scoring_size(scene, truth)
        mask = nearest(mask, *truth.shape)
        score = FrameScore(
            frame,
            area=float(truth.mean()),
            visible=visible,
            found=masklet.shows(i),
            j=jaccard(truth, mask),
            f=metrics.contour_accuracy(truth, mask),
            le=metrics.location_error(truth, mask, diagonal),
        )
        scores.append(score)
    return scores


def visible_only(scores: list[FrameScore]) -> list[FrameScore]:
    return [score for score in scores if score.visible]


def mean_over_tracks(tracks: list[list[FrameScore]], measure: str) -> float | None:
    """The mean over each track's frames, then over the tracks that have any."""
    means = []
    for track in tracks:
        track_mean = mean([getattr(score, measure) for score in track])
        if track_mean is not None:
            means.append(track_mean)
    return mean(means)


def j_sequences(tracks: list[list[FrameScore]], length: int) -> list[list[float]]:
    """Each track's J, cut into whole sequences of this length."""
    sequences = []
    for track in tracks:
        for start in range(0, len(track) - length + 1, length):
            sequences.append([score.j for score in track[start : start + length]])
    return sequences


def figures(tracks: list[list[FrameScore]], sequence: int, knows_absence: bool) -> dict[str, Any]:
    """Means over frames, then over tracks. VA pools the frames: a track may lack one class."""
    tracks = [track for track in tracks if track]
    where_visible = [visible_only(track) for track in tracks]
    va = None
    if tracks and knows_absence:
        frames = [score for track in tracks for score in track]
        visible = [score.visible for score in frames]
        found = [score.found for score in frames]
        va = metrics.visibility_accuracy(visible, found)
    sequences = j_sequences(tracks, sequence)
    recalls = {str(p): metrics.retention(sequences, p) for p in THRESHOLDS}
    return {
        "j": mean_over_tracks(tracks, "j"),
        "f": mean_over_tracks(tracks, "f"),
        "jf": mean_over_tracks(tracks, "jf"),
        "jf_visible": mean_over_tracks(where_visible, "jf"),
        "iou": mean_over_tracks(where_visible, "j"),
        "ca": mean_over_tracks(where_visible, "f"),
        "le": mean_over_tracks(where_visible, "le"),
        "va": va,
        "recall": recalls,
        "mean_recall": mean([r for r in recalls.values() if r is not None]),
        "tracks": len(tracks),
    }


def track_row(scene: Scene, outcome: Outcome) -> dict[str, Any]:
    """One track's share of the figures. Each column's mean is the figure of its name."""
    task = outcome.task
    in_target = figures([outcome.target], sequence=1, knows_absence=False)
    area = mean([score.area for score in outcome.target or outcome.query]) or 0
    return {
        **question(scene, task.object, task.source, task.target or task.source, task.frame),
        "area": f"{area:.6g}",
        **{name: in_target[name] for name in ("j", "f", "jf", "jf_visible", "iou", "ca", "le")},
        "query_view_jf": mean_over_tracks([outcome.query], "jf"),
    }


def subsets(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    """By direction; the smallest quarter (Table 3); and the two hard cases of Table 5."""

    def shown(scores: list[FrameScore]) -> set[int]:
        return {score.frame for score in visible_only(scores)}

    def size(outcome: Outcome) -> float:
        return float(np.mean([score.area for score in visible_only(outcome.target)]))

    def appears_late(outcome: Outcome) -> bool:
        return min(shown(outcome.target)) > outcome.task.frame

    def never_in_both(outcome: Outcome) -> bool:
        in_source = shown(outcome.query) | {outcome.task.frame}
        return in_source.isdisjoint(shown(outcome.target))

    by_direction: dict[str, list[Outcome]] = {way: [] for way in DIRECTIONS}
    for outcome in outcomes:
        if outcome.task.target:
            way = direction(outcome.task.source, outcome.task.target)
            by_direction.setdefault(way, []).append(outcome)
    present = [outcome for outcome in outcomes if shown(outcome.target)]
    quarter = math.ceil(len(present) / 4)
    return {
        **{way: by_direction[way] for way in sorted(by_direction)},
        "all": outcomes,
        "small": sorted(present, key=size)[:quarter],
        "late": [outcome for outcome in present if appears_late(outcome)],
        "disjoint": [outcome for outcome in present if never_in_both(outcome)],
    }


def method_figures(outcomes: list[Outcome], sequence: int, knows_absence: bool) -> dict[str, Any]:
    """One method's figures on each subset: in the target, and under "query_view" in the source."""
    rows = {}
    for name, subset in subsets(outcomes).items():
        row = figures([outcome.target for outcome in subset], sequence, knows_absence)
        in_source = [outcome.query for outcome in subset]
        row["query_view"] = figures(in_source, sequence, knows_absence)
        rows[name] = row
    return rows


def summarise_tracks(
    split: Split, outcomes: list[Outcome], methods: list[str], sequence: int, caveats: list[str]
) -> dict[str, Any]:
    """metrics.json: the first method's figures at the top, and every method's under "methods"."""
    by_method = {}
    for method in methods:
        own = [outcome for outcome in outcomes if outcome.method == method]
        by_method[method] = method_figures(own, sequence, split.knows_absence)
    done = len(outcomes) // len(methods)
    expected = sum(len(list_tasks(scene)) for scene in split.scenes + split.unread)
    return {
        "split": split.name,
        "sequence": sequence,
        "tracks": done,
        "expected_tracks": expected,
        "partial": done < expected or bool(split.skipped),
        "skipped": split.skipped,
        "caveats": caveats,
        **by_method[methods[0]],
        "methods": by_method,
    }


def rows_to_show(by_subset: dict[str, Any]) -> dict[str, Any]:
    """Of one method's figures: each subset that has tracks, and then the query's view."""
    rows = by_subset | {"query view": by_subset["all"]["query_view"]}
    return {name: row for name, row in rows.items() if row["tracks"]}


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
    for method, by_subset in summary["methods"].items():
        for name, row in rows_to_show(by_subset).items():
            numbers = "".join(number(row[key]) for key in columns)
            lines.append(f"{method:19}{name:11}{numbers}{row['tracks']:9}")
    return "\n".join(lines + closing_lines(summary))
