"""CUDA graphs give what plain calls give. Without a GPU, only what a graph needs is checked."""

import numpy as np
import pytest
import torch
from helpers import reference
from torch.utils._python_dispatch import TorchDispatchMode

from common.gpu import Replayed
from common.runtime import Runtime
from inference.follow import SamFootage
from inference.match import MatchConfig, Matcher
from pretrained.sam_video import Memory, VideoSam
from scripts.stopwatch import eagerly
from ttt import TTTConfig

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda")
TTT = TTTConfig(ttt_layers=2, ttt_steps=2, ttt_lr=1e-3)


@pytest.fixture(autouse=True)
def with_graphs(monkeypatch):
    monkeypatch.setenv("CROSSVIEW_CUDA_GRAPHS", "1")


class HostWaits(TorchDispatchMode):
    """The operations that read a value back from a device, or copy one to it from Python."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__.split(".")[0]
        if name in ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select"):
            self.seen.append(name)
        return operation(*args, **kwargs or {})


def moving_square(frame):
    photo = np.full((96, 128, 3), 60, np.uint8)
    photo[30:60, 10 + 3 * frame : 40 + 3 * frame] = 250, 140, 0
    return photo


@torch.no_grad()
def test_nothing_that_is_replayed_waits_for_the_host(release_state, inputs):
    sam = VideoSam(MatchConfig.sam, Runtime())
    mask = torch.ones(1, 1, 64, 64, dtype=torch.bool)
    memory = Memory(sam.prompt(sam.encode(moving_square(0), 64), mask))
    model, _ = reference(release_state, "fp32")
    matcher = Matcher(model, MatchConfig(refine=False), Runtime())
    source, query, target = (x[:1] for x in inputs[:3])
    with HostWaits() as waits:
        features = sam.encode_image(torch.rand(1, 3, 64, 64))
        sam.trace(features, sam.find(features, memory))
        matcher.replayed(source, target, query, None)
        matcher.replayed(source, target, query, TTT)
        assert not waits.seen
        query.sum().item()
    assert waits.seen


@needs_gpu
@torch.no_grad()
def test_a_replay_reads_its_new_arguments_and_spares_earlier_results():
    calls = []
    scaled = Replayed(lambda xs, scale: calls.append(scale) or [scale * sum(xs)])
    given = [(torch.rand(n, device=GPU), scale) for n in (3, 5) for scale in (2, 3)] * 4
    given = [(x + i, scale) for i, (x, scale) in enumerate(given)]
    results = [scaled([x, x], scale) for x, scale in given]
    torch.testing.assert_close(results, [[2 * scale * x] for x, scale in given])
    assert len(calls) == 8  # for each of four kinds of call, once plainly and once to record


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_replayed_test_time_training_forgets_each_pair(release_state, inputs, dtype):
    model = reference(release_state, "fp32")[0].to(GPU).requires_grad_(False)
    matcher = Matcher(model, MatchConfig(refine=False), Runtime(GPU, dtype))
    pairs = list(zip(*(x.to(GPU).split(1) for x in inputs[:3]), strict=True)) * 3

    def answers(ttt):
        with matcher.runtime.autocast():
            return torch.cat(
                [matcher.predict(model.pair(a, b), q, ttt).logits for a, q, b in pairs]
            )

    before = answers(None)
    plain = eagerly(lambda: answers(TTT))
    assert (answers(TTT) - plain).norm() < 0.2 * (plain - before).norm()
    torch.testing.assert_close(answers(None), before)


@needs_gpu
@torch.no_grad()
def test_replayed_tracking_gives_the_same_masks():
    runtime = Runtime(GPU, torch.bfloat16)
    sam = VideoSam(MatchConfig.sam, runtime)

    def track():
        footage = SamFootage("", moving_square, np.zeros(0), sam, 256)
        with runtime.autocast():
            return list(footage.follow(0, moving_square(0)[..., 0] > 99, range(1, 22)))

    plain = eagerly(track)
    assert all(seen.mask for _, seen in plain)
    assert track() == plain and track() == plain
