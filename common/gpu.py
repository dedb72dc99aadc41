"""Keeping a GPU busy. On any other device, each of these does the plain thing.

For one picture, Python takes longer to launch a network's kernels than the GPU takes to run them.
`Replayed` launches them all at once, and `upload` and `download` let Python get on meanwhile.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

Result = TypeVar("Result")
TURN = threading.RLock()  # a recording's inputs are shared, and only one can be made at a time


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that the GPU has queued."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying to the CPU. The result waits for the copies, but not for later work."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.cpu() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream().record_event()

    def wait() -> list[Tensor]:
        copied.synchronize()
        return copies

    return wait


def is_replayed(x: object) -> bool:
    """Whether work on this tensor is. It must be asked for, since it has not yet run on a GPU."""
    return isinstance(x, Tensor) and x.is_cuda and os.environ.get("CROSSVIEW_CUDA_GRAPHS") == "1"


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]  # the tensors that it reads
    outputs: Any  # and those that it writes


class Replayed(Generic[Result]):
    """A function as CUDA graphs: recorded at its second call with the same shapes, then replayed.

    Its arguments are tensors, lists of them, and hashable constants. It must not wait for the
    host, and any other tensor that it reads must stay where it is.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function
        self.recordings: dict[Hashable, Recording | None] = {}

    def __call__(self, *arguments: Any) -> Result:
        given, structure = tree_flatten(arguments)
        if not any(map(is_replayed, given)) or torch.is_grad_enabled():
            return self.function(*arguments)
        with TURN:
            return self.replay(arguments, given, structure)

    def replay(self, arguments: Any, given: list[Any], structure: Any) -> Result:
        shapes = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in given]
        key = structure, torch.is_autocast_enabled("cuda"), *shapes
        if key not in self.recordings:  # the first call also chooses kernels and fills caches
            self.recordings[key] = None
            return self.function(*arguments)
        recording = self.recordings[key] or self.record(given, structure)
        self.recordings[key] = recording

        for place, x in zip(recording.inputs, given, strict=True):
            if isinstance(x, Tensor):
                place.copy_(x)
        recording.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, recording.outputs)

    def record(self, given: list[Any], structure: Any) -> Recording:
        inputs = tree_map_only(Tensor, Tensor.clone, given)
        # The graphs share their working memory, since only one runs at a time.
        pool = next((other.graph.pool() for other in self.recordings.values() if other), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            outputs = self.function(*tree_unflatten(inputs, structure))
        return Recording(graph, inputs, outputs)
