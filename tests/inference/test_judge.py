import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import run

from common.errors import UserError
from inference.judge import choose, fit, load_judge, score, share_out
from training.checkpoint import SHIPPED_CCMP, load_ccmp


def others(n):
    return ~torch.eye(n, dtype=torch.bool)


def stripes(n):
    return [np.repeat(row[None], 4, axis=0) for row in np.eye(n, dtype=bool).repeat(32, axis=1)]


def test_one_query_gets_a_softmax_in_which_absence_scores_0():
    scores = torch.randn(1, 4)
    expected = torch.cat([scores, torch.zeros(1, 1)], dim=1).softmax(1)[:, :4]
    torch.testing.assert_close(share_out(scores, ~others(4), others(1)).float(), expected)


@pytest.mark.parametrize("seed", range(10))
def test_along_a_chain_of_rivals_the_chances_are_those_of_counting_every_assignment(seed):
    scores = 1.5 * torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    assert share_out(scores, ~others(4), others(3)).sum(0).max() <= 1.01
    scores = scores.triu().tril(1).where(scores.triu().tril(1) != 0, -math.inf)  # q, or q + 1
    exact, total = torch.zeros(3, 4), 0
    for picks in itertools.product([None, 0, 1, 2, 3], repeat=3):
        taken = [(q, c) for q, c in enumerate(picks) if c is not None]
        if len({c for _, c in taken}) == len(taken):
            weight = math.exp(sum(scores[pair] for pair in taken))
            total += weight
            for pair in taken:
                exact[pair] += weight
    assert (share_out(scores, ~others(4), others(3)) - exact / total).abs().max() < 1e-3


def test_two_objects_never_take_one_thing_unless_one_is_part_of_the_other():
    scores = torch.tensor([[8.0, -5.0], [4.0, -5.0]])
    first, second = (choose(scores, stripes(2), others(2), 0.5)[q] for q in (0, 1))
    assert (first.best, second.best) == (0, 1) and second.confidence < 0.05 < 0.95 < first[1]
    nested = choose(scores, stripes(2), torch.zeros(2, 2, dtype=torch.bool), 0.5)
    assert all(choice.best == 0 and choice.confidence > 0.95 for choice in nested.values())


def test_a_runner_up_is_another_thing_and_not_another_outline():
    a, b = stripes(2)
    scores = torch.tensor([[5.0, 4.8]])
    assert choose(scores, [a, b], others(1), 0.5)[0].second == 1
    assert choose(scores, [a, a | b], others(1), 0.5)[0].second is None
    assert choose(torch.tensor([[5.0, 1.0]]), [a, b], others(1), 0.5)[0].second is None


def test_a_thing_with_several_outlines_beats_one_outline_that_is_a_little_likelier():
    a, b = stripes(2)
    choice = choose(torch.tensor([[30.0, 22, 22, 22]]).log(), [a, b, b, b], others(1), 0.5)[0]
    assert choice.best > 0 and choice.second == 0


def test_fitting_recovers_the_weights_that_made_the_data():
    rng, true = np.random.default_rng(0), {"a": 0.1, "b": -1.0, "bias": 2.0}
    evidence, targets = [], []
    for count in rng.integers(1, 5, 400):
        evidence.append([{"a": rng.normal(0, 10), "b": rng.normal(3, 1)} for _ in range(count)])
        odds = np.exp([score(true, e) for e in evidence[-1]])
        targets.append((odds / (1 + odds.sum())).tolist())
    assert fit(evidence, targets) == pytest.approx(true, rel=0.1)


def test_stage_4_stores_a_judge_with_the_same_network_and_resumes(photos, monkeypatch):
    monkeypatch.setattr("inference.sharpen.Outliner.__init__.__defaults__", (256,))  # for speed
    monkeypatch.setattr("inference.second_look.CLOSE_SIZE", 112)
    monkeypatch.setattr("inference.second_look.FINEST", 448)
    flags = "--stage", 4, "--data", photos, "--pairs", 5, "--out", "out"
    run("train", *flags)
    judge = load_judge(Path("out"))
    assert judge._asdict() == json.loads(Path("out/judge.json").read_text())
    assert judge != load_judge(SHIPPED_CCMP) and judge.close["relit colours"] > 0
    assert judge.close.keys() == load_judge(SHIPPED_CCMP).close.keys()
    ours, shipped = (load_ccmp(path).state_dict() for path in (Path("out"), SHIPPED_CCMP))
    assert all(torch.equal(ours[key], shipped[key]) for key in shipped)

    record = json.loads(Path("out/run.json").read_text())
    Path("out/run.json").write_text(json.dumps(record | {"finished": False}))
    monkeypatch.setattr("inference.fit_judge.examine", None)  # all the evidence was kept
    run("train", *flags)
    assert load_judge(Path("out")) == judge
    with pytest.raises(UserError, match="--lr is not a setting of stage 4"):
        run("train", *flags, "--lr", 1)
