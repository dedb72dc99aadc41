"""Draw what a model does inside: XTrack's flow and attention, or CCMP's cycle.

python explain.py                                    the shipped XTrack, on a rendered clip
python explain.py --checkpoint A --checkpoint B      a row of attention.png for each
python explain.py --method ccmp                      the shipped CCMP, on a rendered pair
"""

import commands

if __name__ == "__main__":  # before torch loads
    commands.check(__doc__, commands.EXPLAIN)

from commands import ExplainFlags
from config import DataConfig, DeviceConfig, OutputConfig
from errors import run_script
from explain_ccmp import ccmp_figures
from explain_xtrack import xtrack_figures
from flags import override, parse
from report import draw_panels
from runs import open_run
from runtime import start
from splits import rendered, test_split

METHODS = {"ccmp": (ccmp_figures, "demo"), "xtrack": (xtrack_figures, "demo videos")}


def main() -> None:
    typed = parse(__doc__, *commands.EXPLAIN)
    flags, data = override(ExplainFlags(), typed), override(DataConfig(), typed)
    make_figures, demo = METHODS[flags.method]
    scenes = (test_split(data, None) if data.data else rendered(demo)).scenes
    with start(override(DeviceConfig(), typed)) as runtime, runtime.autocast():
        figures = make_figures(flags, scenes, runtime)
    output, settings = override(OutputConfig(), typed), vars(flags) | vars(data)
    with open_run(output, "explain", settings, list(figures), flags.checkpoint) as out:
        for name, panels in figures.items():
            draw_panels(out / name, panels)
            print(f"wrote {out / name}")


if __name__ == "__main__":
    run_script(main)
