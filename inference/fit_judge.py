"""`train.py --stage 4`: learn the weights of judge.py, for a small CCMP that is already trained.

The second look runs on pairs from small/trials.py, whose answers are known, and its evidence is
kept as it comes. That is nearly all of the time; the fit itself takes a second.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import UserError
from common.files import fingerprint, write_json
from common.flags import Overrides, flag, override
from common.masks import jaccard
from common.runs import OutputConfig, open_run
from common.runtime import Runtime
from formats.record import Scene, Split
from formats.splits import DataConfig
from inference.judge import Judge, fit, score
from inference.match import MatchConfig
from inference.second_look import SecondLookMatcher, glance
from inference.sharpen import Region
from inference.start import load_matcher
from scoring import metrics
from scoring.progress import Jobs, work_through
from scoring.report import draw_judge_report
from small.trials import trial
from training.checkpoint import keys_to_record, read_tensors, write_tensors

OUTPUTS = ["model.safetensors", "judge.json", "calibration.png", "evidence"]
RIGHT = 0.3  # the IoU from which an outline is of the right thing
STRANGERS = 11  # one pair in so many has another scene as its target
Row = dict[str, Any]  # one query's evidence and truth


@dataclass(frozen=True)
class JudgeConfig:
    """The judge of the second look"""

    pairs: int = flag(300, "pairs of views to learn from; a fifth as many validate", least=5)
    seed: int = flag(42, "for the choice of pairs")
    backbone: str | None = flag(None, "where the checkpoint's frozen ViT is, if it moved")


@torch.no_grad()
def examine(
    matcher: SecondLookMatcher, scene: Scene, others: list[Scene], seed: list[int], number: int
) -> list[Row]:
    rng = np.random.default_rng([*seed, 1 + number])
    here, there = trial(rng, scene, others, stranger=number % STRANGERS == STRANGERS - 1)
    if not here.masks:
        return []
    source = matcher.picture(np.array(here.photo))
    target = matcher.picture(np.array(there.photo))
    rows = []
    with matcher.runtime.autocast():
        firsts = matcher.answer(source, here.masks, target)
        search = matcher.search(source, here.masks, target)
        for q, truth in enumerate(there.masks):
            own = [c for query, c in search.evidence if query == q]
            regions = [Region(firsts[q].logits), *(search.candidates[c].region for c in own)]
            ious = [jaccard(region.mask(truth.shape), truth) for region in regions]
            row = {
                "visible": bool(truth.any()),
                "glance": glance(source, here.masks[q], target, firsts[q]),
                "first_iou": ious[0],
                "evidence": [search.evidence[q, c] for c in own],
                "ious": ious[1:],
            }
            if own:
                rows.append(row)
    return rows


def gather(
    matcher: SecondLookMatcher,
    splits: list[Split],
    pairs: int,
    seed: list[int],
    folder: Path,
    runtime: Runtime,
) -> list[Row]:
    """An equal share of the pairs comes from each split."""
    pools = []
    for split in splits:
        pool = [s for s in split.scenes if any(len(t.visible) for _, _, t in s.each_track())]
        if not pool:
            raise UserError(f"{split.name} has no object in any mask; check the masks' ids")
        pools.append(pool)
    everything = [scene for pool in pools for scene in pool]
    rng = np.random.default_rng(seed)
    drawn = []
    for i in range(pairs):
        pool = pools[i % len(pools)]
        drawn.append(replace(pool[rng.integers(len(pool))], name=str(i)))

    def jobs(scene: Scene) -> Jobs:
        # A backdrop from the scene itself could show the very object that it is to hide.
        others = [other for other in everything if other.views is not scene.views] or everything
        yield "pair", lambda: [examine(matcher, scene, others, seed, int(scene.name))]

    trials = Split("trials", "folders", drawn)
    by_pair, _ = work_through(trials, jobs, lambda scene: 1, folder, runtime)
    return [row for rows in by_pair for row in rows]


def learn(rows: list[Row]) -> Judge:
    evidence = []
    targets = []
    for row in rows:
        ious = np.array(row["ious"])
        if not row["visible"]:
            shares = np.zeros_like(ious)
        elif ious.max() > RIGHT:
            shares = ious**4 / (ious**4).sum()  # of several outlines of it, the best counts most
        else:  # it is there, but is none of the candidates, which teaches nothing about them
            continue
        evidence.append(row["evidence"])
        targets.append(shares.tolist())
    if len({any(shares) for shares in targets}) < 2:
        raise UserError("the judge needs objects both found and absent; raise --pairs")
    glances = [[row["glance"]] for row in rows]
    right = [[float(row["visible"] and row["first_iou"] > RIGHT)] for row in rows]
    return Judge(close=fit(evidence, targets), glance=fit(glances, right))


def confidence(judge: Judge, row: Row) -> float:
    """Without regard to what the pair's other queries claim."""
    scores = torch.tensor([score(judge.close, evidence) for evidence in row["evidence"]])
    return scores.logsumexp(0).sigmoid().item()


def fit_judge(
    checkpoint: Path | None,
    training: list[Split],
    validation: list[Split],
    typed: Overrides,
    runtime: Runtime,
) -> None:
    cfg = override(JudgeConfig(), typed)
    matcher = load_matcher(MatchConfig(checkpoint, backbone=cfg.backbone), runtime)
    if not isinstance(matcher, SecondLookMatcher):
        raise UserError(f"{checkpoint} has no second look; stage 4 is for the small preset")
    folders = [*typed.get("data", ()), *typed.get("val_data", ())]
    settings = vars(cfg) | vars(override(DataConfig(), typed))
    settings |= {"method": "ccmp", "stage": 4, "val_data": typed.get("val_data", ())}
    settings["checkpoint"] = fingerprint(matcher.checkpoint)
    settings["scenes"] = [len(split.scenes) for split in training + validation]
    output = override(OutputConfig(), typed)
    inputs = [checkpoint, *folders]
    with open_run(output, "train-ccmp-stage4", settings, OUTPUTS, inputs, runtime) as out:
        runtime.print0(f"out: {out}")
        kept = out / "evidence"
        rows = gather(matcher, training, cfg.pairs, [cfg.seed, 0], kept / "train", runtime)
        held = gather(matcher, validation, cfg.pairs // 5, [cfg.seed, 1], kept / "val", runtime)
        judge = learn(rows)
        if not held:
            raise UserError("the validation pairs show no object; raise --pairs")
        if not runtime.is_main:
            return
        state, metadata = read_tensors(matcher.checkpoint, "ccmp")
        scenes = [scene for split in training for scene in split.scenes]
        metadata["seen"] = keys_to_record(matcher.checkpoint, trained=scenes, chose=[])
        metadata["judge"] = judge._asdict()
        write_tensors(out / "model.safetensors", state, metadata)
        write_json(out / "judge.json", judge._asdict())

        visible = [row["visible"] for row in held]
        before = [confidence(matcher.judge, row) for row in held]
        after = [confidence(judge, row) for row in held]
        draw_judge_report(out / "calibration.png", metrics.calibration(visible, after))
        print(
            f"{out / 'model.safetensors'}: learned from {len(rows)} queries; "
            f"val_va {metrics.visibility_accuracy(visible, after):.3f}, "
            f"from {metrics.visibility_accuracy(visible, before):.3f} with the judge that it had"
        )
