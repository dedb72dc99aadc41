"""The device, its precision, and the other processes under torchrun."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from config import DeviceConfig
from errors import Refusal

Item = TypeVar("Item")


@dataclass(frozen=True)
class Runtime:
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32
    rank: int = 0
    world: int = 1

    def autocast(self) -> torch.autocast:
        # Cached casts of the weights would go stale when test-time training updates them.
        low = self.dtype != torch.float32
        return torch.autocast(
            self.device.type, self.dtype if low else None, low, cache_enabled=False
        )

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, on every rank."""
        if self.world == 1:
            return [item]
        items: list[Any] = [None] * self.world
        dist.all_gather_object(items, item)
        return items

    def spare_cores(self) -> int:
        """How many loader processes each rank can afford. A CPU that computes has none to spare."""
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return 0 if self.device.type == "cpu" else max(1, min(16, cores() // ranks_here - 1))

    def pairs_at_once(self) -> int:
        """Of the paper's CCMP: 2 take 20 GB, and 8 take 46 GB and under half the time a pair."""
        on_gpu = self.device.type == "cuda"
        return 8 if on_gpu and torch.cuda.get_device_properties().total_memory > 60e9 else 2

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if self.device.type == "cuda" else self.device.type
        processes = f", {self.world} processes" if self.world > 1 else ""
        return f"{name}, {str(self.dtype).removeprefix('torch.')}{processes}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and faulting the next one in can take as long
    as the arithmetic on it."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold, trim_threshold = -3, -1  # mallopt's names for its settings
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)


@contextmanager
def start(cfg: DeviceConfig, gradients: bool = False) -> Iterator[Runtime]:
    """gradients: the ranks will exchange them, for which each needs a GPU to itself."""
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and world == 1,
        "cpu": True,
    }
    kind = next(k for k in present if present[k]) if cfg.device == "auto" else cfg.device
    if not present[kind]:
        raise Refusal(f"--device {kind} is not available here; leave the flag out")
    device = torch.device(kind)
    keep_freed_memory()
    if kind == "cuda":
        gpus = torch.cuda.device_count()
        if gradients and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus:
            raise Refusal(f"more processes than GPUs; use --nproc_per_node={gpus} or --device cpu")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = cfg.precision != "fp32"
        torch.backends.cudnn.allow_tf32 = cfg.precision != "fp32"
    bf16 = has_bf16(device) if cfg.precision == "auto" else cfg.precision == "bf16"
    if world > 1:
        # Ranks may wait hours for each other at the end of an evaluation.
        backend = "cpu:gloo,cuda:nccl" if kind == "cuda" and gradients else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=24))
    try:
        yield Runtime(device, torch.bfloat16 if bf16 else torch.float32, rank, world)
    except torch.OutOfMemoryError:
        raise Refusal(
            "out of GPU memory; lower --size, or train with --micro-batch 1 --recompute"
        ) from None
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()
