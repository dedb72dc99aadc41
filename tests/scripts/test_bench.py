"""What bench.py's figures rest on."""

import gc
import platform
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import EXACT, run
from helpers import Still

from common.errors import UserError
from common.files import read_json
from common.runtime import Runtime
from dit import DiTConfig
from flow import SamplerConfig
from pretrained.convnext import ConvNeXtConfig
from pretrained.sam import load_sam
from pretrained.vae import VAEConfig
from pretrained.vit import ViTConfig
from scripts import bench
from scripts.stopwatch import Row, Side, agreement, clean_slate, compare, count_flops


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the peak is read from /proc")
def test_an_earlier_row_does_not_count_towards_the_peak():
    def peak():
        return Side(lambda: torch.ones(1), Runtime()).gigabytes

    clean_slate()
    alone = peak()
    model = [torch.ones(25_000) for _ in range(4000)]  # 0.4 GB, in pieces that stay on the heap
    model.append(model)
    gc.collect()  # it is now as old as a model that has been timed
    pinned = torch.ones(25_000)  # so that the heap cannot simply shrink
    del model
    clean_slate()
    assert peak() < alone + 0.1
    del pinned


def test_a_row_fails_if_its_sides_disagree():
    row, ours = Row(None, None), torch.ones(8)
    assert agreement("row", row, ours, ours, Runtime()) == {"difference": 0}
    with pytest.raises(UserError, match="differs"):
        agreement("row", row, ours, 1.01 * ours, Runtime())


def test_the_sides_take_turns(monkeypatch):
    monkeypatch.setattr("scripts.stopwatch.matrix_rate", lambda runtime: 1e9)
    calls = []

    def work(side):
        calls.append(side)
        return torch.ones(1)

    figures = compare("row", Row(partial(work, "baseline"), partial(work, "ours")), 3, Runtime())
    assert calls[-6:] == ["baseline", "ours"] * 3
    assert len(figures["ours_runs_s"]) == len(figures["baseline_runs_s"]) == 3


@pytest.mark.parametrize("name", bench.ROWS)
def test_every_row_runs_and_its_two_sides_agree(name, monkeypatch):
    for where, tiny in {
        "bench_ccmp.ViTConfig": partial(ViTConfig, width=32, depth=3, heads=2, mlp=32),
        "bench_ccmp.ConvNeXtConfig": partial(ConvNeXtConfig, (8, 8, 8), (1, 1, 1)),
        "bench_loader.CAMERAS": {"aria01": ("ego", 96, 96), "cam01": ("exo", 90, 160)},
        "bench_xtrack.DiTConfig": partial(DiTConfig, 24, 2, 2, 16, text=8, waves=8),
        "bench_xtrack.VAEConfig": partial(VAEConfig, (4, 4, 4, 4), 1),
        "bench_xtrack.PAPER_SAMPLER": SamplerConfig(2, 1.5),
        "bench_xtrack.VideoSam": Still,
        "bench_video.published_sam": partial(load_sam, kind="Sam2VideoModel", size=256),
        "bench_video.VideoSam": lambda *_, **__: Still(),
        "bench_video.FRAMES": 6,
        "bench_video.FULL_MEMORY": 1,
        "stopwatch.matrix_rate": lambda runtime: 1e9,
    }.items():
        monkeypatch.setattr(f"scripts.{where}", tiny)
    sizes = ["--size", 32, "--batch", 2, "--repeats", 1]
    run("bench", "--only", name, *sizes, *EXACT, "--out", "out")
    figures = read_json(Path("out/bench.json"))[name]
    assert figures.get("difference", 0) < 0.03 and figures.get("ours_small_jf", 1) > 0.4
    assert "ratio" in figures and figures.get("baseline_first_j", 1) > 0.4
    assert ("baseline_first_update_s" in figures) == (name == "loader")
    assert ("small model only" in figures.get("note", "")) == (name == "xtrack")


@pytest.mark.parametrize("kind", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 8])
def test_each_gradient_of_a_convolution_counts_as_one_forward_pass(kind, groups):
    layer = kind(8, 16, 3, stride=2, groups=groups)
    x = torch.rand(2, 8, 9, 9)
    forward = count_flops(lambda: layer(x))
    assert count_flops(lambda: layer(x).sum().backward()) == 2 * forward > 0
    assert count_flops(lambda: layer(x.requires_grad_()).sum().backward()) == 3 * forward
