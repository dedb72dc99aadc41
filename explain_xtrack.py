"""explain.py's pictures of XTrack: its flow (Figure 9) and its attention (Figure 10)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clips import Clips
from commands import ExplainFlags
from config import AS_AT_INFERENCE, SHIPPED_XTRACK, SamplerConfig
from diptych import Prompt
from dit import Probe
from flow import Clip, Query, XTrack, masks_of
from formats.overlay import FOUND, QUERY, glow, overlay
from formats.record import Scene
from report import Panels
from runtime import Runtime
from xtrack_checkpoint import load_xtrack
from xtrack_objective import Batch, foreground_probe


def pose(model: XTrack, batch: Batch) -> tuple[Clip, Query]:
    video, split = batch["video"], batch["split"]
    return model.clip(video, split, [0]), model.query(Prompt.of(batch), video, split)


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
        panels.append(glow(photo, heat / max(heat.max(), 1e-9)))
    return [*panels, overlay(photo, found.cpu().numpy(), FOUND, 240)]


def xtrack_figures(flags: ExplainFlags, scenes: list[Scene], runtime: Runtime) -> dict[str, Panels]:
    rows: dict[str, list[np.ndarray]] = {}
    for path in flags.checkpoint or [SHIPPED_XTRACK]:
        model = load_xtrack(path).requires_grad_(False).to(runtime.device)
        example = Clips([scenes], AS_AT_INFERENCE, model.cfg, model.token, 0)[flags.example]
        batch = {key: value[None].to(runtime.device) for key, value in example.items()}
        if not rows:
            flow = flow_panels(model, batch, flags.steps)
        name = path.as_posix().removesuffix(".safetensors").removesuffix("/model")
        rows[name] = attention_panels(model, batch)
    times = [f"t = {i / flags.steps:.2f}" for i in range(flags.steps + 1)]
    titles = ["query", "the target's object looks at", "the query's object looks at", "answer"]
    return {"flow.png": Panels(flow, times), "attention.png": Panels(rows, titles)}
