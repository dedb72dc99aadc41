"""Time two ways to one result, check that they agree, and count what ours costs."""

import ctypes
import gc
import math
import os
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils import flop_counter

from common.errors import UserError
from common.flags import flag
from common.runtime import Runtime
from pretrained.linear import PACKED

CLEAR_REFS = Path("/proc/self/clear_refs")
Work = Callable[[], Tensor]
RowName = Literal["ttt", "infer", "train", "xtrack", "xtrack-train", "curate", "loader", "video"]


@dataclass(frozen=True)
class BenchFlags:
    """What to time"""

    only: tuple[RowName, ...] = flag((), "a row; repeatable (default: all)")
    size: int | None = flag(
        None, "a multiple of 16 (default: 512, or XTrack's 448)", least=32, most=2048
    )
    batch: int = flag(32, "pairs in the timed update; the paper's 256 over 8 GPUs", least=1)
    micro_batch: int | None = flag(
        None, "pairs that our side holds at once (default: as train.py)", least=1
    )
    recompute: bool = flag(False, "activation checkpointing on our side of `train`")
    compile: bool = flag(False, "torch.compile the blocks on our side")
    clip: Path | None = flag(None, "for `video`: a scene with masks (default: a rendered one)")
    repeats: int = flag(3, "timed runs of each side, in turn; the fastest counts", least=1)


class Row(NamedTuple):
    baseline: Work
    ours: Work
    tolerance: float | None = None  # of the relative difference (default: by the precision)
    # For a baseline that would take hours: from its seconds and ours, those of the whole job.
    scale_up: Callable[[float, float], float] | None = None
    # Where the two are not meant to be equal: figures that show ours to be as good.
    judge: Callable[[], dict[str, float]] | None = None
    # The baseline and ours again, from a cold start to where training can make its first update.
    first_update: tuple[Work, Work] | None = None
    note: str = ""  # printed with the figures: what they do not show


def clean_slate() -> None:
    """Give back what earlier rows held, or it would count towards the next one's peak."""
    torch.compiler.reset()
    gc.collect()


def reset_peak_memory(runtime: Runtime) -> None:
    """What the other side has packed or freed should not count."""
    PACKED.clear()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    if runtime.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif CLEAR_REFS.exists():
        CLEAR_REFS.write_text("5")  # see proc(5)


def peak_gigabytes(runtime: Runtime) -> float | None:
    """Since the last reset: allocated on a GPU, or else resident, which only Linux can reset."""
    if runtime.device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    if not CLEAR_REFS.exists():
        return None
    status = Path("/proc/self/status").read_text()
    kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return kilobytes / 1e6


class Side:
    """One way to the result. Its first run is not timed: it warms up, and gives the peak memory."""

    def __init__(self, work: Work, runtime: Runtime) -> None:
        self.work = work
        reset_peak_memory(runtime)
        self.result = work().cpu()
        if runtime.device.type == "cuda":
            work()  # the second run records any CUDA graphs
        self.gigabytes = peak_gigabytes(runtime)
        self.runs: list[float] = []  # the seconds of each

    def run(self) -> None:
        began = time.perf_counter()
        self.result = self.work().cpu()  # waits for the device
        self.runs.append(time.perf_counter() - began)

    @property
    def seconds(self) -> float:
        return min(self.runs)


def take_turns(sides: list[Side], repeats: int) -> None:
    """So that a slow spell of the machine falls on all sides alike."""
    for _ in range(repeats):
        for side in sides:
            side.run()


def matrix_rate(runtime: Runtime) -> float:
    """FLOPs a second in one large product: as fast as this device gets."""
    side = 8192 if runtime.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=runtime.device, dtype=runtime.dtype)
    product = Side(lambda: (matrix @ matrix)[0], runtime)
    take_turns([product], 10)
    return 2 * side**3 / product.seconds


def count_flops(work: Work) -> int:
    def attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_flop_count(q, k, v)

    def backward(grad: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_backward_flop_count(grad, q, k, v)

    def packed_product(x: Any, *_: Any, out_shape: Any, **__: Any) -> int:
        return 2 * math.prod(x) * out_shape[-1]

    def convolution_backward(grad: Any, x: Any, weight: Any, *settings: Any, **_: Any) -> int:
        *_others, is_transposed, _padding, _groups, wanted = settings
        forward = 2 * math.prod(x if is_transposed else grad) * math.prod(weight[1:])
        return forward * sum(wanted[:2])  # once for x's gradient, and once for the weight's

    # PyTorch's counter lacks the CPU's own kernels, and takes a depthwise convolution for dense.
    formulas: dict[Any, Callable[..., int]] = {
        torch.ops.aten.convolution_backward: convolution_backward,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    }
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = packed_product
        formulas[torch.ops.onednn.qlinear_pointwise] = packed_product
    with flop_counter.FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()


def agreement(
    name: str, row: Row, ours: Tensor, theirs: Tensor, runtime: Runtime
) -> dict[str, float]:
    if row.judge:
        return row.judge()
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    rounding = 1e-3 if runtime.dtype == torch.float32 else 5e-2
    tolerance = row.tolerance or rounding
    if not difference < tolerance:  # NaN fails too
        raise UserError(f"{name}: our result differs from the baseline's by {difference:.1%}")
    return {"difference": difference}


def eagerly(work: Work) -> Tensor:
    """With nothing compiled or replayed."""
    plainly = patch.dict(os.environ, CROSSVIEW_CUDA_GRAPHS="0")
    with torch.compiler.set_stance("force_eager"), plainly:
        return work()


def compare(name: str, row: Row, repeats: int, runtime: Runtime) -> dict[str, Any]:
    ours = Side(row.ours, runtime)
    try:
        baseline = Side(partial(eagerly, row.baseline), runtime)
    except torch.OutOfMemoryError:
        baseline = None
    flops = count_flops(partial(eagerly, row.ours))  # which also packs our weights again
    take_turns([baseline, ours] if baseline else [ours], repeats)
    figures: dict[str, Any] = {
        "ours_s": ours.seconds,
        "ours_runs_s": ours.runs,
        "ours_gb": ours.gigabytes,
        "ours_tflop": flops / 1e12,
        "share_of_matrix_rate": flops / ours.seconds / matrix_rate(runtime),
    }
    if baseline is None:
        return figures | {"baseline_s": None, "ratio": None, "baseline_out_of_memory": True}

    figures["baseline_s"] = baseline.seconds
    if row.scale_up:
        figures["baseline_s"] = row.scale_up(baseline.seconds, ours.seconds)
        figures["baseline_scaled_up"] = True
    figures["baseline_runs_s"] = baseline.runs
    figures["baseline_gb"] = baseline.gigabytes
    figures["ratio"] = figures["baseline_s"] / ours.seconds
    if row.first_update:
        starts = [Side(work, runtime) for work in row.first_update]
        take_turns(starts, repeats)
        figures["baseline_first_update_s"] = starts[0].seconds
        figures["ours_first_update_s"] = starts[1].seconds
    if row.note:
        figures["note"] = row.note
    return figures | agreement(name, row, ours.result, baseline.result, runtime)


def describe(name: str, figures: dict[str, Any]) -> str:
    """A row as it is printed. Each run's seconds are only in bench.json."""
    numbers = [
        f"{key} {value:.3g}"
        for key, value in figures.items()
        if value and isinstance(value, int | float)
    ]
    note = f"\n  {figures['note']}" if "note" in figures else ""
    return f"{name}: {', '.join(numbers)}{note}"
