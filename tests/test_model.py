"""CCMP's network and losses, against the release's numbers and against what they promise."""

import pytest
import torch
from helpers import on_meta, reference, small

from losses import LossConfig, bce_loss, ccmp_loss, cycle_loss, dice_loss, visibility_loss
from model import CosineHead, pool_object
from train import CCMPObjective
from training.checkpoint import from_release

GRADIENTS = {
    "backbone.blocks.0.attn.qkv.bias": "backbone.blocks.0.qkv.bias",
    "backbone.blocks.3.ls2.gamma": "backbone.blocks.3.scale2",
    "backbone.storage_tokens": "backbone.embed.registers",
    "cls_branch.classifier.4.weight": "visibility_head.4.weight",
    "encoder.downsample_layers.0.0.weight": "extractor.downsample_layers.0.0.weight",
    "encoder.stages.2.1.gamma": "extractor.stages.2.1.gamma",
    "final.0.bias": "mask_head.0.bias",
    "projector.weight": "projector.weight",
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("rope", "tolerance", "relative"), [("fp32", 1e-4, 1e-4), ("bf16", 5e-3, 2e-2)]
)
def test_outputs_losses_and_gradients_match_the_release(
    release_state, inputs, rope, tolerance, relative, recompute
):
    (model, expected), (source, query, target, mask, visible) = (
        reference(release_state, rope),
        inputs,
    )
    model.backbone.recompute = model.extractor.recompute = recompute
    pair = model.pair(source, target)
    final, aux = model.with_auxiliary(pair, query)
    total = ccmp_loss(model, pair, query, mask, visible, LossConfig())["loss"].mean()
    ours = {
        "source_features": pair.source.features,
        "pooled": pool_object(pair.source.features, query, by_point=True),
        "cdt": model.condition(pair, query).tokens[:, 1],
        "mask_logits": model(pair, query).logits,
        "aux_mask_logits": aux.logits,
        "visibility_logit": final.visibility,
        "aux_visibility_logit": aux.visibility,
        "cycle_loss": cycle_loss(model, pair, query, final.logits),
        "loss_bce": torch.stack([bce_loss(p.logits, mask).mean() for p in (aux, final)]),
        "loss_dice": torch.stack([dice_loss(p.logits, mask).mean() for p in (aux, final)]),
        "loss_visibility": torch.stack(
            [visibility_loss(p.visibility, visible).mean() for p in (aux, final)]
        ),
        "loss_total": total,
    }
    torch.testing.assert_close(ours, {key: expected[key] for key in ours}, atol=tolerance, rtol=0)
    total.backward()
    for theirs, name in GRADIENTS.items():
        wanted = expected[f"grad.{theirs}"].flatten()
        error = model.get_parameter(name).grad.flatten() - wanted
        assert error.abs().max() <= relative * wanted.abs().max(), name


def test_the_paper_size_model_takes_every_used_key_of_the_release():
    state = on_meta("ccmp_release_keys.json")
    unused = (
        "encoder.stages.3",
        "encoder.downsample_layers.3",
        "encoder.norm",
        "backbone.mask_token",
    )
    used = [value.numel() for key, value in state.items() if not key.startswith(unused)]
    ours = [value.numel() for value in from_release(state, "release").state_dict().values()]
    assert sorted(ours) == sorted(used)


def test_an_8x8_object_survives_area_pooling_wherever_it_is():
    features, lost = torch.ones(1, 4, 4, 4), 0
    for offset in range(16):
        query = torch.zeros(1, 1, 64, 64)
        query[..., offset : offset + 8, offset : offset + 8] = 1
        assert pool_object(features, query).min() > 0.999
        lost += not pool_object(features, query, by_point=True).any()
    assert lost == 7


def test_the_cosine_head_is_equation_5():
    cdt = torch.tensor([[2.0, 0.0]])
    patches = torch.tensor([[3.0, 0.0, -1.0], [0.0, 1.0, 0.0]]).view(1, 2, 1, 3)
    assert CosineHead()(patches, cdt).flatten().tolist() == [5, -5, -15]


def test_queries_in_one_batch_equal_queries_alone(tiny_dino):
    model, queries = small(tiny_dino), (torch.rand(3, 1, 56, 70) > 0.8).float()
    pair = model.pair(torch.rand(1, 3, 56, 70), torch.rand(1, 3, 84, 42))
    together = model(pair, queries).logits
    assert together.shape == (3, 1, 84, 42)
    alone = torch.cat([model(pair, query[None]).logits for query in queries])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes", [{}, {"head": "cosine"}, {"cue": False}, {"cue": False, "condition_block": 0}]
)
@pytest.mark.parametrize("stage", [1, 2])
def test_all_that_a_stage_trains_gets_a_finite_gradient_even_from_an_empty_query(
    tiny_dino, changes, stage
):
    model, query = small(tiny_dino, **changes), (torch.rand(2, 1, 56, 56) > 0.7).float()
    CCMPObjective(model, stage, LossConfig())
    query[1] = 0
    pair = model.pair(*torch.rand(2, 2, 3, 56, 56))
    ccmp_loss(model, pair, query, query, torch.tensor([1.0, 0.0]), LossConfig())[
        "loss"
    ].sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert all(p.requires_grad == (stage == 2) for p in model.backbone.parameters())
    assert all(
        p.requires_grad == (stage == 2 and not model.cfg.condition_block)
        for p in model.extractor.parameters()
    )


def test_a_view_keeps_only_what_a_frozen_network_gives(release_state, inputs):
    model, _ = reference(release_state, "fp32")
    view = model.view(inputs[0])
    with torch.no_grad():
        assert not view.features.requires_grad
    assert view.features.requires_grad  # as a fork that adapts the extractor needs
    model.requires_grad_(False)
    assert view.features is view.features
