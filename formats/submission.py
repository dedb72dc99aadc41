"""The Ego-Exo4D challenge's submission file: build one, check one, and look answers up in one."""

import json
from collections.abc import Iterable
from typing import Any

from common.errors import UserError
from formats import rle
from formats.record import Query, Scene, direction

DIRECTIONS = ("ego-exo", "exo-ego")
Submission = dict[str, Any]


def evaluation_shape(height: int, width: int) -> tuple[int, int]:
    """The size that the benchmark scores at. Its rounding is kept: a side of 491 becomes 479."""
    ratio = (1 / max(height, width)) * 480
    return int(height * ratio), int(width * ratio)


def pair_keys(scene: Scene, name: str, way: str) -> list[str]:
    """The evaluator wants each of an object's camera pairs, even if the source never shows it."""
    return [f"{a}_{b}" for a, b in scene.camera_pairs(name) if direction(a, b) == way]


def build(scenes: list[Scene], answers: Iterable[tuple[Query, rle.RLE, float]]) -> Submission:
    submission: Submission = {}
    for way in DIRECTIONS:
        results = {}
        for scene in scenes:
            objects: dict[str, Any] = {}
            for name in scene.tracks:
                objects[name] = {key: {} for key in pair_keys(scene, name, way)}
            results[scene.name] = {"masks": objects, "subsample_idx": []}
        submission[way] = {"version": "xx", "challenge": "xx", "results": results}
    for q, mask, confidence in answers:
        frames = object_answers(submission, q)[f"{q.source}_{q.target}"]
        frames[str(q.frame)] = {"pred_mask": mask, "confidence": confidence}
    return submission


def object_answers(submission: Submission, q: Query) -> dict[str, Any]:
    """Those for the query's object, as "<source>_<target>" -> frame -> answer."""
    take = submission[direction(q.source, q.target)]["results"][q.scene]
    return take["masks"][q.object]


def answer(submission: Submission, q: Query) -> tuple[rle.RLE, float]:
    entry = object_answers(submission, q)[f"{q.source}_{q.target}"][str(q.frame)]
    mask = entry["pred_mask"]
    size = [int(n) if isinstance(n, float) and n.is_integer() else n for n in mask["size"]]
    return {"size": size, "counts": mask["counts"]}, entry["confidence"]


def check(submission: Submission, scenes: list[Scene]) -> list[str]:
    """Refuses what the official evaluator would. Returns the directions that the file holds."""
    ways = [way for way in DIRECTIONS if isinstance(submission, dict) and way in submission]
    if not ways:
        raise UserError('the submission has neither "ego-exo" nor "exo-ego" at its top')
    for way in ways:
        part = submission[way]
        if not isinstance(part, dict) or not part.get("version") == part.get("challenge") == "xx":
            raise UserError(
                f'the submission\'s {way} must have "version" and "challenge", both "xx"'
            )
        same_names(f"the submission's {way}", "take", part.get("results"), [s.name for s in scenes])
        for scene in scenes:
            take = part["results"][scene.name]
            where = f"the submission's {way} take {scene.name}"
            if not isinstance(take, dict) or "subsample_idx" not in take:
                raise UserError(f'{where} lacks "subsample_idx"')
            same_names(where, "object", take.get("masks"), scene.tracks)
            for name, answers in take["masks"].items():
                for key in pair_keys(scene, name, way):
                    if not isinstance(answers, dict) or key not in answers:
                        raise UserError(f'{where} lacks "{key}" for {name}; add it, even if empty')
    for scene in scenes:
        for q in scene.queries():
            if direction(q.source, q.target) in ways:
                check_answer(submission, q, scene.tracks[q.object][q.target].shape)
    return ways


def same_names(where: str, kind: str, given: object, expected: Iterable[str]) -> None:
    names = set(given) if isinstance(given, dict) else set()
    wanted = set(expected)
    if wanted - names:
        raise UserError(f"{where} lacks {kind} {min(wanted - names)}")
    if names - wanted:
        raise UserError(f"{where} has {kind} {min(names - wanted)}, which the truth does not")


def check_answer(submission: Submission, q: Query, native: tuple[int, int] | None) -> None:
    where = f"take {q.scene}, frame {q.frame} ({q.object}, {q.source} to {q.target})"
    try:
        mask, confidence = answer(submission, q)
        if [type(side) for side in mask["size"]] != [int, int]:
            raise ValueError(f"its size is {mask['size']} and must be two numbers, not text")
        if not isinstance(mask["counts"], str | list):
            raise ValueError("its counts must be COCO's run lengths")
        height, width = mask["size"]
        if native:
            wanted_height, wanted_width = evaluation_shape(*native)
            if (height, width) != (wanted_height, wanted_width):
                raise ValueError(
                    f"its mask is {width}x{height} and must be {wanted_width}x{wanted_height}"
                )
        if not isinstance(confidence, int | float) or not 0 <= confidence <= 1:
            given = json.dumps(confidence)
            raise ValueError(f"its confidence is {given} and must be a number from 0 to 1")
        rle.run_lengths(mask)
    except KeyError as error:
        raise UserError(f"the submission has no answer for {where}: {error} is missing") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"the submission is wrong at {where}: {error}") from None
