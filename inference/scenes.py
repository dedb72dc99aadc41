"""Whole scenes: from the user's marks to every object's masks, in one scene or many."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common.errors import UserError
from common.files import fingerprint, write_json
from formats import rle
from formats.checksums import digest
from formats.footage import Masklet
from formats.frames import Stills, clock
from formats.marks import Mark, MarkedScene
from formats.notebook import Notebook
from formats.objects import NAMES_FILE
from formats.results import check_unedited, is_written, review_lines, write_review, write_scene
from formats.tracks import Tracks
from inference.footage import MatchedFootage, Reference
from inference.joint import find_homes, joint
from inference.query import outlined
from inference.track import SamTracker
from scoring.sharing import share_out
from training.checkpoint import checkpoint_file

NOTES = ".work"  # the folder of a run's notebooks


def open_footage(
    tracker: SamTracker, scene: MarkedScene, notebook: Notebook, fps: float | None
) -> dict[str, MatchedFootage]:
    """All the cameras start together. A frame folder runs at `fps`, or as the first video does."""
    videos = [frames for frames in scene.views.values() if frames.times is not None]
    footage = {}
    for view, frames in scene.views.items():
        times = clock(frames, videos[0] if videos else frames, fps)
        key = ""
        if notebook.journal:  # of the pictures alone, since a new mark may lie beside them
            files = frames.paths if isinstance(frames, Stills) else [scene.paths[view]]
            key = f"{view} {fingerprint(*files)}"
        footage[view] = tracker.footage(view, frames.__getitem__, times, notebook, key)
    return footage


def with_masks(tracker: SamTracker, scene: MarkedScene) -> list[Mark]:
    """Its marks, with SAM 2's masks for those that are boxes or points."""
    marks = []
    for mark in scene.marks:
        if not mark.mask and not mark.is_denial:
            photo = scene.views[mark.view][mark.frame]
            what = f"object {scene.names[mark.object]} in {scene.name} {mark.view}"
            mask = outlined(
                photo, mark.clicks, mark.box, what, tracker.matcher.cfg.sam, tracker.runtime
            )
            mark = Mark(mark.object, mark.view, mark.frame, rle.encode(mask))
        marks.append(mark)
    return marks


def check_marked(scene: MarkedScene, prompt: MarkedScene | None) -> None:
    shown = {mark.object for mark in scene.marks if not mark.is_denial}
    if prompt:
        shown |= {mark.object for mark in prompt.marks if not mark.is_denial}
    if not shown:
        raise UserError(
            f"scene {scene.name} has no marks; add a mask to it, or name a marked scene as --prompt"
        )
    for mark in scene.marks:
        if mark.object not in shown:
            raise UserError(
                f"object {scene.names[mark.object]} is marked nowhere in {scene.name}; add a mask"
            )


def track_scene(
    tracker: SamTracker,
    scene: MarkedScene,
    prompt: MarkedScene | None = None,
    notebook: Notebook | None = None,
    fps: float | None = None,
    on_write: Callable[[Tracks], object] = lambda tracks: None,
) -> Tracks:
    """prompt: another scene, whose marks say which objects to look for. on_write: for progress."""
    notebook = notebook or Notebook()
    elsewhere: dict[int, list[Reference]] = {}
    if prompt:
        footage = open_footage(tracker, prompt, notebook, fps)
        for mark in with_masks(tracker, prompt):
            if mark.mask:
                reference = Reference(footage[mark.view], mark.frame, mark.mask)
                elsewhere.setdefault(mark.object, []).append(reference)

    names = dict(sorted(((prompt.names if prompt else {}) | scene.names).items()))
    tracks = Tracks(names, {}, with_masks(tracker, scene))
    videos = open_footage(tracker, scene, notebook, fps)
    for view, video in videos.items():
        frames = range(len(video.times))
        tracks.masklets[view] = {
            i: Masklet(video, frames, lambda _: on_write(tracks)) for i in names
        }
    own_marks = [mark for mark in tracks.marks if mark.object not in elsewhere]
    earlier = {(view, name) for view, name in notebook.get("homes") or []}
    homes = find_homes(tracks.masklets, own_marks, earlier)
    notebook.put("homes", sorted(homes))
    with tracker.working():
        joint(tracks.masklets, tracks.marks, homes, tracker.matcher.cfg.visible_above, elsewhere)
    for video in videos.values():
        video.forget()
    return tracks


def describe_inputs(scene: MarkedScene) -> Any:
    """All that its result depends on, but for the settings."""
    views = {view: fingerprint(path) for view, path in scene.paths.items()}
    marks = [[x.tolist() if isinstance(x, np.ndarray) else x for x in mark] for mark in scene.marks]
    place = str(next(iter(scene.paths.values())).parent.resolve())
    return [place, views, marks, scene.names]


@dataclass
class Batch:
    """Scenes into one output folder. Only what has changed since the last run is done again."""

    tracker: SamTracker
    prompt: MarkedScene | None
    fps: float | None
    coco: bool

    def contents(self) -> dict[str, object]:
        """What a repeated run must share besides its flags, as a refusal names it."""
        weights = fingerprint(checkpoint_file(self.tracker.checkpoint))
        return {"checkpoint": weights, "device or version": self.tracker.settings}

    def size(self, scene: MarkedScene) -> int:
        """How many masks it needs."""
        objects = scene.names | (self.prompt.names if self.prompt else {})
        return len(objects) * sum(len(frames) for frames in scene.views.values())

    def label(self, scene: MarkedScene, out: Path, bar: tqdm) -> None:
        own = describe_inputs(scene)
        shared = describe_inputs(self.prompt) if self.prompt else own
        prompt = None if shared == own else self.prompt  # it may be this very scene
        inputs = digest([own, shared, self.coco])
        before = bar.n

        def show_progress(tracks: Tracks) -> None:
            found = [len(m.found) for view in tracks.masklets.values() for m in view.values()]
            bar.update(before + sum(found) - bar.n)

        if not is_written(out, scene, inputs, self.coco):
            check_unedited(out, scene.name)
            notebook = Notebook(out / NOTES / f"{digest(scene.name)}.jsonl", self.tracker.settings)
            tracks = track_scene(self.tracker, scene, prompt, notebook, self.fps, show_progress)
            write_scene(out, scene, tracks, inputs, self.coco)
            del tracks
            gc.collect()  # its masklets refer back to it, and a command seldom collects
        bar.update(before + self.size(scene) - bar.n)

    def run(self, scenes: list[MarkedScene], out: Path) -> None:
        """The ranks share the scenes. One that fails does not stop the others."""
        runtime = self.tracker.runtime
        if self.prompt and runtime.is_main:
            write_json(out / NAMES_FILE, self.prompt.names)

        def work(scene: MarkedScene, bar: tqdm) -> str | None:
            try:
                self.label(scene, out, bar)
            except UserError as error:
                return f"scene {scene.name}: {error}"
            return None

        faults = share_out(scenes, work, self.size, runtime)
        if not runtime.is_main:
            return
        done = [scene.name for scene, fault in zip(scenes, faults, strict=True) if not fault]
        rows = write_review(out, done)
        for line in review_lines(rows[:5]):
            print(line)
        print(f"labelled {len(done)} of {len(scenes)} scenes in {out}")
        failures = [fault for fault in faults if fault]
        if failures:
            raise UserError("\n".join(failures))
