"""The output folder: start a run in it, resume the one it holds, or refuse to replace another."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, FileLock, Timeout

from common.errors import UserError
from common.files import read_json, remove, write_json
from common.flags import flag

if TYPE_CHECKING:  # rendering scenes should not wait for torch
    from common.runtime import Runtime

RECORD = "run.json"  # a run's settings, the names that it writes, and whether it has finished


@dataclass(frozen=True)
class OutputConfig:
    """Output"""

    out: Path | None = flag(None, "folder for the results (default: a new one under runs/)")
    overwrite: bool = flag(False, "replace the run that --out holds")


class FolderInUse(UserError):
    """The folder belongs to another run."""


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
    lock = None
    folder = Path()
    if runtime is None or runtime.is_main:
        candidates = [cfg.out] if cfg.out else numbered(name)
        for folder in candidates:
            try:
                lock = lock_folder(folder)
                if not amend:
                    claim(folder, record, cfg.overwrite, [p.resolve() for p in inputs if p])
                break
            except FolderInUse as reason:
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


def numbered(name: str) -> Iterator[Path]:
    """runs/name, runs/name-2, and so on."""
    yield Path("runs", name)
    for n in itertools.count(2):
        yield Path("runs", f"{name}-{n}")


def read_record(folder: Path) -> dict[str, Any]:
    """Empty if the folder holds no run of ours."""
    if not (folder / RECORD).exists():
        return {}
    record = read_json(folder / RECORD)
    is_ours = isinstance(record, dict) and "settings" in record and "outputs" in record
    return record if is_ours else {}


def lock_folder(folder: Path) -> BaseFileLock:
    if folder.exists() and not folder.is_dir():
        raise FolderInUse(f"{folder} is a file; give --out a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUse(f"another process is writing to {folder}; choose another --out") from None
    return lock


def claim(folder: Path, record: dict[str, Any], overwrite: bool, inputs: list[Path]) -> None:
    """Make the folder this run's. An unfinished run with the same settings keeps its files."""
    held = read_record(folder)
    if not held and (folder / RECORD).exists():
        raise FolderInUse(f"{folder / RECORD} is another program's; choose another --out")
    # A setting that was added since the run began is not a change. One that was removed is.
    changed = [k for k, v in held.get("settings", {}).items() if record["settings"].get(k) != v]
    resumes = held and not changed and not held.get("finished")
    if not resumes:
        old = {folder / Path(name).name for name in held.get("outputs", [])}
        new = {folder / name for name in record["outputs"]}
        present = [path for path in old | new if path.exists()]
        for path in present:
            if path not in old:
                raise FolderInUse(
                    f"{path} exists and is not from a run; move it or choose another --out"
                )
            if any(s.is_relative_to(path.resolve()) or s == folder.resolve() for s in inputs):
                raise FolderInUse(f"{path} is an input of this run; choose another --out")
        if present and not overwrite:
            what = f"another run (its {changed[0]} differs)" if changed else "a finished run"
            raise FolderInUse(f"{folder} holds {what}; choose another --out, or add --overwrite")
        for path in present:
            remove(path)
    for leftover in folder.glob(".partial-*"):  # from a kill during a write
        remove(leftover)
    write_json(folder / RECORD, record)
