"""--preset nano: the papers' own networks, with nothing of ours but their size."""

import json
from pathlib import Path

import torch
from conftest import run

from common.runtime import Runtime
from inference.match import MatchConfig, Matcher
from inference.start import load_matcher
from model import ModelConfig, SplitCCMP
from pretrained.dino import load_vit, normalise
from small.pairs import SmallPairConfig
from small.presets import NANO
from training.checkpoint import load_xtrack

TINY = "--condition-block 1 --encoder-blocks 2 --size 56 --steps 2 --batch 2 --val-count 2"


def test_the_token_starts_as_the_objects_patch_and_the_frozen_blocks_run_once(tiny_dino):
    vit = load_vit(str(tiny_dino))
    model = SplitCCMP(ModelConfig(condition_block=1, encoder_blocks=2), vit)
    image = torch.rand(1, 3, 56, 56)
    states = vit.states(normalise(image))
    query = torch.zeros(1, 1, 56, 56)
    query[..., -14:, -14:] = 1  # the last patch
    calls = []
    vit.blocks[0].register_forward_hook(lambda *_: calls.append(1))

    pair = model.pair(image, image)
    tokens = model.condition(pair, query).tokens
    model(pair.back, query)
    torch.testing.assert_close(tokens[:, 1], states[1][:, -1], atol=1e-4, rtol=1e-4)
    assert len(calls) == 2  # one for each picture
    continued = model.backbone.run(states[1], pair.target.grid, model.backbone.blocks)
    torch.testing.assert_close(continued, states[3])


def test_its_examples_are_the_papers():
    assert not NANO.keys() & (vars(SmallPairConfig()).keys() - {"side"})


def test_ccmp_trains_in_three_stages_and_is_scored_alone(photos, tiny_dino, capsys):
    for stage in (1, 2, 3):
        flags = "--stage", stage, "--data", photos, "--backbone", tiny_dino
        run("train", "--preset", "nano", *TINY.split(), *flags)
    assert "train-ccmp-stage2/model.safetensors, from stage 2" in capsys.readouterr().out
    weights = Path("runs/train-ccmp-stage2/last.safetensors")
    matcher = load_matcher(MatchConfig(weights), Runtime())
    assert type(matcher) is Matcher and type(matcher.model) is SplitCCMP and not matcher.sam

    run("evaluate", "--data", photos, "--checkpoint", weights, "--ttt", "--ttt-steps", 1)
    assert "TTT, exo-ego: K = 2, T = 1," in capsys.readouterr().out

    queries = torch.eye(56).view(1, 1, 56, 56).expand(2, -1, -1, -1).clone()
    queries[1] = queries[1].flip(-1)
    for token in (True, False):
        model = load_matcher(MatchConfig(weights, token=token), Runtime()).model
        first, second = model(model.pair(*torch.rand(2, 1, 3, 56, 56)), queries).logits
        assert torch.equal(first, second) != token  # the token is the query's only way in


def test_xtrack_has_no_cue_and_every_loss():
    run("scenes", "--kind", "still-life", "--count", 2, "--frames", 5, "--scale", 0.2, "--out", "s")
    flags = "--method xtrack --preset nano --data s --steps 1 --batch 4 --val-count 1"
    run("train", *flags.split(), "--second-pass", 1)
    run("train", *flags.split(), "--second-pass", 1, "--stage", 2)
    assert not hasattr(load_xtrack(Path("runs/train-xtrack-stage2")), "cue_projector")
    step = json.loads(Path("runs/train-xtrack-stage1/log.jsonl").read_text().splitlines()[1])
    assert all(step[term] > 0 for term in ("flow", "align", "negative", "cycle"))
