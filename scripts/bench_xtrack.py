"""bench.py's rows for XTrack and its curation. A baseline is the paper's procedure on our model."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import dit
from common.errors import UserError
from common.flags import override
from common.runtime import Batch, Runtime
from curate import CURATE_PRESETS, Anchor, CurateConfig, both_ways
from data import Clips
from dit import DiTConfig, fresh_dit
from flow import PAPER_SAMPLER, Prompt, SamplerConfig, XTrack, sample
from formats.footage import Masklet
from inference.chunks import XTracker, XTrackerConfig, prepare_for_inference
from inference.follow import SamFootage
from inference.match import MatchConfig
from losses import FlowLossConfig
from pretrained.sam_video import VideoSam
from pretrained.vae import VAEConfig, WanVAE
from render.dataset import rendered
from scoring.videos import score_masklet
from scripts.stopwatch import BenchFlags, Row
from small.xtrack import AS_AT_INFERENCE, SmallXTrackConfig
from train import XTrackObjective, accumulate
from training.checkpoint import in_whole_tokens

TIMED_STEPS = 3  # of the baseline's 50


def paper_model(flags: BenchFlags, runtime: Runtime) -> tuple[XTrack, Batch]:
    """Wan2.1-1.3B with random weights, and one rendered clip of 29 frames with a hard negative."""
    torch.manual_seed(0)
    size = flags.size or 448
    cfg = in_whole_tokens(SmallXTrackConfig(size=size, crop=size // 2, small_below=1.0), WanVAE)
    with runtime.device:
        transformer = fresh_dit(DiTConfig())
        vae = WanVAE(VAEConfig()).requires_grad_(False)
        model = XTrack(cfg, transformer, vae)
    torch.nn.init.normal_(model.dit.head.weight, std=0.02)
    if flags.compile:
        for block in model.dit.blocks:
            block.compile()
    scenes = rendered("demo videos").scenes
    every_loss = replace(AS_AT_INFERENCE, second_pass=1)
    example = Clips([scenes], every_loss, model.cfg, model.token, 0)[0]
    return model, {key: value[None].to(runtime.device) for key, value in example.items()}


def small_jf(sampler: SamplerConfig, runtime: Runtime) -> float:
    """The shipped model's J&F on one rendered clip, from ego to exo."""
    tracker = XTracker(XTrackerConfig(), sampler, runtime)
    scene = rendered("demo videos").scenes[0]
    tracks = scene.tracks["1"]
    frames = np.arange(13)
    source = Masklet(tracker.footage("ego", scene.views["ego"], frames), range(13))
    target = Masklet(tracker.footage("exo", scene.views["exo"], frames), range(13))
    tracker("xtrack", source, target, 0, tracks["ego"].mask(0))
    scores = score_masklet(scene, tracks["exo"], target, frames)
    return float(np.mean([score.jf for score in scores]))


def dit_passes(steps: int, guided: bool) -> int:
    return 2 * steps if guided else steps


def xtrack_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """One clip with the VAE: our default sampler against 50 guided steps."""
    model, batch = paper_model(flags, runtime)
    prepare_for_inference(model, runtime.dtype)

    def predict(sampler: SamplerConfig) -> Tensor:
        with runtime.autocast():
            return sample(model, batch["video"], batch["split"], Prompt.of(batch), sampler)

    default = SamplerConfig()

    def scale_up(baseline_seconds: float, our_seconds: float) -> float:
        """Both sides ran the VAE once, so their difference is the DiT's passes alone."""
        our_passes = dit_passes(default.steps, guided=default.guidance != 1)
        timed_passes = dit_passes(TIMED_STEPS, guided=True)
        paper_passes = dit_passes(PAPER_SAMPLER.steps, guided=True)
        seconds_a_pass = (baseline_seconds - our_seconds) / (timed_passes - our_passes)
        return our_seconds + seconds_a_pass * (paper_passes - our_passes)

    def judge() -> dict[str, float]:
        ours = small_jf(default, runtime)
        theirs = small_jf(PAPER_SAMPLER, runtime)
        if ours < theirs - 0.05:
            raise UserError(f"xtrack: the small model's J&F is {ours:.2f} against {theirs:.2f}")
        return {"baseline_small_jf": theirs, "ours_small_jf": ours}

    guided = SamplerConfig(TIMED_STEPS, PAPER_SAMPLER.guidance)
    return Row(
        baseline=partial(predict, guided),
        ours=partial(predict, default),
        scale_up=scale_up,
        judge=judge,
        note="the samplers differ; that ours is as accurate is shown on the small model only",
    )


def explicit_attention_mass(q: Tensor, k: Tensor, asked: dit.AttentionRows) -> Tensor:
    """Eq. 3 and 6 as they are printed. q, k: (B, heads, N, D). Returns a mass for each row."""
    A = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)  # (B, heads, N, N)
    weights = asked.weights[:, None, :, None].to(A)  # (B, 1, N, 1)
    mass = (A @ weights)[..., 0].float().mean(1)  # (B, N), the mean over heads
    return mass.gather(1, asked.rows)


def xtrack_train_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """The gradients of one stage 2 clip with every loss, against building attention matrices."""
    model, batch = paper_model(flags, runtime)
    dit.add_lora(model.dit, model.cfg.rank)
    model.dit.recompute = True
    objective = XTrackObjective(model, FlowLossConfig(cycle_weight=0.0))

    def ours() -> Tensor:
        objective.zero_grad()
        accumulate(objective, iter([[batch]]), 1, 1.0, runtime)
        gradient = model.dit.get_parameter("blocks.0.attention.q.up.weight").grad
        assert gradient is not None
        return gradient

    def with_attention_matrices() -> Tensor:
        with patch.object(dit, "attention_mass", explicit_attention_mass):
            return ours()

    return Row(baseline=with_attention_matrices, ours=ours)


def curate_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """Three objects through one chunk both ways, against a run of SAM 2 for each of the six.

    The network is SAM 2.1-tiny on any device, at the preset's size.
    """
    preset = "paper" if runtime.device.type == "cuda" else "small"
    cfg = override(CurateConfig(), CURATE_PRESETS[preset])
    sam = VideoSam(MatchConfig.sam, replace(runtime, int8=False), cfg.memories)
    scene = rendered("demo videos").scenes[0]
    first, last = 0, 12
    frames = range(first + 1, last)
    in_exo = [cameras["exo"] for cameras in scene.tracks.values()]
    tracks = [track for track in in_exo if track.shows(first) and track.shows(last)][:3]

    def footage() -> SamFootage:
        return SamFootage("exo", scene.views["exo"], np.zeros(0), sam, cfg.size)

    @torch.no_grad()
    def propagate(shared: SamFootage | None) -> Tensor:
        passes = []
        for track in tracks:
            start = Anchor(first, track.mask(first))
            end = Anchor(last, track.mask(last))
            with runtime.autocast():
                if shared:
                    forward, backward = both_ways(shared, [start, end], frames)
                else:
                    forward, _ = both_ways(footage(), [start, None], frames)
                    _, backward = both_ways(footage(), [None, end], frames)
            passes += [forward, backward]
        masks = [masklet[frame] for masklet in passes for frame in frames]
        return torch.from_numpy(np.array(masks)).float()

    return Row(baseline=lambda: propagate(None), ours=lambda: propagate(footage()))
