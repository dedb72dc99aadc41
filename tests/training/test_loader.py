import shutil
from pathlib import Path

import pytest
from conftest import EXACT, run
from helpers import log

from render.dataset import SceneConfig, write_scenes


def test_cameras_of_any_shapes_share_a_micro_batch_and_change_no_loss():
    write_scenes(Path("rig"), SceneConfig(count=1, scale=0.25))
    for path in list(Path("rig").glob("*/*/exo.*")):  # so that some pairs are two wide views
        shutil.copy(path, path.with_stem("side"))
    flags = ["--method", "xtrack", "--data", "rig", "--val-data", "rig", "--size", 36, *EXACT]
    flags += ["--steps", 2, "--batch", 8, "--val-count", 8]
    for size in (1, 8):
        run("train", *flags, "--micro-batch", size, "--out", f"by-{size}")
    for alone, together in zip(log("by-1"), log("by-8"), strict=True):
        assert together == pytest.approx(alone, rel=1e-3, abs=1e-3)
