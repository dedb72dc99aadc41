"""evaluate.py's work for the video methods."""

from functools import cache, partial
from pathlib import Path

import numpy as np

from commands import EvaluateFlags
from errors import Refusal
from footage import Footage, Masklet
from formats.files import file_name, write_json
from formats.images import refit, write_image
from formats.record import Scene, Split
from progress import Jobs, work_through
from report import draw_track_report
from routes import Tracker
from runtime import Runtime
from video_scoring import (
    FrameScore,
    Outcome,
    Task,
    list_tasks,
    query_frame,
    sample_frames,
    score_masklet,
    summarise_tracks,
    track_table,
)


def tasks_of(split: Split, scene: Scene, objects: int | None) -> list[Task]:
    return list_tasks(scene, sample_frames(scene, split.every_frame), objects)


def check_tasks(split: Split, objects: int | None) -> None:
    """Refuses data with no video to score, and lists any photos among videos as skipped."""
    if not any(tasks_of(split, scene, objects) for scene in split.scenes):
        raise Refusal(f"{split.name} has no object labelled in two frames; use --method ccmp")
    for scene in split.scenes if split.layout == "folders" else ():
        if scene.queries() and not tasks_of(split, scene, None):
            split.skipped[scene.name] = "photos: --method ccmp scores them"


def attempt(
    tracker: Tracker,
    method: str,
    scene: Scene,
    task: Task,
    videos: list[Footage],
    frames: np.ndarray,
    masks: Path | None,
) -> list[Outcome]:
    """videos: the source and any target, as `frames` samples them. masks: where to save them."""
    tracks = [scene.tracks[task.object][video.name] for video in videos]
    task = task._replace(frame=query_frame(tracks[0], frames))
    known = np.concatenate([[task.frame], *(track.known for track in tracks)])
    first, stop = frames.searchsorted([known.min(), known.max() + 1])
    masklets = [Masklet(video, range(first, min(stop, len(video.times)))) for video in videos]
    source, target = masklets[0], masklets[1] if task.target else None

    query = refit(tracks[0].mask(task.frame), *source.footage.shape)
    tracker(method, source, target, int(frames.searchsorted(task.frame)), query)
    if masks:
        name = file_name(f"{task.source}-{videos[-1].name}-{task.object}")
        for i in masklets[-1].frames:
            write_image(
                masks / file_name(scene.name) / name / f"{frames[i]:05d}.png", masklets[-1][i]
            )
    here = score_masklet(scene, tracks[0], source, frames, skip=task.frame)
    there = score_masklet(scene, tracks[1], target, frames) if target else []
    return [Outcome(method, task, here, there)]


def evaluate_videos(
    tracker: Tracker,
    split: Split,
    methods: list[str],
    flags: EvaluateFlags,
    out: Path,
    runtime: Runtime,
) -> None:
    def jobs(scene: Scene) -> Jobs:
        frames = sample_frames(scene, split.every_frame)

        @cache  # every object, direction and method shares a camera's features
        def footage(camera: str) -> Footage:
            last = max(t[camera].last for t in scene.tracks.values() if camera in t)
            own = frames[frames <= last]  # one video may end before the other
            return tracker.footage(camera, lambda i: scene.views[camera](int(own[i])), own * 1.0)

        def work(task: Task, method: str) -> list[Outcome]:
            videos = [footage(camera) for camera in (task.source, task.target) if camera]
            masks = out / "masks" / (method if methods[1:] else "") if flags.save_masks else None
            return attempt(tracker, method, scene, task, videos, frames, masks)

        for task in list_tasks(scene, frames, flags.objects):
            for method in methods:
                yield repr((*task, method)), partial(work, task, method)

    rows = work_through(
        split,
        jobs,
        lambda s: len(tasks_of(split, s, flags.objects)) * len(methods),
        out / "progress",
        runtime,
    )
    if runtime.rank == 0:
        outcomes = [
            Outcome(method, Task(*task), *([FrameScore(*s) for s in view] for view in views))
            for method, task, *views in rows
        ]
        expected = sum(len(tasks_of(split, scene, None)) for scene in split.scenes + split.unread)
        summary = summarise_tracks(split, outcomes, methods, expected, flags.sequence)
        write_json(out / "metrics.json", summary)
        draw_track_report(out / "report.png", summary)
        print(track_table(summary))
