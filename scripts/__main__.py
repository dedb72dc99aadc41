"""The installed command: `crossview predict ...` runs predict.py, and so on for every script."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
AT_THE_TOP = ("predict", "train", "evaluate", "curate")
IN_SCRIPTS = ("scenes", "compare", "ablate", "bench", "explain", "calibrate", "prepare_wan")
COMMANDS = AT_THE_TOP + IN_SCRIPTS


def main() -> None:
    usage = f"usage: crossview {{{','.join(COMMANDS)}}} [--help] [flags]"
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(usage)
        return
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(usage)
    name = sys.argv.pop(1)

    # A checkout's files import each other by plain names. A wheel's do not: see build_wheel.py.
    is_checkout = not (ROOT / "__init__.py").exists()
    if is_checkout:
        sys.path.insert(0, str(ROOT))
    if name in IN_SCRIPTS:  # the others do this themselves
        from common.startup import before_imports

        before_imports()
    # Spawned workers import the script again by its path, which run_module would not give them.
    folder = ROOT if name in AT_THE_TOP else ROOT / "scripts"
    runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
