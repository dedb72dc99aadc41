from pathlib import Path

import torch
from conftest import run

import dit
from common.masks import jaccard, nearest
from formats.images import read_ids
from render.dataset import built_in
from scripts import explain
from scripts.bench_xtrack import explicit_attention_mass


def record_calls(monkeypatch, name):
    """A list that gains the arguments and the result of each call of this function of explain."""
    calls = []
    original = getattr(explain, name)

    def recorded(*arguments):
        result = original(*arguments)
        calls.append((arguments, result))
        return result

    monkeypatch.setattr(explain, name, recorded)
    return calls


def test_explain_draws_both_figures_and_its_attention_is_the_matrixs(monkeypatch):
    calls = record_calls(monkeypatch, "attention_map")
    run("explain", "--steps", 1, "--out", "a", "--precision", "fp32")
    monkeypatch.setattr(dit, "attention_mass", explicit_attention_mass)
    run("explain", "--steps", 1, "--out", "b", "--precision", "fp32")
    assert {"flow.png", "attention.png"} < {path.name for path in Path("a").iterdir()}
    maps = [result for _, result in calls]
    assert 0 < maps[0].sum() < 1
    torch.testing.assert_close(maps[:2], maps[2:], atol=1e-5, rtol=1e-3)


def test_explain_draws_a_cycle_that_comes_home(monkeypatch):
    calls = record_calls(monkeypatch, "glow")
    run("explain", "--method", "ccmp", "--out", "out")
    query = read_ids(next(built_in("demo").glob("*/masks/ego.png"))) == 1
    (_, asked_back), _ = calls[2]
    assert Path("out/cycle.png").exists()
    assert jaccard(nearest(asked_back, *query.shape) > 0.5, query) > 0.5
