"""Small files: atomic writes, JSON, listing, and the cache folder."""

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

from common.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write a file or folder at the path that this yields; it appears at `path` only when whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield partial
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
    try:
        return json.loads(path.read_bytes(), object_hook=hook)
    except ValueError as error:
        raise UserError(f"{path} is cut short or is not JSON ({error}); get it again") from None


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=indent, ensure_ascii=False) + "\n", "utf-8")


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


def cache_folder() -> Path:
    """Where rendered scenes, indexes and extracted frames are kept. Deleting it loses only time."""
    return Path(os.environ.get("CROSSVIEW_CACHE") or Path.home() / ".cache" / "crossview")


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The cache's entry of this name. One process builds it if it is missing; the rest wait."""
    path = cache_folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with atomic(path) as partial:
                    build(partial)
    return path


def fingerprint(*paths: Path) -> str:
    """A short name that changes when one of these files is replaced, moved or removed."""
    facts = [(p.resolve(), p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.exists()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
