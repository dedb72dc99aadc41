"""How far curation can be trusted, and with which thresholds, on videos with every frame labelled.

crossview calibrate --data DIR [--every 30]

It hides the truth except at every 30th frame and the last, curates as curate.py does, and scores
the frames between. A label is wrong if its IoU with the truth is under 0.5.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from common.errors import UserError, run_script
from common.files import write_json
from common.flags import flag, override, parse
from common.masks import jaccard
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, start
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
from formats.record import Scene, Track, is_ego
from formats.rle import RLE
from scoring.progress import Jobs, work_through

Trial = tuple[list[Evidence], list[list[float]]]  # a chunk, and each frame's two true IoUs


@dataclass(frozen=True)
class CalibrateFlags:
    """What to measure"""

    data: Path | None = flag(None, "videos in the folder layout, with a mask on every frame")
    every: int = flag(30, "frames from one anchor to the next", least=2)
    objects: int | None = flag(None, "only each scene's first few objects", least=1)
    preset: Literal["small", "paper"] = flag("small", "which networks and thresholds")


def sparse(scene: Scene, flags: CalibrateFlags) -> Scene:
    def anchors(track: Track) -> Track:
        kept = np.union1d(track.known[track.known % flags.every == 0], track.known[-1:])
        return replace(track, visible=np.intersect1d(track.visible, kept), known=kept)

    chosen = list(scene.tracks.items())[: flags.objects]
    return replace(scene, tracks={n: {c: anchors(t) for c, t in ts.items()} for n, ts in chosen})


def try_scene(propagator: Propagator, scene: Scene, flags: CalibrateFlags) -> list[Trial]:
    hidden, trials = sparse(scene, flags), []
    seen: dict[tuple[str, str], dict[int, RLE]] = {}
    for camera in exo_first(scene):
        chunks = list_chunks(hidden, camera, flags.every)
        exo: ExoMasks = {key: masks.get for key, masks in seen.items()}
        for chunk, passes, evidence in propagator.examine(hidden, camera, chunks, exo):
            truth = scene.tracks[chunk.object][camera]
            if not all(map(truth.knows, chunk.frames)):
                raise UserError(f"{scene.name} lacks masks on some frames; label them all")
            masks = (truth.mask(frame) for frame in chunk.frames)
            ious = [
                [jaccard(m, p[i]) for p in passes] for i, m in zip(chunk.frames, masks, strict=True)
            ]
            trials.append((evidence, ious))
            if not is_ego(camera):
                line = to_line(chunk, passes, evidence, propagator.checks)
                seen.setdefault((camera, chunk.object), {}).update(line.masks())
    return trials


def outcome(trials: list[Trial], checks: VerifyConfig | None) -> dict[str, float]:
    """Without checks: the forward pass as it is."""
    kept = [
        ious[i][chosen]
        for chunk, ious in trials
        for i, (_, chosen) in enumerate(decide(chunk, checks) if checks else [("", 0)] * len(chunk))
        if chosen is not None
    ]
    share, scores = len(kept) / sum(len(chunk) for chunk, _ in trials), np.array(kept or [np.nan])
    return {"kept": share, "wrong": float(np.mean(scores < 0.5)), "j": float(scores.mean())}


def variants(checks: VerifyConfig) -> Iterator[tuple[str, VerifyConfig | None]]:
    yield "forward propagation", None
    yield "curated", checks
    yield "no geometric check", replace(checks, geometric=False)
    yield "no semantic check", replace(checks, semantic=False)
    yield "neither: agreement alone", replace(checks, geometric=False, semantic=False)
    for bar in (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7):
        yield f"--geometric-above {bar}", replace(checks, geometric_above=bar)
    for bar in (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9):
        yield f"--semantic-above {bar}", replace(checks, semantic_above=bar)


def main() -> None:
    unused = "longest", "geometric", "semantic"  # --every and the rows of the table set these
    typed = parse(
        __doc__,
        CalibrateFlags,
        CurateConfig,
        VerifyConfig,
        OutputConfig,
        DeviceConfig,
        without=unused,
    )
    flags, output = override(CalibrateFlags(), typed), override(OutputConfig(), typed)
    layers = CURATE_PRESETS[flags.preset], typed
    cfg, checks = override(CurateConfig(), *layers), override(VerifyConfig(), *layers)
    if not flags.data:
        raise UserError(
            "give --data: videos with a mask on every frame, as `crossview scenes` writes"
        )
    split = read_folders(flags.data)

    def count(scene: Scene) -> int:
        return count_chunks([sparse(scene, flags)], flags.every)

    if not any(map(count, split.scenes)):
        raise UserError(
            f"{flags.data} has no two anchors {flags.every} frames apart; lower --every"
        )
    with start(override(DeviceConfig(), typed)) as runtime:
        propagator, settings = (
            Propagator(cfg, checks, runtime),
            vars(flags) | vars(cfg) | vars(checks),
        )
        outputs = ["calibration.json", "progress"]
        with open_run(output, "calibrate", settings, outputs, [flags.data], runtime) as out:

            def jobs(scene: Scene) -> Jobs:
                return [("", partial(try_scene, propagator, scene, flags))]

            rows, _ = work_through(split, jobs, count, out / "progress", runtime)
            trials = [
                ([Evidence(a, tuple(g), tuple(s)) for a, g, s in chunk], ious)
                for chunk, ious in rows
            ]
            results = {name: outcome(trials, variant) for name, variant in variants(checks)}
            runtime.print0(f"{sum(len(c) for c, _ in trials)} labels{'kept':>21}   wrong       J")
            for name, row in results.items():
                runtime.print0(f"{name:26}{row['kept']:8.1%}{row['wrong']:8.1%}{row['j']:8.3f}")
            if runtime.is_main:
                write_json(out / "calibration.json", results)


if __name__ == "__main__":
    run_script(main)
