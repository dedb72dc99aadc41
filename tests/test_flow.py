"""XTrack's tokens, path, sampler and losses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import randomised

from config import SMALL_XTRACK, SamplerConfig, XTrackConfig
from diptych import BLANK, Prompt, box_prompt, coarse_prompt, make_prompt, view_widths
from dit import DiTConfig
from flags import override
from flow import crop_places, interpolate
from flow_cue import colour_cue
from formats.images import bounding_box
from losses import alignment_loss, flow_loss, negative_loss
from metrics import jaccard
from xtrack_checkpoint import new_xtrack
from xtrack_objective import foreground_probe

TINY = override(XTrackConfig(), SMALL_XTRACK, {"size": 48, "crop": 24, "condition_tokens": 0})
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
    return model, model.clip(video, SPLIT, [0, 1]), model.query(prompt, video, SPLIT)


def test_the_papers_sizes():
    assert view_widths([(1408, 1408), (2160, 3840)], 448, 16) == (448, 800)
    assert view_widths([(540, 960), (704, 704)], 448, 16) == (800, 448)


def test_the_query_shares_the_first_frames_places_and_its_target_side_is_zeros():
    model, clip, query = setting()
    x, places = model.tokens(clip.z_0, clip, query)
    assert x.shape[1] == 5 * 44 + 44 + 4
    assert torch.equal(places[:, 5 * 44 : 6 * 44], places[:, :44])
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
    places = crop_places(torch.tensor([[100.0, 40, 156, 68]]), 14, 16)[0].view(14, 14, 3)
    for u in (0, 5, 13):
        assert places[3, u].tolist() == pytest.approx(
            [0, (40 + 3.5 * 28 / 14) / 16 - 0.5, (100 + (u + 0.5) * 56 / 14) / 16 - 0.5]
        )
    whole = crop_places(torch.tensor([[0.0, 0, 32, 32]]), 2, 16)[0]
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
    *_, landed = model.path(clip, query, SamplerConfig(steps))
    torch.testing.assert_close(landed, z_mask)


def test_wan_is_asked_in_its_own_time_and_sign():
    model, clip, query = setting()
    model.cfg = replace(model.cfg, base="wan")
    model.dit.forward = lambda x, places, tau, shape, probe: (tau.view(-1, 1, 1, 1, 1), None)
    assert model(clip.z_0, torch.tensor([0.0, 0.75]), clip, query)[0].flatten().tolist() == [
        -1000,
        -250,
    ]


def test_guidance_pushes_away_from_the_answer_to_no_query():
    model, clip, query = setting()
    asked, unasked = (model.estimate(clip, query.times(torch.full((2,), keep))) for keep in (1, 0))
    [guided] = model.path(clip, query, SamplerConfig(1, 3.5))
    assert not torch.allclose(asked, unasked, atol=1e-3)
    torch.testing.assert_close(guided, unasked + 3.5 * (asked - unasked), atol=1e-4, rtol=0)


def test_turning_round_makes_the_targets_mask_the_query():
    model, clip, query = setting()
    z_mask = torch.randn_like(clip.z_0).requires_grad_()
    back, query = model.turned_round(clip, query, z_mask)
    assert back.split.tolist() == [84, 48] and query.z_cond.requires_grad
    assert not query.cue.any() and not query.z_crop.any()  # they would give the answer away
    assert torch.equal(query.z_cond[0, ..., :14], z_mask[0, :, :1, :, 8:])
    assert not query.z_cond[0, ..., 14:].any()
    assert torch.equal(model.swap(back.z_rgb, back.split), clip.z_rgb)


def test_alignment_by_hand():
    p = torch.tensor([[[0.5, 0.25, 0.9], [1.0, 1.0, 0.1]]]).expand(2, -1, -1)
    inside = torch.tensor([[True, True, False], [False] * 3])
    first_layer = (1 - 0.375) ** 2 * -np.log([0.5, 0.25]).mean()
    assert alignment_loss(p, inside, 2.0).tolist() == pytest.approx([first_layer / 2, 0], abs=1e-5)


def test_a_tiny_object_still_has_foreground_and_a_hidden_one_has_none():
    cover = torch.tensor([[0.1, 0, 0.05, 0.2], [0.1, 0, 0, 0], [0, 0, 1, 1]]).view(3, 1, 1, 1, 4)
    probe, inside = foreground_probe(cover, torch.arange(4) < 2)
    assert probe.weights[0].tolist() == [1, 0, 0, 0] and probe.rows[inside].tolist() == [3]


def test_right_answers_meet_the_margin_however_small_the_objects():
    a, b = -torch.ones(2, 1, 1, 1, 50, 50)
    a[..., 0, 0] = b[..., 9, 9] = 1
    objects = (a > 0) | (b > 0)
    assert negative_loss(a, b, objects, 1.0) == 0 and negative_loss(a, a, objects, 1.0) == 1
    assert negative_loss(a, a, objects & False, 1.0) == 0


def test_the_colour_cue_marks_both_of_the_crops_colours_even_in_shade_and_nothing_without_a_crop():
    red, blue, green = torch.tensor(
        [[220, 30, 30], [30, 30, 220], [30, 220, 30]], dtype=torch.uint8
    )
    video = green.view(1, 3, 1, 1, 1).repeat(1, 1, 1, 40, 40)
    video[0, :, 0, 0, :3] = torch.stack([red, blue, (red * 0.8).byte()], dim=1)
    crop = torch.full((1, 3, 1, 2, 2), BLANK, dtype=torch.uint8)
    assert not colour_cue(video, crop).any()
    crop[0, :, 0, 0] = torch.stack([red, blue], dim=1)
    _, whole, *halves = colour_cue(video, crop)[0, :, 0, 0, :4] > 0.3
    assert whole.tolist() == [True, True, True, False]
    assert sorted(half[:2].tolist() for half in halves) == [[False, True], [True, False]]
