"""The device, its precision, and the other processes under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from common.errors import UserError
from common.flags import flag
from common.host import keep_freed_memory

Item = TypeVar("Item")
Batch = dict[str, Tensor]  # one example, or several stacked
TORCHRUN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# One rank may work for days while the others wait. If one dies, torchrun ends the rest.
PATIENCE = timedelta(days=365)


@dataclass(frozen=True)
class DeviceConfig:
    """Device"""

    device: Literal["auto", "cpu", "cuda", "mps"] = flag("auto", "where to compute")
    precision: Literal["auto", "fp32", "bf16"] = flag(
        "auto", "auto is bf16 where it is fast; other x86 CPUs predict partly in int8"
    )


@dataclass(frozen=True)
class Runtime:
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32
    rank: int = 0
    world: int = 1  # the number of processes
    int8: bool = False  # for the small models' predictions; see pretrained/linear.py

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else str(self.dtype)

    def int8_only_if(self, is_allowed: bool) -> "Runtime":
        return replace(self, int8=self.int8 and is_allowed)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def hides_bars(self) -> bool | None:
        """For tqdm's `disable`: only the main rank draws one, and only on a terminal."""
        return None if self.is_main else True

    def autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False, cache_enabled=False)
        # Cached casts of the weights would go stale when test-time training updates them.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    @contextmanager
    def casting_once(self) -> Iterator[None]:
        """Under autocast, the passes in this block share one rounded copy of each weight."""
        was_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(True)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(was_enabled)
            torch.clear_autocast_cache()

    def print0(self, text: str) -> None:
        if self.is_main:
            print(text, flush=True)

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, on every rank."""
        if self.world == 1:
            return [item]
        items: list[Any] = [None] * self.world
        dist.all_gather_object(items, item)
        return items

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if self.device.type == "cuda" else self.device.type
        processes = f", {self.world} processes" if self.world > 1 else ""
        return f"{name}, {str(self.dtype).removeprefix('torch.')}{processes}"


def launcher_number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise UserError(f"the variable {name} is {text}, not a number; unset it, or use torchrun")
    return int(text)


def local_world_size() -> int:
    return max(1, launcher_number("LOCAL_WORLD_SIZE", 1))


def rank_and_world() -> tuple[int, int]:
    """As torchrun sets them. With half of its variables, a process would work and save nothing."""
    rank = launcher_number("RANK", 0)
    world = launcher_number("WORLD_SIZE", 1)
    if (rank, world) == (0, 1):
        return rank, world
    missing = [name for name in TORCHRUN if not os.environ.get(name)]
    if missing or rank >= world:
        fault = f"{missing[0]} is not set" if missing else "RANK is not below WORLD_SIZE"
        raise UserError(
            f"torchrun's variables are in use, but {fault}; unset RANK and WORLD_SIZE, "
            "or start the command with torchrun"
        )
    return rank, world


def join_others(backend: str) -> None:
    try:
        dist.init_process_group(backend, timeout=PATIENCE)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"cannot reach the other processes ({cause}); check MASTER_ADDR and MASTER_PORT, and "
            f"on several nodes set {backend.upper()}_SOCKET_IFNAME to the network that they share"
        ) from None


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def has_int8(device: torch.device) -> bool:
    has_avx2 = torch.cpu.get_capabilities().get("avx2", False)
    return device.type == "cpu" and has_avx2 and torch.backends.mkldnn.is_available()


def choose_runtime(cfg: DeviceConfig, world: int = 1) -> Runtime:
    """The device and the precision. Unlike `start`, it changes nothing in the process."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and world == 1,
        "cpu": True,
    }
    present = [kind for kind in available if available[kind]]
    kind = present[0] if cfg.device == "auto" else cfg.device
    if kind not in present:
        raise UserError(f"device {kind} is not available here; choose {' or '.join(present)}")
    device = torch.device(kind)
    bf16 = has_bf16(device) if cfg.precision == "auto" else cfg.precision == "bf16"
    int8 = cfg.precision == "auto" and not bf16 and has_int8(device)
    return Runtime(device, torch.bfloat16 if bf16 else torch.float32, world=world, int8=int8)


@contextmanager
def start(cfg: DeviceConfig, gradients: bool = False) -> Iterator[Runtime]:
    """Set a command's process up for speed, and join the others under torchrun.

    gradients: the ranks will exchange them, for which each needs a GPU to itself.
    """
    rank, world = rank_and_world()
    runtime = replace(choose_runtime(cfg, world), rank=rank)
    on_gpu = runtime.device.type == "cuda"
    keep_freed_memory()
    if on_gpu:
        gpus = torch.cuda.device_count()
        if gradients and local_world_size() > gpus:
            raise UserError(
                f"more processes than GPUs; use --nproc_per_node={gpus} or --device cpu"
            )
        local_rank = launcher_number("LOCAL_RANK", 0)
        runtime = replace(runtime, device=torch.device("cuda", local_rank % gpus))
        torch.cuda.set_device(runtime.device)
        torch.backends.cuda.matmul.allow_tf32 = cfg.precision != "fp32"
        torch.backends.cudnn.allow_tf32 = cfg.precision != "fp32"
    if runtime.world > 1:
        join_others("nccl" if on_gpu and gradients else "gloo")
    try:
        yield runtime
    except torch.OutOfMemoryError:
        raise UserError(
            "out of GPU memory; lower --size, or train with --micro-batch 1 --recompute"
        ) from None
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):  # torch has no class for this
            raise MemoryError from None
        raise
    if runtime.world > 1:
        dist.barrier()
        dist.destroy_process_group()
