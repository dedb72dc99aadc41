"""The files that an evaluation writes, and the scoring of a submission file."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common.errors import UserError
from common.files import file_name, fingerprint, read_json, write_json
from common.runs import OutputConfig, open_run
from formats import rle, submission
from formats.footage import Masklet
from formats.images import write_image
from formats.record import Split
from scoring.caveats import of_takes
from scoring.paired import write_rows
from scoring.photos import Result, direction_of, instants, judge, query_row, summarise, table
from scoring.report import draw_report, draw_track_report
from scoring.videos import Outcome, Task, track_row, track_table


def write_answers(folder: Path, results: list[Result]) -> None:
    """<scene>/<source>-<target>-<object>.png, or a folder of that name with one PNG a frame."""
    videos = {result.query.scene for result in results if result.query.frame}
    for result in results:
        q = result.query
        name = file_name(f"{q.source}-{q.target}-{q.object}")
        if q.scene in videos:
            name += f"/{q.frame:05d}"
        write_image(folder / file_name(q.scene) / f"{name}.png", rle.decode(result.mask))


def write_masklet(folder: Path, task: Task, masklet: Masklet, frames: np.ndarray) -> None:
    """In the same layout. frames: the scene's number for each frame of the masklet's video."""
    name = file_name(f"{task.source}-{masklet.footage.name}-{task.object}")
    for i in masklet.frames:
        write_image(folder / file_name(task.scene) / name / f"{frames[i]:05d}.png", masklet[i])


def write_submission(path: Path, split: Split, results: list[Result]) -> None:
    """The format wants every query, so those of unreadable takes are answered with nothing."""
    scenes = split.scenes + split.unread
    answers = [(result.query, result.mask, result.confidence) for result in results]
    answered = {result.query for result in results}

    @cache
    def empty_mask(label_shape: tuple[int, int]) -> rle.RLE:
        return rle.encode(np.zeros(submission.evaluation_shape(*label_shape), bool))

    blanks = []
    for scene in scenes:
        for q in scene.queries():
            if q not in answered:
                label_shape = scene.tracks[q.object][q.target].shape or (480, 480)
                blanks.append((q, empty_mask(label_shape), 0.0))
    content = submission.build(scenes, answers + blanks)
    submission.check(content, scenes)
    write_json(path, content, indent=None)
    if blanks:
        print(f"{path} answers {len(blanks)} queries of skipped takes with empty masks")


def write_scores(
    out: Path, split: Split, results: list[Result], above: float, caveats: list[str], pictures: bool
) -> None:
    """above: the confidence beyond which an answer says "visible"."""
    summary = summarise(split, results, above, caveats)
    write_json(out / "metrics.json", summary)
    scenes = {scene.name: scene for scene in split.scenes + split.unread}
    labelled = [result for result in results if result.visible is not None]
    write_rows(out, "photos", [query_row(scenes[r.query.scene], r, above) for r in labelled])
    draw_report(out / "report.png", split, summary, results, pictures)
    print(table(summary))
    print(f"wrote {out / 'metrics.json'} and {out / 'report.png'}")


def write_track_scores(
    out: Path, split: Split, outcomes: list[Outcome], summary: dict[str, Any]
) -> None:
    write_json(out / "metrics.json", summary)
    scenes = {scene.name: scene for scene in split.scenes}
    for method in summary["methods"]:
        own = [outcome for outcome in outcomes if outcome.method == method]
        write_rows(out, method, [track_row(scenes[o.task.scene], o) for o in own])
    draw_track_report(out / "report.png", summary)
    print(track_table(summary))


def score_submission(
    path: Path, truths: list[Path], split: Split, above: float, output: OutputConfig
) -> None:
    if not split.has_submission:
        raise UserError("--score takes Ego-Exo4D submissions; give --truth or Ego-Exo4D as --data")
    content = read_json(path)
    scenes = split.scenes + split.unread  # no video is needed here
    ways = submission.check(content, scenes)
    settings = {"score": fingerprint(path), "visible_above": above}
    outputs = ["metrics.json", "scores", "report.png"]
    with open_run(output, "evaluate-score", settings, outputs, [path, *truths]) as out:
        results = []
        for scene in tqdm(scenes, unit="take", disable=None):
            for queries, masks in instants(scene):
                for q in queries:
                    if direction_of(q) in ways:
                        mask, confidence = submission.answer(content, q)
                        results.append(judge(scene, q, masks, mask, confidence))
        write_scores(out, split, results, above, of_takes(split), pictures=False)
