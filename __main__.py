"""The installed command: `crossview predict ...` runs `python predict.py ...`."""

import runpy
import sys
from pathlib import Path

SCRIPTS = (
    "predict",
    "train",
    "evaluate",
    "curate",
    "calibrate",
    "explain",
    "prepare_wan",
    "scenes",
    "ablate",
    "bench",
)


def main() -> None:
    usage = f"usage: crossview {{{','.join(SCRIPTS)}}} [--help] [flags]"
    if sys.argv[1:] in (["-h"], ["--help"]):
        return print(usage)
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        sys.exit(usage)
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder))
    # Spawned workers import the script again by its path, which run_module would not give them.
    runpy.run_path(str(folder / f"{sys.argv.pop(1)}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
