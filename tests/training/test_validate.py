"""Validation keeps what the frozen blocks make of its pictures, and nothing that learns."""

import torch

from formats.folders import read_folders
from model import ModelConfig, SplitCCMP
from pretrained.dino import load_vit
from small.pairs import SmallPairConfig
from training.loader import stack_alike
from training.validate import PairValidation


@torch.no_grad()
def test_a_picture_is_encoded_once_and_the_answers_follow_the_weights(photos, tiny_dino):
    cfg = ModelConfig(size=56, condition_block=1, encoder_blocks=2)
    model = SplitCCMP(cfg, load_vit(str(tiny_dino)))
    validation = PairValidation(model, [read_folders(photos).scenes], SmallPairConfig(), "val_iou")
    [batch] = stack_alike([validation.examples[i] for i in range(4)])
    calls = []
    model.extractor.embed.register_forward_hook(lambda *_: calls.append(1))
    before = validation.predict(batch)
    assert len(calls) == len(torch.cat([batch["source"], batch["target"]]).unique(dim=0))

    model.backbone.blocks[0].fc2.weight.mul_(3)
    calls.clear()
    after = validation.predict(batch)
    assert not calls and not torch.equal(before.logits, after.logits)
    pair = model.pair(batch["source"] / 255, batch["target"] / 255)
    torch.testing.assert_close(after, model(pair, batch["query"] / 255), atol=1e-4, rtol=1e-4)
