import errno
import os
import shutil
from pathlib import Path

import pytest

from common import files
from common.errors import CannotWrite, UserError
from common.files import LARGE, atomic, cached, fingerprint, read_json, write_json


@pytest.mark.parametrize("size", [100, LARGE + 100])
def test_a_fingerprint_follows_the_bytes_and_not_the_place_or_the_time(size):
    path = Path("a/weights.safetensors")
    path.parent.mkdir()
    path.write_bytes(bytes(size))
    of_file, of_folder = fingerprint(path), fingerprint(path.parent)
    copy = shutil.copytree("a", Path("b"), copy_function=shutil.copy)
    (copy / ".DS_Store").write_text("x")
    assert (fingerprint(copy / path.name), fingerprint(copy)) == (of_file, of_folder)

    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(size // 2)
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (copy / path.name).rename(copy / "other")
    assert fingerprint(path) != of_file and fingerprint(copy) != of_folder


def test_a_huge_video_is_sampled_and_large_files_are_read_once(monkeypatch):
    with open("a.mp4", "wb") as file:
        file.truncate(10**12)  # which takes no room
    before = fingerprint(Path("a.mp4"))
    with open("a.mp4", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    after = fingerprint(Path("a.mp4"))
    monkeypatch.setattr(files, "digest", None)
    assert before != after == fingerprint(Path("a.mp4"))
    os.remove("a.mp4")


def fill_the_disk(path):
    path.write_text("half")
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_is_named_and_the_earlier_file_stays():
    write_json(Path("a.json"), 1)
    with pytest.raises(CannotWrite, match="a.json .No space"), atomic(Path("a.json")) as partial:
        fill_the_disk(partial)
    assert os.listdir() == ["a.json"] and read_json(Path("a.json")) == 1


def test_a_cache_that_cannot_be_written_is_named_but_not_blamed_for_an_input(monkeypatch):
    monkeypatch.setenv("CROSSVIEW_CACHE", "cache")
    with pytest.raises(CannotWrite, match="the cache cache .No space.*CROSSVIEW_CACHE"):
        cached("entry", fill_the_disk)
    with pytest.raises(FileNotFoundError):
        cached("entry", lambda _: Path("absent").read_text())
    Path("large").write_bytes(bytes(LARGE + 1))
    expected = fingerprint(Path("large"))
    monkeypatch.setenv("CROSSVIEW_CACHE", "large/cache")  # no user can make this folder
    with pytest.raises(CannotWrite, match="large/cache.*CROSSVIEW_CACHE"):
        cached("entry", Path.touch)
    assert fingerprint(Path("large")) == expected


def test_json_keeps_a_name_that_is_not_utf_8():
    names = ["Küche", os.fsdecode(b"K\xfcche")]
    write_json(Path("a.json"), names)
    assert read_json(Path("a.json")) == names and "Küche" in Path("a.json").read_text("utf-8")


def test_json_that_is_too_deep_too_large_or_beyond_memory_is_refused():
    def no_memory(_):
        raise MemoryError

    path = Path("a.json")
    path.write_text("[" * 10**6)
    with pytest.raises(UserError, match="nested too deeply"):
        read_json(path)
    path.write_text("{}")
    with pytest.raises(UserError, match="does not fit in memory"):
        read_json(path, no_memory)
    os.truncate(path, files.JSON_LIMIT + 1)
    with pytest.raises(UserError, match="16 GB limit"):
        read_json(path)
    path.unlink()
