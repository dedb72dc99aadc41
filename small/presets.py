"""The small models' recipes, as changes to the papers' defaults. train.py has the papers' own."""

from common.flags import Overrides

SMALL: Overrides = {
    "backbone": "facebook/dinov2-small",
    "size": 336,
    "condition_block": 10,
    "cue": True,
    "cells": 4,
    "letterbox": False,
    "absent_masks": False,
    "absent": 0.15,
    "synthetic": 0.1,
    "cameras": 0.5,
    "augment": "warp",
    "steps": 150,
    "batch": 8,
    "micro_batch": 4,
    "weight_decay": 0.05,
    "clip": 1.0,
    "ema": 0.995,
    "val_every": 25,
    "val_count": 64,
    "half": True,
    "save_seconds": 30.0,
}
# The shipped model on a few pairs from one rig, in minutes. Its other scenes may show the very same
# objects, so they give neither absences nor backdrops. The cycle would take a quarter of the time.
TUNE: Overrides = {
    "steps": 160,
    "lr": 4e-5,
    "side": 336,
    "cycle_weight": 0.0,
    "strangers": 0.0,
    "synthetic": 0.0,
    "val_every": 80,
    "val_count": 48,
}
SMALL_XTRACK: Overrides = {
    "base": "none",
    "rank": 0,
    "size": 120,
    "frames": 5,
    "crop": 48,
    "small_below": 1.0,
    "cut_out": True,
    "cue": True,
    "condition_tokens": 16,
    "align_weight": 0.001,
    "negative_weight": 0.01,
    "cycle_weight": 0.1,
    "object_weight": 4.0,
    "muon": True,
    "at_start": 0.9,
    "second_pass": 0.03,
    "rough_prompts": 0.1,
    "crop_dropout": 0.03,
    "query_dropout": 0.03,
    "recolour": True,
    "steps": 300,
    "batch": 16,
    "micro_batch": 16,
    "lr": 4e-3,
    "final_lr": 0.05,
    "warmup": 30,
    "weight_decay": 0.02,
    "clip": 1.0,
    "ema": 0.99,
    "val_every": 100,
    "val_count": 128,
    "half": True,
    "save_seconds": 30.0,
}
SMALL_CLIPS: Overrides = {
    "cycle_weight": 0.0,
    "steps": 60,
    "batch": 4,
    "micro_batch": 1,
    "lr": 3e-4,
    "val_every": 20,
    "val_count": 32,
}

# By method, preset and stage.
SMALL_PRESETS: dict[tuple[str, str, int], Overrides] = {
    ("ccmp", "small", 1): SMALL,
    ("ccmp", "small", 2): SMALL | {"lr": 2e-5},
    ("ccmp", "small", 3): SMALL | {"lr": 3e-4, "absent": 0.3, "steps": 100},
    ("ccmp", "tune", 2): SMALL | TUNE,
    ("xtrack", "small", 1): SMALL_XTRACK,
    ("xtrack", "small", 2): SMALL_XTRACK | SMALL_CLIPS,
}

SMALL_CURATION: Overrides = {
    "sam": "facebook/sam2.1-hiera-tiny",
    "size": 512,
    "memories": 3,
    "vggt": "none",
    "dino": "facebook/dinov2-small",
}
