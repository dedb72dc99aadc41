"""The list of files that a run has written, which are all that may ever be deleted for it.

`files.atomic` adds each file to the list of every open run whose folder holds it. The open runs are
named in the environment, so that a run's worker processes and subcommands add to its list too.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LIST = ".written"  # a line of JSON for each write: the file's name, and its mark
LOCK = ".lock"
PARTIAL = ".partial-"  # starts the name of a file or folder until it is whole
GROWING = (".jsonl", ".unfinished")  # logs and journals, to which a run appends in place
OPEN_RUNS = "CROSSVIEW_OPEN_RUNS"


def open_runs() -> list[str]:
    return json.loads(os.environ.get(OPEN_RUNS, "[]"))


@contextmanager
def listing_writes(folder: Path) -> Iterator[None]:
    before = open_runs()
    os.environ[OPEN_RUNS] = json.dumps([*before, str(folder.resolve())])
    try:
        yield
    finally:
        os.environ[OPEN_RUNS] = json.dumps(before)


def files_in(path: Path) -> list[Path]:
    """At any depth, or the file itself. A link counts as a file, and is not followed."""
    if path.is_dir() and not path.is_symlink():
        return [file for entry in sorted(path.iterdir()) for file in files_in(entry)]
    return [path] if os.path.lexists(path) else []


def mark(file: Path) -> str:
    """Tells a file from one that the user has since edited, or put in its place."""
    if file.is_symlink():
        return "link"
    if file.suffix in GROWING:
        return "grows"
    with open(file, "rb") as stream:
        start = stream.read(2**20)
    return f"{file.stat().st_size} {hashlib.sha256(start).hexdigest()[:12]}"


def add(folder: Path, marks: dict[Path, str]) -> None:
    """marks: by each file's path from the folder."""
    lines = [json.dumps([name.as_posix(), value]) for name, value in marks.items()]
    with open(folder / LIST, "a") as stream:  # the newline comes first, after a line cut short
        stream.write("".join(f"\n{line}" for line in lines))


def adopt(folder: Path, files: Iterable[Path]) -> None:
    """List files that are already in place."""
    add(folder, {file.relative_to(folder): mark(file) for file in files})


def announce(partial: Path, path: Path) -> None:
    """List a file or folder just before it takes its name, so that no kill leaves it unlisted."""
    path = path.parent.resolve() / path.name
    for folder in map(Path, open_runs()):
        if path.is_relative_to(folder) and not is_bookkeeping(path.relative_to(folder)):
            name = path.relative_to(folder)
            add(folder, {name / f.relative_to(partial): mark(f) for f in files_in(partial)})


def is_bookkeeping(name: Path) -> bool:
    return name.name in (LIST, LOCK) or any(part.startswith(PARTIAL) for part in name.parts)


def own_files(folder: Path, files: Iterable[Path]) -> list[Path]:
    """Those that the run in this folder wrote, and that are still as it left them."""
    listed = set()
    if (folder / LIST).exists():
        for line in (folder / LIST).read_bytes().splitlines():
            with suppress(ValueError):  # a kill may have cut it short
                listed.add(tuple(json.loads(line)))
    names = {name for name, _ in listed}

    def is_own(file: Path) -> bool:
        name = file.relative_to(folder)
        if name.as_posix() in names:
            return (name.as_posix(), mark(file)) in listed
        return is_bookkeeping(name)

    return [file for file in files if is_own(file)]


def remove_own(folder: Path, *paths: Path) -> None:
    """Delete what the run in `folder` wrote at or under these, and the folders left empty."""
    for file in own_files(folder, {file for path in paths for file in files_in(path)}):
        file.unlink()
    for path in paths:
        if path.is_symlink():
            continue
        for inner, _, _ in os.walk(path, topdown=False):
            with suppress(OSError):  # it still holds something
                os.rmdir(inner)
