"""Writes this folder. Run it here, with a checkout of release 0.3.1 as PYTHONPATH."""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

RUNS = {
    "ccmp": "--stage 2 --checkpoint ccmp.safetensors --synthetic 0.4 --lr 1e-3",
    "xtrack": "--method xtrack --checkpoint xtrack.safetensors --second-pass 1 --at-start 0.8",
}
EXACT = "--device cpu --precision fp32"
SHARED = f"--data scenes --val-data scenes --steps 4 --batch 4 --val-count 2 {EXACT}"


def run(script, flags):
    with patch.object(sys, "argv", [script, *flags.split()]):
        import_module(script).main()


def randomised(model):
    for p in model.parameters():
        p.data += torch.randn_like(p) * (0.3 if p.ndim == 1 else 0.05)
    return model


def write_models():
    from checkpoint import new_ccmp, save_ccmp
    from config import SMALL_XTRACK, ModelConfig, XTrackConfig
    from flags import override
    from xtrack_checkpoint import new_xtrack, save_xtrack

    from dit import DiTConfig

    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "mlp_ratio": 1}
    config = transformers.Dinov2Config(**sizes, image_size=28)
    randomised(transformers.Dinov2Model(config)).half().save_pretrained("dino")
    cfg = ModelConfig("dino", size=56, condition_block=2, cue=True, cells=2, letterbox=False)
    model = new_ccmp(cfg)
    model.cue_projector.weight.data.normal_(std=0.3)
    save_ccmp(Path("ccmp.safetensors"), model, half=True)
    cfg = override(XTrackConfig(), SMALL_XTRACK, {"size": 36, "crop": 24, "condition_tokens": 4})
    model = randomised(new_xtrack(cfg, None, DiTConfig(24, 2, 2, 16, 12, 0, 8)))
    save_xtrack(Path("xtrack.safetensors"), model, half=True)


@torch.no_grad()
def write_outputs():
    from checkpoint import load_ccmp
    from config import SHIPPED_CCMP, SHIPPED_XTRACK, SamplerConfig
    from diptych import make_prompt
    from xtrack_checkpoint import load_xtrack

    from formats.folders import read_folders

    scene = read_folders(Path("scenes")).scenes[0]
    ego, exo = (scene.views[view](0) for view in ("ego", "exo"))
    mask = max((t["ego"].mask(0) for t in scene.tracks.values()), key=np.sum)
    pixels = [torch.tensor(x).permute(2, 0, 1) for x in (ego, exo, mask[..., None] * np.uint8(255))]
    source, target, query = (torch.nn.functional.interpolate(x[None], (56, 84)) for x in pixels)
    video = torch.cat([source[..., :48, 12:60], target[..., :48, :]], -1)[:, :, None]
    video = torch.cat([video.roll(2 * t, -1) for t in range(5)], 2)
    out = {"source": source, "target": target, "query": query, "video": video}
    for name, path in (("shipped", SHIPPED_CCMP), ("tiny", Path("ccmp.safetensors"))):
        model = load_ccmp(path)
        logits, visibility = model(model.pair(source / 255, target / 255), query / 255)
        out |= {f"ccmp.{name}.logits": logits, f"ccmp.{name}.visibility": visibility}
    for name, path in (("shipped", SHIPPED_XTRACK), ("tiny", Path("xtrack.safetensors"))):
        model = load_xtrack(path)
        model.cfg = type(model.cfg)(**vars(model.cfg) | {"size": 48})
        photo = video[0, :, 0, :, :48].permute(1, 2, 0).numpy()
        prompt = make_prompt(photo, query[0, 0, :48, 12:60].numpy() > 0, (48, 84), model.cfg)
        prompt = type(prompt)(*(part[None] for part in prompt))
        scores = model.predict(video, torch.tensor([48]), prompt, SamplerConfig(2, 2.0))
        out[f"xtrack.{name}.scores"] = scores[..., 1::3, 1::3]
    save_file({key: value.contiguous() for key, value in out.items()}, "outputs.safetensors")


def write_runs():
    """Each is stopped after two of its four steps, and also run to its end for the log."""
    from state import TrainingState

    update = TrainingState.update

    def stop(state, lr):
        if state.step == 2:
            raise KeyboardInterrupt
        update(state, lr)

    for method, flags in RUNS.items():
        out = Path(f"{method}-run")
        run("train", f"{flags} {SHARED} --out whole")
        try:
            with patch.object(TrainingState, "update", stop):
                run("train", f"{flags} {SHARED} --save-seconds 0 --out {out}")
        except KeyboardInterrupt:
            shutil.move("whole/log.jsonl", f"{method}-log.jsonl")
        shutil.rmtree("whole")
        for path in [*out.glob("*.png"), out / ".lock"]:
            path.unlink(missing_ok=True)


def write_labels():
    from splits import read_split

    from formats.images import read_ids, write_ids

    shutil.copytree("scenes/scene-2-0000", "sparse/scene-2-0000")
    for path in Path("sparse").glob("*/masks/*/*.png"):
        if int(path.stem) in (0, 4):
            write_ids(path, read_ids(path) * (read_ids(path) < 3))
        else:
            path.unlink()
    flags = f"--size 256 --dino dino --agree-above 0.8 {EXACT}"
    run("curate", f"--data sparse --out curated {flags}")
    for name in (".lock", "report.png", "report.json", "run.json"):
        Path("curated", name).unlink(missing_ok=True)
    Path("curated/labels.json").write_text('{"format": 1, "data": "../sparse", "splits": null}\n')
    [scene] = read_split(Path("curated"), "train").scenes
    areas = {
        f"{view}/{name}": {i: int(track.shows(i) and track.mask(i).sum()) for i in frames}
        for name, view, track in scene.each_track()
        for frames in [track.known.tolist()]
    }
    Path("curated-areas.json").write_text(json.dumps(areas) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    run("scenes", "--out scenes --seed 2 --count 2 --frames 5 --scale 0.2")
    for name in (".lock", "run.json"):
        Path("scenes", name).unlink(missing_ok=True)
    write_models()
    write_outputs()
    write_runs()
    write_labels()
