"""Render two-camera scenes with exact masks, in the folder layout. The renderer is in render/.

python scenes.py --out my-photos --count 20
python scenes.py --out my-videos --count 4 --frames 60
"""

from dataclasses import asdict

from config import OutputConfig
from errors import run_script
from flags import override, parse
from render.dataset import SceneConfig, scene_name, write_scenes
from runs import open_run


def main() -> None:
    typed = parse(__doc__, SceneConfig, OutputConfig)
    cfg = override(SceneConfig(), typed)
    names = [scene_name(cfg.seed, number) for number in range(cfg.count)]
    with open_run(override(OutputConfig(), typed), "scenes", asdict(cfg), names) as out:
        write_scenes(out, cfg)
    print(f"wrote {cfg.count} scenes to {out}")


if __name__ == "__main__":
    run_script(main)
