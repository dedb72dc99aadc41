"""The DiT and the VAE against diffusers' own classes, and what we add to the DiT."""

import json
import shutil

import diffusers
import pytest
import torch
import torch.nn.functional as F
from conftest import VECTORS, randomised, tiny_wan_parts
from torch.utils._python_dispatch import TorchDispatchMode

from bench_xtrack import explicit_read_out
from codec import PixelCodec
from config import XTrackConfig
from dit import DiT, DiTConfig, LoRA, Probe, add_lora, read_out, rope, rotate
from errors import Refusal
from flow import grid
from losses import alignment_loss
from prepare_wan import moving_disc, round_trip
from pretrained.attention import attention
from pretrained.wan import load_vae, read_part, vae_from
from tensors import read_tensors
from xtrack_checkpoint import load_xtrack, new_xtrack, save_xtrack, wan_dit


def through(dit, z, tau):
    places = grid(*(torch.arange(float(n)) for n in (z.shape[2], z.shape[3] // 2, z.shape[4] // 2)))
    return dit(dit.embed(z), places.expand(len(z), -1, -1), tau, z.shape)[0]


@torch.no_grad()
def test_the_dit_equals_diffusers_with_its_512_rows_of_text(tiny_wan):
    assert len(list(tiny_wan.glob("transformer/*.safetensors"))) > 1
    prompt, z, tau = torch.randn(3, 24), torch.randn(2, 16, 3, 4, 6), torch.tensor([1000.0, 337.5])
    ours = wan_dit(*read_part(str(tiny_wan), "transformer"), prompt, "")
    theirs = tiny_wan_parts()[0]
    text = F.pad(prompt, (0, 0, 0, 509)).expand(2, -1, -1)
    torch.testing.assert_close(
        through(ours, z, tau), theirs(z, tau, text).sample, atol=1e-4, rtol=0
    )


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


def test_rope_sees_only_the_distance_between_fractional_places():
    q, k = torch.randn(2, 1, 1, 5, 24)
    here, there, shift = torch.rand(3, 1, 5, 3) * 20

    def logits(a, b):
        return (rotate(q, *rope(a, 24)) * rotate(k, *rope(b, 24))).sum(-1)

    torch.testing.assert_close(logits(here, there), logits(here + shift, there + shift))
    assert not torch.allclose(logits(here, there), logits(here + 0.25, there), atol=1e-2)


def test_the_alignment_loss_and_its_gradients_equal_the_explicit_ones():
    q, k = torch.randn(2, 2, 3, 40, 8, dtype=torch.float64).requires_grad_()
    probe = Probe(torch.randint(40, (2, 6)), torch.rand(2, 40).double() * (torch.arange(40) < 15))
    results = []
    for method in (read_out, explicit_read_out):
        loss = alignment_loss(method(q, k, probe)[:, None], torch.arange(6).expand(2, -1) < 4, 2.0)
        results.append([loss, *torch.autograd.grad(loss.sum(), [q, k])])
    torch.testing.assert_close(*results)


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        parts = out if isinstance(out, tuple) else [out]
        self.entries = max(self.entries, *(p.numel() for p in parts if torch.is_tensor(p)), 0)
        return out


def test_the_read_out_makes_nothing_larger_than_the_keys():
    def largest(method, n):
        q, k = torch.randn(2, 1, 2, n, 8, requires_grad=True)
        with Largest() as mode:
            method(q, k, Probe(torch.arange(n // 2)[None], torch.rand(1, n))).sum().backward()
        return mode.entries

    assert largest(read_out, 1000) == 10 * largest(read_out, 100)
    assert largest(explicit_read_out, 1000) >= 50 * largest(explicit_read_out, 100)


def test_attention_in_tiles_equals_the_fused_kernel(monkeypatch):
    monkeypatch.setattr("pretrained.attention.FUSED_IS_SLOW", True)
    monkeypatch.setattr("pretrained.attention.TILE", 64 * 2 * 150)
    q, k, v = torch.randn(3, 1, 2, 150, 16).bfloat16()
    torch.testing.assert_close(
        attention(q, k, v), F.scaled_dot_product_attention(q, k, v), atol=0.02, rtol=0
    )


def test_recomputing_changes_no_gradient_of_the_read_out():
    dit = randomised(DiT(DiTConfig(24, 2, 2, 16, 3, 0, 8)))
    z, probe = (
        torch.randn(1, 3, 1, 4, 4),
        Probe(torch.tensor([[0, 1]]), torch.tensor([[0, 0, 1, 0.5]])),
    )
    places, gradients = torch.rand(1, 4, 3), []
    for dit.recompute in (False, True):
        _, p = dit(dit.embed(z), places, torch.ones(1), z.shape, probe)
        gradients.append(torch.autograd.grad(p.sum(), dit.patches.weight))
    assert p.shape == (1, 2, 2) and gradients[0][0].any()
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_lora_is_saved_alone_merges_and_knows_its_base(tiny_wan, tmp_path):
    prompt = read_tensors(tiny_wan / "prepared/prompt.safetensors", "prompt")[0]["prompt"]
    model = new_xtrack(XTrackConfig(str(tiny_wan), rank=2), prompt)
    z, tau = torch.randn(1, 16, 1, 4, 4), torch.ones(1)
    before = through(model.dit, z, tau)
    layers = [layer for layer in model.modules() if isinstance(layer, LoRA)]
    for layer in layers:
        layer.up.weight.normal_()
    after = through(model.dit, z, tau)
    assert len(layers) == 2 * 10 and not torch.allclose(before, after, atol=1e-2)

    save_xtrack(path := tmp_path / "lora.safetensors", model)
    rest = {
        key for key in read_tensors(path, "xtrack")[0] if ".up." not in key and ".down." not in key
    }
    assert rest == {"kinds", "dit.prompt", "signature"}
    loaded = load_xtrack(path, str(shutil.copytree(tiny_wan, tmp_path / "moved")))
    loaded.for_inference(torch.float32)
    assert not any(isinstance(layer, LoRA) for layer in loaded.modules())
    torch.testing.assert_close(through(loaded.dit, z, tau), after, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        through(load_xtrack(path).dit, z, tau), after
    )  # the files are as they were

    shutil.rmtree(tmp_path / "moved/transformer")
    tiny_wan_parts(seed=1)[0].save_pretrained(tmp_path / "moved/transformer")
    with pytest.raises(Refusal, match="was trained on .* differs"):
        load_xtrack(path, str(tmp_path / "moved"))


def test_the_round_trip_tells_what_a_codec_loses(tiny_wan):
    codec, colours = PixelCodec(), torch.rand(2, 3, 5, 1, 1).expand(-1, -1, -1, 12, 18)
    torch.testing.assert_close(codec.decode(codec.encode(colours)), colours)
    assert round_trip(codec, moving_disc(4)) < 0.9 < round_trip(codec, moving_disc(32))
    assert max(json.loads((tiny_wan / "prepared/round-trip.json").read_text()).values()) < 0.9
