"""Curation's decisions, with no network."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from config import VerifyConfig
from formats.record import Track
from propagate import Chunk, prompts
from verify import (
    NO_SCORES,
    Evidence,
    choose,
    chunk_agreement,
    decide,
    frame_agreement,
    geometric_score,
    semantic_score,
    unless_lost,
    unreliable_segments,
)

CHECKS = VerifyConfig(agree_above=0.7, geometric_above=0.3, semantic_above=0.75)


def test_empty_frames_neither_help_nor_harm_a_chunk():
    nothing, something = np.zeros(4, bool), np.arange(4) < 2
    assert frame_agreement(nothing, nothing) is None and frame_agreement(nothing, something) == 0
    assert chunk_agreement([None] * 20 + [0.2, 0.4]) == pytest.approx(0.3)
    assert unreliable_segments([None] * 3, CHECKS) == []


@pytest.mark.parametrize(
    "seen, passes, verdict",
    [(None, 0, "discarded"), (None, 1, "kept"), (None, 2, "discarded"), (0.9, 2, "kept")],
)
def test_an_object_that_was_lost_or_never_looked_for_is_unknown_and_not_absent(
    seen, passes, verdict
):
    chunk = [Evidence(a) for a in unless_lost([seen, None], passes)]
    assert decide(chunk, CHECKS)[1][0] == verdict


@pytest.mark.parametrize(
    "geometric, semantic, chosen",
    [
        ((0.4, 0.8), (0.99, 0.8), 1),  # the exo view chooses
        ((0.4, 0.8), (0.99, 0.5), None),  # and the anchors may refuse its choice
        ((0.1, 0.2), (0.99, 0.99), None),
        ((None, 0.8), (None, 0.8), 1),
        (NO_SCORES, (0.8, 0.9), 1),  # the fallback
        (NO_SCORES, (0.8, None), 0),
        (NO_SCORES, (0.7, None), None),  # unknown, although one pass says "not visible"
    ],
)
def test_choices(geometric, semantic, chosen):
    assert choose(Evidence(0.0, geometric, semantic), CHECKS) == chosen


def test_each_stage_can_be_switched_off():
    frame = Evidence(0.0, (0.4, 0.8), (0.99, 0.5))
    assert choose(frame, replace(CHECKS, geometric=False)) == 0
    assert choose(frame, replace(CHECKS, semantic=False)) == 1
    assert choose(frame, replace(CHECKS, geometric=False, semantic=False)) is None


@pytest.mark.parametrize("seed", range(20))
def test_a_stricter_threshold_never_keeps_more_and_agreement_is_never_overruled(seed):
    rng = np.random.default_rng(seed)
    chunk = [Evidence(rng.random(), tuple(rng.random(2)), tuple(rng.random(2))) for _ in range(29)]
    loose, strict = (decide(chunk, replace(CHECKS, semantic_above=bar)) for bar in (0.3, 0.6))
    for i, (frame, a, b) in enumerate(zip(chunk, loose, strict, strict=True)):
        assert b in (a, ("discarded", None))
        assert frame.agreement < 0.7 or a == ("kept", int(i >= 15))


def test_one_lucky_patch_scores_below_a_region_that_matches_throughout():
    reference, other = torch.eye(2)
    features, (whole, lucky) = other[:, None, None].repeat(1, 10, 10), torch.zeros(2, 10, 10)
    features[:, 0, :4] = features[:, 5, :1] = reference[:, None]
    whole[0, :4] = lucky[5, :4] = 1
    assert geometric_score(features, whole, reference) == pytest.approx(1)
    assert geometric_score(features, lucky, reference) == pytest.approx((0.1**0.5 + 0.25) / 2)
    assert semantic_score(reference, [other, reference]) == 1


def test_an_anchor_without_the_object_prompts_nothing():
    track = Track(np.array([0, 10, 50]), np.arange(0, 60, 10), None)
    found = [prompts(track, Chunk(start, start + 10, "")) for start in range(0, 50, 10)]
    assert found == [[0, 10], [10, None], [10, None], [None, 50], [None, 50]]
    assert prompts(replace(track, visible=np.zeros(0, int)), Chunk(0, 10, "")) == [None, None]
