"""Score a checkpoint on a dataset, or any method's submission file against the truth.

python evaluate.py [--ttt] [--data DIR] [--checkpoint FILE]
torchrun --nproc_per_node=8 evaluate.py --ttt --data EGOEXO --checkpoint best_test_miou.pth
python evaluate.py --objects 1 --method joint --method match-then-track --method track-then-match
python evaluate.py --score submission.json --truth correspondence-gt.json

A killed run resumes when the same command is typed again, on any number of processes.
"""

from common.startup import before_imports

if __name__ == "__main__":
    before_imports()

from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from common.errors import run_script
from common.files import fingerprint
from common.flags import Overrides, flag, override, parse, peek
from common.masks import refit
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, Runtime, start
from common.written import remove_own
from formats import egoexo, rle
from formats.footage import Footage, Masklet
from formats.record import Query, Scene, Split
from formats.splits import DataConfig, describe, evaluation_split
from inference.match import MatchConfig, Matcher, Picture
from inference.start import (
    Method,
    Tracker,
    describe_ttt,
    load_matcher,
    load_tracker,
    method_configs,
    method_settings,
)
from render.dataset import rendered
from scoring.caveats import of_checkpoint, of_takes, of_tracks
from scoring.outputs import (
    score_submission,
    write_answers,
    write_masklet,
    write_scores,
    write_submission,
    write_track_scores,
)
from scoring.photos import Masks, Result, answer_shape, instants, judge
from scoring.plan import (
    check_outlines,
    check_split_flags,
    check_submission_flags,
    choose_methods,
    photos_to_score,
    places,
    tasks_of,
    videos_to_score,
)
from scoring.progress import Jobs, work_through
from scoring.videos import (
    Outcome,
    Task,
    list_tasks,
    query_frame,
    readable_frames,
    score_masklet,
    summarise_tracks,
    tracks_of,
    window,
)
from training.checkpoint import checkpoint_file, recorded_keys, seen_by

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
        # With --ttt, these are the direction's K and T, and the matcher adapts to each query
        # by ttt.py in place of one forward pass. Otherwise this is None.
        ttt = matcher.ttt.get(scene.task(source, target))
        matches = matcher(picture(source), masks, picture(target), ttt, shape)
        for q, match in zip(asked, matches, strict=True):
            results.append(judge(scene, q, true_mask, rle.encode(match.mask), match.confidence))
    return results


def evaluate_photos(
    matcher: Matcher,
    split: Split,
    flags: EvaluateFlags,
    caveats: list[str],
    out: Path,
    runtime: Runtime,
) -> None:
    """A job is one frame. work_through shares out the scenes, and skips the jobs already done."""

    def jobs(scene: Scene) -> Jobs:
        for queries, true_mask in instants(scene):
            work = partial(predict_instant, matcher, scene, queries, true_mask)
            yield str(queries[0].frame), work

    def count(scene: Scene) -> int:
        return len(scene.queries())

    threads = not (matcher.ttt and runtime.device.type == "cpu")  # or one would only wait
    rows, split = work_through(split, jobs, count, out / "progress", runtime, threads)
    if runtime.is_main:
        results = [Result.from_json(row) for row in rows]
        if split.has_submission:
            write_submission(out / "submission.json", split, results)
        if flags.save_masks:
            write_answers(out / "masks", results)
        write_scores(out, split, results, matcher.cfg.visible_above, caveats, pictures=True)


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

    videos: the source and any target. Their frame i is the scene's frames[i]. A track holds the
    true masks, and a masklet the predicted ones.
    """
    tracks = tracks_of(scene, task)
    # The paper's query is in the first frame. Ours is in the first that shows enough of the object.
    task = task._replace(frame=query_frame(tracks[0]))

    span = window(scene, task, frames)  # at most the paper's 600 frames, and consecutive
    masklets = [Masklet(v, range(span.start, min(span.stop, len(v.times)))) for v in videos]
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
    caveats: list[str],
    out: Path,
    runtime: Runtime,
) -> None:
    """A job is one method on one task: an object, a source camera and a target."""

    def masks_folder(method: str) -> Path | None:
        if not flags.save_masks:
            return None
        return out / "masks" / method if len(methods) > 1 else out / "masks"

    def jobs(scene: Scene) -> Jobs:
        frames = readable_frames(scene, split.every_frame)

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

        for task in list_tasks(scene, flags.objects):
            for method in methods:
                yield repr((*task, method)), partial(work, task, method)

    def count(scene: Scene) -> int:
        return len(list_tasks(scene, flags.objects)) * len(methods)

    rows, split = work_through(split, jobs, count, out / "progress", runtime)
    if runtime.is_main:
        outcomes = [Outcome.from_json(row) for row in rows]
        caveats = caveats + of_tracks(split, flags.objects)
        summary = summarise_tracks(split, outcomes, methods, flags.sequence, caveats)
        write_track_scores(out, split, outcomes, summary)


# The command.


def evaluate(flags: EvaluateFlags, split: Split, typed: Overrides, runtime: Runtime) -> None:
    methods = choose_methods(typed, split)
    finder: Matcher | Tracker
    cfg = override(MatchConfig(), typed)
    if methods == ["ccmp"]:
        asked = photos_to_score(typed, split)
        finder = load_matcher(cfg, runtime, typed, as_published=split.is_benchmark)
        cfg = finder.cfg  # with the defaults that follow the model
        check_outlines(typed, cfg.refine)
    else:
        asked = videos_to_score(typed, split, methods)
        finder = load_tracker(methods[0], typed, runtime)
    runtime.print0(f"data: {describe(asked)}\nmethod: {', '.join(methods)}, by {finder}")
    if cfg.ttt:
        runtime.print0(describe_ttt(finder, tasks_of(asked)))
    caveats = of_takes(split)
    if cfg.checkpoint:
        seen = seen_by(cfg.checkpoint, split.scenes) if recorded_keys(cfg.checkpoint) else None
        caveats += of_checkpoint(split, cfg.checkpoint, seen)

    data = override(DataConfig(), typed)
    settings = vars(flags) | method_settings(cfg, typed) | vars(data)
    settings["precision"] = finder.runtime.precision
    contents = {
        "checkpoint": fingerprint(checkpoint_file(finder.checkpoint)),
        **places(data.data, data.splits),
    }
    inputs = [cfg.checkpoint, *data.data]
    output = override(OutputConfig(), typed)
    name = f"evaluate-{methods[0]}"
    with open_run(output, name, settings, OUTPUTS, inputs, runtime, contents=contents) as out:
        runtime.print0(f"out: {out}")
        if isinstance(finder, Matcher):
            evaluate_photos(finder, asked, flags, caveats, out, runtime)
        else:
            evaluate_videos(finder, asked, methods, flags, caveats, out, runtime)
    if runtime.is_main:
        remove_own(out, out / "progress")


def read_test_data(flags: EvaluateFlags, data: DataConfig) -> Split:
    if flags.truth:
        return egoexo.read_truth(flags.truth)
    if data.data:
        return evaluation_split(data, flags.split)
    wants_videos = any(method != "ccmp" for method in flags.method)
    return rendered("test videos" if wants_videos else "test")


def parse_flags() -> Overrides:
    methods = peek("method", default="ccmp")
    method = "xtrack" if "xtrack" in methods else methods[0]
    own, other = method_configs(method)
    configs = EvaluateFlags, DataConfig, *own, OutputConfig, DeviceConfig
    return parse(__doc__, *configs, foreign=other, method=method)


def main() -> None:
    typed = parse_flags()
    flags = override(EvaluateFlags(), typed)
    check_submission_flags(typed)
    split = read_test_data(flags, override(DataConfig(), typed))
    check_split_flags(typed, split)
    if flags.score:
        above = override(MatchConfig(), typed).visible_above
        truths = typed.get("data", [flags.truth])
        score_submission(flags.score, truths, split, above, override(OutputConfig(), typed))
        return
    with start(override(DeviceConfig(), typed)) as runtime:
        evaluate(flags, split, typed, runtime)


if __name__ == "__main__":
    run_script(main)
