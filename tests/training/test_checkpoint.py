import shutil

import pytest
import torch
from conftest import VECTORS
from helpers import reference, small
from safetensors.torch import load_file, save_file

from common.errors import UserError
from training import checkpoint
from training.checkpoint import SHIPPED, load_ccmp, save_ccmp


def test_a_checkpoint_needs_no_flags(release_state, tiny_dino, tmp_path):
    images, query = torch.rand(2, 1, 3, 112, 112), torch.rand(1, 1, 112, 112)
    for model in (reference(release_state, "bf16")[0], small(tiny_dino, head="cosine")):
        save_ccmp(tmp_path / "model.safetensors", model)
        again = load_ccmp(tmp_path)
        assert (again.cfg, again.backbone.cfg) == (model.cfg, model.backbone.cfg)
        torch.testing.assert_close(
            *(m(m.pair(*images), query).logits for m in (model, again)), atol=1e-4, rtol=0
        )


def test_a_frozen_vit_may_move_but_not_change(tiny_dino, tmp_path):
    save_ccmp(tmp_path / "model.safetensors", small(tiny_dino), half=True)
    moved = shutil.copytree(tiny_dino, tmp_path / "moved")
    assert load_ccmp(tmp_path, str(moved)).cfg.backbone == str(moved)
    save_file(
        {k: -v for k, v in load_file(tiny_dino / "model.safetensors").items()},
        moved / "model.safetensors",
    )
    with pytest.raises(UserError, match="was trained on"):
        load_ccmp(tmp_path, str(moved))


def test_other_files_are_refused_by_cause(tiny_dino, tmp_path, monkeypatch):
    (tmp_path / "short.pth").write_bytes((VECTORS / "tiny_container.pth").read_bytes()[:5000])
    torch.save({"weight": torch.ones(1)}, "other.pth")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 99)
        save_ccmp(tmp_path / "future.safetensors", small(tiny_dino))
    for path, cause in [
        (tmp_path / "short.pth", "cut short"),
        (tmp_path / "other.pth", "another architecture"),
        (tmp_path / "gone.pth", "does not exist"),
        (tmp_path / "future.safetensors", "upgrade"),
        (tiny_dino, "another architecture"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_ccmp(path)


def test_the_shipped_model_is_small_and_names_a_public_backbone():
    path = SHIPPED / "ccmp-small.safetensors"
    assert path.stat().st_size <= 10_000_000
    assert load_ccmp(path).cfg.backbone == "facebook/dinov2-small"
