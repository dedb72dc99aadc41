"""Score a checkpoint on a dataset, or any method's submission file against the truth.

python evaluate.py [--ttt] [--data DIR] [--checkpoint FILE]
torchrun --nproc_per_node=8 evaluate.py --ttt --data EGOEXO --checkpoint best_test_miou.pth
python evaluate.py --objects 1 --method joint --method match-then-track --method track-then-match
python evaluate.py --score submission.json --truth correspondence-gt.json

A killed run resumes when the same command is typed again, on any number of processes.
"""

from common.startup import relax_gc

if __name__ == "__main__":
    relax_gc()  # before torch loads

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from common.errors import UserError, run_script
from common.files import fingerprint, remove
from common.flags import Overrides, flag, override, parse, peek
from common.masks import refit
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, Runtime, start
from formats import egoexo, rle
from formats.footage import Footage, Masklet
from formats.record import Query, Scene, Split
from formats.splits import DataConfig, describe, evaluation_split
from inference.match import MatchConfig, Matcher, Picture
from inference.start import (
    Method,
    Tracker,
    load_matcher,
    load_tracker,
    method_configs,
    method_settings,
    ttt_settings,
)
from render.dataset import rendered
from scoring.absent import with_strangers
from scoring.outputs import (
    score_submission,
    write_answers,
    write_masklet,
    write_scores,
    write_submission,
    write_track_scores,
)
from scoring.photos import Masks, Result, answer_shape, instants, judge
from scoring.progress import Jobs, work_through
from scoring.videos import (
    Outcome,
    Task,
    list_tasks,
    query_frame,
    sample_frames,
    score_masklet,
    summarise_tracks,
)

OUTPUTS = ["metrics.json", "scores", "report.png", "submission.json", "masks", "progress"]


@dataclass(frozen=True)
class EvaluateFlags:
    """What to score"""

    method: tuple[Method, ...] = flag(
        (), "repeat it to compare (default: joint for folders of videos); --help follows it"
    )
    split: Literal["train", "val", "test"] | None = flag(None, "of a benchmark (default: test)")
    save_masks: bool = flag(False, "write every predicted mask as a PNG")
    elsewhere: bool = flag(False, "for VA, also ask other scenes, which must lack the object")
    objects: int | None = flag(None, "video methods: only each scene's first few objects", least=1)
    sequence: int = flag(13, "video methods: labelled frames in one sequence of R@p", least=1)
    score: Path | None = flag(None, "a submission file to score, in place of running a model")
    truth: Path | None = flag(None, "the challenge's ground truth for --score (default: --data)")


# CCMP's protocol (its Sec. 4.1): each frame alone, with the true mask in the source as the query.
# A matcher (inference/match.py) is model.CCMP with the steps before and after it, such as resizing.
# scoring/metrics.py defines the measures: IoU, location error (LE), contour accuracy (CA) and
# visibility accuracy (VA).


def predict_instant(
    matcher: Matcher, scene: Scene, queries: list[Query], true_mask: Masks
) -> list[Result]:
    """Answer and score all the queries of one frame, which share each camera's features."""

    @cache
    def picture(camera: str) -> Picture:
        return matcher.picture(scene.views[camera](queries[0].frame))

    results = []
    for (source, target), group in groupby(queries, lambda q: (q.source, q.target)):
        asked = list(group)
        masks = [true_mask(q.object, source) for q in asked]
        shape = answer_shape(scene, target, picture(target).photo)
        # With --ttt, these are the direction's K and T, and the matcher gives each query to
        # ttt.predict_with_ttt in place of one forward pass. Otherwise this is None.
        ttt = matcher.ttt.get(scene.task(source, target))
        matches = matcher(picture(source), masks, picture(target), ttt, shape)
        for q, match in zip(asked, matches, strict=True):
            results.append(judge(scene, q, true_mask, rle.encode(match.mask), match.confidence))
    return results


def evaluate_photos(
    matcher: Matcher, split: Split, flags: EvaluateFlags, out: Path, runtime: Runtime
) -> None:
    """A job is one frame. work_through shares out the scenes, and skips the jobs already done."""

    def jobs(scene: Scene) -> Jobs:
        for queries, true_mask in instants(scene):
            work = partial(predict_instant, matcher, scene, queries, true_mask)
            yield str(queries[0].frame), work

    def count(scene: Scene) -> int:
        return len(scene.queries())

    rows, split = work_through(split, jobs, count, out / "progress", runtime)
    if runtime.is_main:
        results = [Result.from_json(row) for row in rows]
        if split.has_submission:
            write_submission(out / "submission.json", split, results)
        if flags.save_masks:
            write_answers(out / "masks", results)
        write_scores(out, split, results, matcher.cfg.visible_above, pictures=True)


# XTrack's protocol (its appendix, "Evaluation"): one mask in the source, then both whole videos.
# The tracker is one of these methods:
#   xtrack                               the paper's, flow.py (inference/chunks.py)
#   match-then-track, track-then-match   its two baselines, from CCMP and SAM 2 (inference/track.py)
#   joint                                ours, in neither paper, from the same (inference/joint.py)
# The measures are J (IoU), F (contour accuracy), LE, VA and R@p, the share of sequences that keep
# J >= p. XTrack Eq. 12, which defines R@p, is scoring.metrics.retention.


def track_object(
    tracker: Tracker,
    method: str,
    scene: Scene,
    task: Task,
    videos: list[Footage],
    frames: np.ndarray,
    masks_folder: Path | None,
) -> Outcome:
    """Follow one object through the videos, and score it in each.

    videos: the source and any target, cut down to the frames to be used. Their frame i is the
    scene's frames[i]. A track holds the true masks, and a masklet the predicted ones.
    """
    tracks = [scene.tracks[task.object][video.name] for video in videos]
    # The paper's query is in the first frame. Ours is in the first that shows enough of the object.
    task = task._replace(frame=query_frame(tracks[0], frames))

    # Only the stretch from the object's first label to its last is tracked.
    labelled = np.concatenate([[task.frame], *(track.known for track in tracks)])
    first = frames.searchsorted(labelled.min())
    stop = frames.searchsorted(labelled.max() + 1)
    masklets = [Masklet(video, range(first, min(stop, len(video.times)))) for video in videos]
    source = masklets[0]
    target = masklets[1] if task.target else None

    query = refit(tracks[0].mask(task.frame), *source.footage.shape)
    query_index = int(frames.searchsorted(task.frame))
    tracker(method, source, target, query_index, query)  # fills in both masklets

    if masks_folder:
        write_masklet(masks_folder, task, masklets[-1], frames)
    in_source = score_masklet(scene, tracks[0], source, frames, skip=task.frame)
    in_target = score_masklet(scene, tracks[1], target, frames) if target else []
    return Outcome(method, task, in_source, in_target)


def evaluate_videos(
    tracker: Tracker,
    split: Split,
    methods: list[str],
    flags: EvaluateFlags,
    out: Path,
    runtime: Runtime,
) -> None:
    """A job is one method on one task: an object, a source camera and a target."""

    def masks_folder(method: str) -> Path | None:
        if not flags.save_masks:
            return None
        return out / "masks" / method if len(methods) > 1 else out / "masks"

    def jobs(scene: Scene) -> Jobs:
        frames = sample_frames(scene, split.every_frame)  # at most the paper's 600

        @cache  # every object, direction and method shares a camera's features
        def footage(camera: str) -> Footage:
            tracks = [track for _, seen_by, track in scene.each_track() if seen_by == camera]
            last = max(track.last for track in tracks)
            own = frames[frames <= last]  # one video may end before the other
            read = scene.views[camera]
            return tracker.footage(camera, lambda i: read(int(own[i])), own.astype(float))

        def work(task: Task, method: str) -> list[Outcome]:
            videos = [footage(camera) for camera in (task.source, task.target) if camera]
            folder = masks_folder(method)
            return [track_object(tracker, method, scene, task, videos, frames, folder)]

        for task in list_tasks(scene, frames, flags.objects):
            for method in methods:
                yield repr((*task, method)), partial(work, task, method)

    def count(scene: Scene) -> int:
        return len(tasks_of(split, scene, flags.objects)) * len(methods)

    rows, split = work_through(split, jobs, count, out / "progress", runtime)
    if runtime.is_main:
        outcomes = [Outcome.from_json(row) for row in rows]
        expected = sum(len(tasks_of(split, scene)) for scene in split.scenes + split.unread)
        summary = summarise_tracks(split, outcomes, methods, expected, flags.sequence)
        write_track_scores(out, split, outcomes, summary)


def tasks_of(split: Split, scene: Scene, objects: int | None = None) -> list[Task]:
    return list_tasks(scene, sample_frames(scene, split.every_frame), objects)


# The command.


def choose_methods(flags: EvaluateFlags, split: Split) -> list[str]:
    if flags.method:
        return list(dict.fromkeys(flags.method))
    tracks = (track for scene in split.scenes for _, _, track in scene.each_track())
    has_videos = not split.is_benchmark and any(len(track.known) > 1 for track in tracks)
    return ["joint"] if has_videos else ["ccmp"]


def photos_to_score(flags: EvaluateFlags, split: Split) -> Split:
    if flags.objects:
        raise UserError("--objects is for the video methods; leave it out")
    if not any(scene.queries() for scene in split.scenes):
        raise UserError(
            f"{describe(split)} has no object to look for in a second view; check its masks"
        )
    return with_strangers(split) if flags.elsewhere else split


def videos_to_score(flags: EvaluateFlags, split: Split, methods: list[str]) -> Split:
    """The split, with any photos among its videos listed as skipped."""
    if "ccmp" in methods:
        raise UserError("ccmp has other metrics than the video methods; evaluate it on its own")
    if "xtrack" in methods and len(methods) > 1:
        raise UserError("xtrack takes other weights than the other methods; evaluate it on its own")
    if flags.elsewhere:
        raise UserError("--elsewhere is for photos; leave it out, or add --method ccmp")
    if not any(tasks_of(split, scene, flags.objects) for scene in split.scenes):
        raise UserError(f"{split.name} has no object labelled in two frames; use --method ccmp")
    if split.is_benchmark:
        return split
    photos = [s.name for s in split.scenes if s.queries() and not tasks_of(split, s)]
    skipped = dict.fromkeys(photos, "photos: --method ccmp scores them")
    return replace(split, skipped=split.skipped | skipped)


def evaluate(flags: EvaluateFlags, split: Split, typed: Overrides, runtime: Runtime) -> None:
    methods = choose_methods(flags, split)
    finder: Matcher | Tracker
    if methods == ["ccmp"]:
        split = photos_to_score(flags, split)
        # On a benchmark, do as CCMP's authors do: no SAM 2, and their own way to shrink a query.
        cfg = override(MatchConfig(refine=not split.is_benchmark), typed)
        finder = load_matcher(cfg, runtime, ttt_settings(typed), as_published=split.is_benchmark)
    else:
        split = videos_to_score(flags, split, methods)
        cfg = override(MatchConfig(), typed)
        finder = load_tracker(methods[0], typed, runtime)
    runtime.print0(f"data: {describe(split)}\nmethod: {', '.join(methods)}, by {finder}")

    settings = vars(flags) | method_settings(cfg, typed)
    settings |= {name: typed.get(name) for name in vars(DataConfig())}
    settings["split"] = describe(split)
    settings["checkpoint"] = fingerprint(finder.checkpoint)
    settings["precision"] = finder.runtime.dtype
    inputs = [cfg.checkpoint, *typed.get("data", [])]
    output = override(OutputConfig(), typed)
    with open_run(output, f"evaluate-{methods[0]}", settings, OUTPUTS, inputs, runtime) as out:
        runtime.print0(f"out: {out}")
        if isinstance(finder, Matcher):
            evaluate_photos(finder, split, flags, out, runtime)
        else:
            evaluate_videos(finder, split, methods, flags, out, runtime)
    if runtime.is_main:
        remove(out / "progress")


def read_test_data(flags: EvaluateFlags, data: DataConfig) -> Split:
    if flags.truth and not flags.score:
        raise UserError("--truth goes with --score SUBMISSION.json")
    if flags.score and not (flags.truth or data.data):
        raise UserError("--score needs the truth: give --truth GT.json, or Ego-Exo4D as --data")
    if flags.truth:
        return egoexo.read_truth(flags.truth)
    if data.data:
        split = evaluation_split(data, flags.split)
    else:
        wants_videos = any(method != "ccmp" for method in flags.method)
        split = rendered("test videos" if wants_videos else "test")
    if flags.split in ("train", "val") and not split.is_benchmark:
        raise UserError(
            "only benchmarks have splits; give --data a folder of just the scenes to score"
        )
    return split


def parse_flags() -> Overrides:
    methods = peek("method", default="ccmp")
    method = "xtrack" if "xtrack" in methods else methods[0]
    own, other = method_configs(method)
    configs = EvaluateFlags, DataConfig, *own, OutputConfig, DeviceConfig
    return parse(__doc__, *configs, foreign=other, method=method)


def main() -> None:
    typed = parse_flags()
    flags = override(EvaluateFlags(), typed)
    split = read_test_data(flags, override(DataConfig(), typed))
    if flags.score:
        above = override(MatchConfig(), typed).visible_above
        score_submission(flags.score, flags.truth, split, above, override(OutputConfig(), typed))
        return
    with start(override(DeviceConfig(), typed)) as runtime:
        evaluate(flags, split, typed, runtime)


if __name__ == "__main__":
    run_script(main)
