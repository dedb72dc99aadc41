import json

import numpy as np
import pytest
import torch
from conftest import VECTORS
from safetensors.torch import load_file

from pretrained.dino import normalise
from pretrained.features import FeatureExtractor
from pretrained.vggt import vggt_from

WEIGHTS = VECTORS / "vggt_tiny_weights.safetensors"


@pytest.mark.parametrize("case", ["native", "resized", "triple"])
@torch.no_grad()
def test_it_matches_the_reference(case):
    vggt, io = vggt_from(load_file(WEIGHTS), ""), load_file(VECTORS / "vggt_tiny_io.safetensors")
    images = io[f"{case}.images"] / 255
    patches = vggt.dino(normalise(images.flatten(0, 1))).flatten(2).mT
    torch.testing.assert_close(patches, io[f"{case}.patch_tokens"].flatten(0, 1), atol=1e-4, rtol=0)
    layers = torch.stack([vggt(images, layer) for layer in (0, 1, -1)])
    torch.testing.assert_close(layers, io[f"{case}.layers"], atol=1e-4, rtol=0)


def test_at_full_size_every_key_is_taken():
    shapes = json.loads((VECTORS / "vggt_keys.json").read_text())["keys"]
    state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    vggt = vggt_from(state | {"depth_head.weight": torch.empty(1)}, "")
    unused = state["aggregator.patch_embed.mask_token"].numel()
    assert sum(p.numel() for p in vggt.parameters()) + unused == 909_112_320


@torch.no_grad()
def test_the_white_padding_is_cut_from_a_wide_views_features(tiny_dino, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(WEIGHTS.read_bytes())
    regions = FeatureExtractor(str(tiny_dino), str(tmp_path), -1, torch.device("cpu"))
    ego, exo = np.full((70, 70, 3), 9, np.uint8), np.full((42, 70, 3), 99, np.uint8)
    padded = np.stack([ego, np.pad(exo, [(14, 14), (0, 0), (0, 0)], constant_values=255)])
    tokens = regions.vggt(torch.from_numpy(padded).permute(0, 3, 1, 2)[None] / 255)[0, :, 5:]
    here, there = regions.across(ego, exo)
    torch.testing.assert_close(here.flatten(1).T, tokens[0])
    torch.testing.assert_close(there.flatten(1).T, tokens[1, 5:20])
