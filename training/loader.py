"""Examples into micro-batches on the device, with each process taking its share."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from common.flags import flag
from common.host import usable_cores
from common.runtime import Batch, Runtime, local_world_size


@dataclass(frozen=True)
class SpeedConfig:
    """Time and memory; a run may resume with other values"""

    micro_batch: int = flag(2, "examples a process holds at once; the rest accumulate", least=1)
    recompute: bool = flag(False, "activation checkpointing: less memory, more time")
    compile: bool = flag(False, "torch.compile the blocks: a slow start, then faster steps")
    workers: int | None = flag(None, "loader processes for each rank (default: its spare cores)")
    save_seconds: float = flag(600.0, "longest time between saves of the state to resume from")


def pairs_at_once(runtime: Runtime) -> int:
    """Of the paper's CCMP: 2 take 20 GB, and 8 take 46 GB and under half the time a pair."""
    on_gpu = runtime.device.type == "cuda"
    return 8 if on_gpu and torch.cuda.get_device_properties().total_memory > 60e9 else 2


def spare_cores(runtime: Runtime) -> int:
    """How many loader processes each rank can afford. A CPU that computes has none to spare."""
    if runtime.device.type == "cpu":
        return 0
    return max(1, min(16, usable_cores() // local_world_size() - 1))


def micro_batches(count: int, size: int, runtime: Runtime) -> list[range]:
    """This rank's shard of `count` examples, in parts of at most `size`. It may be empty."""
    first = count * runtime.rank // runtime.world
    last = count * (runtime.rank + 1) // runtime.world
    return [range(i, min(i + size, last)) for i in range(first, last, size)]


def outlast_sigterm(worker: int) -> None:
    """A cluster signals every process, but the trainer needs its loaders until it has saved."""
    trainer = multiprocessing.parent_process()
    if trainer is None or not hasattr(signal, "sigwaitinfo"):
        return

    def obey_the_trainer_alone() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_the_trainer_alone, daemon=True).start()


def stack_alike(examples: list[Batch]) -> list[Batch]:
    """One batch, or several in the same order where the cameras give diptychs of unlike widths."""

    def shapes(example: Batch) -> list[torch.Size]:
        return [value.shape for value in example.values()]

    return [default_collate(list(alike)) for _, alike in groupby(examples, shapes)]


def load_batches(
    examples: Dataset[Batch], indices: Any, workers: int | None, runtime: Runtime
) -> Iterator[list[Batch]]:
    """Each micro-batch, in one piece or several. indices: gives the examples' numbers for each."""
    if workers is None:
        workers = spare_cores(runtime)
    pin = runtime.device.type == "cuda"

    def on_device(batch: Batch) -> Batch:
        return {key: value.to(runtime.device, non_blocking=pin) for key, value in batch.items()}

    loader = DataLoader(
        examples,
        batch_sampler=indices,
        num_workers=workers,
        collate_fn=stack_alike,
        pin_memory=pin,
        worker_init_fn=outlast_sigterm,
    )
    for pieces in loader:
        yield [on_device(piece) for piece in pieces]
