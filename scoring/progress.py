"""Work shared between ranks, and kept as it is done, so that a killed evaluation resumes."""

import json
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.errors import Unreadable
from common.runtime import Runtime
from formats.record import Scene, Split

Jobs = Iterable[tuple[str, Callable[[], list[Any]]]]  # a name, and work that gives rows for JSON


def read_journals(folder: Path) -> dict[tuple[str, str], list[Any]]:
    """The rows of each finished job, by its scene and name. Each line holds one job."""
    done = {}
    for path in folder.glob("*.jsonl"):
        whole_lines = path.read_text().split("\n")[:-1]  # a kill may have cut the last one short
        for line in whole_lines:
            scene, name, rows = json.loads(line)
            done[scene, name] = rows
    return done


def work_through(
    split: Split,
    jobs: Callable[[Scene], Jobs],
    count: Callable[[Scene], int],
    folder: Path,
    runtime: Runtime,
) -> tuple[list[Any], Split]:
    """Each rank takes some of the scenes. All return every row, in order, as JSON gives it back,
    and the split with whatever could not be read listed as skipped.

    count: how many rows a scene will give.
    """
    folder.mkdir(parents=True, exist_ok=True)
    done = read_journals(folder)
    runtime.gather(None)  # so that no rank takes another's fresh work for an earlier run's
    if done:
        kept = sum(len(rows) for rows in done.values())
        runtime.print0(f"resuming with {kept} results kept")
    mine = runtime.shard(split.scenes)
    results: dict[str, list[Any]] = {scene.name: [] for scene in mine}
    skipped = dict(split.skipped)
    bar = tqdm(total=sum(count(scene) for scene in mine), disable=runtime.hides_bars)
    with bar, open(folder / f"{uuid.uuid4().hex}.jsonl", "w") as journal:
        for scene in mine:
            for name, work in jobs(scene):
                rows = done.get((scene.name, name))
                if rows is None:
                    try:
                        line = json.dumps([scene.name, name, work()])
                    except Unreadable as error:
                        tqdm.write(f"skipping part of {scene.name}: {error}")
                        skipped[scene.name] = f"damaged in part: {error}"
                        continue
                    print(line, file=journal, flush=True)
                    _, _, rows = json.loads(line)  # just as a resumed run would read them
                results[scene.name] += rows
                bar.update(len(rows))
    for their_results, their_skipped in runtime.gather((results, skipped)):
        results |= their_results
        skipped |= their_skipped
    every_row = [row for scene in split.scenes for row in results[scene.name]]
    return every_row, replace(split, skipped=dict(sorted(skipped.items())))
