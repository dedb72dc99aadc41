"""From the typed flags to the methods and scenes to work on. A flag with no effect is refused."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from common.errors import UserError
from common.flags import Overrides, spelling
from common.runs import read_record
from formats import labels
from formats.record import Split
from formats.splits import describe
from scoring.absent import with_strangers
from scoring.videos import list_tasks

FOR_SUBMISSIONS = {"score", "truth", "data", "split", "splits", "visible_above", "out", "overwrite"}


def places(data: Iterable[Path], splits: Path | None) -> dict[str, list[str]]:
    """What a resumed run must share. Data inside the working folder may move with that folder."""
    here = Path.cwd().resolve()

    def place(path: Path) -> str:
        path = path.resolve()
        return str(path.relative_to(here) if path.is_relative_to(here) else path)

    return {"data": [place(root) for root in data], "splits": [place(splits)] if splits else []}


def refuse(typed: Overrides, names: Iterable[str], why: str) -> None:
    for name in names:
        if name in typed:
            raise UserError(f"{spelling(name)} {why}; leave it out")


def check_submission_flags(typed: Overrides) -> None:
    if "score" not in typed:
        refuse(typed, ["truth"], "goes with --score SUBMISSION.json")
        return
    refuse(typed, sorted(typed.keys() - FOR_SUBMISSIONS), "does nothing with --score")
    if "truth" in typed:
        refuse(typed, ["data", "split", "splits"], "does nothing with --truth")
    elif "data" not in typed:
        raise UserError("--score needs the truth: give --truth GT.json, or Ego-Exo4D as --data")


def check_split_flags(typed: Overrides, split: Split) -> None:
    if not split.is_benchmark:
        refuse(typed, ["split"], "is for benchmarks, as a folder of scenes has no splits")
    if not split.has_submission:
        refuse(typed, ["splits"], "is for Ego-Exo4D")


def check_curation_flags(typed: Overrides, settings: Overrides) -> None:
    """settings: of the networks and the checks, as the run will use them."""
    if "drop" in typed or "redo" in typed:
        refuse(typed, ["overwrite"], "does nothing with --drop or --redo")
    if "drop" in typed and "redo" not in typed:
        refuse(typed, ["preset", *settings], "does nothing with --drop")
    if not settings["geometric"]:
        refuse(typed, ["geometric_above", "vggt", "vggt_layer"], "is for the geometric check")
    if not settings["semantic"]:
        refuse(typed, ["semantic_above"], "is for the semantic check")
    if settings["vggt"] == "none":
        refuse(typed, ["vggt_layer"], "does nothing without VGGT")


def earlier_flags(typed: Overrides, in_no_preset: Iterable[str]) -> Overrides:
    """curate.py's --drop and --redo amend a run, whose settings they start from."""
    if "out" not in typed or not (typed["out"] / labels.MANIFEST).exists():
        raise UserError("--drop and --redo amend curated labels; give their folder as --out")
    data, splits = labels.read_manifest(typed["out"])
    settings: Overrides = read_record(typed["out"]).get("settings", {})
    if "preset" in typed:  # a new preset's networks replace the earlier ones
        settings = {key: settings[key] for key in in_no_preset if key in settings}
    return settings | {"data": data, "splits": splits}


def choose_methods(typed: Overrides, split: Split) -> list[str]:
    if "method" in typed:
        return list(dict.fromkeys(typed["method"]))
    tracks = (track for scene in split.scenes for _, _, track in scene.each_track())
    has_videos = not split.is_benchmark and any(len(track.known) > 1 for track in tracks)
    return ["joint"] if has_videos else ["ccmp"]


def check_outlines(typed: Overrides, refine: bool | None) -> None:
    if not refine:
        refuse(typed, ["sam"], "does nothing without --refine")


def tasks_of(split: Split) -> set[str]:
    """The directions in which it is asked, such as "ego-exo"."""
    tasks = set()
    for scene in split.scenes:
        for name in scene.tracks:
            tasks |= {scene.task(*cameras) for cameras in scene.camera_pairs(name)}
    return tasks


def photos_to_score(typed: Overrides, split: Split) -> Split:
    refuse(typed, ["objects", "sequence", "memories", "full_quality"], "is for the video methods")
    if not any(scene.queries() for scene in split.scenes):
        raise UserError(
            f"{describe(split)} has no object to look for in a second view; check its masks"
        )
    return with_strangers(split) if typed.get("elsewhere") else split


def videos_to_score(typed: Overrides, split: Split, methods: list[str]) -> Split:
    """The split, with any photos among its videos listed as skipped."""
    if "ccmp" in methods:
        raise UserError("ccmp has other metrics than the video methods; evaluate it on its own")
    if "xtrack" in methods and len(methods) > 1:
        raise UserError("xtrack takes other weights than the other methods; evaluate it on its own")
    refuse(typed, ["elsewhere"], "is for photos, or --method ccmp")
    if not any(list_tasks(scene, typed.get("objects")) for scene in split.scenes):
        raise UserError(f"{split.name} has no object labelled in two frames; use --method ccmp")
    if split.is_benchmark:
        return split
    photos = [s.name for s in split.scenes if s.queries() and not list_tasks(s)]
    skipped = dict.fromkeys(photos, "photos: --method ccmp scores them")
    return replace(split, skipped=split.skipped | skipped)
