"""evaluate.py's work for the video methods."""

from functools import cache, partial
from pathlib import Path

import numpy as np

from errors import Refusal
from footage import Footage, Masklet
from formats.files import file_name, write_json
from formats.images import nearest, write_image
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
    if not any(tasks_of(split, scene, objects) for scene in split.scenes):
        raise Refusal(f"{split.name} has no object labelled in two frames; use --method ccmp")


def evaluate_videos(
    tracker: Tracker,
    split: Split,
    methods: list[str],
    objects: int | None,
    sequence: int,
    save_masks: bool,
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

        def attempt(task: Task, method: str) -> list[Outcome]:
            tracks = scene.tracks[task.object]
            task = task._replace(frame=query_frame(tracks[task.source], frames))
            known = np.concatenate([[task.frame], *(tracks[c].known for c in task[2:4] if c)])
            first, stop = frames.searchsorted([known.min(), known.max() + 1])

            def masklet(camera: str) -> Masklet:
                return Masklet(footage(camera), range(first, min(stop, len(footage(camera).times))))

            source, target = masklet(task.source), masklet(task.target) if task.target else None
            query = tracks[task.source].mask(task.frame)
            shrunk = nearest(query, *source.footage.shape)
            tracker(
                method,
                source,
                target,
                int(frames.searchsorted(task.frame)),
                shrunk if shrunk.any() else query,
            )
            if save_masks:
                name = file_name(f"{task.source}-{task.target or task.source}-{task.object}")
                folder = (
                    out / "masks" / (method if methods[1:] else "") / file_name(scene.name) / name
                )
                for i in (target or source).frames:
                    write_image(folder / f"{frames[i]:05d}.png", (target or source)[i])
            here = score_masklet(scene, tracks[task.source], source, frames, skip=task.frame)
            there = (
                score_masklet(scene, tracks[task.target], target, frames)
                if target and task.target
                else []
            )
            return [Outcome(method, task, here, there)]

        for task in list_tasks(scene, frames, objects):
            for method in methods:
                yield repr((*task, method)), partial(attempt, task, method)

    rows = work_through(
        split,
        jobs,
        lambda s: len(tasks_of(split, s, objects)) * len(methods),
        out / "progress",
        runtime,
    )
    if runtime.rank == 0:
        outcomes = [
            Outcome(method, Task(*task), *([FrameScore(*s) for s in view] for view in views))
            for method, task, *views in rows
        ]
        expected = sum(len(tasks_of(split, scene, None)) for scene in split.scenes + split.unread)
        summary = summarise_tracks(split, outcomes, methods, expected, sequence)
        write_json(out / "metrics.json", summary)
        draw_track_report(out / "report.png", summary)
        print(track_table(summary))
