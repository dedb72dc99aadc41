"""Sparse masks into dense ones (XTrack Sec. 5): label one frame a second, and get all thirty.

python curate.py --data DIR --out LABELS            then give LABELS to train.py as its --data
python curate.py --out LABELS --drop SCENE/OBJECT   reject a track; --redo makes it again

propagate.py carries the masks between anchors, and verify.py decides which to trust. A killed run
resumes when the same command is typed again, on any number of processes.
"""

import commands

if __name__ == "__main__":  # before torch loads
    commands.check(__doc__, commands.CURATE)

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from commands import CurateFlags
from config import CURATE_PRESETS, CurateConfig, DeviceConfig, OutputConfig, VerifyConfig
from curation_report import report
from errors import Refusal, run_script
from flags import Typed, override, parse
from footage import Masklet
from formats import labels, rle
from formats.files import file_name, read_json, remove
from formats.folders import read_folders
from formats.images import write_image
from formats.labels import Journal, KeptMasks, Label, Line, read_lines, track_path
from formats.record import Scene, Split, is_ego
from propagate import Chunk, Examiner, Reference, list_chunks
from runs import open_run, read_record
from runtime import Runtime, start
from splits import describe, read_split, recognise
from verify import Evidence, chunk_agreement, decide

OUTPUTS = [labels.MANIFEST, "labels", "masks", "report.json", "report.png"]


def to_line(
    chunk: Chunk, passes: list[Masklet], evidence: list[Evidence], checks: VerifyConfig
) -> Line:
    def short(*scores: float | None) -> list[float | None]:
        return [score and round(score, 3) for score in scores]

    rows = []
    for frame, seen, (verdict, chosen) in zip(
        chunk.frames, evidence, decide(evidence, checks), strict=True
    ):
        mask = None if chosen is None else passes[chosen].found.get(frame)
        [agreement], counts = short(seen.agreement), mask["counts"] if mask else None
        scores = short(*seen.geometric), short(*seen.semantic)
        rows.append(Label(frame, verdict, agreement, *scores, counts))
    overall = round(chunk_agreement([seen.agreement for seen in evidence]), 3)
    return Line(chunk.start, chunk.stop, overall, [*passes[0].footage.shape], rows)


def exo_reference(seen: dict[tuple[str, str], KeptMasks]) -> Reference:
    """seen: by exo camera and object."""

    def reference(name: str, frame: int) -> tuple[str, np.ndarray] | None:
        for (camera, other), masks in seen.items():
            if other == name and (mask := masks(frame)):
                return camera, rle.decode(mask)
        return None

    return reference


def exo_first(scene: Scene) -> list[str]:
    """The fixed cameras are the steadier, and are the others' reference."""
    return sorted(scene.views, key=is_ego)


def curate_scene(examiner: Examiner, scene: Scene, out: Path, again: bool, bar: tqdm) -> None:
    """again: replace the tracks that are finished already."""
    settings = vars(examiner.cfg) | vars(examiner.checks)
    seen: dict[tuple[str, str], KeptMasks] = {}
    for camera in exo_first(scene):
        chunks = list_chunks(scene, camera, examiner.cfg.longest)
        paths = {
            chunk.object: track_path(out, scene.name, camera, chunk.object) for chunk in chunks
        }
        heading = {"format": labels.FORMAT, "scene": scene.name, "view": camera}
        journals = {
            name: Journal(path, heading | {"object": name, "settings": settings})
            for name, path in paths.items()
            if again or not path.exists()
        }
        left = [
            c for c in chunks if c.object in journals and c.start not in journals[c.object].done
        ]
        bar.update(len(chunks) - len(left))
        reference = exo_reference(seen if is_ego(camera) else {})
        for chunk, passes, evidence in examiner.examine(scene, camera, left, reference):
            journals[chunk.object].add(to_line(chunk, passes, evidence, examiner.checks))
            bar.update()
        for journal in journals.values():
            journal.finish()
        if not is_ego(camera):
            seen |= {(camera, name): labels.look_up(path) for name, path in paths.items()}


def drop(scene: Scene, out: Path) -> None:
    """A person has rejected these tracks: every frame between their anchors becomes unknown."""
    for name, camera, _ in scene.each_track():
        if (path := track_path(out, scene.name, camera, name)).exists():
            remove(path.with_suffix(".unfinished"))
            journal = Journal(path, labels.read_heading(path) | {"dropped": True})
            for line in read_lines(path):
                gone = [label._replace(verdict="discarded", mask=None) for label in line.labels]
                journal.add(line._replace(labels=gone))
            journal.finish()


def save_masks(scene: Scene, out: Path) -> None:
    """Anchors too. A frame kept as "not visible" is black, and an unknown one has no file."""
    for name, camera, track in scene.each_track():
        folder = out / "masks" / file_name(scene.name) / file_name(f"{camera}-{name}")
        remove(folder)
        empty = np.zeros(track.shape or scene.views[camera](0).shape[:2], bool)
        for frame in track.labelled.tolist():
            write_image(
                folder / f"{frame:05d}.png", track.mask(frame) if track.shows(frame) else empty
            )


def read_input(flags: CurateFlags, longest: int) -> Split:
    assert flags.data
    if (kind := recognise(flags.data)) not in ("folders", "download"):
        raise Refusal(
            f"{flags.data} holds no videos; give the folder layout or Ego-Exo4D's download"
        )
    if kind == "folders":
        split = read_folders(flags.data, skip_bad=True)
    else:
        parts = [read_split(flags.data, s, flags.splits) for s in flags.split or ("train", "val")]
        scenes = {scene.name: scene for part in parts for scene in part.scenes}
        skipped = {name: why for part in parts for name, why in part.skipped.items()}
        split = Split(
            " and ".join(part.name for part in parts), "egoexo", [*scenes.values()], skipped
        )
    if not any(list_chunks(s, camera, longest) for s in split.scenes for camera in s.views):
        why = next(iter(split.skipped.values()), f"label two frames 2 to {longest} apart")
        raise Refusal(f"{flags.data} has no frames between anchors to fill in; {why}")
    return split


def named_tracks(split: Split, names: tuple[str, ...]) -> list[Scene]:
    """The scenes, each with only its objects that are named, as SCENE/OBJECT or by SCENE alone."""
    every = {f"{scene.name}/{name}" for scene in split.scenes for name in scene.tracks}
    if unknown := set(names) - every - {scene.name for scene in split.scenes}:
        raise Refusal(f"there is no track {min(unknown)}; give SCENE/OBJECT, such as {min(every)}")
    scenes = [
        replace(
            s, tracks={k: v for k, v in s.tracks.items() if {s.name, f"{s.name}/{k}"} & {*names}}
        )
        for s in split.scenes
    ]
    return [scene for scene in scenes if scene.tracks]


def curate(
    examiner: Examiner, scenes: list[Scene], out: Path, again: bool, runtime: Runtime
) -> dict[str, str]:
    """Each rank takes some of the scenes. Returns why any failed."""
    mine, failed = scenes[runtime.rank :: runtime.world], {}
    total = sum(
        len(list_chunks(s, camera, examiner.cfg.longest)) for s in mine for camera in s.views
    )
    with tqdm(total=total, unit="chunk", disable=True if runtime.rank else None) as bar:
        for scene in mine:
            try:
                curate_scene(examiner, scene, out, again, bar)
            except Refusal as error:
                tqdm.write(f"skipping the rest of {scene.name}: {error}")
                failed[scene.name] = f"damaged: {error}"
    return {name: why for part in runtime.gather(failed) for name, why in part.items()}


def earlier_flags(typed: Typed) -> Typed:
    """--drop and --redo amend a run, whose settings they start from."""
    if "out" not in typed or not (typed["out"] / labels.MANIFEST).exists():
        raise Refusal("--drop and --redo amend curated labels; give their folder as --out")
    data, splits = labels.read_manifest(typed["out"])
    settings: dict[str, Any] = read_record(typed["out"]).get("settings", {})
    if "preset" in typed:
        settings = {key: settings[key] for key in vars(CurateFlags()) if key in settings}
    return settings | {"data": data, "splits": splits}


def main() -> None:
    typed = parse(__doc__, *commands.CURATE)
    if amend := "drop" in typed or "redo" in typed:
        typed = earlier_flags(typed) | typed
    flags, output = override(CurateFlags(), typed), override(OutputConfig(), typed)
    if not flags.data:
        raise Refusal("give --data: videos with masks on some of their frames")
    if (output.out or Path("runs")).resolve().is_relative_to(flags.data.resolve()):
        raise Refusal(f"the labels would be written inside {flags.data}; give --out another folder")
    preset = flags.preset or ("paper" if recognise(flags.data) == "download" else "small")
    layers = CURATE_PRESETS[preset], typed
    cfg, checks = override(CurateConfig(), *layers), override(VerifyConfig(), *layers)
    split = read_input(flags, cfg.longest)
    dropped = named_tracks(split, flags.drop)
    scenes = named_tracks(split, flags.redo) if amend else split.scenes

    with start(override(DeviceConfig(), typed)) as runtime:
        runtime.say(f"data: {describe(split)}\npreset: {preset}")
        runtime.say(f"weights: {cfg.sam}, {cfg.dino}, VGGT {cfg.vggt}\ndevice: {runtime}")
        examiner = Examiner(cfg, checks, runtime) if scenes else None
        settings = vars(flags) | vars(cfg) | vars(checks) | {"data": flags.data.resolve()}
        with open_run(output, "curate", settings, OUTPUTS, [flags.data], runtime, amend) as out:
            runtime.say(f"out: {out}")
            if runtime.rank == 0 and not amend:
                labels.write_manifest(out, flags.data, flags.splits)
            if amend and (out / "report.json").exists():  # what failed before stays on record
                again = {scene.name for scene in scenes}
                earlier = read_json(out / "report.json")["skipped"]
                split.skipped |= {name: why for name, why in earlier.items() if name not in again}
            if examiner:
                split.skipped |= curate(examiner, scenes, out, amend, runtime)
            if runtime.rank == 0:
                for scene in dropped:
                    drop(scene, out)
                if flags.save_masks:
                    changed = [s for s in scenes + dropped if s.name not in split.skipped]
                    for scene in labels.with_labels(replace(split, scenes=changed), out).scenes:
                        save_masks(scene, out)
                print(report(split, out))


if __name__ == "__main__":
    run_script(main)
