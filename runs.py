"""The output folder: start a run in it, resume the one it holds, or refuse to replace another."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, FileLock, Timeout

from config import OutputConfig
from errors import Refusal
from formats.files import read_json, remove, write_json

if TYPE_CHECKING:  # rendering scenes should not wait for torch
    from runtime import Runtime

RECORD = "run.json"  # a run's settings, the names that it writes, and whether it has finished


@contextmanager
def open_run(
    cfg: OutputConfig,
    name: str,
    settings: dict[str, Any],
    outputs: list[str],
    inputs: Sequence[Path | None] = (),
    runtime: "Runtime | None" = None,
    amend: bool = False,
) -> Iterator[Path]:
    """Yields the folder, and marks the run finished if the block ends without an error.

    name: of the default folder. settings: all that decides the results. outputs: the files and
    folders that the run writes. inputs: what it reads, which it must never replace.
    amend: add to the run that the folder holds, whose record stays as it is.
    """
    record = {"settings": json.loads(json.dumps(settings, default=str)), "outputs": outputs}
    lock, folder = None, Path()
    if runtime is None or runtime.rank == 0:
        for folder in [cfg.out] if cfg.out else numbered(name):
            try:
                lock = lock_folder(folder)
                if not amend:
                    claim(folder, record, cfg.overwrite, [p.resolve() for p in inputs if p])
                break
            except Taken as reason:
                if lock:
                    lock.release()
                if cfg.out:
                    raise
                if not read_record(folder).get("finished"):  # the user may have meant to resume it
                    print(f"not resuming: {str(reason).partition(';')[0]}")
    if runtime:
        folder = runtime.gather(folder)[0]
    try:
        yield folder
        if lock and not amend:
            write_json(folder / RECORD, record | {"finished": True})
    finally:
        if lock:
            lock.release()


class Taken(Refusal):
    """The folder belongs to another run."""


def numbered(name: str) -> Iterator[Path]:
    """runs/name, runs/name-2, and so on."""
    return (Path("runs", name if n == 1 else f"{name}-{n}") for n in itertools.count(1))


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD) if (folder / RECORD).exists() else {}
    return record if isinstance(record, dict) and {"settings", "outputs"} <= set(record) else {}


def same_data(settings: dict[str, Any], data: Sequence[Path]) -> bool:
    """Whether a run's --data is this one, however either is spelled."""
    return [Path(root).resolve() for root in settings.get("data", [])] == [
        root.resolve() for root in data
    ]


def training_runs(
    method: str, stage: int, data: Sequence[Path], finished: bool = True
) -> list[tuple[Path, dict[str, Any]]]:
    """Those in runs/, with their settings: first the runs on this data, and the newest first."""
    found = []
    for path in sorted(Path("runs").glob(f"*/{RECORD}"), key=lambda p: -p.stat().st_mtime):
        record = read_record(path.parent)
        settings, done = record.get("settings", {}), record.get("finished", False)
        if (settings.get("method"), settings.get("stage"), done) == (method, stage, finished):
            found.append((path.parent, settings))
    return sorted(found, key=lambda run: not same_data(run[1], data))


def lock_folder(folder: Path) -> BaseFileLock:
    if folder.exists() and not folder.is_dir():
        raise Taken(f"{folder} is a file; give --out a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise Taken(f"another process is writing to {folder}; choose another --out") from None
    return lock


def claim(folder: Path, record: dict[str, Any], overwrite: bool, inputs: list[Path]) -> None:
    held = read_record(folder)
    if not held and (folder / RECORD).exists():
        raise Taken(f"{folder / RECORD} is another program's; choose another --out")
    ours = [folder / Path(name).name for name in held.get("outputs", [])]
    # A setting that was added since the run began is not a change.
    changed = [k for k, v in held.get("settings", {}).items() if record["settings"].get(k) != v]
    resumes = held and not changed and not held.get("finished")
    if not resumes:
        present = [p for p in {*ours, *(folder / n for n in record["outputs"])} if p.exists()]
        for path in present:
            if path not in ours:
                raise Taken(f"{path} exists and is not from a run; move it or choose another --out")
            if any(s.is_relative_to(path.resolve()) or s == folder.resolve() for s in inputs):
                raise Taken(f"{path} is an input of this run; choose another --out")
        if present and not overwrite:
            what = f"another run (its {changed[0]} differs)" if changed else "a finished run"
            raise Taken(f"{folder} holds {what}; choose another --out, or add --overwrite")
        for path in present:
            remove(path)
    for partial in folder.glob(".partial-*"):  # left by a kill during a write
        remove(partial)
    write_json(folder / RECORD, record)
