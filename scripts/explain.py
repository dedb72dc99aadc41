"""Draw what a model does inside: XTrack's flow and attention, or CCMP's cycle.

crossview explain                                    the shipped XTrack, on a rendered clip
crossview explain --checkpoint A --checkpoint B      a row of attention.png for each
crossview explain --method ccmp                      the shipped CCMP, on a rendered pair
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import Tensor, nn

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
from formats.record import Query, Scene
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
    first_row = next(iter(rows.values()))
    height, width = first_row[1].shape[:2]
    inches = (3.2 * len(titles), 0.4 + 3.3 * height / width * len(rows))
    figure = Figure(figsize=inches, layout="constrained")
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


def to_numpy(x: Tensor) -> np.ndarray:
    return x.float().cpu().numpy()


# CCMP: there and back again (Eq. 4), for a few objects.


def cycle_panels(matcher: Matcher, scene: Scene, q: Query) -> list[np.ndarray]:
    """The query, where the target's features are like it, the answer, and the answer asked back."""
    model = matcher.model
    source = matcher.picture(scene.views[q.source](q.frame))
    target = matcher.picture(scene.views[q.target](q.frame))
    pair = model.pair_of(source.view, target.view)
    mask = scene.tracks[q.object][q.source].mask(q.frame)
    query = matcher.query(mask, source.view).to(matcher.runtime.device)  # (1, 1, H, W)

    z_s = pool_object(source.view.features, query)  # (1, C)
    similarity = F.cosine_similarity(target.view.features, z_s[..., None, None])  # (1, h, w)
    similarity = (similarity / similarity.max()).relu() ** 4  # so that the peaks stand out
    there = model(pair, query).logits.sigmoid()  # (1, 1, H, W)
    back = model(pair.back, there).logits.sigmoid()
    return [
        overlay(source.photo, mask, QUERY, 360),
        glow(target.photo, to_numpy(similarity[0])),
        glow(target.photo, to_numpy(there[0, 0])),
        glow(source.photo, to_numpy(back[0, 0])),
    ]


@torch.no_grad()
def ccmp_figures(flags: ExplainFlags, scenes: list[Scene], runtime: Runtime) -> dict[str, Panels]:
    if len(flags.checkpoint) > 1:
        raise UserError("the picture of CCMP is of one model; give --checkpoint once")
    path = flags.checkpoint[0] if flags.checkpoint else SHIPPED_CCMP
    model = load_ccmp(path, letterbox=False)  # so that maps lie over the photos as they are
    model.to(runtime.device).requires_grad_(False)
    matcher = Matcher(model, MatchConfig(refine=False), runtime)
    queries = [(scene, q) for scene in scenes for q in scene.queries()]
    chosen = queries[flags.example :][:3]
    if not chosen:
        raise UserError("the data has too few objects in two views; lower --example")
    rows = {}
    for number, (scene, q) in enumerate(chosen, start=1):
        rows[f"{number}. {q.source}, id {q.object}"] = cycle_panels(matcher, scene, q)
    titles = ["query", "features like z_s", "answer", "the answer, asked back"]
    return {"cycle.png": Panels(rows, titles)}


# XTrack: its flow (Figure 9) and its attention (Figure 10).


def encode_inputs(model: XTrack, batch: Batch) -> tuple[Clip, Condition]:
    clip = model.clip(batch["video"], batch["split"], [0])
    condition = model.condition(Prompt.of(batch), batch["video"], batch["split"])
    return clip, condition


def first_frame(model: XTrack, tokens: Tensor, clip: Clip) -> Tensor:
    """Something about each token (N, ...) -> the first frame's, as (rows, columns, ...)."""
    h, w = clip.z_0.shape[-2:]
    rows = h * model.cell // model.token
    columns = w * model.cell // model.token
    return tokens[: rows * columns].unflatten(0, (rows, columns)).float().cpu()


def principal_colours(features: Tensor) -> np.ndarray:
    """(..., D) -> (..., 3) in [0, 1]: the three directions in which they vary most."""
    flat = features.flatten(0, -2)  # (N, D)
    centred = flat - flat.mean(0)
    directions = torch.linalg.svd(centred, full_matrices=False).Vh[:3]  # (3, D)
    colours = centred @ directions.T  # (N, 3)
    low = colours.quantile(0.01, dim=0)
    high = colours.quantile(0.99, dim=0)
    colours = ((colours - low) / (high - low)).clamp(0, 1)
    return colours.view(*features.shape[:-1], 3).numpy()


def state_picture(model: XTrack, z: Tensor, clip: Clip) -> np.ndarray:
    """The first frame of a state on the path, as (H, W, 3) in [0, 1]."""
    video = model.decode_pixels(z, clip.split)  # (1, 3, T, H, W) in [-1, 1]
    picture = video[0, :, 0].permute(1, 2, 0).cpu()
    return ((picture + 1) / 2).clamp(0, 1).numpy()


@torch.no_grad()
def flow_panels(model: XTrack, batch: Batch, steps: int) -> dict[str, list[np.ndarray]]:
    """A column for each time: the state as a picture, and three layers' features."""
    clip, condition = encode_inputs(model, batch)
    blocks = model.dit.blocks
    layers = sorted({0, len(blocks) // 2, len(blocks) - 1})
    seen: dict[int, list[Tensor]] = {layer: [] for layer in layers}  # an entry for each step

    def record(layer: int, block: nn.Module, inputs: tuple, outputs: tuple) -> None:
        tokens = outputs[0]  # (1, N, D)
        seen[layer].append(first_frame(model, tokens[0], clip))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(blocks[layer].register_forward_hook(partial(record, layer)))
        states = [clip.z_0, *euler_steps(model, clip, condition, SamplerConfig(steps))]
    panels = {"state": [state_picture(model, z, clip) for z in states]}
    for layer in layers:  # one basis for all times, so that a colour keeps its meaning
        features = F.normalize(torch.stack(seen[layer]), dim=-1)
        panels[f"layer {layer + 1}"] = list(principal_colours(features))
    return panels


def attention_map(model: XTrack, batch: Batch, from_target: bool) -> np.ndarray:
    """Where the object's tokens in one view look in the other, averaged over layers and frames.

    p is linear in w, so its gradient there is the attention itself, and no matrix is needed.
    """
    clip, condition = encode_inputs(model, batch)
    cover = model.pool(batch["masks"] / 255, model.token)  # (1, 1, Tz, rows, columns)
    in_source = model.on_left(clip.split, cover.shape[-1], model.token)
    looked_at = in_source if from_target else ~in_source
    asked, inside = foreground_rows(cover, looked_at)
    w = asked.weights.requires_grad_()  # (1, N)
    t = clip.z_0.new_zeros(1)
    _, p = model(clip.z_0, t, clip, condition, AttentionRows(asked.rows, w))
    mean_mass = (p.mean(1) * inside).sum() / inside.sum().clamp(min=1)
    attention = torch.autograd.grad(mean_mass, w)[0].view_as(cover) * looked_at
    return attention[0, 0].sum(0).cpu().numpy()  # (rows, columns)


def attention_panels(model: XTrack, batch: Batch) -> list[np.ndarray]:
    photo = batch["video"][0, :, 0].permute(1, 2, 0).cpu().numpy()
    prompt = Prompt.of(batch)
    scores = sample(model, batch["video"], batch["split"], prompt, SamplerConfig())
    found = diptych_masks(scores[0, 0, 0], int(batch["split"]))
    query = prompt.mask[0, 0, 0].cpu().numpy() > 127
    panels = [overlay(photo, query, QUERY, 240)]
    for from_target in (True, False):
        heat = attention_map(model, batch, from_target)
        panels.append(glow(photo, heat / max(heat.max(), 1e-9)))
    return [*panels, overlay(photo, found.cpu().numpy(), FOUND, 240)]


def xtrack_figures(flags: ExplainFlags, scenes: list[Scene], runtime: Runtime) -> dict[str, Panels]:
    rows: dict[str, list[np.ndarray]] = {}
    for path in flags.checkpoint or [SHIPPED_XTRACK]:
        model = load_xtrack(path).requires_grad_(False).to(runtime.device)
        clips = SmallClips([scenes], AS_AT_INFERENCE, model.cfg, model.token, 0)
        example = clips[flags.example]
        batch = {key: value[None].to(runtime.device) for key, value in example.items()}
        if not rows:  # the flow is drawn for the first model alone
            flow = flow_panels(model, batch, flags.steps)
        name = path.as_posix().removesuffix(".safetensors").removesuffix("/model")
        rows[name] = attention_panels(model, batch)
    times = [f"t = {i / flags.steps:.2f}" for i in range(flags.steps + 1)]
    titles = ["query", "the target's object looks at", "the query's object looks at", "answer"]
    return {"flow.png": Panels(flow, times), "attention.png": Panels(rows, titles)}


METHODS = {"ccmp": (ccmp_figures, "demo"), "xtrack": (xtrack_figures, "demo videos")}


def main() -> None:
    typed = parse(__doc__, ExplainFlags, DataConfig, OutputConfig, DeviceConfig)
    flags = override(ExplainFlags(), typed)
    data = override(DataConfig(), typed)
    make_figures, demo = METHODS[flags.method]
    split = evaluation_split(data, None) if data.data else rendered(demo)
    with start(override(DeviceConfig(), typed)) as runtime, runtime.autocast():
        figures = make_figures(flags, split.scenes, runtime)
    output = override(OutputConfig(), typed)
    settings = vars(flags) | vars(data)
    inputs = [*flags.checkpoint, *data.data]
    with open_run(output, "explain", settings, list(figures), inputs) as out:
        for name, panels in figures.items():
            draw_panels(out / name, panels)
            print(f"wrote {out / name}")


if __name__ == "__main__":
    run_script(main)
