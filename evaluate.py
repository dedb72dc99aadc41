"""Score a checkpoint on a dataset, or any method's submission file against the truth.

python evaluate.py [--ttt] [--data DIR] [--checkpoint FILE]
torchrun --nproc_per_node=8 evaluate.py --ttt --data EGOEXO --checkpoint best_test_miou.pth
python evaluate.py --objects 1 --method joint --method match-then-track --method track-then-match
python evaluate.py --score submission.json --truth correspondence-gt.json

A killed run resumes when the same command is typed again, on any number of processes.
"""

import commands

if __name__ == "__main__":  # before torch loads
    commands.check(__doc__, commands.EVALUATE)

from functools import cache, partial
from itertools import groupby
from pathlib import Path

import numpy as np
from tqdm import tqdm

from commands import EvaluateFlags
from config import (
    DataConfig,
    DeviceConfig,
    MatchConfig,
    OutputConfig,
    SamplerConfig,
    TTTConfig,
)
from elsewhere import with_strangers
from errors import Refusal, run_script
from evaluate_videos import check_tasks, evaluate_videos
from flags import Typed, override, parse
from formats import egoexo, rle, submission
from formats.files import file_name, fingerprint, read_json, remove, write_json
from formats.images import write_image
from formats.record import Query, Scene, Split, direction
from match import Matcher
from progress import Jobs, work_through
from report import draw_report
from routes import Tracker, check_flags, make_tracker
from runs import open_run
from runtime import Runtime, start
from scoring import Masks, Result, Score, instants, judge, summarise, table
from splits import describe, test_split

OUTPUTS = ["metrics.json", "report.png", "submission.json", "masks", "progress"]


def predict_instant(
    matcher: Matcher, scene: Scene, queries: list[Query], masks: Masks
) -> list[Result]:
    """All the queries of one frame, which share each camera's features."""
    picture = cache(lambda camera: matcher.picture(scene.views[camera](queries[0].frame)))
    results = []
    for (source, target), group in groupby(queries, lambda q: (q.source, q.target)):
        asked, shape = list(group), None
        if scene.layout != "folders":  # the benchmarks take masks 480 pixels across
            shapes = (
                cameras[target].shape for cameras in scene.tracks.values() if target in cameras
            )
            shape = submission.evaluation_shape(
                *next(filter(None, shapes), picture(target).photo.shape[:2])
            )
        task = "handal" if scene.layout == "handal" else direction(source, target)
        matches = matcher(
            picture(source), [masks(q.object, source) for q in asked], picture(target), task, shape
        )
        for q, match in zip(asked, matches, strict=True):
            results.append(judge(scene, q, masks, rle.encode(match.mask), match.confidence))
    return results


def predict_split(matcher: Matcher, split: Split, folder: Path, runtime: Runtime) -> list[Result]:
    def jobs(scene: Scene) -> Jobs:
        for queries, masks in instants(scene):
            yield str(queries[0].frame), partial(predict_instant, matcher, scene, queries, masks)

    rows = work_through(split, jobs, lambda scene: len(scene.queries()), folder, runtime)
    return [
        Result(Query(*q), mask, confidence, visible, score and Score(*score))
        for q, mask, confidence, visible, score in rows
    ]


def save_masks(folder: Path, results: list[Result]) -> None:
    """<scene>/<source>-<target>-<object>.png, or a folder of that name with one PNG a frame."""
    videos = {result.query.scene for result in results if result.query.frame}
    for q, mask, *_ in results:
        name = file_name(f"{q.source}-{q.target}-{q.object}")
        if q.scene in videos:
            name += f"/{q.frame:05d}"
        write_image(folder / file_name(q.scene) / f"{name}.png", rle.decode(mask))


def write_submission(path: Path, split: Split, results: list[Result]) -> None:
    """The format wants every query, so those of unreadable takes are answered with nothing."""
    scenes, answered = split.scenes + split.unread, {result.query for result in results}
    empty = cache(lambda shape: rle.encode(np.zeros(submission.evaluation_shape(*shape), bool)))
    blanks = [
        (q, empty(scene.tracks[q.object][q.target].shape or (480, 480)), 0.0)
        for scene in scenes
        for q in scene.queries()
        if q not in answered
    ]
    content = submission.build(scenes, [result[:3] for result in results] + blanks)
    submission.check(content, scenes)
    write_json(path, content, indent=None)
    if blanks:
        print(f"{path} answers {len(blanks)} queries of skipped takes with empty masks")


def finish(out: Path, split: Split, results: list[Result], above: float, pictures: bool) -> None:
    """above: the confidence beyond which an answer says "visible"."""
    summary = summarise(split, results, above)
    write_json(out / "metrics.json", summary)
    draw_report(out / "report.png", split, summary, results, pictures)
    print(table(summary))
    print(f"wrote {out / 'metrics.json'} and {out / 'report.png'}")


def score_file(path: Path, split: Split, typed: Typed) -> None:
    if split.layout != "egoexo":
        raise Refusal("--score takes Ego-Exo4D submissions; give --truth or Ego-Exo4D as --data")
    content, scenes = read_json(path), split.scenes + split.unread  # no video is needed here
    ways = submission.check(content, scenes)
    output, above = override(OutputConfig(), typed), override(MatchConfig(), typed).visible_above
    settings, inputs = (
        {"score": fingerprint(path), "visible_above": above},
        [path, typed.get("truth")],
    )
    with open_run(output, "evaluate-score", settings, OUTPUTS[:2], inputs) as out:
        results = [
            judge(scene, q, masks, *submission.answer(content, q))
            for scene in tqdm(scenes, unit="take", disable=None)
            for queries, masks in instants(scene)
            for q in queries
            if direction(q.source, q.target) in ways
        ]
        finish(out, split, results, above, pictures=False)


def choose_methods(flags: EvaluateFlags, split: Split) -> list[str]:
    tracks = (track for scene in split.scenes for _, _, track in scene.each_track())
    videos = split.layout == "folders" and any(len(track.known) > 1 for track in tracks)
    methods: list[str] = list(dict.fromkeys(flags.method or ["joint" if videos else "ccmp"]))
    if methods != ["ccmp"]:
        if "ccmp" in methods:
            raise Refusal("ccmp has other metrics than the video methods; evaluate it on its own")
        if flags.elsewhere:
            raise Refusal("--elsewhere is for photos; leave it out, or add --method ccmp")
        check_tasks(split, flags.objects)
    elif flags.objects:
        raise Refusal("--objects is for the video methods; leave it out")
    elif not any(scene.queries() for scene in split.scenes):
        raise Refusal(
            f"{describe(split)} has no object to look for in a second view; check its masks"
        )
    return methods


def evaluate(flags: EvaluateFlags, split: Split, typed: Typed, runtime: Runtime) -> None:
    methods = choose_methods(flags, split)
    check_flags(methods, typed)
    split = with_strangers(split) if flags.elsewhere else split
    as_published = split.layout != "folders" and methods == ["ccmp"]
    cfg = override(MatchConfig(refine=not as_published), typed)
    finder: Matcher | Tracker
    if methods == ["ccmp"]:
        finder = Matcher(cfg, runtime, typed, as_published)
    else:
        finder = make_tracker(methods[0], cfg, typed, runtime)
    runtime.say(f"data: {describe(split)}\nmethod: {', '.join(methods)}, by {finder}")

    others = vars(TTTConfig()) | vars(DataConfig()) | vars(SamplerConfig())
    settings = vars(cfg) | vars(flags) | {name: typed.get(name) for name in others}
    settings |= {"checkpoint": fingerprint(finder.checkpoint), "split": describe(split)}
    settings |= {"precision": finder.runtime.dtype}
    output, inputs = override(OutputConfig(), typed), [cfg.checkpoint, *typed.get("data", [])]
    with open_run(output, f"evaluate-{methods[0]}", settings, OUTPUTS, inputs, runtime) as out:
        runtime.say(f"out: {out}")
        if not isinstance(finder, Matcher):
            evaluate_videos(finder, split, methods, flags, out, runtime)
        else:
            results = predict_split(finder, split, out / "progress", runtime)
            if runtime.rank == 0:
                if split.layout == "egoexo":
                    write_submission(out / "submission.json", split, results)
                if flags.save_masks:
                    save_masks(out / "masks", results)
                finish(out, split, results, cfg.visible_above, pictures=True)
    if runtime.rank == 0:
        remove(out / "progress")


def main() -> None:
    typed = parse(__doc__, *commands.EVALUATE)
    flags = override(EvaluateFlags(), typed)
    if flags.truth and not flags.score:
        raise Refusal("--truth goes with --score SUBMISSION.json")
    if flags.score and not (flags.truth or "data" in typed):
        raise Refusal("--score needs the truth: give --truth GT.json, or Ego-Exo4D as --data")
    split = (
        egoexo.read_truth(flags.truth)
        if flags.truth
        else test_split(
            override(DataConfig(), typed), flags.split, bool(set(flags.method) - {"ccmp"})
        )
    )
    if flags.split in ("train", "val") and split.layout == "folders":
        raise Refusal(
            "only benchmarks have splits; give --data a folder of just the scenes to score"
        )
    if flags.score:
        return score_file(flags.score, split, typed)
    with start(override(DeviceConfig(), typed)) as runtime:
        evaluate(flags, split, typed, runtime)


if __name__ == "__main__":
    run_script(main)
