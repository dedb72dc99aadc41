import json

import diffusers
import pytest
import torch
import torch.nn.functional as F
from conftest import VECTORS

from dit import DiTConfig, add_lora
from pretrained.attention import attention
from pretrained.wan import load_vae, read_part, vae_from
from scripts.prepare_wan import moving_disc, round_trip
from small.codec import PixelCodec
from training.checkpoint import wan_dit


@pytest.mark.parametrize("frames", [1, 5, 13])
@torch.no_grad()
def test_the_vae_in_one_pass_equals_diffusers_in_pieces(tiny_wan, frames):
    ours, theirs = (
        load_vae(str(tiny_wan)),
        diffusers.AutoencoderKLWan.from_pretrained(tiny_wan / "vae"),
    )
    mean, deviation = (
        torch.tensor(theirs.config[key]).view(-1, 1, 1, 1)
        for key in ("latents_mean", "latents_std")
    )
    video = torch.rand(2, 3, frames, 16, 24) * 2 - 1
    z = theirs.encode(video).latent_dist.mode()
    torch.testing.assert_close(ours.encode(video), (z - mean) / deviation, atol=1e-4, rtol=0)
    decoded = theirs.decode(z).sample
    assert decoded.abs().lt(1).any(), "a clamped picture would hide any mistake"
    torch.testing.assert_close(ours.decode((z - mean) / deviation), decoded, atol=1e-4, rtol=0)


def test_at_full_size_every_key_is_taken(tiny_wan):
    def state(part):
        shapes = json.loads((VECTORS / f"wan_{part}_keys.json").read_text())["diffusers"]
        return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}

    config = {"num_attention_heads": 12, "attention_head_dim": 128, "num_layers": 30}
    config |= {"ffn_dim": 8960, "in_channels": 16, "text_dim": 4096, "freq_dim": 256}
    dit = wan_dit(config, state("dit"), torch.empty(1, 4096), "")
    vae = vae_from(read_part(str(tiny_wan), "vae")[0] | {"base_dim": 96}, state("vae"), "")
    assert dit.cfg == DiTConfig() and sum(p.numel() for p in dit.parameters()) == 1_418_996_800
    assert sum(p.numel() for p in vae.parameters()) == 126_892_531
    add_lora(dit, 1)
    assert sum(p.numel() for p in dit.parameters() if p.requires_grad) == 1_367_040


def test_attention_in_tiles_equals_the_fused_kernel(monkeypatch):
    monkeypatch.setattr("pretrained.attention.FUSED_IS_SLOW", True)
    monkeypatch.setattr("pretrained.attention.TILE", 64 * 2 * 150)
    q, k, v = torch.randn(3, 1, 2, 150, 16).bfloat16()
    torch.testing.assert_close(
        attention(q, k, v), F.scaled_dot_product_attention(q, k, v), atol=0.02, rtol=0
    )


def test_the_round_trip_tells_what_a_codec_loses(tiny_wan):
    codec, colours = PixelCodec(), torch.rand(2, 3, 5, 1, 1).expand(-1, -1, -1, 12, 18)
    torch.testing.assert_close(codec.decode(codec.encode(colours)), colours)
    assert round_trip(codec, moving_disc(4)) < 0.9 < round_trip(codec, moving_disc(32))
    assert max(json.loads((tiny_wan / "prepared/round-trip.json").read_text()).values()) < 0.9
