"""Sharing scenes between processes, and resuming. The processes are forks, which start at once."""

import multiprocessing
import os
import signal
import threading
import time
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import coded_scene

from common.files import read_json, write_json
from common.runtime import Runtime
from formats.record import Split
from scoring.progress import work_through
from scoring.sharing import share_out

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(
        target=function, args=arguments, daemon=True
    )
    process.start()
    return process


def sums(scenes, on_work, threads=False):
    """Two jobs a scene, each of which reads one picture and one mask."""

    def work(scene, frame):
        on_work(scene.name)
        return [int(scene.views["exo"](frame).sum() + scene.tracks["1"]["ego"].mask(frame).sum())]

    def jobs(scene):
        return [(str(frame), partial(work, scene, frame)) for frame in (0, 1)]

    split = Split("", "folders", scenes)
    return work_through(split, jobs, lambda scene: 2, Path("progress"), Runtime(), threads)[0]


@pytest.mark.parametrize("change", ["picture", "mask", "labelled frames"])
def test_a_scene_is_done_again_once_if_it_has_changed(change):
    scenes = [coded_scene(number) for number in range(3)]
    first = sums(scenes, lambda name: None)
    tracks = scenes[1].tracks["1"]
    if change == "picture":
        scenes[1].views["exo"] = scenes[1].views["ego"]
    elif change == "mask":
        tracks["ego"] = replace(tracks["ego"], mask=lambda frame: np.ones((80, 120), bool))
    else:
        tracks["exo"] = replace(tracks["exo"], visible=np.arange(3))
    worked = []
    second = sums(scenes, worked.append)
    assert sums(scenes, worked.append) == second
    assert worked == ["1", "1"]
    assert (second == first) == (change == "labelled frames")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_scenes_run_at_once_on_half_of_the_threads_each(two_threads):
    both = threading.Barrier(2, timeout=20)
    shares = set()

    def meet(name):
        both.wait()
        shares.add(torch.get_num_threads())

    scenes = [coded_scene(number) for number in range(4)]
    rows = sums(scenes, meet, threads=True)
    assert shares == {1} and torch.get_num_threads() == 2
    assert rows == sums(scenes, pytest.fail) and len(rows) == 8  # all were kept, in order


def test_an_error_in_one_lane_stops_the_other_and_keeps_its_job(two_threads, monkeypatch):
    stop = threading.Event()
    monkeypatch.setattr("scoring.progress.Event", lambda: stop)
    both = threading.Barrier(2, timeout=20)

    def fail_in_the_first(name):
        both.wait()
        if name == "0":
            raise OSError("the disk is full")
        stop.wait(20)

    scenes = [coded_scene(number) for number in range(2)]
    with pytest.raises(OSError, match="the disk is full"):
        sums(scenes, fail_in_the_first, threads=True)
    stop.clear()
    worked = []
    sums(scenes, worked.append)
    assert worked == ["0", "0", "1"]


@needs_fork
def test_sigterm_loses_no_finished_work():
    def terminate_at_the_last(name):
        if name == "2":
            os.kill(os.getpid(), signal.SIGTERM)

    scenes = [coded_scene(number) for number in range(3)]
    forked(sums, scenes, terminate_at_the_last).join(60)
    worked = []
    assert len(sums(scenes, worked.append)) == 6
    assert worked == ["2", "2"]


def one_rank(rank, ports):
    """Scene 3 is the largest. It lasts until the rest are done, and then outlasts the timeout."""
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", ports.get())
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)

    def work(scene, bar):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
        if scene.name == "3":
            store.wait(["0", "1", "2", "4"], timedelta(seconds=60))
            time.sleep(1)
        store.set(scene.name, "done")
        return [scene.name, rank]

    scenes = [coded_scene(number) for number in range(5)]
    answers = share_out(scenes, work, lambda s: int(s.name == "3"), Runtime(rank=rank, world=2))
    write_json(Path(f"{rank}.json"), answers)


@needs_fork
def test_a_free_process_takes_all_the_rest_and_waits_without_timing_out():
    ports = multiprocessing.get_context("fork").Queue()
    for process in [forked(one_rank, rank, ports) for rank in (0, 1)]:
        process.join(120)
        assert process.exitcode == 0
    answers = read_json(Path("0.json"))
    assert answers == read_json(Path("1.json"))
    slow = answers[3][1]
    assert answers == [[str(i), slow if i == 3 else 1 - slow] for i in range(5)]
