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
from losses import FlowLossConfig
from pretrained.sam_video import SamFootage, VideoSam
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
    for block in model.dit.blocks if flags.compile else ():
        block.compile()
    scenes, every_loss = rendered("demo videos").scenes, replace(AS_AT_INFERENCE, second_pass=1)
    example = Clips([scenes], every_loss, model.cfg, model.token, 0)[0]
    return model, {key: value[None].to(runtime.device) for key, value in example.items()}


def small_jf(sampler: SamplerConfig, runtime: Runtime) -> float:
    """The shipped model's J&F on one rendered clip, from ego to exo."""
    tracker, [scene] = XTracker(XTrackerConfig(), sampler, runtime), rendered("demo videos").scenes
    frames, tracks = np.arange(13), scene.tracks["1"]
    source, target = (
        Masklet(tracker.footage(c, scene.views[c], frames), range(13)) for c in ("ego", "exo")
    )
    tracker("xtrack", source, target, 0, tracks["ego"].mask(0))
    return (
        float(np.mean([s.j + s.f for s in score_masklet(scene, tracks["exo"], target, frames)])) / 2
    )


def xtrack_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """One clip with the VAE: our default sampler against 50 guided steps."""
    model, batch = paper_model(flags, runtime)
    prepare_for_inference(model, runtime.dtype)

    def predict(sampler: SamplerConfig) -> Tensor:
        with runtime.autocast():
            return sample(model, batch["video"], batch["split"], Prompt.of(batch), sampler)

    def scale_up(timed: float, ours: float) -> float:
        """Both sides ran the VAE once, so their difference is the DiT's passes alone."""
        own = SamplerConfig().steps * (1 if SamplerConfig().guidance == 1 else 2)
        return ours + (timed - ours) / (2 * TIMED_STEPS - own) * (2 * PAPER_SAMPLER.steps - own)

    def judge() -> dict[str, float]:
        ours, theirs = small_jf(SamplerConfig(), runtime), small_jf(PAPER_SAMPLER, runtime)
        if ours < theirs - 0.05:
            raise UserError(f"xtrack: the small model's J&F is {ours:.2f} against {theirs:.2f}")
        return {"baseline_small_jf": theirs, "ours_small_jf": ours}

    guided = SamplerConfig(TIMED_STEPS, PAPER_SAMPLER.guidance)
    return Row(partial(predict, guided), partial(predict, SamplerConfig()), None, scale_up, judge)


def explicit_attention_mass(q: Tensor, k: Tensor, asked: dit.AttentionRows) -> Tensor:
    """Eq. 3 and 6 as they are printed."""
    A = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
    return (A @ asked.weights[:, None, :, None].to(A))[..., 0].float().mean(1).gather(1, asked.rows)


def xtrack_train_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """The gradients of one stage 2 clip with every loss, against building attention matrices."""
    model, batch = paper_model(flags, runtime)
    dit.add_lora(model.dit, model.cfg.rank)
    model.dit.recompute = True
    objective = XTrackObjective(model, FlowLossConfig(cycle_weight=0.0))

    def ours() -> Tensor:
        objective.zero_grad()
        accumulate(objective, iter([batch]), 1, 1.0, runtime)
        gradient = model.dit.get_parameter("blocks.0.attention.q.up.weight").grad
        assert gradient is not None
        return gradient

    return Row(patch.object(dit, "attention_mass", explicit_attention_mass)(ours), ours)


def curate_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """Three objects through one chunk both ways, against a run of SAM 2 for each of the six."""
    cfg = override(
        CurateConfig(), CURATE_PRESETS["paper" if runtime.device.type == "cuda" else "small"]
    )
    sam = VideoSam(cfg.sam, runtime.device, cfg.memories, cfg.size)
    [scene] = rendered("demo videos").scenes
    ends, frames = (0, 12), range(1, 12)
    tracks = [t["exo"] for t in scene.tracks.values() if all(map(t["exo"].shows, ends))][:3]

    def footage() -> SamFootage:
        return SamFootage("exo", scene.views["exo"], np.zeros(0), sam)

    @torch.no_grad()
    def propagate(shared: SamFootage | None) -> Tensor:
        passes = []
        for track in tracks:
            anchors = [Anchor(frame, track.mask(frame)) for frame in ends]
            with runtime.autocast():
                if shared:
                    passes += both_ways(shared, [*anchors], frames)
                else:
                    passes.append(both_ways(footage(), [anchors[0], None], frames)[0])
                    passes.append(both_ways(footage(), [None, anchors[1]], frames)[1])
        return torch.from_numpy(np.array([p[i] for p in passes for i in frames])).float()

    return Row(lambda: propagate(None), lambda: propagate(footage()))
