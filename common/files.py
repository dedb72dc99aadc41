"""Files: atomic writes, JSON, listing, the cache folder, and fingerprints."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from common.errors import CannotWrite, UserError
from common.written import LOCK, PARTIAL, announce

JSON_LIMIT = 16 * 10**9  # bytes
LARGE = 2**22  # bytes, from which a fingerprint avoids reading everything every time
SAMPLE = 2**14  # bytes
SAMPLED = (".mp4", ".mov", ".mkv", ".webm")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """If the block cannot write at this path, the error says where and what to do."""
    try:
        yield
    except CannotWrite:
        raise
    except OSError as error:
        culprit = Path(str(error.filename or path))
        is_temporary = PARTIAL in str(culprit) or culprit.name.endswith(LOCK)
        if not is_temporary and not path.is_relative_to(culprit):
            raise  # it is about an input
        if not error.filename and error.errno not in (None, *DISK_FULL):
            raise
        cause = error.strerror or error
        if path.is_relative_to(cache_folder()):
            raise CannotWrite(
                f"cannot write to the cache {cache_folder()} ({cause}); "
                "make room there, or set CROSSVIEW_CACHE to another folder"
            ) from None
        raise CannotWrite(
            f"cannot write {path} ({cause}); make room there, or choose another --out"
        ) from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write a file or folder at the path that this yields; it appears at `path` only when whole."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}{path.suffix}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            announce(partial, path)
            partial.replace(path)
        finally:
            remove(partial)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_json(path: Path, hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    if not path.is_file():
        raise UserError(f"{path} does not exist; check the path")
    if path.stat().st_size > JSON_LIMIT:
        raise UserError(
            f"{path} is over the {JSON_LIMIT // 10**9} GB limit of JSON; check the path"
        )
    try:
        return json.loads(path.read_bytes(), object_hook=hook)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to read; check the path") from None
    except MemoryError:
        raise UserError(f"{path} does not fit in memory; use a machine with more") from None
    except ValueError as error:
        raise UserError(f"{path} is cut short or is not JSON ({error}); get it again") from None


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    text = json.dumps(content, indent=indent, ensure_ascii=False) + "\n"
    with atomic(path) as partial:  # a file name that is not UTF-8 comes out as JSON's own escapes
        partial.write_text(text, "utf-8", errors="backslashreplace")


def listing(folder: Path) -> list[Path]:
    """A folder's entries in natural order (2.jpg before 10.jpg), without the hidden ones."""

    def natural(path: Path) -> list[Any]:
        parts = re.split(r"(\d+)", path.name.lower())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)]

    return sorted((p for p in sorted(folder.iterdir()) if p.name[0] != "."), key=natural)


def file_name(text: str) -> str:
    """Users' text as one part of a path: what a file system would act on is percent-encoded."""
    return re.sub(
        r'[\x00-\x1f%/\\:*?"<>|]|^\.', lambda m: quote(m[0], "").replace(".", "%2E"), text
    )


@contextmanager
def utf8_alias(path: Path) -> Iterator[Path]:
    """Another path to the file, if its own is not UTF-8, which safetensors cannot open."""
    if os.fsencode(path) == str(path).encode(errors="replace") or not path.is_file():
        yield path
        return
    with open(path, "rb") as file:
        yield Path("/dev/fd", str(file.fileno()))


def cache_folder() -> Path:
    """Where rendered scenes, indexes and extracted frames are kept. Deleting it loses only time."""
    return Path(os.environ.get("CROSSVIEW_CACHE") or Path.home() / ".cache" / "crossview")


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's entry of this name. One process builds it if it is missing; the rest wait."""
    path = cache_folder() / name
    with writing(path):
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}{LOCK}")):
            if not path.exists():
                with atomic(path) as partial:
                    build(partial)
    return path


def stamp(*paths: Path) -> str:
    """A name for a cache's entry, from these files' places, sizes and times. It reads none."""
    facts = [(p.resolve(), p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.exists()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def fingerprint(*paths: Path) -> str:
    """A short name for what these files and folders hold, wherever they are and however old.

    The cache remembers it for large inputs, which are read again only once they have been touched.
    """
    named = [pair for i, path in enumerate(paths) for pair in contents(path, f"{i}/")]

    def compute() -> str:
        digests = [(name, digest(file)) for name, file in named]
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:16]

    stats = [(name, file.stat()) for name, file in named]
    if sum(stat.st_size for _, stat in stats) <= LARGE:
        return compute()
    touched = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    key = hashlib.sha256(repr([stamp(*paths), touched]).encode()).hexdigest()[:32]
    try:
        return cached(f"fingerprints/{key}", lambda path: path.write_text(compute())).read_text()
    except CannotWrite:
        return compute()


def contents(path: Path, prefix: str) -> list[tuple[str, Path]]:
    """The file itself, or all that a reader finds in a folder: links count, hidden files do not.

    Each comes with its name from `path`, after the prefix.
    """
    if not path.is_dir():
        return [(f"{prefix}.", path)] if path.is_file() else []
    found = []
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):  # it needs no stat
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            found.append((prefix + entry.name, path / entry.name))
        else:
            found += contents(path / entry.name, f"{prefix}{entry.name}/")
    return found


def digest(file: Path) -> str:
    """Of every byte, except in a large video, which no edit leaves the same in 16 places."""
    size = file.stat().st_size
    hasher = hashlib.sha256(str(size).encode())
    with open(file, "rb") as stream:
        if size > LARGE and file.suffix.lower() in SAMPLED:
            for i in range(16):  # from its first bytes to its last
                stream.seek((size - SAMPLE) * i // 15)
                hasher.update(stream.read(SAMPLE))
        else:
            for block in iter(lambda: stream.read(2**20), b""):
                hasher.update(block)
    return hasher.hexdigest()
