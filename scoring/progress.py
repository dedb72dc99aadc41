"""Results kept as they are made, so that a killed evaluation resumes."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from tqdm import tqdm

from common.errors import Unreadable
from common.runtime import Runtime
from formats.checksums import Read, digest, outline, still_gives, watching
from formats.journal import Journal
from formats.record import Scene, Split
from scoring.lanes import in_two_lanes, suits_two_lanes
from scoring.sharing import share_out

Jobs = Iterable[tuple[str, Callable[[], list[Any]]]]  # a name, and work that gives rows for JSON


class Worked(NamedTuple):
    rows: list[Any]
    fault: str | None  # why part of the scene is missing


def finished_jobs(journal: Journal, scene: Scene) -> dict[str, list[Any]]:
    """Each one's rows. There are none if anything that they read has changed since."""
    done = {}
    noted: dict[Read, int] = {}
    for name, reads, rows in journal.kept:
        done[name] = rows
        noted |= {tuple(read): checksum for read, checksum in reads}
    if still_gives(scene, noted):
        return done
    tqdm.write(f"{scene.name} has changed, and is done again")
    journal.clear()
    return {}


def work_on(
    jobs: Callable[[Scene], Jobs], folder: Path, stop: Event, scene: Scene, bar: tqdm
) -> Worked:
    journal = Journal(folder / f"{digest(scene.name)}.jsonl", [scene.name, outline(scene)])
    done = finished_jobs(journal, scene)
    rows = []
    fault = None
    with watching(scene) as noted:
        for name, work in jobs(scene):
            if stop.is_set():
                break
            if name not in done:
                try:
                    done[name] = json.loads(json.dumps(work()))  # as a resumed run would read them
                except Unreadable as error:
                    tqdm.write(f"skipping part of {scene.name}: {error}")
                    fault = f"damaged in part: {error}"
                    continue
                journal.add([name, list(noted.items()), done[name]])
                noted.clear()
            rows += done[name]
            bar.update(len(done[name]))
    return Worked(rows, fault)


def work_through(
    split: Split,
    jobs: Callable[[Scene], Jobs],
    count: Callable[[Scene], int],
    folder: Path,
    runtime: Runtime,
    threads: bool = False,
) -> tuple[list[Any], Split]:
    """The ranks share the scenes. All return every row, in order, as JSON gives it back, and the
    split with whatever could not be read listed as skipped.

    count: how many rows a scene will give.
    threads: whether two scenes' jobs may run at once in one process.
    """
    if any(folder.glob("*.jsonl")):
        runtime.print0("resuming: results are kept where their pictures and masks are the same")
    stop = Event()
    work = partial(work_on, jobs, folder, stop)
    if threads and suits_two_lanes(split.scenes, count, runtime):
        worked = in_two_lanes(split.scenes, work, count, stop)
    else:
        worked = share_out(split.scenes, work, count, runtime)
    every_row = []
    skipped = dict(split.skipped)
    for scene, (rows, fault) in zip(split.scenes, worked, strict=True):
        every_row += rows
        if fault:
            skipped[scene.name] = fault
    return every_row, replace(split, skipped=dict(sorted(skipped.items())))
