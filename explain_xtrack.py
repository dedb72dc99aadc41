"""Draw what an XTrack does with one clip: its flow (Figure 9) and its attention (Figure 10).

python explain.py                                    the shipped model, on a rendered clip
python explain.py --checkpoint A --checkpoint B      a row of attention.png for each
"""

import commands

if __name__ == "__main__":  # before torch loads
    commands.check(__doc__, commands.EXPLAIN)

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import Tensor

from clips import Clips
from commands import ExplainFlags
from config import AS_AT_INFERENCE, SHIPPED, DataConfig, DeviceConfig, OutputConfig, SamplerConfig
from diptych import Prompt
from dit import Probe
from errors import run_script
from flags import override, parse
from flow import Clip, Query, XTrack, masks_of
from formats.overlay import FOUND, QUERY, overlay
from report import PLAIN_TEXT, save
from runs import open_run
from runtime import start
from splits import rendered, test_split
from xtrack_checkpoint import load_xtrack
from xtrack_objective import Batch, foreground_probe


def pose(model: XTrack, batch: Batch) -> tuple[Clip, Query]:
    prompt = Prompt.of(batch)
    return model.clip(batch["video"], batch["split"], [0]), model.query(
        prompt, batch["video"], batch["split"]
    )


def first_frame(model: XTrack, tokens: Tensor, clip: Clip) -> Tensor:
    """Something about each token (N, ...) -> the first frame's, as (rows, columns, ...)."""
    rows, columns = (n * model.cell // model.token for n in clip.z_0.shape[-2:])
    return tokens[: rows * columns].unflatten(0, (rows, columns)).float().cpu()


def principal_colours(features: Tensor) -> np.ndarray:
    """(..., D) -> (..., 3) in [0, 1]: the three directions in which they vary most."""
    flat = features.flatten(0, -2) - features.flatten(0, -2).mean(0)
    colours = flat @ torch.linalg.svd(flat, full_matrices=False).Vh[:3].T
    low, high = colours.quantile(0.01, dim=0), colours.quantile(0.99, dim=0)
    return ((colours - low) / (high - low)).clamp(0, 1).view(*features.shape[:-1], 3).numpy()


@torch.no_grad()
def flow_panels(model: XTrack, batch: Batch, steps: int) -> dict[str, list[np.ndarray]]:
    """A column for each time: the state as a picture, and three layers' features."""
    (clip, query), blocks = pose(model, batch), model.dit.blocks
    layers = sorted({0, len(blocks) // 2, len(blocks) - 1})
    seen: dict[int, list[Tensor]] = {layer: [] for layer in layers}
    hooks = [
        blocks[layer].register_forward_hook(
            lambda _, __, out, kept=kept: kept.append(first_frame(model, out[0][0], clip))
        )
        for layer, kept in seen.items()
    ]
    states = [clip.z_0, *model.path(clip, query, SamplerConfig(steps))]
    for hook in hooks:
        hook.remove()
    pictures = [model.decode_pixels(z, clip.split)[0, :, 0].permute(1, 2, 0).cpu() for z in states]
    panels = {"state": [((picture + 1) / 2).clamp(0, 1).numpy() for picture in pictures]}
    for layer in layers:  # one basis for all times, so that a colour keeps its meaning
        features = F.normalize(torch.stack(seen[layer]), dim=-1)
        panels[f"layer {layer + 1}"] = list(principal_colours(features))
    return panels


def attention_map(model: XTrack, batch: Batch, from_target: bool) -> np.ndarray:
    """Where the object's tokens in one view look in the other, averaged over layers and frames.

    p is linear in w, so its gradient there is the attention itself, and no matrix is needed.
    """
    clip, query = pose(model, batch)
    cover = model.pool(batch["masks"] / 255, model.token)
    looked_at = model.on_left(clip.split, cover.shape[-1], model.token) == from_target
    probe, inside = foreground_probe(cover, looked_at)
    w = probe.weights.requires_grad_()
    _, p = model(clip.z_0, clip.z_0.new_zeros(1), clip, query, Probe(probe.rows, w))
    [attention] = torch.autograd.grad((p.mean(1) * inside).sum() / inside.sum().clamp(min=1), w)
    return (attention.view_as(cover) * looked_at)[0, 0].sum(0).cpu().numpy()


def attention_panels(model: XTrack, batch: Batch) -> list[np.ndarray]:
    photo = batch["video"][0, :, 0].permute(1, 2, 0).cpu().numpy()
    prompt = Prompt.of(batch)
    scores = model.predict(batch["video"], batch["split"], prompt, SamplerConfig())
    found = masks_of(scores[0, 0, 0], int(batch["split"]))
    panels = [overlay(photo, batch["mask"][0, 0, 0].cpu().numpy() > 127, QUERY, 240)]
    for from_target in (True, False):
        heat = attention_map(model, batch, from_target)
        heat = np.kron(heat / max(heat.max(), 1e-9), np.ones((model.token,) * 2))[..., None]
        panels.append((photo / 255 * 0.45 * (1 - heat) + heat * (1, 0.85, 0.2)).clip(0, 1))
    return [*panels, overlay(photo, found.cpu().numpy(), FOUND, 240)]


@rc_context(PLAIN_TEXT)
def draw(path: Path, rows: dict[str, list[np.ndarray]], titles: list[str]) -> None:
    figure = Figure(figsize=(3.2 * len(titles), 0.4 + 1.2 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(titles), squeeze=False)
    for line, (name, panels) in zip(grid, rows.items(), strict=True):
        for axes, panel in zip(line, panels, strict=False):
            axes.imshow(panel, interpolation="nearest")
        for axes in line:
            axes.set(xticks=[], yticks=[], frame_on=False)
        line[0].set_ylabel(name[-18:], fontsize=9)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=10)
    save(figure, path)


def main() -> None:
    typed = parse(__doc__, *commands.EXPLAIN)
    flags, data = override(ExplainFlags(), typed), override(DataConfig(), typed)
    paths = flags.checkpoint or [SHIPPED / "xtrack-small.safetensors"]
    scenes = (test_split(data, None) if data.data else rendered("demo videos")).scenes
    outputs, output = ["flow.png", "attention.png"], override(OutputConfig(), typed)
    with start(override(DeviceConfig(), typed)) as runtime, runtime.autocast():
        rows: dict[str, list[np.ndarray]] = {}
        for path in paths:
            model = load_xtrack(path).requires_grad_(False).to(runtime.device)
            example = Clips([scenes], AS_AT_INFERENCE, model.cfg, model.token, 0)[flags.example]
            batch = {key: value[None].to(runtime.device) for key, value in example.items()}
            if not rows:
                flow = flow_panels(model, batch, flags.steps)
            rows[str(path.with_suffix("")).removesuffix("/model")] = attention_panels(model, batch)
    with open_run(output, "explain", vars(flags) | vars(data), outputs, paths) as out:
        draw(out / "flow.png", flow, [f"t = {i / flags.steps:.2f}" for i in range(flags.steps + 1)])
        titles = ["query", "the target's object looks at", "the query's object looks at", "answer"]
        draw(out / "attention.png", rows, titles)
    print(f"wrote {out / 'flow.png'} and {out / 'attention.png'}")


if __name__ == "__main__":
    run_script(main)
