"""Which code is running, for a run's record."""

import subprocess
from pathlib import Path
from typing import Any

from common.files import fingerprint

ROOT = Path(__file__).resolve().parents[1]
METHODS = ["model.py", "dit.py", "flow.py", "losses.py", "data.py", "small/*.py"]


def git(*words: str) -> str | None:
    """None for an installed package, even one inside another project's checkout."""
    if not (ROOT / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "-C", str(ROOT), *words]
    try:
        done = subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def methods_fingerprint() -> str:
    """Of the code that defines the networks, the losses and the training examples."""
    return fingerprint(*(path for pattern in METHODS for path in sorted(ROOT.glob(pattern))))


def describe_source() -> dict[str, Any]:
    """modified: whether any Python file differs from the commit, or is new."""
    changes = git("status", "--porcelain", "--", "*.py")
    return {
        "commit": git("rev-parse", "HEAD"),
        "modified": None if changes is None else bool(changes),
        "methods": methods_fingerprint(),
    }
