"""Two scenes at once in one process, each in a thread with half of torch's own threads.

On a CPU, two small matrix products side by side are quicker than each in turn over all the cores.
On a GPU, one lane reads and scores while the other has the device.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import torch
from tqdm import tqdm

from common.runtime import Runtime
from formats.record import Scene
from scoring.sharing import Answer, largest_first

LARGEST = 0.6  # of all the work. A scene with more would leave the other lane idle for too long


def suits_two_lanes(scenes: list[Scene], size: Callable[[Scene], int], runtime: Runtime) -> bool:
    if runtime.world > 1 or len(scenes) < 2:
        return False
    if runtime.device.type != "cpu":
        return runtime.device.type == "cuda"
    sizes = [size(scene) for scene in scenes]
    return torch.get_num_threads() % 2 == 0 and max(sizes) <= LARGEST * sum(sizes)


def in_two_lanes(
    scenes: list[Scene],
    work: Callable[[Scene, tqdm], Answer],
    size: Callable[[Scene], int],
    stop: Event,
) -> list[Answer]:
    """As sharing.share_out. stop: set after an error or Ctrl-C, for `work` to return early."""
    sizes = [size(scene) for scene in scenes]
    order = largest_first(sizes)
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(
        2, initializer=torch.set_num_threads, initargs=(max(1, threads // 2),)
    )
    with tqdm(total=sum(sizes), disable=None) as bar:
        try:
            futures = {i: pool.submit(work, scenes[i], bar) for i in order}
            for future in as_completed(futures.values()):
                future.result()  # raises the first error at once
        except KeyboardInterrupt:
            tqdm.write("stopping after the frames that are under way")
            raise
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)
    return [futures[i].result() for i in range(len(scenes))]
