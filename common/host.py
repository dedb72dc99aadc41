"""The cores and memory that this process has. It does not import torch."""

import ctypes
import os
import platform


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and faulting the next one in can take as long
    as the arithmetic on it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never
