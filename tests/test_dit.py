"""The DiT against diffusers' own class, and what we add to it."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from conftest import randomised, tiny_wan_parts
from torch.utils._python_dispatch import TorchDispatchMode

from common.errors import UserError
from dit import AttentionRows, DiT, DiTConfig, LoRA, attention_mass, rope_at, rotate
from inference.chunks import prepare_for_inference
from losses import alignment_loss
from pretrained.wan import read_part
from scripts.bench_xtrack import explicit_attention_mass
from small.xtrack import SmallXTrackConfig
from training.checkpoint import load_xtrack, new_xtrack, read_tensors, save_xtrack, wan_dit


def through(dit, z, tau):
    position_ids = torch.cartesian_prod(
        *(torch.arange(float(n)) for n in (z.shape[2], z.shape[3] // 2, z.shape[4] // 2))
    )
    return dit(dit.embed(z), position_ids.expand(len(z), -1, -1), tau, z.shape)[0]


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


def test_rope_sees_only_the_distance_between_fractional_places():
    q, k = torch.randn(2, 1, 1, 5, 24)
    here, there, shift = torch.rand(3, 1, 5, 3) * 20

    def logits(a, b):
        return (rotate(q, rope_at(a, 24)) * rotate(k, rope_at(b, 24))).sum(-1)

    torch.testing.assert_close(logits(here, there), logits(here + shift, there + shift))
    assert not torch.allclose(logits(here, there), logits(here + 0.25, there), atol=1e-2)


def test_the_alignment_loss_and_its_gradients_equal_the_explicit_ones():
    q, k = torch.randn(2, 2, 3, 40, 8, dtype=torch.float64).requires_grad_()
    probe = AttentionRows(
        torch.randint(40, (2, 6)), torch.rand(2, 40).double() * (torch.arange(40) < 15)
    )
    results = []
    for method in (attention_mass, explicit_attention_mass):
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
            method(
                q, k, AttentionRows(torch.arange(n // 2)[None], torch.rand(1, n))
            ).sum().backward()
        return mode.entries

    assert largest(attention_mass, 1000) == 10 * largest(attention_mass, 100)
    assert largest(explicit_attention_mass, 1000) >= 50 * largest(explicit_attention_mass, 100)


def test_recomputing_changes_no_gradient_of_the_read_out():
    dit = randomised(DiT(DiTConfig(24, 2, 2, 16, 3, 0, 8)))
    z, probe = (
        torch.randn(1, 3, 1, 4, 4),
        AttentionRows(torch.tensor([[0, 1]]), torch.tensor([[0, 0, 1, 0.5]])),
    )
    position_ids, gradients = torch.rand(1, 4, 3), []
    for dit.recompute in (False, True):
        _, p = dit(dit.embed(z), position_ids, torch.ones(1), z.shape, probe)
        gradients.append(torch.autograd.grad(p.sum(), dit.patches.weight))
    assert p.shape == (1, 2, 2) and gradients[0][0].any()
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_lora_is_saved_alone_merges_and_knows_its_base(tiny_wan, tmp_path):
    prompt = read_tensors(tiny_wan / "prepared/prompt.safetensors", "prompt")[0]["prompt"]
    model = new_xtrack(SmallXTrackConfig(str(tiny_wan), rank=2), prompt)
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
    prepare_for_inference(loaded, torch.float32)
    assert not any(isinstance(layer, LoRA) for layer in loaded.modules())
    torch.testing.assert_close(through(loaded.dit, z, tau), after, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        through(load_xtrack(path).dit, z, tau), after
    )  # the files are as they were

    shutil.rmtree(tmp_path / "moved/transformer")
    tiny_wan_parts(seed=1)[0].save_pretrained(tmp_path / "moved/transformer")
    with pytest.raises(UserError, match="was trained on .* differs"):
        load_xtrack(path, str(tmp_path / "moved"))
