"""XTrack's tokens, path, sampler and losses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import randomised

from common.flags import override
from common.masks import bounding_box, jaccard
from data import box_prompt, coarse_prompt
from dit import DiTConfig
from flow import (
    Prompt,
    SamplerConfig,
    crop_position_ids,
    drop_condition,
    euler_steps,
    foreground_rows,
    interpolate,
    make_prompt,
    view_widths,
)
from losses import flow_loss
from small.presets import SMALL_XTRACK
from small.xtrack import SmallXTrackConfig
from training.checkpoint import new_xtrack

TINY = override(SmallXTrackConfig(), SMALL_XTRACK, {"size": 48, "crop": 24, "condition_tokens": 0})
SPLIT = torch.tensor([48, 84])  # a batch with both directions


def setting(**changes):
    model = randomised(
        new_xtrack(replace(TINY, **changes), None, DiTConfig(24, 2, 2, 16, 12, 0, 8))
    )
    video, query = (
        torch.randint(256, (2, 3, 5, 48, 132), dtype=torch.uint8),
        np.zeros((64, 64), bool),
    )
    query[16:32, 32:48] = True
    photo = np.full((64, 64, 3), 200, np.uint8)
    prompts = [make_prompt(photo, query, (at, 132 - at), model.cfg) for at in SPLIT.tolist()]
    prompt = Prompt(*map(torch.stack, zip(*prompts, strict=True)))
    return model, model.clip(video, SPLIT, [0, 1]), model.condition(prompt, video, SPLIT)


def test_the_papers_sizes():
    assert view_widths([(1408, 1408), (2160, 3840)], 448, 16) == (448, 800)
    assert view_widths([(540, 960), (704, 704)], 448, 16) == (800, 448)
    assert view_widths([(1408, 1408), (3840, 2160)], 448, 16) == (448, 448)


def test_the_query_shares_the_first_frames_places_and_its_target_side_is_zeros():
    model, clip, query = setting()
    x, position_ids = model.tokens(clip.z_0, clip, query)
    assert x.shape[1] == 5 * 44 + 44 + 4
    assert torch.equal(position_ids[:, 5 * 44 : 6 * 44], position_ids[:, :44])
    for z, at in zip(query.z_cond, SPLIT // 6, strict=True):
        assert not z[..., at:].any() and z[0, 0, 0, 0] == -1  # which black is not


def test_few_condition_tokens_are_those_under_the_query():
    model, clip, query = setting(condition_tokens=1, crop=0)
    assert model.tokens(clip.z_0, clip, query)[1][0, -1].tolist() == [0, 1, 2]


def test_without_its_tokens_the_crop_still_gives_the_cue():
    (a, clip, query), (b, _, other) = setting(), setting(crop_tokens=False)
    lengths = [model.tokens(clip.z_0, clip, query)[0].shape[1] for model in (a, b)]
    assert lengths[0] - lengths[1] == (a.cfg.crop // a.token) ** 2 and other.cue.any()


def test_a_crop_lies_at_its_true_fractional_place():
    position_ids = crop_position_ids(torch.tensor([[100.0, 40, 156, 68]]), 14, 16)[0].view(
        14, 14, 3
    )
    for u in (0, 5, 13):
        assert position_ids[3, u].tolist() == pytest.approx(
            [0, (40 + 3.5 * 28 / 14) / 16 - 0.5, (100 + (u + 0.5) * 56 / 14) / 16 - 0.5]
        )
    whole = crop_position_ids(torch.tensor([[0.0, 0, 32, 32]]), 2, 16)[0]
    assert whole.tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize("seed", range(20))
def test_prompts_hold_the_object_and_only_small_ones_get_a_crop(seed):
    rng = np.random.default_rng(seed)
    y, x = np.indices(shape := rng.integers(30, 200, 2))
    mask = np.hypot(x - rng.integers(shape[1]), y - rng.integers(shape[0])) < rng.uniform(1, 40)
    assert box_prompt(mask)[mask].all() and bounding_box(box_prompt(mask)) == bounding_box(mask)
    assert jaccard(coarse_prompt(mask), mask) > 0.6
    cfg = replace(TINY, small_below=0.05)
    box = make_prompt(np.zeros((*shape, 3), np.uint8), mask, (28, 16), cfg).box.numpy()
    assert box.any() == (mask.mean() <= 0.05)
    tight = np.array(bounding_box(mask)) * np.tile([28, cfg.size] / shape[::-1], 2)
    assert (
        not box.any() or (box[:2] <= tight[:2] + 1e-4).all() and (box[2:] >= tight[2:] - 1e-4).all()
    )


@pytest.mark.parametrize("steps", [1, 50])
@pytest.mark.parametrize("noise", [False, True])
def test_the_true_velocity_costs_nothing_and_lands_on_the_mask(steps, noise):
    model, clip, query = setting(noise=noise)
    assert torch.equal(clip.z_0, clip.z_rgb) != noise
    assert model.tokens(clip.z_0, clip, query)[0].shape[1] == (1 + noise) * 220 + 48
    z_mask = torch.randn_like(clip.z_0)
    model.forward = lambda z, t, *_: ((z_mask - z) / (1 - t.view(-1, 1, 1, 1, 1)), None)
    t = torch.tensor([0.0, 0.9])
    v, _ = model(interpolate(clip.z_0, z_mask, t), t)
    assert flow_loss(v, clip.z_0, z_mask, torch.ones(1)).max() < 1e-9
    *_, landed = euler_steps(model, clip, query, SamplerConfig(steps))
    torch.testing.assert_close(landed, z_mask)


def test_wan_is_asked_in_its_own_time_and_sign():
    model, clip, query = setting()
    model.cfg = replace(model.cfg, base="wan")
    model.dit.forward = lambda x, position_ids, tau, shape, asked: (tau.view(-1, 1, 1, 1, 1), None)
    assert model(clip.z_0, torch.tensor([0.0, 0.75]), clip, query)[0].flatten().tolist() == [
        -1000,
        -250,
    ]


def test_guidance_pushes_away_from_the_answer_to_no_query():
    model, clip, query = setting()
    asked, unasked = (
        model.estimate(clip, drop_condition(query, torch.full((2,), drop)))
        for drop in (False, True)
    )
    [guided] = euler_steps(model, clip, query, SamplerConfig(1, 3.5))
    assert not torch.allclose(asked, unasked, atol=1e-3)
    torch.testing.assert_close(guided, unasked + 3.5 * (asked - unasked), atol=1e-4, rtol=0)


def test_turning_round_makes_the_targets_mask_the_query():
    model, clip, query = setting()
    z_mask = torch.randn_like(clip.z_0).requires_grad_()
    back, query = model.reversed_inputs(clip, query, z_mask)
    assert back.split.tolist() == [84, 48] and query.z_cond.requires_grad
    assert not query.cue.any() and not query.z_crop.any()  # they would give the answer away
    assert torch.equal(query.z_cond[0, ..., :14], z_mask[0, :, :1, :, 8:])
    assert not query.z_cond[0, ..., 14:].any()
    assert torch.equal(model.swap(back.z_rgb, back.split), clip.z_rgb)


def test_a_tiny_object_still_has_foreground_and_a_hidden_one_has_none():
    cover = torch.tensor([[0.1, 0, 0.05, 0.2], [0.1, 0, 0, 0], [0, 0, 1, 1]]).view(3, 1, 1, 1, 4)
    probe, inside = foreground_rows(cover, torch.arange(4) < 2)
    assert probe.weights[0].tolist() == [1, 0, 0, 0] and probe.rows[inside].tolist() == [3]
