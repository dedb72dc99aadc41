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
    """Each line holds one job. A kill may have cut a file's last line short."""
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().split("\n")[:-1])
    return {(scene, name): rows for scene, name, rows in map(json.loads, lines)}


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
        runtime.print0(f"resuming with {sum(map(len, done.values()))} results kept")
    mine = runtime.shard(split.scenes)
    results: dict[str, list[Any]] = {scene.name: [] for scene in mine}
    skipped = dict(split.skipped)
    bar = tqdm(total=sum(map(count, mine)), disable=runtime.hides_bars)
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
                    rows = json.loads(line)[2]
                results[scene.name] += rows
                bar.update(len(rows))
    for their_results, their_skipped in runtime.gather((results, skipped)):
        results |= their_results
        skipped |= their_skipped
    every_row = [row for scene in split.scenes for row in results[scene.name]]
    return every_row, replace(split, skipped=dict(sorted(skipped.items())))
