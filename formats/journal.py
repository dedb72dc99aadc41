"""A file that grows by a line of JSON for each piece of work, so that a killed run can resume."""

import json
import os
from pathlib import Path
from typing import Any

from common.files import atomic, writing


class Journal:
    """Its first line is a heading. The lines of an earlier run are kept only under the same one."""

    def __init__(self, path: Path, heading: Any) -> None:
        self.path = path
        self.first_line = json.dumps(heading).encode() + b"\n"
        self.kept: list[Any] = []
        text = path.read_bytes() if path.exists() else b""
        if not text.startswith(self.first_line):
            self.clear()
            return
        whole = len(self.first_line)
        for line in text.split(b"\n")[1:-1]:  # a kill may have cut the last one short
            try:
                self.kept.append(json.loads(line))
            except ValueError:  # as after a power cut
                break
            whole += len(line) + 1
        os.truncate(path, whole)

    def clear(self) -> None:
        with atomic(self.path) as partial:
            partial.write_bytes(self.first_line)
        self.kept = []

    def add(self, entry: Any) -> None:
        with writing(self.path), open(self.path, "ab") as file:
            file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
