"""Time two ways to one result, check that they agree, and count what ours costs."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils import flop_counter

from common.errors import UserError
from common.flags import flag
from common.runtime import Runtime


@dataclass(frozen=True)
class BenchFlags:
    """What to time"""

    only: tuple[
        Literal["ttt", "infer", "train", "xtrack", "xtrack-train", "curate", "loader"], ...
    ] = flag((), "a row; repeatable (default: all)")
    size: int | None = flag(
        None, "a multiple of 16 (default: 512, or XTrack's 448)", least=32, most=2048
    )
    batch: int = flag(32, "pairs in the timed update; the paper's 256 over 8 GPUs", least=1)
    micro_batch: int | None = flag(
        None, "pairs that our side holds at once (default: as train.py)", least=1
    )
    recompute: bool = flag(False, "activation checkpointing on our side of `train`")
    compile: bool = flag(False, "torch.compile the blocks on our side")
    repeats: int = flag(3, "timed runs after one to warm up; the fastest counts", least=1)


class Row(NamedTuple):
    baseline: Callable[[], Tensor]
    ours: Callable[[], Tensor]
    tolerance: float | None = None  # of the relative difference (default: by the precision)
    # For a baseline that would take hours: from its seconds and ours, those of the whole job.
    scale_up: Callable[[float, float], float] | None = None
    # Where the two are not meant to be equal: figures that show ours to be as good.
    judge: Callable[[], dict[str, float]] | None = None


def clean_slate() -> None:
    """Give back what earlier rows held, or it would count towards the next one's peak."""
    torch.compiler.reset()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def peak_gigabytes(runtime: Runtime) -> float | None:
    """Since the last call: allocated on a GPU, or else resident, which only Linux can restart."""
    if runtime.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated() / 1e9
        torch.cuda.reset_peak_memory_stats()
        return peak
    if not Path("/proc/self/clear_refs").exists():
        return None
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e6
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def measure(
    work: Callable[[], Tensor], repeats: int, runtime: Runtime
) -> tuple[Tensor, float, float | None]:
    """After one run to warm up: the result, the fewest seconds, and the peak gigabytes."""
    seconds = []
    peak_gigabytes(runtime)
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = work().cpu()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return result, min(seconds[1:]), peak_gigabytes(runtime)


def matrix_rate(runtime: Runtime) -> float:
    """FLOPs a second in one large product: as fast as this device gets."""
    side = 8192 if runtime.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=runtime.device, dtype=runtime.dtype)
    return 2 * side**3 / measure(lambda: (matrix @ matrix)[0], 10, runtime)[1]


def count_flops(work: Callable[[], Tensor]) -> int:
    def attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_flop_count(q, k, v)

    def backward(grad: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_backward_flop_count(grad, q, k, v)

    uncounted = {  # PyTorch's counter knows only the GPU's attention kernels
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        work()
    return counter.get_total_flops()


def agreement(
    name: str, row: Row, ours: Tensor, theirs: Tensor, runtime: Runtime
) -> dict[str, float]:
    if row.judge:
        return row.judge()
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    if not difference < (row.tolerance or (1e-3 if runtime.dtype == torch.float32 else 5e-2)):
        raise UserError(f"{name}: our result differs from the baseline's by {difference:.1%}")
    return {"difference": difference}


def compare(name: str, row: Row, repeats: int, runtime: Runtime) -> dict[str, Any]:
    ours, ours_s, ours_gb = measure(row.ours, repeats, runtime)
    with torch.compiler.set_stance("force_eager"):
        flops = count_flops(row.ours)
        figures = {"ours_s": ours_s, "ours_gb": ours_gb, "ours_tflop": flops / 1e12}
        figures["share_of_matrix_rate"] = flops / ours_s / matrix_rate(runtime)
        try:
            theirs, baseline_s, baseline_gb = measure(row.baseline, repeats, runtime)
        except torch.OutOfMemoryError:
            return figures | {"baseline_s": None, "ratio": None, "baseline_out_of_memory": True}
    if row.scale_up:
        baseline_s, figures["baseline_scaled_up"] = row.scale_up(baseline_s, ours_s), True
    figures |= {"baseline_s": baseline_s, "baseline_gb": baseline_gb, "ratio": baseline_s / ours_s}
    return figures | agreement(name, row, ours, theirs, runtime)
