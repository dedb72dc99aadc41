"""Mark an object in one photo or video; get its mask in the others.

python predict.py                                              a rendered pair
python predict.py --method xtrack                              two rendered videos
python predict.py --source a.jpg --mask a.png --target b.jpg   or --box X0,Y0,X1,Y1 or --point X,Y
python predict.py --source a.mp4 --target b.mp4                click on the object in a window
python predict.py --data SCENES --out LABELS                   every object in every camera

Photos give mask.png, overlay.png and result.json. Videos and frame folders give a mask a frame in
source/ and target/, overlay.mp4 and result.json. Scenes give masks in the layout that they came in;
where one is wrong, add a mask or a line of not-here.csv, and run the same command again.

The defaults add to the papers: for photos, a second look and SAM 2's outlines; for videos, `joint`,
in which SAM 2 follows what CCMP finds. Both are in inference/.

In Python: load().find(source, mask, target) or load().track(views, masks), with this file's `load`.
"""

from common.startup import before_imports

if __name__ == "__main__":
    before_imports()

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError, run_script
from common.files import fingerprint, write_json
from common.flags import Overrides, flag, override, parse, peek, spelling
from common.masks import bounding_box
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, Runtime, choose_runtime, start
from common.written import remove_own
from formats import rle
from formats.checksums import digest
from formats.coco import write_coco
from formats.footage import Footage, Masklet, Sighting
from formats.frames import Frames, InMemory, VideoLike, clocks, frame_names, is_photo, open_input
from formats.images import ImageLike, read_ids, read_photo, read_query, write_image
from formats.labelme import is_json
from formats.marks import (
    Mark,
    MarkedScene,
    given_scene,
    read_marked_scene,
    read_marks,
    scene_folders,
)
from formats.notebook import Notebook
from formats.objects import NAMES_FILE, Names, number_objects, read_names
from formats.overlay import draw_answer
from formats.record import direction
from formats.results import (
    COCO,
    RESULT,
    REVIEW,
    PairWriter,
    check_scene_names,
    coco_images,
    picture_files,
)
from formats.tracks import Tracks
from inference.follow import FollowConfig
from inference.match import Match, MatchConfig, Matcher
from inference.query import click_scene, clicked, file_query, typed_query
from inference.scenes import NOTES, Batch, check_marked, track_scene
from inference.start import (
    Method,
    Tracker,
    describe_ttt,
    load_matcher,
    load_tracker,
    method_configs,
    method_settings,
)
from inference.track import SamTracker
from render.dataset import built_in, scene_name
from scoring.plan import places, refuse
from training.checkpoint import SHIPPED_XTRACK
from ttt import TTTConfig

# The Python interface.


class Answer(NamedTuple):
    mask: np.ndarray  # (H, W) bool, at the target's size; empty if the object is not visible
    visible: bool
    confidence: float  # the chance that it is there, from 0 to 1
    best_guess: np.ndarray  # (H, W) bool; the same as `mask` if it is visible
    runner_up: Match | None  # a close second: its `mask`, and its own chance as `confidence`


class Finder:
    """Finds objects in photos and videos. `load` makes one, which can be asked any number of times.

    A photo or a mask is a path, a Pillow image or an array. Bad input raises UserError.
    """

    def __init__(
        self, matcher: Matcher, ttt: TTTConfig | None = None, full_quality: bool | None = None
    ) -> None:
        self.matcher = matcher
        self.ttt = ttt
        self.tracker = SamTracker(matcher, FollowConfig(full_quality))

    def find(self, source: ImageLike, mask: ImageLike, target: ImageLike) -> Answer:
        """Where is the object that `mask` marks in `source`, in `target`?"""
        [answer] = self.find_all(source, [mask], target)
        return answer

    def find_all(
        self, source: ImageLike, masks: Sequence[ImageLike], target: ImageLike
    ) -> list[Answer]:
        """The same for several objects, which share the work. Separate ones get separate things."""
        matcher = self.matcher
        here = matcher.picture(read_photo(source))
        there = matcher.picture(read_photo(target))
        queries = [read_query(mask, here.photo) for mask in masks]
        answers = []
        for match in matcher(here, queries, there, self.ttt):
            visible = matcher.believes(match)
            mask = match.mask if visible else np.zeros_like(match.mask)
            answers.append(Answer(mask, visible, match.confidence, match.mask, match.runner_up))
        return answers

    def track(
        self,
        views: Mapping[str, VideoLike],
        masks: Mapping[tuple[str, int], ImageLike],
        not_here: Iterable[tuple[str, int, int | str]] = (),
    ) -> Tracks:
        """Every object that `masks` mark, in every frame of every view.

        views: by name, each a photo, a video, a frame folder or a list of pictures.
        masks: by (view, frame), each with an id for each of its objects.
        not_here: (view, frame, object), to correct a track.
        """
        return track_scene(self.tracker, given_scene(views, masks, not_here))


def load(
    checkpoint: str | Path | None = None, device: str = "auto", full_quality: bool | None = None
) -> Finder:
    """checkpoint: a CCMP's file or training folder; the default is the shipped model.

    device: auto, cpu, cuda or mps. The first call on a machine downloads the pretrained weights.
    full_quality: as --full-quality, for videos.
    """
    cfg = MatchConfig(checkpoint=Path(checkpoint) if checkpoint else None)
    runtime = choose_runtime(override(DeviceConfig(), {"device": str(device)}))
    return Finder(load_matcher(cfg, runtime), full_quality=full_quality)


# The command.


@dataclass(frozen=True)
class PredictFlags:
    """What to find, and where"""

    source: Path | None = flag(None, "the photo, video or frame folder that the query marks")
    target: Path | None = flag(None, "the one to search")
    mask: Path | None = flag(None, "the object's mask in the source, or LabelMe's JSON")
    object: str | None = flag(None, "which id or name of the mask, if it holds several")
    box: str | None = flag(None, "X0,Y0,X1,Y1 round the object, in pixels from the top left")
    point: str | None = flag(None, "X,Y on the object")
    data: Path | None = flag(None, "scenes to label whole, in place of --target")
    prompt: Path | None = flag(None, "a marked scene, whose objects to find in all of --data")
    coco: bool = flag(False, "also write the masks as coco.json")
    sam: str = flag(MatchConfig.sam, "SAM 2, by hub name or path")
    method: Method | None = flag(None, "default: ccmp for photos, else joint; --help follows it")
    frame: int = flag(0, "the source's frame that the query marks, counted from 0")
    offset: float | None = flag(None, "seconds by which the target started later", least=-math.inf)
    fps: float | None = flag(
        None, "a frame folder's rate (default: the other video's, or 30)", least=0.01
    )


def with_demo(flags: PredictFlags) -> PredictFlags:
    """With no inputs: the largest object of a rendered ego view, to be found in the exo view."""
    if flags.source or flags.target or flags.mask or flags.box or flags.point:
        return flags
    if flags.method in (None, "ccmp"):
        scene = built_in("demo") / scene_name(0, 0)
        mask = scene / "masks/ego.png"
        suffix = ".jpg"
    else:
        scene = built_in("demo videos") / scene_name(0, 0)
        mask = scene / f"masks/ego/{flags.frame:05d}.png"
        suffix = ".mp4"
    areas = np.bincount(read_ids(mask).ravel())  # by id; 0 is the background
    largest = 1 + int(areas[1:].argmax())
    source = scene / f"views/ego{suffix}"
    target = scene / f"views/exo{suffix}"
    return replace(
        flags, source=source, mask=mask, target=target, object=flags.object or str(largest)
    )


def open_source(flags: PredictFlags) -> Frames:
    assert flags.source
    source = open_input(flags.source)
    if flags.frame >= len(source):
        raise UserError(f"--frame {flags.frame} is past the source's last frame, {len(source) - 1}")
    return source


def read_marked(flags: PredictFlags, source: Frames, runtime: Runtime) -> tuple[int, np.ndarray]:
    """The query's frame and mask."""
    photo = source[flags.frame]
    if flags.mask:
        return flags.frame, file_query(photo, flags.mask, flags.object, flags.sam, runtime)
    if flags.box or flags.point:
        return flags.frame, typed_query(photo, flags.box, flags.point, flags.sam, runtime)
    instead = "give one of --mask, --box and --point"
    [((_, frame), ids)] = clicked({"source": source}, True, instead, flags.sam, runtime).items()
    return frame, ids > 0


def check_flags_act(typed: Overrides, method: str, views: Iterable[Frames]) -> None:
    """Refuses a flag that would do nothing."""
    is_video = method != "ccmp"
    sam_tracks = is_video and method != "xtrack"
    has_mask = "mask" in typed and not is_json(typed["mask"])
    sam_outlines = not has_mask or (not is_video and typed.get("refine", True))
    has_folder = any(frames.times is None and len(frames) > 1 for frames in views)
    is_clicked = "source" in typed and not typed.keys() & {"mask", "box", "point"}
    conditions = {
        "object": ("mask" in typed or "source" not in typed, "with --mask"),
        "frame": (not is_clicked, "with --mask, --box or --point"),
        "offset": (is_video, "with a video method"),
        "fps": (is_video and has_folder, "on a frame folder, with a video method"),
        "memories": (sam_tracks, "where SAM 2 tracks through a video"),
        "full_quality": (sam_tracks, "where SAM 2 tracks through a video"),
        "sam": (sam_outlines or sam_tracks, "where SAM 2 outlines or tracks"),
        "prompt": ("data" in typed, "with --data"),
    }
    for name, (acts, where) in conditions.items():
        if name in typed and not acts:
            raise UserError(f"{spelling(name)} acts only {where}; leave it out")


# One object, from a source to a target.


def predict_photo(finder: Finder, tracks: Tracks, query: np.ndarray, out: Path) -> str:
    """Returns a line that sums the result up."""
    source = tracks.footage("source").read(tracks.marks[0].frame)
    target = tracks.footage("target").read(0)
    answer = finder.find(source, query, target)
    seen = Sighting(rle.encode_unless_empty(answer.mask), answer.confidence)
    tracks.masklets["target"][1].put(0, seen)
    percent = round(np.clip(100 * answer.confidence, 1, 99))
    verdict = f"{'found' if answer.visible else 'not found'}: {percent}% chance that it is there"
    result: dict[str, object] = {
        "visible": answer.visible,
        "confidence": answer.confidence,
        "query_area": int(query.sum()),
        "box": bounding_box(answer.best_guess),
        "runner_up": None,
    }
    second = answer.runner_up
    other = second.mask if second else None
    if second:
        result["runner_up"] = {"confidence": second.confidence, "box": bounding_box(second.mask)}
        verdict += f"\n{second.confidence:.0%} that it is the runner-up, in orange"
    picture = draw_answer(source, query, target, answer.best_guess, answer.visible, other, verdict)
    write_image(out / "mask.png", answer.mask)
    write_image(out / "overlay.png", picture)
    write_json(out / RESULT, result)
    return f"{verdict}\nthe picture is {out / 'overlay.png'}"


def predict_videos(
    tracker: Tracker,
    method: str,
    tracks: Tracks,
    names: dict[str, list[str]],
    query: np.ndarray,
    out: Path,
) -> str:
    """names: of the source's frames and of the target's, which their masks take."""
    frame = tracks.marks[0].frame
    facts = {"method": method, "frame": frame, "query_area": int(query.sum())}
    writer = PairWriter(tracks, names, facts, out)
    try:
        tracker(method, writer.masklets["source"], writer.masklets["target"], frame, query)
    finally:
        writer.write_result(finished=False)
    return writer.finish()


def open_view(
    finder: Matcher | Tracker, name: str, frames: Frames, times: np.ndarray, notes: Path
) -> Masklet:
    """An empty masklet. notes: where SAM 2's tracks wait, in case the run is killed."""
    footage: Footage
    if isinstance(finder, SamTracker):
        notebook = Notebook(notes, finder.settings)
        footage = finder.footage(name, frames.__getitem__, times, notebook, key=notes.stem)
    elif isinstance(finder, Matcher):
        footage = Footage(name, frames.__getitem__, times)
    else:
        footage = finder.footage(name, frames.__getitem__, times)
    return Masklet(footage, range(len(frames)))


def predict_pair(flags: PredictFlags, typed: Overrides, runtime: Runtime) -> None:
    cfg = override(MatchConfig(), typed)
    if not flags.source or not flags.target:
        raise UserError("give --source, --target and one of --mask, --box and --point; or --data")
    if flags.method == "xtrack" and "source" in typed and not cfg.checkpoint:
        raise UserError(
            "the shipped XTrack knows rendered scenes only; leave --method out, or name a "
            f"--checkpoint (the shipped one is {SHIPPED_XTRACK})"
        )
    paths = {"source": flags.source, "target": flags.target}
    opened = {"source": open_source(flags), "target": open_input(flags.target)}
    views = dict(opened)
    photos = [view for view in views if is_photo(paths[view], views[view])]
    method = flags.method or ("ccmp" if len(photos) == 2 else "joint")
    check_flags_act(typed, method, views.values())
    if method == "ccmp" and len(views["target"]) > 1:
        raise UserError("ccmp searches one photo; for a video use --method joint")
    times = clocks(views["source"], views["target"], flags.fps, flags.offset)
    names = {view: frame_names(paths[view], views[view]) for view in views}
    for view in photos:  # decoded once
        views[view] = InMemory([views[view][0]])
    frame, query = read_marked(flags, views["source"], runtime)
    mark = Mark(1, "source", frame, rle.encode(query))

    print(f"data: {flags.source} to {flags.target}")
    task = direction(flags.source.stem, flags.target.stem)  # for TTT's K and T
    finder: Matcher | Tracker
    if method == "ccmp":
        finder = load_matcher(cfg, runtime, typed)
        cfg = finder.cfg  # with the defaults that follow the model
        print(f"method: {finder}")
        tasks = {task}
        outputs = [RESULT, "mask.png", "overlay.png"]
    else:
        finder = load_tracker(method, typed, runtime)
        print(f"method: {method}, by {finder}")
        tasks = {task, direction(flags.target.stem, flags.source.stem)}
        outputs = [RESULT, "source", "target", "overlay.mp4", NOTES]
    if cfg.ttt:
        print(describe_ttt(finder, tasks))

    inputs = [path for path in (flags.source, flags.target, flags.mask, cfg.checkpoint) if path]
    settings = vars(flags) | method_settings(cfg, typed) | {"inputs": fingerprint(*inputs)}
    is_clicked = not (flags.mask or flags.box or flags.point)
    if is_clicked:
        settings["clicked"] = digest(mark)
        outputs.append("query.png")
    if flags.coco:
        outputs.append(COCO)
    output = override(OutputConfig(), typed)
    with open_run(output, f"predict-{method}", settings, outputs, inputs) as out:
        if is_clicked:
            write_image(out / "query.png", query)
            print(f"to skip the window, give --mask {out / 'query.png'} --frame {frame}")
        tracks = Tracks({1: flags.object or "1"}, {}, [mark])
        for view, clock in zip(views, times, strict=True):
            notes = out / NOTES / f"{view}.jsonl"
            tracks.masklets[view] = {
                1: open_view(finder, paths[view].stem, views[view], clock, notes)
            }
        if isinstance(finder, Matcher):
            tracks.masklets["source"][1].put(frame, Sighting(mark.mask, 1.0))
            print(predict_photo(Finder(finder, finder.ttt.get(task)), tracks, query, out))
        else:
            print(predict_videos(finder, method, tracks, names, query, out))
        if flags.coco:
            files = {view: picture_files(paths[view], opened[view]) for view in views}
            write_coco(out / COCO, tracks.names, coco_images(tracks, files))
    remove_own(out, out / NOTES)


# Every marked object of every scene, in all its views.


def read_prompt(flags: PredictFlags, earlier: Names, runtime: Runtime) -> MarkedScene | None:
    """What to look for in every scene: a marked scene, or the objects marked in --source."""
    if flags.prompt:
        return read_marked_scene(flags.prompt, earlier=earlier)
    if not flags.source:
        return None
    view = flags.source.stem
    source = open_source(flags)
    if flags.mask and not flags.object:
        marks, names = read_marks(flags.mask, source[flags.frame], view, flags.frame, earlier)
        names = {mark.object: names[mark.object] for mark in marks}
    else:
        frame, query = read_marked(flags, source, runtime)
        names = number_objects([flags.object or "1"], {}, "--object")
        marks = [Mark(min(names), view, frame, rle.encode(query))]
    return MarkedScene(view, {view: flags.source}, {view: source}, marks, names)


def predict_scenes(flags: PredictFlags, typed: Overrides, runtime: Runtime) -> None:
    assert flags.data
    refuse(typed, ["target", "offset", "method"], "is for two views, and not for --data")
    if flags.prompt:
        refuse(typed, ["source"], "and --prompt both say what to find")
    if not flags.source:
        refuse(typed, ["mask", "object", "box", "point", "frame"], "needs a --source")
    output = override(OutputConfig(), typed)
    folders = scene_folders(flags.data)
    check_scene_names(folders)

    def earlier_names(scene: str = "") -> Names:
        """A scene's ids in the run that is repeated, or else its prompt's. Corrections use them."""
        return read_names(output.out / scene) if output.out and not output.overwrite else {}

    prompt = read_prompt(flags, earlier_names(), runtime)
    if prompt:
        check_marked(prompt, None)

    def read(folder: Path) -> MarkedScene:
        taken = prompt.names if prompt else {}
        return read_marked_scene(folder, taken, earlier_names(folder.resolve().name))

    scenes = [read(folder) for folder in folders]
    check_flags_act(typed, "joint", [frames for s in scenes for frames in s.views.values()])
    if not prompt and not any(scene.marks for scene in scenes):
        click_scene(folders[0], scenes[0], flags.sam, runtime)
        prompt = scenes[0] = read(folders[0])
        again = f"; to run again, add --prompt {folders[0]}" if len(scenes) > 1 else ""
        print(f"the marks are saved in {folders[0] / 'masks'}{again}")
    for scene in scenes:
        check_marked(scene, prompt)

    tracker = load_tracker("joint", typed, runtime)
    assert isinstance(tracker, SamTracker)
    cfg = tracker.matcher.cfg
    runtime.print0(f"data: {flags.data}, scenes: {len(scenes)}\nmethod: joint, by {tracker}")
    settings = method_settings(cfg, typed) | {"data": flags.data, "fps": flags.fps}
    batch = Batch(tracker, prompt, flags.fps, flags.coco)
    contents = places([flags.data], None) | batch.contents()
    inputs = [flags.data, flags.prompt, flags.source, flags.mask, cfg.checkpoint]
    outputs = [*(scene.name for scene in scenes), REVIEW, NAMES_FILE, NOTES]
    with open_run(
        output,
        "predict-scenes",
        settings,
        outputs,
        inputs,
        runtime,
        contents=contents,
        repeatable=True,
    ) as out:
        batch.run(scenes, out)


def parse_flags() -> Overrides:
    method = peek("method", default="ccmp")[-1]
    own, other = method_configs(method)
    configs = PredictFlags, *own, OutputConfig, DeviceConfig
    return parse(__doc__, *configs, foreign=other, method=method)


def main() -> None:
    typed = parse_flags()
    flags = override(PredictFlags(), typed)
    if len(typed.keys() & {"mask", "box", "point"}) > 1:
        raise UserError("give only one of --mask, --box and --point")
    with start(override(DeviceConfig(), typed)) as runtime:
        if flags.data:
            predict_scenes(flags, typed, runtime)
        else:
            predict_pair(with_demo(flags), typed, runtime)


if __name__ == "__main__":
    run_script(main)
