"""Draw what a model does inside: XTrack's flow and attention, or CCMP's cycle.

crossview explain                                    the shipped XTrack, on a rendered clip
crossview explain --checkpoint A --checkpoint B      a row of attention.png for each
crossview explain --method ccmp                      the shipped CCMP, on a rendered pair
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import Tensor

from common.errors import UserError, run_script
from common.flags import flag, override, parse
from common.runs import OutputConfig, open_run
from common.runtime import Batch, DeviceConfig, Runtime, start
from dit import AttentionRows
from flow import (
    Clip,
    Condition,
    Prompt,
    SamplerConfig,
    XTrack,
    euler_steps,
    foreground_rows,
    sample,
)
from formats.overlay import FOUND, QUERY, glow, overlay
from formats.record import Scene
from formats.splits import DataConfig, evaluation_split
from inference.match import MatchConfig, Matcher
from model import pool_object
from render.dataset import rendered
from scoring.report import PLAIN_TEXT, save
from small.threshold import diptych_masks
from small.xtrack import AS_AT_INFERENCE, SmallClips
from training.checkpoint import SHIPPED_CCMP, SHIPPED_XTRACK, load_ccmp, load_xtrack


@dataclass(frozen=True)
class ExplainFlags:
    """What to draw"""

    method: Literal["xtrack", "ccmp"] = flag("xtrack", "which paper")
    checkpoint: tuple[Path, ...] = flag((), "repeatable for xtrack (default: the shipped one)")
    example: int = flag(0, "another number gives another clip, or other objects")
    steps: int = flag(4, "Euler steps to show", least=1, most=10)


class Panels(NamedTuple):
    rows: dict[str, list[np.ndarray]]
    titles: list[str]  # of the columns


@rc_context(PLAIN_TEXT)
def draw_panels(path: Path, panels: Panels) -> None:
    rows, titles = panels
    height, width = next(iter(rows.values()))[1].shape[:2]
    figure = Figure(
        figsize=(3.2 * len(titles), 0.4 + 3.3 * height / width * len(rows)), layout="constrained"
    )
    grid = figure.subplots(len(rows), len(titles), squeeze=False)
    for line, (name, pictures) in zip(grid, rows.items(), strict=True):
        for axes, picture in zip(line, pictures, strict=False):
            axes.imshow(picture, interpolation="nearest")
        for axes in line:
            axes.set(xticks=[], yticks=[], frame_on=False)
        line[0].set_ylabel(name[-18:], fontsize=9)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=10)
    save(figure, path)


# CCMP: there and back again (Eq. 4), for a few objects.

TITLES = ["query", "features like z_s", "answer", "the answer, asked back"]


@torch.no_grad()
def ccmp_figures(flags: ExplainFlags, scenes: list[Scene], runtime: Runtime) -> dict[str, Panels]:
    if flags.checkpoint[1:]:
        raise UserError("the picture of CCMP is of one model; give --checkpoint once")
    path = flags.checkpoint[0] if flags.checkpoint else SHIPPED_CCMP
    model = load_ccmp(path, letterbox=False)  # so that maps lie over the photos as they are
    model.to(runtime.device).requires_grad_(False)
    matcher = Matcher(model, MatchConfig(refine=False), runtime)
    rows: dict[str, list[np.ndarray]] = {}
    asked = [(scene, q) for scene in scenes for q in scene.queries()][flags.example :][:3]
    if not asked:
        raise UserError("the data has too few objects in two views; lower --example")
    for scene, q in asked:
        source, target = (matcher.picture(scene.views[c](q.frame)) for c in (q.source, q.target))
        mask, pair = (
            scene.tracks[q.object][q.source].mask(q.frame),
            model.pair_of(source.view, target.view),
        )
        query = matcher.query(mask, source.view).to(runtime.device)
        z_s = pool_object(source.view.features, query)
        alike = F.cosine_similarity(target.view.features, z_s[..., None, None])[:, None]
        there = model(pair, query).logits.sigmoid()
        back = model(pair.back, there).logits.sigmoid()
        maps = [(target, (alike / alike.max()).relu() ** 4), (target, there), (source, back)]
        rows[f"{len(rows) + 1}. {q.source}, id {q.object}"] = [
            overlay(source.photo, mask, QUERY, 360),
            *(glow(picture.photo, heat[0, 0].float().cpu().numpy()) for picture, heat in maps),
        ]
    return {"cycle.png": Panels(rows, TITLES)}


# XTrack: its flow (Figure 9) and its attention (Figure 10).


def pose(model: XTrack, batch: Batch) -> tuple[Clip, Condition]:
    video, split = batch["video"], batch["split"]
    return model.clip(video, split, [0]), model.condition(Prompt.of(batch), video, split)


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
    states = [clip.z_0, *euler_steps(model, clip, query, SamplerConfig(steps))]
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
    asked, inside = foreground_rows(cover, looked_at)
    w = asked.weights.requires_grad_()
    _, p = model(clip.z_0, clip.z_0.new_zeros(1), clip, query, AttentionRows(asked.rows, w))
    [attention] = torch.autograd.grad((p.mean(1) * inside).sum() / inside.sum().clamp(min=1), w)
    return (attention.view_as(cover) * looked_at)[0, 0].sum(0).cpu().numpy()


def attention_panels(model: XTrack, batch: Batch) -> list[np.ndarray]:
    photo = batch["video"][0, :, 0].permute(1, 2, 0).cpu().numpy()
    prompt = Prompt.of(batch)
    scores = sample(model, batch["video"], batch["split"], prompt, SamplerConfig())
    found = diptych_masks(scores[0, 0, 0], int(batch["split"]))
    panels = [overlay(photo, batch["mask"][0, 0, 0].cpu().numpy() > 127, QUERY, 240)]
    for from_target in (True, False):
        heat = attention_map(model, batch, from_target)
        panels.append(glow(photo, heat / max(heat.max(), 1e-9)))
    return [*panels, overlay(photo, found.cpu().numpy(), FOUND, 240)]


def xtrack_figures(flags: ExplainFlags, scenes: list[Scene], runtime: Runtime) -> dict[str, Panels]:
    rows: dict[str, list[np.ndarray]] = {}
    for path in flags.checkpoint or [SHIPPED_XTRACK]:
        model = load_xtrack(path).requires_grad_(False).to(runtime.device)
        example = SmallClips([scenes], AS_AT_INFERENCE, model.cfg, model.token, 0)[flags.example]
        batch = {key: value[None].to(runtime.device) for key, value in example.items()}
        if not rows:
            flow = flow_panels(model, batch, flags.steps)
        name = path.as_posix().removesuffix(".safetensors").removesuffix("/model")
        rows[name] = attention_panels(model, batch)
    times = [f"t = {i / flags.steps:.2f}" for i in range(flags.steps + 1)]
    titles = ["query", "the target's object looks at", "the query's object looks at", "answer"]
    return {"flow.png": Panels(flow, times), "attention.png": Panels(rows, titles)}


METHODS = {"ccmp": (ccmp_figures, "demo"), "xtrack": (xtrack_figures, "demo videos")}


def main() -> None:
    typed = parse(__doc__, ExplainFlags, DataConfig, OutputConfig, DeviceConfig)
    flags, data = override(ExplainFlags(), typed), override(DataConfig(), typed)
    make_figures, demo = METHODS[flags.method]
    scenes = (evaluation_split(data, None) if data.data else rendered(demo)).scenes
    with start(override(DeviceConfig(), typed)) as runtime, runtime.autocast():
        figures = make_figures(flags, scenes, runtime)
    output, settings = override(OutputConfig(), typed), vars(flags) | vars(data)
    with open_run(output, "explain", settings, list(figures), flags.checkpoint) as out:
        for name, panels in figures.items():
            draw_panels(out / name, panels)
            print(f"wrote {out / name}")


if __name__ == "__main__":
    run_script(main)
