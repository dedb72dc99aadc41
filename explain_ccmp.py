"""explain.py's picture of CCMP: there and back again (Eq. 4), for a few objects."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from commands import ExplainFlags
from config import MatchConfig
from errors import Refusal
from formats.overlay import QUERY, glow, overlay
from formats.record import Scene
from match import Matcher
from model import Pair, pool_object
from report import Panels
from runtime import Runtime

TITLES = ["query", "features like z_s", "answer", "the answer, asked back"]


@torch.no_grad()
def ccmp_figures(flags: ExplainFlags, scenes: list[Scene], runtime: Runtime) -> dict[str, Panels]:
    if flags.checkpoint[1:]:
        raise Refusal("the picture of CCMP is of one model; give --checkpoint once")
    matcher = Matcher(MatchConfig(next(iter(flags.checkpoint), None), refine=False), runtime)
    model = matcher.model
    rows: dict[str, list[np.ndarray]] = {}
    model.cfg = replace(model.cfg, letterbox=False)  # so that maps lie over the photos as they are
    asked = [(scene, q) for scene in scenes for q in scene.queries()][flags.example :][:3]
    if not asked:
        raise Refusal("the data has too few objects in two views; lower --example")
    for scene, q in asked:
        source, target = (matcher.picture(scene.views[c](q.frame)) for c in (q.source, q.target))
        mask, pair = scene.tracks[q.object][q.source].mask(q.frame), Pair(source.view, target.view)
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
