"""Scenes shared between the processes of torchrun: each takes the next when it is free."""

import os
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import accumulate, count
from typing import Any, TypeVar

import torch.distributed as dist
from tqdm import tqdm

from common.runtime import Runtime

Scene = TypeVar("Scene")
Answer = TypeVar("Answer")
# One scene can take days. A process that dies is still noticed, as its connections close.
PATIENCE = timedelta(days=365)


def tickets(runtime: Runtime) -> Iterator[int]:
    """0, 1, 2 and so on, each of which goes to just one process."""
    if runtime.world == 1:
        return count()
    counter = runtime.gather(uuid.uuid4().hex)[0]
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))  # torchrun's
    return (store.add(counter, 1) - 1 for _ in count())


def largest_first(sizes: list[int]) -> list[int]:
    """The order in which to start scenes, so that all the workers end together."""
    return sorted(range(len(sizes)), key=lambda i: -sizes[i])


def share_out(
    scenes: list[Scene],
    work: Callable[[Scene, tqdm], Answer],
    size: Callable[[Scene], int],
    runtime: Runtime,
) -> list[Answer]:
    """Every process returns every scene's answer, in the scenes' order.

    size: the steps that `work` will add to the bar.
    """
    sizes = [size(scene) for scene in scenes]
    order = largest_first(sizes)
    handed_out = [0, *accumulate(sizes[i] for i in order)]
    patient = dist.new_group(backend="gloo", timeout=PATIENCE) if runtime.world > 1 else None
    answers = {}
    with tqdm(total=sum(sizes), disable=runtime.hides_bars) as bar:
        for ticket in tickets(runtime):
            if ticket >= len(order):
                break
            bar.update(handed_out[ticket] - bar.n)  # what the others have taken
            answers[order[ticket]] = work(scenes[order[ticket]], bar)
    if patient:
        parts: list[Any] = [None] * runtime.world
        dist.all_gather_object(parts, answers, patient)
        for part in parts:
            answers |= part
    return [answers[i] for i in range(len(scenes))]
