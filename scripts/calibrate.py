"""How far curation can be trusted, and with which thresholds, on videos with every frame labelled.

crossview calibrate --data DIR [--every 30]

It hides the truth except at every 30th frame and the last, curates as curate.py does, and scores
the frames between. A label is wrong if its IoU with the truth is under 0.5.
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
from common.masks import jaccard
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
from formats.folders import read_folders
from formats.record import Scene, Split, Track, is_ego
from formats.rle import RLE
from scoring.progress import Jobs, work_through

FORWARD = 0  # of the two candidates


@dataclass(frozen=True)
class CalibrateFlags:
    """What to measure"""

    data: Path | None = flag(None, "videos in the folder layout, with a mask on every frame")
    every: int = flag(30, "frames from one anchor to the next", least=2)
    objects: int | None = flag(None, "only each scene's first few objects", least=1)
    preset: Literal["small", "paper"] = flag("small", "which networks and thresholds")


class Trial(NamedTuple):
    """One chunk, with an entry for each of its frames."""

    evidence: list[Evidence]
    ious: list[list[float]]  # of the forward and the backward candidate with the truth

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
        regular = track.known[track.known % flags.every == 0]
        anchors = np.union1d(regular, track.known[-1:])
        return replace(track, visible=np.intersect1d(track.visible, anchors), known=anchors)

    tracks = {}
    for name in list(scene.tracks)[: flags.objects]:
        tracks[name] = {camera: thinned(track) for camera, track in scene.tracks[name].items()}
    return replace(scene, tracks=tracks)


def count_trials(scene: Scene, flags: CalibrateFlags) -> int:
    return count_chunks([anchors_only(scene, flags)], flags.every)


def try_scene(propagator: Propagator, scene: Scene, flags: CalibrateFlags) -> list[Trial]:
    sparse = anchors_only(scene, flags)
    trials = []
    exo_masks: dict[tuple[str, str], dict[int, RLE]] = {}  # by camera and object, then by frame
    for camera in exo_first(scene):
        chunks = list_chunks(sparse, camera, flags.every)
        exo: ExoMasks = {key: masks.get for key, masks in exo_masks.items()}
        for chunk, passes, evidence in propagator.examine(sparse, camera, chunks, exo):
            truth = scene.tracks[chunk.object][camera]
            ious = []
            for frame in chunk.frames:
                if not truth.knows(frame):
                    raise UserError(f"{scene.name} lacks masks on some frames; label them all")
                true_mask = truth.mask(frame)
                ious.append([jaccard(true_mask, masklet[frame]) for masklet in passes])
            trials.append(Trial(evidence, ious))
            if not is_ego(camera):
                line = to_line(chunk, passes, evidence, propagator.checks)
                exo_masks.setdefault((camera, chunk.object), {}).update(line.masks())
    return trials


def kept_ious(trial: Trial, checks: VerifyConfig | None) -> list[float]:
    """Of the labels that these checks keep. Without checks: of the forward pass as it is."""
    if checks is None:
        return [ious[FORWARD] for ious in trial.ious]
    kept = []
    for ious, (_, chosen) in zip(trial.ious, decide(trial.evidence, checks), strict=True):
        if chosen is not None:
            kept.append(ious[chosen])
    return kept


def count_labels(trials: list[Trial]) -> int:
    return sum(len(trial.evidence) for trial in trials)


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
    rows, _ = work_through(split, jobs, count, out / "progress", runtime)
    if runtime.is_main:
        trials = [Trial.from_json(row) for row in rows]
        results = {name: outcome(trials, checks) for name, checks in variants(propagator.checks)}
        print(f"{count_labels(trials)} labels{'kept':>21}   wrong       J")
        for name, row in results.items():
            print(f"{name:26}{row['kept']:8.1%}{row['wrong']:8.1%}{row['j']:8.3f}")
        write_json(out / "calibration.json", results)


def main() -> None:
    unused = "longest", "geometric", "semantic"  # --every and the rows of the table set these
    configs = CalibrateFlags, CurateConfig, VerifyConfig, OutputConfig, DeviceConfig
    typed = parse(__doc__, *configs, without=unused)
    flags = override(CalibrateFlags(), typed)
    output = override(OutputConfig(), typed)
    preset = CURATE_PRESETS[flags.preset]
    cfg = override(CurateConfig(), preset, typed)
    checks = override(VerifyConfig(), preset, typed)
    if not flags.data:
        raise UserError(
            "give --data: videos with a mask on every frame, as `crossview scenes` writes"
        )
    split = read_folders(flags.data)
    if not any(count_trials(scene, flags) for scene in split.scenes):
        raise UserError(
            f"{flags.data} has no two anchors {flags.every} frames apart; lower --every"
        )
    with start(override(DeviceConfig(), typed)) as runtime:
        propagator = Propagator(cfg, checks, runtime)
        settings = vars(flags) | vars(cfg) | vars(checks)
        outputs = ["calibration.json", "progress"]
        with open_run(output, "calibrate", settings, outputs, [flags.data], runtime) as out:
            calibrate(propagator, split, flags, out, runtime)


if __name__ == "__main__":
    run_script(main)
