"""How far curation can be trusted, and with which thresholds, by hiding labels and curating them.

crossview calibrate --data DIR                            videos with a mask on every frame
crossview calibrate --data EGOEXO --scenes 20             Ego-Exo4D, by every other anchor

It keeps every Nth label of a track and the last, curates as curate.py does, and scores the frames
whose labels were hidden. A label is wrong if its IoU with the truth is under 0.5.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from common.errors import UserError, run_script
from common.files import write_json
from common.flags import flag, override, parse
from common.masks import jaccard, refit
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, Runtime, start
from curate import (
    CURATE_PRESETS,
    CurateConfig,
    Evidence,
    ExoMasks,
    Propagator,
    VerifyConfig,
    count_chunks,
    decide,
    exo_first,
    list_chunks,
    to_line,
)
from formats.footage import Masklet
from formats.record import Scene, Split, Track, is_ego
from formats.rle import RLE
from formats.splits import describe, read_videos
from scoring.plan import check_curation_flags, check_split_flags, places
from scoring.progress import Jobs, work_through

FORWARD = 0  # of the two candidates


@dataclass(frozen=True)
class CalibrateFlags:
    """What to measure"""

    data: Path | None = flag(None, "videos in the folder layout, or Ego-Exo4D as downloaded")
    splits: Path | None = flag(None, "the Ego-Exo4D benchmark's split.json; its train takes serve")
    every: int = flag(30, "keep one label in so many as an anchor; for Ego-Exo4D, 2", least=2)
    scenes: int | None = flag(None, "only so many scenes, spread evenly", least=1)
    objects: int | None = flag(None, "only each scene's first few objects", least=1)
    preset: Literal["small", "paper"] = flag("small", "the networks; for Ego-Exo4D, paper")


EGO_EXO_DEFAULTS = {"every": 2, "preset": "paper"}


class Trial(NamedTuple):
    """One chunk, with an entry for each of its frames."""

    evidence: list[Evidence]
    ious: list[list[float] | None]  # of both candidates with the truth, where there is one

    @classmethod
    def from_json(cls, row: list[Any]) -> "Trial":
        frames, ious = row
        evidence = [
            Evidence(agreement, tuple(geometric), tuple(semantic))
            for agreement, geometric, semantic in frames
        ]
        return cls(evidence, ious)


def anchors_only(scene: Scene, flags: CalibrateFlags) -> Scene:
    """The scene as curation is given it, without the labels between its anchors."""

    def thinned(track: Track) -> Track:
        anchors = np.union1d(track.labelled[:: flags.every], track.labelled[-1:])
        return replace(track, visible=np.intersect1d(track.visible, anchors), known=anchors)

    tracks = {}
    for name in list(scene.tracks)[: flags.objects]:
        tracks[name] = {camera: thinned(track) for camera, track in scene.tracks[name].items()}
    return replace(scene, tracks=tracks)


def longest_gap(flags: CalibrateFlags) -> int:
    return max(flags.every, CurateConfig.longest)


def count_trials(scene: Scene, flags: CalibrateFlags) -> int:
    return count_chunks([anchors_only(scene, flags)], longest_gap(flags))


def hides_a_label(scene: Scene, flags: CalibrateFlags) -> bool:
    sparse = anchors_only(scene, flags)
    for camera in scene.views:
        for chunk in list_chunks(sparse, camera, longest_gap(flags)):
            if any(map(scene.tracks[chunk.object][camera].knows, chunk.frames)):
                return True
    return False


def true_ious(truth: Track, frame: int, passes: list[Masklet]) -> list[float] | None:
    if not truth.knows(frame):
        return None
    shape = passes[FORWARD].footage.shape
    true_mask = refit(truth.mask(frame), *shape) if truth.shows(frame) else np.zeros(shape, bool)
    return [jaccard(true_mask, masklet[frame]) for masklet in passes]


def try_scene(propagator: Propagator, scene: Scene, flags: CalibrateFlags) -> list[Trial]:
    sparse = anchors_only(scene, flags)
    trials = []
    exo_masks: dict[tuple[str, str], dict[int, RLE]] = {}  # by camera and object, then by frame
    for camera in exo_first(scene):
        chunks = list_chunks(sparse, camera, longest_gap(flags))
        exo: ExoMasks = {key: masks.get for key, masks in exo_masks.items()}
        for chunk, passes, evidence in propagator.examine(sparse, camera, chunks, exo):
            truth = scene.tracks[chunk.object][camera]
            ious = [true_ious(truth, frame, passes) for frame in chunk.frames]
            trials.append(Trial(evidence, ious))
            if not is_ego(camera):
                line = to_line(chunk, passes, evidence, propagator.checks)
                exo_masks.setdefault((camera, chunk.object), {}).update(line.masks())
    return trials


def kept_ious(trial: Trial, checks: VerifyConfig | None) -> list[float]:
    """Of the labels that these checks keep. Without checks: of the forward pass as it is."""
    if checks is None:
        return [ious[FORWARD] for ious in trial.ious if ious]
    kept = []
    for ious, (_, chosen) in zip(trial.ious, decide(trial.evidence, checks), strict=True):
        if ious and chosen is not None:
            kept.append(ious[chosen])
    return kept


def count_labels(trials: list[Trial]) -> int:
    return sum(ious is not None for trial in trials for ious in trial.ious)


def outcome(trials: list[Trial], checks: VerifyConfig | None) -> dict[str, float]:
    kept = [iou for trial in trials for iou in kept_ious(trial, checks)]
    ious = np.array(kept or [np.nan])
    return {
        "kept": len(kept) / count_labels(trials),
        "wrong": float(np.mean(ious < 0.5)),
        "j": float(ious.mean()),
    }


def variants(checks: VerifyConfig) -> Iterator[tuple[str, VerifyConfig | None]]:
    yield "forward propagation", None
    yield "curated", checks
    yield "no geometric check", replace(checks, geometric=False)
    yield "no semantic check", replace(checks, semantic=False)
    yield "neither: agreement alone", replace(checks, geometric=False, semantic=False)
    for threshold in (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7):
        yield f"--geometric-above {threshold}", replace(checks, geometric_above=threshold)
    for threshold in (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9):
        yield f"--semantic-above {threshold}", replace(checks, semantic_above=threshold)


def calibrate(
    propagator: Propagator, split: Split, flags: CalibrateFlags, out: Path, runtime: Runtime
) -> None:
    def jobs(scene: Scene) -> Jobs:
        return [("", partial(try_scene, propagator, scene, flags))]

    count = partial(count_trials, flags=flags)
    rows, split = work_through(split, jobs, count, out / "progress", runtime)
    if runtime.is_main:
        trials = [Trial.from_json(row) for row in rows]
        if not count_labels(trials):
            raise UserError(f"no hidden label of {describe(split)} could be read; mend its files")
        results = {name: outcome(trials, checks) for name, checks in variants(propagator.checks)}
        print(f"data: {describe(split)}")
        print(f"{count_labels(trials)} labels{'kept':>21}   wrong       J")
        for name, row in results.items():
            print(f"{name:26}{row['kept']:8.1%}{row['wrong']:8.1%}{row['j']:8.3f}")
        write_json(out / "calibration.json", results)


def main() -> None:
    unused = "longest", "geometric", "semantic"  # --every and the rows of the table set these
    configs = CalibrateFlags, CurateConfig, VerifyConfig, OutputConfig, DeviceConfig
    typed = parse(__doc__, *configs, without=unused)
    if "data" not in typed:
        raise UserError("give --data: labelled videos, as `crossview scenes` writes, or Ego-Exo4D")
    split = read_videos(typed["data"], ["train"], typed.get("splits"))
    flags = override(CalibrateFlags(), EGO_EXO_DEFAULTS if split.is_benchmark else {}, typed)
    output = override(OutputConfig(), typed)
    preset = CURATE_PRESETS[flags.preset]
    cfg = override(CurateConfig(), preset, typed)
    checks = override(VerifyConfig(), preset, typed)
    check_split_flags(typed, split)
    check_curation_flags(typed, vars(cfg) | vars(checks))
    usable = [scene for scene in split.scenes if hides_a_label(scene, flags)]
    if not usable:
        raise UserError(
            f"{describe(split)} has no label between two anchors to hide; lower --every"
        )
    stride = max(1, len(usable) // (flags.scenes or len(usable)))
    split = replace(split, scenes=usable[::stride][: flags.scenes])
    with start(override(DeviceConfig(), typed)) as runtime:
        propagator = Propagator(cfg, checks, runtime)
        settings = vars(flags) | vars(cfg) | vars(checks)
        contents = places([typed["data"]], flags.splits)
        outputs = ["calibration.json", "progress"]
        with open_run(
            output, "calibrate", settings, outputs, [flags.data], runtime, contents=contents
        ) as out:
            calibrate(propagator, split, flags, out, runtime)


if __name__ == "__main__":
    run_script(main)
