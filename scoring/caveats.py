"""What the reader of a result must know before quoting it. Each caveat is one sentence."""

from pathlib import Path

from formats.record import Split
from formats.splits import small_copies
from scoring.videos import MAX_FRAMES, list_tasks, whole_track

# In the benchmark's lists. Its train list had 821 takes, of which 66 were withdrawn.
BENCHMARK_TAKES = (821, 755, 201, 295)


def of_takes(split: Split) -> list[str]:
    caveats = []
    takes = {scene.name for scene in split.scenes} | split.skipped.keys()
    if split.has_submission and len(takes) not in BENCHMARK_TAKES:
        caveats.append(
            f"these {len(takes)} takes are not the benchmark's list, its split.json, which has "
            "201 for val and 295 for test"
        )
    small = small_copies(split)
    if small:
        caveats.append(
            f"{len(small)} takes, such as {min(small)}, were read from 448-pixel copies, "
            "which are smaller than the paper's frames"
        )
    return caveats


def of_checkpoint(
    split: Split, checkpoint: Path, seen: tuple[list[str], list[str]] | None
) -> list[str]:
    """seen: the scenes that trained it and those that chose it, or None if it does not say."""
    if checkpoint.suffix in (".pth", ".pt"):
        caveats = [
            "the authors' checkpoint saw almost no absent objects, so its confidence, and every "
            "figure that rests on it, such as VA, means next to nothing"
        ]
        if split.has_submission:
            caveats.append("its authors trained on 200 pairs of val, and chose it on 200 of test")
        return caveats
    if seen is None:
        return ["the checkpoint does not record its scenes, so these may have trained or chosen it"]
    return [
        f"{len(names)} of these {len(split.scenes)} scenes {did} the checkpoint, such as "
        f"{names[0]}, so expect less on new ones"
        for did, names in zip(("trained", "chose"), seen, strict=True)
        if names
    ]


def of_tracks(split: Split, objects: int | None) -> list[str]:
    lengths = [
        len(whole_track(scene, task, split.every_frame))
        for scene in split.scenes
        for task in list_tasks(scene, objects)
    ]
    long = sum(length > MAX_FRAMES for length in lengths)
    caveats = []
    if long:
        caveats.append(
            f"{long} of {len(lengths)} tracks have more than {MAX_FRAMES} frames, and are scored "
            "on a window of consecutive frames from the query"
        )
    if not split.every_frame:
        caveats.append(
            "this layout holds only the labelled frames, so motion is faster than the trackers "
            "were trained on; give Ego-Exo4D as downloaded"
        )
    return caveats
