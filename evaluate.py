"""Score a checkpoint on a dataset, or any method's submission file against the truth.

python evaluate.py [--ttt] [--data DIR] [--checkpoint FILE]
torchrun --nproc_per_node=8 evaluate.py --ttt --data EGOEXO --checkpoint best_test_miou.pth
python evaluate.py --score submission.json --truth correspondence-gt.json

A killed run resumes when the same command is typed again, on any number of processes.
"""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
from tqdm import tqdm

from config import DataConfig, DeviceConfig, MatchConfig, OutputConfig, TTTConfig
from errors import Refusal, Unreadable, run_script
from flags import Typed, flag, override, parse
from formats import egoexo, rle, submission
from formats.files import file_name, fingerprint, read_json, remove, write_json
from formats.images import write_image
from formats.record import Query, Scene, Split, direction
from match import Matcher
from report import draw_report
from runs import open_run
from runtime import Runtime, start
from scoring import Masks, Result, Score, instants, judge, summarise, table
from splits import describe, test_split

OUTPUTS = ["metrics.json", "report.png", "submission.json", "masks", "progress"]


@dataclass(frozen=True)
class Flags:
    """What to score"""

    method: Literal["ccmp"] = flag("ccmp", "how to find the object")
    split: Literal["train", "val", "test"] | None = flag(None, "of a benchmark (default: test)")
    save_masks: bool = flag(False, "write every predicted mask as a PNG")
    score: Path | None = flag(None, "a submission file to score, in place of running a model")
    truth: Path | None = flag(None, "the challenge's ground truth for --score (default: --data)")


def predict_instant(
    matcher: Matcher, scene: Scene, queries: list[Query], masks: Masks
) -> Iterator[Result]:
    """All the queries of one frame, which share each camera's features."""
    picture = cache(lambda camera: matcher.picture(scene.views[camera](queries[0].frame)))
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
            yield judge(scene, q, masks, rle.encode(match.mask), match.confidence)


def read_progress(folder: Path) -> dict[Query, Result]:
    """Each line of a progress file holds one instant. A kill may have cut the last one short."""
    done = {}
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_text().split("\n")[:-1]:
            for q, mask, confidence, visible, score in json.loads(line):
                done[Query(*q)] = Result(
                    Query(*q), mask, confidence, visible, score and Score(*score)
                )
    return done


def predict_split(matcher: Matcher, split: Split, folder: Path, runtime: Runtime) -> list[Result]:
    """Each rank takes some of the scenes. All return everything, in one order."""
    folder.mkdir(parents=True, exist_ok=True)
    done, mine, results = read_progress(folder), split.scenes[runtime.rank :: runtime.world], []
    if done:
        runtime.say(f"resuming with {len(done)} queries done")
    total = sum(len(scene.queries()) for scene in mine)
    bar = tqdm(total=total, unit="query", disable=True if runtime.rank else None)
    with bar, open(folder / f"{uuid.uuid4().hex}.jsonl", "w") as journal:
        for scene in mine:
            for queries, masks in instants(scene):
                if all(q in done for q in queries):
                    results += [done[q] for q in queries]
                else:
                    try:
                        fresh = list(predict_instant(matcher, scene, queries, masks))
                        print(json.dumps(fresh), file=journal, flush=True)
                        results += fresh
                    except Unreadable as error:
                        tqdm.write(f"skipping {len(queries)} queries: {error}")
                        split.skipped[scene.name] = f"damaged in part: {error}"
                bar.update(len(queries))
    parts = runtime.gather((results, split.skipped))
    split.skipped = dict(sorted(item for _, skipped in parts for item in skipped.items()))
    return sorted((result for part, _ in parts for result in part), key=lambda r: r.query)


def save_masks(folder: Path, results: list[Result]) -> None:
    """<scene>/<source>-<target>-<object>.png, or a folder of that name with one PNG a frame."""
    videos = {result.query.scene for result in results if result.query.frame}
    for q, mask, *_ in results:
        name = file_name(f"{q.source}-{q.target}-{q.object}") + f"/{q.frame:05d}" * (
            q.scene in videos
        )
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


def finish(out: Path, split: Split, results: list[Result], pictures: bool) -> None:
    summary = summarise(split, results)
    write_json(out / "metrics.json", summary)
    draw_report(out / "report.png", split, summary, results, pictures)
    print(table(summary))
    for name, why in list(split.skipped.items())[:5]:
        print(f"skipped {name} ({why})")
    print(f"wrote {out / 'metrics.json'} and {out / 'report.png'}")


def score_file(path: Path, split: Split, output: OutputConfig, truth: Path | None) -> None:
    if split.layout != "egoexo":
        raise Refusal("--score takes Ego-Exo4D submissions; give --truth or Ego-Exo4D as --data")
    content, scenes = read_json(path), split.scenes + split.unread  # no video is needed here
    ways = submission.check(content, scenes)
    with open_run(
        output, "evaluate-score", {"score": fingerprint(path)}, OUTPUTS[:2], [path, truth]
    ) as out:
        results = [
            judge(scene, q, masks, *submission.answer(content, q))
            for scene in tqdm(scenes, unit="take", disable=None)
            for queries, masks in instants(scene)
            for q in queries
            if direction(q.source, q.target) in ways
        ]
        finish(out, split, results, pictures=False)


def evaluate(flags: Flags, split: Split, typed: Typed, runtime: Runtime) -> None:
    benchmark = split.layout != "folders"
    cfg = override(MatchConfig(refine=not benchmark), typed)
    matcher = Matcher(cfg, runtime, typed, as_published=benchmark)
    if not any(scene.queries() for scene in split.scenes):
        raise Refusal(
            f"{describe(split)} has no object to look for in a second view; check its masks"
        )
    runtime.say(f"data: {describe(split)}\nmethod: {matcher}")
    if cfg.refine:
        _ = matcher.sam  # refuse bad weights before the folder is touched

    settings = vars(cfg) | {k: typed.get(k) for k in [*vars(TTTConfig()), *vars(DataConfig())]}
    settings |= {"checkpoint": fingerprint(matcher.checkpoint), "split": describe(split)}
    settings |= {"precision": matcher.runtime.dtype}
    name, output = f"evaluate-{flags.method}", override(OutputConfig(), typed)
    with open_run(
        output, name, settings, OUTPUTS, [cfg.checkpoint, *typed.get("data", [])], runtime
    ) as out:
        results = predict_split(matcher, split, out / "progress", runtime)
        if runtime.rank == 0:
            if split.layout == "egoexo":
                write_submission(out / "submission.json", split, results)
            if flags.save_masks:
                save_masks(out / "masks", results)
            finish(out, split, results, pictures=True)
    if runtime.rank == 0:
        remove(out / "progress")


def main() -> None:
    typed = parse(__doc__, Flags, DataConfig, MatchConfig, TTTConfig, OutputConfig, DeviceConfig)
    flags = override(Flags(), typed)
    if flags.truth and not flags.score:
        raise Refusal("--truth goes with --score SUBMISSION.json")
    if flags.score and not (flags.truth or "data" in typed):
        raise Refusal("--score needs the truth: give --truth GT.json, or Ego-Exo4D as --data")
    split = (
        egoexo.read_truth(flags.truth)
        if flags.truth
        else test_split(override(DataConfig(), typed), flags.split)
    )
    if flags.score:
        return score_file(flags.score, split, override(OutputConfig(), typed), flags.truth)
    with start(override(DeviceConfig(), typed)) as runtime:
        evaluate(flags, split, typed, runtime)


if __name__ == "__main__":
    run_script(main)
