"""From evidence to chances: which candidate is the object, if any. It is not in the paper.

A candidate's score is a weighted sum of its evidence, and "not there" scores 0. A softmax over
those gives the chances. second_look.py gathers the evidence, and `train.py --stage 4` learns the
weights (fit_judge.py).
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.files import read_json
from common.masks import bounding_box
from training.checkpoint import SHIPPED, checkpoint_file, read_tensors

Evidence = dict[str, float]  # about one candidate, for one query
Weights = dict[str, float]  # by the name of the evidence, and "bias"
SHIPPED_JUDGE = SHIPPED / "ccmp-small-judge.json"
PRIOR = 2e-3  # of the squared weights, for evidence that is scaled to a deviation of 1


class Judge(NamedTuple):
    close: Weights  # for a candidate that has had a close look
    glance: Weights  # for the network's first answer, where there is no time for that


def load_judge(checkpoint: Path) -> Judge:
    """A checkpoint's own, if it comes from stage 4. Any other gets the shipped one."""
    _, metadata = read_tensors(checkpoint_file(checkpoint), "ccmp")
    return Judge(**(metadata.get("judge") or read_json(SHIPPED_JUDGE)))


def score(weights: Weights, evidence: Evidence) -> float:
    """The log-odds of this candidate against "not there"."""
    terms = evidence | {"bias": 1.0}
    return sum(weight * terms[name] for name, weight in weights.items())


def partial_score(weights: Weights, evidence: Evidence) -> float:
    """From only some kinds of evidence. It ranks candidates of which the same kinds are known."""
    return sum(weights[name] * value for name, value in evidence.items())


def shared_pixels(masks: list[np.ndarray]) -> Tensor:
    """(n, n): how many pixels each two masks share. The diagonal has their areas."""
    shared = torch.zeros(len(masks), len(masks), dtype=torch.float64)
    for i, mask in enumerate(masks):
        x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 0, 0)
        for j, other in enumerate(masks):
            shared[i, j] = int(np.count_nonzero(mask[y0:y1, x0:x1] & other[y0:y1, x0:x1]))
    return shared


def nested(shared: Tensor, least: float = 0.0) -> Tensor:
    """(n, n) bool: whether one mask is mostly inside the other, and over `least` of its size."""
    areas = shared.diag()
    smaller = torch.minimum(areas, areas[:, None])
    larger = torch.maximum(areas, areas[:, None])
    return (shared > 0.5 * smaller) & (smaller > least * larger)


def share_out(scores: Tensor, clash: Tensor, apart: Tensor, rounds: int = 60) -> Tensor:
    """(Q, C): the chance that query q is candidate c, when two objects cannot be one thing.

    scores: (Q, C). clash: (C, C), whether two candidates are the same thing, or a large part of it.
    apart: (Q, Q), whether two queries are different things.
    This is belief propagation. For one query, or queries that want nothing in common, it is a
    softmax.
    """
    odds = scores.double().exp()
    free = torch.ones_like(odds)  # the chance that no other query needs the candidate
    for _ in range(rounds):
        claims = odds * free
        on_thing = odds @ clash.double()
        on_rest = 1 + claims @ (~clash).double()
        others_need = apart.double() @ (on_thing / on_rest)  # their odds on this thing, summed
        free = (free + 1 / (1 + others_need)) / 2  # half a step, or two twins would take turns
    claims = odds * free
    return claims / (1 + claims.sum(1, keepdim=True))


class Choice(NamedTuple):
    best: int  # a candidate
    confidence: float  # the chance that the object is any of the candidates
    second: int | None  # another thing that comes close
    second_chance: float


def choose(
    scores: Tensor, masks: list[np.ndarray], apart: Tensor, visible_above: float
) -> dict[int, Choice]:
    """For each query that has a candidate left. The surest chooses first, and takes what it finds.

    scores: (Q, C). masks: the candidates'. apart: as for share_out.
    """
    if not masks:
        return {}
    shared = shared_pixels(masks)  # (C, C)
    iou = shared / (shared.diag() + shared.diag()[:, None] - shared)
    # A knife and the board under it are two things, even if SAM's board takes the knife in.
    clash = nested(shared, least=0.15)  # (C, C)
    chances = share_out(scores, clash, apart)  # (Q, C)
    choices = {}
    for q in chances.amax(1).argsort(descending=True).tolist():
        own = chances[q]
        if not own.any():
            continue
        # One thing may have several outlines, which share its chance and speak for each other.
        best = int((own @ iou.square() * (own > 0)).argmax())
        rest = own * ~clash[best]
        second = int(rest.argmax())
        second_chance = float(rest[clash[second]].sum())
        is_close = second_chance > max(0.1, float(own[clash[best]].sum()) / 3)
        choices[q] = Choice(best, float(own.sum()), second if is_close else None, second_chance)
        if own.sum() > visible_above:
            chances[apart[q][:, None] & clash[best]] = 0
    return choices


def fit(evidence: list[list[Evidence]], targets: list[list[float]]) -> Weights:
    """Logistic regression, on each query's candidates.

    targets: each candidate's share of being the right one. What is left of 1 is "not there".
    """
    names = list(evidence[0][0])
    rows = [torch.tensor([[e[name] for name in names] for e in query]) for query in evidence]
    mean = torch.cat(rows).mean(0)
    deviation = torch.cat(rows).std(0, correction=0) + 1e-3
    x = (pad_sequence(rows, batch_first=True) - mean) / deviation  # (Q, C, names)
    y = pad_sequence([torch.tensor(shares) for shares in targets], batch_first=True)  # (Q, C)
    y = torch.cat([y, 1 - y.sum(1, keepdim=True)], dim=1)  # (Q, C + 1)
    padding = torch.arange(x.shape[1]) >= torch.tensor([len(row) for row in rows])[:, None]

    w = torch.zeros(len(names), requires_grad=True)
    bias = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS([w, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        scores = F.pad((x @ w + bias).masked_fill(padding, -1e4), (0, 1))  # (Q, C + 1)
        value = F.cross_entropy(scores, y) + PRIOR * w.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    unscaled = w.detach() / deviation
    weights = dict(zip(names, unscaled.tolist(), strict=True))
    return weights | {"bias": (bias - unscaled @ mean).item()}
