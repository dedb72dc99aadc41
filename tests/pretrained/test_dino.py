import shutil
from unittest.mock import Mock

import huggingface_hub as hub
import pytest
import torch
import transformers as hf
from conftest import VECTORS, launch, randomised
from helpers import on_meta
from safetensors.torch import load_file, save_file

from common.errors import UserError
from pretrained.convnext import ConvNeXtConfig
from pretrained.dino import convnext_from, load_dino, normalise, vit_from_meta
from pretrained.vit import ViTConfig

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
V3 = SIZES | {"intermediate_size": 48, "num_register_tokens": 4}
VITS = {
    "v2": hf.Dinov2Config(**SIZES, image_size=70),
    "v2 swiglu": hf.Dinov2Config(**SIZES, image_size=70, use_swiglu_ffn=True),
    "v2 registers": hf.Dinov2WithRegistersConfig(**SIZES, image_size=140, patch_size=14),
    "v3": hf.DINOv3ViTConfig(**V3),
    "v3 gated": hf.DINOv3ViTConfig(**V3, use_gated_mlp=True, hidden_act="silu", query_bias=False),
    "v3 no registers": hf.DINOv3ViTConfig(**SIZES, intermediate_size=48),
}


@torch.no_grad()
def assert_same_tokens(ours, theirs, image, tolerance):
    tokens = ours.norm(ours.run(ours.embed(image), ours.grid(image), ours.blocks))
    torch.testing.assert_close(tokens, theirs(image).last_hidden_state, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", VITS)
def test_vit_equals_transformers(name, tmp_path):
    theirs = randomised(hf.AutoModel.from_config(VITS[name]))
    theirs.save_pretrained(tmp_path)
    ours = load_dino(str(tmp_path))
    for rows, columns in [(5, 5), (3, 7)]:
        assert_same_tokens(
            ours, theirs, torch.randn(2, 3, rows * ours.cfg.patch, columns * ours.cfg.patch), 2e-5
        )


def test_the_real_dinov2_small_equals_transformers():
    name = "facebook/dinov2-small"
    assert_same_tokens(
        load_dino(name), hf.Dinov2Model.from_pretrained(name), torch.randn(1, 3, 112, 168), 5e-4
    )


@torch.no_grad()
def test_convnext_equals_transformers(tmp_path):
    config = hf.DINOv3ConvNextConfig(hidden_sizes=[8, 16, 24, 32], depths=[1, 2, 3, 1])
    theirs, image = randomised(hf.DINOv3ConvNextModel(config)), torch.randn(2, 3, 64, 96)
    theirs.save_pretrained(tmp_path)
    [third] = [
        h for h in theirs(image, output_hidden_states=True).hidden_states if h.shape[1] == 24
    ]
    torch.testing.assert_close(load_dino(str(tmp_path))(image), third, atol=2e-5, rtol=0)


def test_metas_full_size_files_give_the_papers_backbones():
    assert vit_from_meta(on_meta("dinov3_vitl16_keys.json"), "").cfg == ViTConfig()
    assert convnext_from(on_meta("dinov3_convnext_large_keys.json"), "").cfg == ConvNeXtConfig()


def test_metas_pth_files_load(release_state, inputs):
    for part in ("encoder", "backbone"):
        flat = {k.partition(".")[2]: v for k, v in release_state.items() if k.startswith(part)}
        torch.save(flat, f"{part}.pth")
    expected = load_file(VECTORS / "tiny_expected_rope_fp32.safetensors")["source_features"]
    torch.testing.assert_close(
        load_dino("encoder.pth")(normalise(inputs[0])), expected, atol=1e-4, rtol=0
    )
    vit = load_dino("backbone.pth")
    assert (vit.cfg.heads, vit.cfg.eps, vit.cfg.rope_bf16) == (3, 1e-5, False)


def test_bad_weights_are_refused_by_cause(tiny_dino, tmp_path):
    folder = shutil.copytree(tiny_dino, tmp_path / "dino")
    weights = folder / "model.safetensors"
    state = load_file(tiny_dino / "model.safetensors")
    for broken, cause in [
        (state | {"stray.weight": torch.ones(1)}, "stray.weight is unexpected"),
        ({k: v for k, v in state.items() if k != "layernorm.bias"}, "norm.bias is missing"),
        ({"fc.weight": torch.ones(1)}, "another architecture"),
    ]:
        save_file(broken, weights)
        with pytest.raises(UserError, match=cause):
            load_dino(str(folder))
    weights.write_bytes((tiny_dino / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(UserError, match="cut short"):
        load_dino(str(folder))
    with pytest.raises(UserError, match="does not exist"):
        load_dino("weights/gone.pth")


def test_a_pickle_that_would_run_code_is_refused():
    torch.save({"cls_token": print}, "code.pth")
    with pytest.raises(UserError, match="not safe"):
        load_dino("code.pth")


def test_gated_weights_say_how_to_get_them(monkeypatch):
    gated = hub.errors.GatedRepoError("401", response=Mock(headers={}))
    monkeypatch.setattr(hub, "hf_hub_download", Mock(side_effect=gated))
    with pytest.raises(UserError, match="gated: accept its licence"):
        load_dino("someone/gated")


def test_being_offline_is_one_line(tmp_path):
    done = launch("train", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 1 and "offline" in done.stderr and done.stderr.count("\n") == 1
