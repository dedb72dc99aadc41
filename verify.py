"""Curation's decisions (XTrack Sec. 5 and its appendix), as pure functions.

A chunk is the frames between two anchors. Each frame has two candidates: 0, carried forwards from
the earlier anchor, and 1, carried backwards from the later. An empty candidate has no score.
"""

from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from config import VerifyConfig
from metrics import jaccard

Verdict = Literal["kept", "repaired", "discarded"]
Scores = tuple[float | None, float | None]  # one for each candidate
NO_SCORES: Scores = None, None


class Evidence(NamedTuple):
    """What is known of one frame. Scores are taken only in unreliable segments."""

    agreement: float | None  # None where both candidates are empty
    geometric: Scores = NO_SCORES  # also where the exo view is absent, or lacks the object
    semantic: Scores = NO_SCORES


def frame_agreement(forward: np.ndarray, backward: np.ndarray) -> float | None:
    return jaccard(forward, backward) if forward.any() or backward.any() else None


def unless_lost(agreements: list[float | None], passes: int) -> list[float | None]:
    """A chunk that is empty throughout means "not visible" only if exactly one pass was prompted.

    With two, the object is at both anchors, so it was lost, not hidden. With none, nobody looked.
    """
    lost = passes != 1 and all(a is None for a in agreements)
    return [0.0 if lost else a for a in agreements]


def chunk_agreement(agreements: list[float | None]) -> float:
    """The mean IoU. Empty frames are left out, or a long absence would hide a failure."""
    return float(np.mean([a for a in agreements if a is not None] or [1.0]))


def unreliable_segments(agreements: list[float | None], cfg: VerifyConfig) -> list[list[int]]:
    """Runs of frames that disagree.

    The paper keeps all of a reliable chunk. We still doubt its frames that agree by less than half,
    where the candidates cannot both be right.
    """
    reliable = chunk_agreement(agreements) >= cfg.agree_above
    bar = min(0.5, cfg.agree_above) if reliable else cfg.agree_above
    low = [a is not None and a < bar for a in agreements]
    return [list(run) for is_low, run in groupby(range(len(low)), low.__getitem__) if is_low]


def region_feature(features: Tensor, cover: Tensor) -> Tensor:
    """Mask-aware average pooling, at length 1. features: (D, h, w). cover: (h, w) in [0, 1]."""
    return F.normalize((F.normalize(features, dim=0) * cover).sum((1, 2)), dim=0)


def geometric_score(ego: Tensor, candidate: Tensor, reference: Tensor) -> float:
    """The mean of a region's similarity to the exo view's, and of the dense map's consistency.

    The paper does not define consistency. Ours is the share of the candidate's patches that are
    more like the reference than 95% of the picture is, so one lucky patch is not enough.
    ego: features (D, h, w). candidate: (h, w). reference: (D,), the exo region's feature.
    """
    region = region_feature(ego, candidate) @ reference
    dense = (F.normalize(ego, dim=0) * reference[:, None, None]).sum(0)
    outside = dense[candidate == 0]
    stands_out = dense > (outside.quantile(0.95) if len(outside) else -1)
    consistency = (stands_out * candidate).sum() / candidate.sum().clamp(min=1e-6)
    return float(region + consistency) / 2


def semantic_score(candidate: Tensor, anchors: list[Tensor]) -> float:
    """The cosine to the more similar of the anchors. All are region features, (D,)."""
    return max(float(candidate @ anchor) for anchor in anchors)


def best(scores: Scores, above: float) -> int | None:
    """The candidate with the higher score, if it passes."""
    passing = [(score, i) for i, score in enumerate(scores) if score is not None and score > above]
    return max(passing)[1] if passing else None


def choose(frame: Evidence, cfg: VerifyConfig) -> int | None:
    """One frame of an unreliable segment: the candidate to keep, or None to discard it."""
    if cfg.geometric and frame.geometric != NO_SCORES:
        chosen = best(frame.geometric, cfg.geometric_above)
        if chosen is None or not cfg.semantic:
            return chosen
        return chosen if (frame.semantic[chosen] or -1) > cfg.semantic_above else None
    # The paper's fallback. Without it, nothing can tell the two candidates apart.
    return best(frame.semantic, cfg.semantic_above) if cfg.semantic else None


def decide(chunk: list[Evidence], cfg: VerifyConfig) -> list[tuple[Verdict, int | None]]:
    """Each frame's verdict and candidate. Where the two agree, the nearer anchor's is taken."""
    decisions: list[tuple[Verdict, int | None]] = [
        ("kept", int(2 * i >= len(chunk))) for i in range(len(chunk))
    ]
    for segment in unreliable_segments([frame.agreement for frame in chunk], cfg):
        for i in segment:
            chosen = choose(chunk[i], cfg)
            decisions[i] = ("discarded" if chosen is None else "repaired", chosen)
    return decisions
