"""From the flags that predict.py and evaluate.py share to a matcher or a tracker."""

from dataclasses import replace
from typing import Any, Literal

from common.errors import UserError
from common.flags import Overrides, override, spelling
from common.runtime import Runtime
from flow import PAPER_SAMPLER, SamplerConfig
from inference.chunks import XTracker, XTrackerConfig
from inference.follow import FollowConfig
from inference.judge import load_judge
from inference.match import MatchConfig, Matcher
from inference.second_look import SecondLookMatcher, can_look_again
from inference.track import SamTracker
from pretrained.linear import allow_int8
from small.ccmp import CuedCCMP
from training.checkpoint import SHIPPED_CCMP, load_ccmp
from ttt import TTT_BY_TASK, TTTConfig, ttt_for

Method = Literal["ccmp", "joint", "match-then-track", "track-then-match", "xtrack"]
Tracker = SamTracker | XTracker


def method_configs(method: str) -> tuple[list[type], list[type]]:
    """The configs whose flags this method takes, and those of the others."""
    of_ccmp: list[type] = [MatchConfig, FollowConfig, TTTConfig]
    of_xtrack: list[type] = [XTrackerConfig, SamplerConfig]
    return (of_xtrack, of_ccmp) if method == "xtrack" else (of_ccmp, of_xtrack)


def method_settings(cfg: MatchConfig, typed: Overrides) -> dict[str, Any]:
    """For run.json. Those that follow the task or the device are recorded only if typed."""
    names = [*vars(TTTConfig()), *vars(FollowConfig()), *vars(SamplerConfig()), "paper_sampler"]
    return vars(cfg) | {name: typed.get(name) for name in names}


def load_matcher(
    cfg: MatchConfig, runtime: Runtime, typed: Overrides | None = None, as_published: bool = False
) -> Matcher:
    """typed: changes to the model's own TTTConfig.

    as_published: do as CCMP's authors do, with no SAM 2, and their own way to shrink a query.
    """
    typed = typed or {}
    for name in vars(TTTConfig()):
        if name in typed and not cfg.ttt:
            raise UserError(f"{spelling(name)} acts only with --ttt; add it")
    changes = {"size": cfg.size} if cfg.size else {}
    path = cfg.checkpoint or SHIPPED_CCMP
    model = load_ccmp(path, cfg.backbone, **changes)
    model.to(runtime.device).requires_grad_(False)
    if not cfg.token:
        for p in model.projector.parameters():
            p.zero_()
    runtime = runtime.int8_only_if(isinstance(model, CuedCCMP) and not cfg.ttt)
    if runtime.int8:
        allow_int8(model)
    if cfg.refine is None:  # SAM 2 would hide what a change to nano does
        cfg = replace(cfg, refine=not (as_published or model.cfg.encoder_blocks))

    ttt = {task: override(ttt_for(model, task), typed) for task in TTT_BY_TASK if cfg.ttt}
    if cfg.second_look and can_look_again(model):
        return SecondLookMatcher(model, cfg, runtime, ttt, load_judge(path))
    return Matcher(model, cfg, runtime, ttt, as_published)


def load_tracker(method: str, typed: Overrides, runtime: Runtime) -> Tracker:
    if method == "xtrack":
        runtime = replace(runtime, int8=False)
        tracker = XTracker(override(XTrackerConfig(), typed), SamplerConfig(), runtime)
        # One step is known to be enough only for the small model.
        is_wan = tracker.model.cfg.base != "none"
        sampler = PAPER_SAMPLER if typed.get("paper_sampler", is_wan) else SamplerConfig()
        tracker.sampler = override(sampler, typed)
        return tracker
    matcher = load_matcher(override(MatchConfig(), typed), runtime, typed)
    return SamTracker(matcher, override(FollowConfig(), typed))


def describe_ttt(finder: Matcher | Tracker, tasks: set[str]) -> str:
    """A line for each of these directions, with the settings that it is really given."""
    assert not isinstance(finder, XTracker)
    matcher = finder if isinstance(finder, Matcher) else finder.matcher
    lines = []
    for task in sorted(tasks):
        cfg = matcher.ttt[task]
        layers = min(cfg.ttt_layers, len(matcher.model.backbone.blocks))
        lines.append(f"TTT, {task}: K = {layers}, T = {cfg.ttt_steps}, at a rate of {cfg.ttt_lr:g}")
    return "\n".join(lines)
