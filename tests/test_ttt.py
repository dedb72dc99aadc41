from collections import Counter

import pytest
import torch
from helpers import reference, small

import ttt
from common.runtime import Runtime
from losses import cycle_loss
from ttt import TTTConfig

CFG = TTTConfig(ttt_layers=2, ttt_steps=2, ttt_lr=1e-3)


def snapshot(model):
    return {
        n: (p.detach().numpy().tobytes(), p.requires_grad, p.grad)
        for n, p in model.named_parameters()
    }


@pytest.mark.parametrize(("rope", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_it_matches_the_release_and_leaves_no_trace(release_state, inputs, rope, tolerance):
    model, expected = reference(release_state, rope)
    before = snapshot(model)
    for i, (source, query, target) in enumerate(
        zip(*(t.split(1) for t in inputs[:3]), strict=True)
    ):
        logits, visibility = ttt.predict_with_ttt(
            model, model.pair(source, target), query, CFG, Runtime()
        )
        torch.testing.assert_close(
            logits[0], expected["ttt_mask_logits"][i], atol=tolerance, rtol=0
        )
        torch.testing.assert_close(
            visibility[0], expected["ttt_visibility_logit"][i], atol=tolerance, rtol=0
        )
    assert snapshot(model) == before


def test_an_interruption_leaves_no_trace(release_state, inputs, monkeypatch):
    (model, _), calls = reference(release_state, "fp32"), []

    def second_call_fails(*arguments):
        calls.append(snapshot(model))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return cycle_loss(*arguments)

    monkeypatch.setattr(ttt, "cycle_loss", second_call_fails)
    before, (source, query, target) = snapshot(model), (t[:1] for t in inputs[:3])
    with pytest.raises(KeyboardInterrupt):
        ttt.predict_with_ttt(model, model.pair(source, target), query, CFG, Runtime())
    assert calls[0] != calls[1] and snapshot(model) == before


def test_nothing_that_cannot_change_is_computed_twice(release_state, inputs):
    (model, _), calls = reference(release_state, "fp32"), Counter()
    for name in ("extractor", "backbone.embed", "backbone.blocks.0", "backbone.blocks.3"):
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.update([name]))
    source, query, target = (t[:1] for t in inputs[:3])
    ttt.predict_with_ttt(model, model.pair(source, target), query, TTTConfig(2, 5), Runtime())
    assert calls == {
        "extractor": 2,
        "backbone.embed": 2,
        "backbone.blocks.0": 1 + 5,
        "backbone.blocks.3": 1 + 10,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_lowers_the_small_models_cycle_loss(tiny_dino, monkeypatch, dtype):
    model, losses = small(tiny_dino), []

    def recorded(*arguments):
        losses.append(cycle_loss(*arguments))
        return losses[-1]

    monkeypatch.setattr(ttt, "cycle_loss", recorded)
    pair, query = model.pair(*torch.rand(2, 1, 3, 56, 56)), (torch.rand(1, 1, 56, 56) > 0.8).float()
    ttt.predict_with_ttt(model, pair, query, TTTConfig(11, 6, 1e-2), Runtime(dtype=dtype))
    assert len(losses) == 6 and (torch.cat(losses).diff() < 0).all()
