"""The output folder: start a run in it, resume the one it holds, or refuse to replace another."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, FileLock, Timeout

from common.errors import UserError
from common.files import read_json, remove, write_json, writing
from common.flags import flag
from common.source import describe_source
from common.written import (
    GROWING,
    LIST,
    LOCK,
    PARTIAL,
    adopt,
    files_in,
    listing_writes,
    own_files,
    remove_own,
)

if TYPE_CHECKING:  # rendering scenes should not wait for torch
    from common.runtime import Runtime

RECORD = "run.json"  # a run's settings, the names that it writes, and whether it has finished
DESKTOP_FILES = (".DS_Store", "._", "Thumbs.db")  # a file browser leaves them, and they may stay
Settings = dict[str, Any]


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
    settings: Settings,
    outputs: list[str],
    inputs: Sequence[Path | None] = (),
    runtime: "Runtime | None" = None,
    amend: bool = False,
    contents: Settings | None = None,
    notes: Settings | None = None,
    upgrade: Callable[[Settings], Settings] = dict,
    repeatable: bool = False,
) -> Iterator[Path]:
    """Yields the folder, and marks the run finished if the block ends without an error.

    name: of the default folder. settings: all that decides the results. outputs: the files and
    folders that the run writes. inputs: what it reads, which it must never replace or write into.
    amend: add to the run that the folder holds, whose record stays as it is.
    contents: for settings that name an input, its fingerprint, which is compared in their place.
    notes: recorded beside the commit, and like it free to differ when the run resumes.
    upgrade: puts the settings of a record without contents into today's terms.
    repeatable: the run brings its own results up to date, so even a finished one resumes.
    """
    record = as_json({"settings": settings, "contents": contents or {}, "outputs": outputs})
    sources = with_datasets([path.resolve() for path in inputs if path])
    is_main = runtime is None or runtime.is_main

    def take(folder: Path) -> BaseFileLock:
        check_outside(folder, sources)
        with ExitStack() as on_refusal:
            lock = lock_folder(folder)
            on_refusal.callback(lock.release)
            if not amend:
                starts = claim(folder, record, cfg.overwrite, sources, upgrade, repeatable)
                start = as_json(describe_source() | (notes or {}))
                record["starts"] = starts if start in starts[-1:] else [*starts, start]
                write_json(folder / RECORD, record)
            on_refusal.pop_all()
        return lock

    with ExitStack() as stack:
        outcome: Path | Exception = Path()
        if is_main:
            try:
                outcome, lock = first_free(cfg.out, name, take)
                stack.callback(lock.release)
            except (UserError, OSError) as refusal:
                outcome = refusal
        folder = runtime.gather(outcome)[0] if runtime else outcome
        if isinstance(folder, Exception):  # on every rank, so that none is left waiting
            raise folder
        stack.enter_context(listing_writes(folder))
        yield folder
        if is_main and not amend:
            write_json(folder / RECORD, record | {"finished": True})


def as_json(content: Settings) -> Settings:
    """As it will be read back."""
    return json.loads(json.dumps(content, default=str))


def first_free(
    out: Path | None, name: str, take: Callable[[Path], BaseFileLock]
) -> tuple[Path, BaseFileLock]:
    """The folder that was asked for, or else the first default one that can be taken."""
    if out:
        return out, take(out)
    folders = numbered(name)
    while True:
        folder = next(folders)
        try:
            return folder, take(folder)
        except FolderInUse as reason:
            if not read_record(folder).get("finished"):  # the user may have meant to resume it
                print(f"not resuming: {str(reason).partition(';')[0]}")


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
    lock = FileLock(folder / LOCK, timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise FolderInUse(
                f"another process is writing to {folder}; choose another --out"
            ) from None
    return lock


def with_datasets(inputs: list[Path]) -> list[Path]:
    """Curated labels stand for the dataset that their manifest names (formats/labels.py) too."""
    datasets = []
    for path in inputs:
        manifest = read_json(path / "labels.json") if (path / "labels.json").is_file() else None
        if isinstance(manifest, dict) and isinstance(manifest.get("data"), str):
            datasets.append((path / manifest["data"]).resolve())
    return inputs + datasets


def check_outside(folder: Path, inputs: list[Path]) -> None:
    for source in inputs:
        is_model = (source / "model.safetensors").exists()  # results may lie beside their model
        if source.is_dir() and not is_model and folder.resolve().is_relative_to(source):
            raise UserError(
                f"{folder} would be written inside {source}, which is an input of this run; "
                "choose another --out"
            )


def journals(folder: Path, outputs: list[str]) -> list[Path]:
    """Those of a run that version 0.3.1 left unfinished, which has no list of its files."""
    return [file for name in outputs for file in files_in(folder / name) if file.suffix in GROWING]


def differences(
    held: Settings, record: Settings, upgrade: Callable[[Settings], Settings]
) -> list[str]:
    """A setting that was added since the run began is not a change. One that was removed is."""
    if held.get("contents"):
        theirs = held["settings"] | held["contents"]
        ours = record["settings"] | record["contents"]
    else:
        theirs = as_json(upgrade(held["settings"]))
        ours = record["settings"]
    return [name for name, value in theirs.items() if ours.get(name) != value]


def claim(
    folder: Path,
    record: Settings,
    overwrite: bool,
    inputs: list[Path],
    upgrade: Callable[[Settings], Settings],
    repeatable: bool,
) -> list[Settings]:
    """Make the folder this run's. An unfinished run with the same settings keeps its files.

    Returns the notes on that run's earlier starts.
    """
    held = read_record(folder)
    if not held and (folder / RECORD).exists():
        raise FolderInUse(f"{folder / RECORD} is another program's; choose another --out")
    old = [Path(name).name for name in held.get("outputs", [])]
    old = [name for name in old if name not in ("", "..")]
    if held and not (folder / LIST).exists():  # without a list, only its plain files are sure
        adopt(folder, [folder / name for name in old if (folder / name).is_file()])
        if not held.get("finished"):
            adopt(folder, journals(folder, old))

    changed = differences(held, record, upgrade) if held else []
    resumes = held and not changed and not held.get("finished")
    if held and not changed and repeatable:
        resumes = not overwrite
    if not resumes:
        own = replaceable(folder, old, record["outputs"], inputs)
        if own and not overwrite:
            what = f"another run (its {changed[0]} differs)" if changed else "a finished run"
            raise FolderInUse(f"{folder} holds {what}; choose another --out, or add --overwrite")
        remove_own(folder, *(folder / name for name in old))
        (folder / LIST).write_text("")
    elif repeatable:  # what it no longer writes is still its own, for --overwrite to remove
        record["outputs"] += [name for name in old if name not in record["outputs"]]
    for leftover in folder.glob(f"{PARTIAL}*"):  # from a kill during a write
        remove(leftover)
    return held.get("starts", []) if resumes else []


def replaceable(folder: Path, old: list[str], new: list[str], inputs: list[Path]) -> list[Path]:
    """The files of the folder's run. It refuses if anything else is where the new run writes."""
    own = own_files(folder, [file for name in old for file in files_in(folder / name)])
    for name in [*old, *new]:
        path = folder / name
        if path.exists() and any(source.is_relative_to(path.resolve()) for source in inputs):
            raise FolderInUse(f"{path} is an input of this run; choose another --out")
    if own and folder.resolve() in inputs:
        raise FolderInUse(f"{folder} is an input of this run; choose another --out")
    in_the_way = {file for name in new for file in files_in(folder / name)} - set(own)
    theirs = sorted(file for file in in_the_way if not file.name.startswith(DESKTOP_FILES))
    if theirs:
        what = f"it and {len(theirs) - 1} more like it," if len(theirs) > 1 else "it"
        raise FolderInUse(
            f"{theirs[0]} is not from a run, has been edited, or is from version 0.3.1 or before; "
            f"move {what} or choose another --out"
        )
    return own
