"""Work shared between ranks, and kept as it is done, so that a killed evaluation resumes."""

import json
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from errors import Unreadable
from formats.record import Scene, Split
from runtime import Runtime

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
) -> list[Any]:
    """Each rank takes some of the scenes. All return every row, in order, as JSON gives it back.

    count: how many rows a scene will give. What cannot be read is added to `split.skipped`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    done, mine = read_journals(folder), split.scenes[runtime.rank :: runtime.world]
    runtime.gather(None)  # so that no rank takes another's fresh work for an earlier run's
    if done:
        runtime.say(f"resuming with {sum(map(len, done.values()))} results kept")
    results: dict[str, list[Any]] = {scene.name: [] for scene in mine}
    bar = tqdm(total=sum(map(count, mine)), disable=True if runtime.rank else None)
    with bar, open(folder / f"{uuid.uuid4().hex}.jsonl", "w") as journal:
        for scene in mine:
            for name, work in jobs(scene):
                if (rows := done.get((scene.name, name))) is None:
                    try:
                        print(
                            line := json.dumps([scene.name, name, work()]), file=journal, flush=True
                        )
                        rows = json.loads(line)[2]
                    except Unreadable as error:
                        tqdm.write(f"skipping part of {scene.name}: {error}")
                        split.skipped[scene.name], rows = f"damaged in part: {error}", []
                results[scene.name] += rows
                bar.update(len(rows))
    for their_results, skipped in runtime.gather((results, split.skipped)):
        results |= their_results
        split.skipped = dict(sorted((split.skipped | skipped).items()))
    return [row for scene in split.scenes for row in results[scene.name]]
