"""Render two-camera scenes with exact masks, in the folder layout. The renderer is in render/.

crossview scenes --out my-photos --count 20
crossview scenes --out my-videos --count 4 --frames 60
"""

from dataclasses import asdict

from common.errors import run_script
from common.flags import override, parse
from common.runs import OutputConfig, open_run
from render.dataset import SceneConfig, scene_name, write_scenes


def main() -> None:
    typed = parse(__doc__, SceneConfig, OutputConfig)
    cfg = override(SceneConfig(), typed)
    names = [scene_name(cfg.seed, number) for number in range(cfg.count)]
    with open_run(override(OutputConfig(), typed), "scenes", asdict(cfg), names) as out:
        write_scenes(out, cfg)
    print(f"wrote {cfg.count} scenes to {out}")


if __name__ == "__main__":
    run_script(main)
