import numpy as np
import pytest
import torch
from conftest import ROOT

from common.masks import jaccard, pieces
from common.runtime import Runtime
from formats.folders import read_folders
from inference.candidates import all_candidates
from inference.judge import score
from inference.match import MatchConfig
from inference.second_look import SecondLookMatcher
from inference.start import load_matcher
from ttt import TTTConfig


@pytest.fixture(scope="module")
def matcher():
    return load_matcher(MatchConfig(refine=False, size=336), Runtime())


@pytest.fixture(scope="module")
def scene(photos):
    """Both photos, and both masks of the first two objects, which are look-alikes."""
    scene = read_folders(photos).scenes[0]
    tracks = [t for t in scene.tracks.values() if t["ego"].shows(0) and t["exo"].shows(0)][:2]
    views = [scene.views[view](0) for view in ("ego", "exo")]
    return *views, *([t[view].mask(0) for t in tracks] for view in ("ego", "exo"))


@pytest.mark.parametrize("seed", range(10))
def test_candidates_are_the_whole_answer_and_each_of_its_pieces(seed):
    rng, heat, blocks = np.random.default_rng(seed), torch.full((48, 64), -9.0), []
    for strength, cell in enumerate(rng.permutation(12)[: 1 + seed % 5], start=1):
        block, (y, x) = np.zeros(heat.shape, bool), np.multiply(divmod(cell, 4), 16)
        block[y : y + rng.integers(6, 10), x : x + rng.integers(6, 10)] = True
        heat[block] = strength
        blocks.append(block)
    found = all_candidates(heat.expand(2, 2, -1, -1), None, heat.shape)  # two queries alike
    expected = [heat.numpy() > 0, *blocks[::-1]] if blocks[1:] else blocks
    assert np.array_equal([candidate.mask for candidate in found], expected)


@pytest.mark.parametrize("rough", [False, True])
def test_an_object_is_found_by_a_dark_blue_camera(matcher, scene, rough):
    ego, exo, asked, truths = scene
    dark = (ego * (0.2, 0.35, 0.5)).astype(np.uint8)
    [match] = matcher(matcher.picture(dark), asked[:1], matcher.picture(exo), rough=rough)
    assert matcher.believes(match) and jaccard(match.mask, truths[0]) > 0.6


def test_an_empty_query_is_absent_and_does_not_disturb_the_others(matcher, scene):
    ego, exo, asked, _ = scene
    source, target = matcher.picture(ego), matcher.picture(exo)
    empty, other = matcher(source, [asked[0] & False, asked[0]], target)
    assert empty.confidence == 0 and not empty.mask.any()
    assert other.confidence == matcher(source, asked[:1], target)[0].confidence


def test_a_missing_object_is_not_taken_for_its_look_alike(matcher, scene):
    ego, exo, asked, truths = scene
    rows, columns = np.nonzero(truths[0])
    without = exo.copy()
    box = np.s_[rows.min() - 2 : rows.max() + 3, columns.min() - 2 : columns.max() + 3]
    without[box] = np.median(exo[box][0], axis=0)
    gone, other = matcher(matcher.picture(ego), asked, matcher.picture(without))
    assert not matcher.believes(gone)
    assert matcher.believes(other) and jaccard(other.mask, truths[1]) > 0.3


def test_of_two_copies_side_by_side_one_is_chosen_and_two_queries_share_them_out(scene):
    ego, _, asked, _ = scene
    matcher = load_matcher(MatchConfig(size=224), Runtime())
    mask, nothing = asked[0], np.zeros_like(asked[0])
    copies = [np.hstack([mask, nothing]), np.hstack([nothing, mask])]
    both = matcher.picture(np.hstack([ego, ego]))
    [match] = matcher(matcher.picture(ego), [mask], both)
    assert max(jaccard(match.mask, copy) for copy in copies) > 0.8
    assert len(np.unique(pieces(match.mask))) == 2
    matches = matcher(both, copies, matcher.picture(ego))
    assert sorted(map(matcher.believes, matches)) == [False, True]


def test_a_tiny_object_is_found_with_the_pixels_that_a_large_photo_has(scene):
    ego, exo, asked, truths = scene
    matcher = load_matcher(MatchConfig(refine=False), Runtime())
    margins = [(400, 400), (600, 600)]
    far = matcher.picture(np.pad(exo, [*margins, (0, 0)], mode="edge"))
    [match] = matcher(matcher.picture(ego), asked[:1], far)
    truth = np.pad(truths[0], margins)
    assert truth.mean() < 0.002 and jaccard(match.mask, truth) > 0.6
    assert far.finer.view.image.numel() > 2 * far.view.image.numel()


def test_a_checkpoint_of_the_last_release_gets_the_shipped_judge(matcher):
    released = ROOT / "tests/released"
    cfg = MatchConfig(released / "ccmp.safetensors", refine=False, backbone=str(released / "dino"))
    old = load_matcher(cfg, Runtime())
    assert isinstance(old, SecondLookMatcher) and old.judge == matcher.judge
    photo = old.picture(np.random.default_rng(0).integers(0, 255, (60, 80, 3), np.uint8))
    assert old(photo, [np.eye(60, 80, dtype=bool)], photo)[0].mask.shape == (60, 80)


@torch.no_grad()
def test_with_ttt_every_candidate_comes_from_the_adapted_weights(matcher, scene, monkeypatch):
    ego, exo, asked, _ = scene
    source, target = matcher.picture(ego), matcher.picture(exo)
    heats = []
    monkeypatch.setattr(
        "inference.second_look.all_candidates", lambda both, *_: heats.append(both[0]) or []
    )
    for ttt in (None, TTTConfig(ttt_steps=1, ttt_lr=1e-4), None):
        matcher(source, asked[:1], target, ttt)
    before, adapted, after = heats
    assert torch.equal(before, after)
    assert ((adapted - before).abs().amax((1, 2)) > 0.1).all()  # both the first and the finer


@torch.no_grad()
def test_dropping_hopeless_candidates_leaves_the_best_one_and_its_evidence(matcher, scene):
    ego, exo, asked, _ = scene
    source, target = matcher.picture(ego), matcher.picture(exo)
    whole = matcher.search(source, asked, target).evidence
    short = matcher.search(source, asked, target, behind=1).evidence
    assert all(short[pair] == whole[pair] for pair in short)
    assert len(short) < len(whole)
    assert max(whole, key=lambda pair: score(matcher.judge.close, whole[pair])) in short


def test_a_trackers_mask_is_weighed_and_the_querys_crop_is_made_once(matcher, scene):
    ego, exo, asked, truths = scene
    source, target = matcher.picture(ego), matcher.picture(exo)
    right = matcher.log_odds(source, asked[0], target, truths[0], None)
    [crop] = source.crops.values()
    for wrong in (truths[1], truths[1] & False):
        assert matcher.log_odds(source, asked[0], target, wrong, None) < min(0, right)
    assert [*map(id, source.crops.values())] == [id(crop)] and right > 0
