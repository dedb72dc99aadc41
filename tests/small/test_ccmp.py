import torch
from helpers import small

from small.cue import dense_cue


def test_entering_late_starts_from_the_pretrained_vit(tiny_dino):
    model, image = small(tiny_dino), torch.rand(1, 3, 56, 84)
    view = model.pair(image, image).target
    tokens = model.backbone.run(view.tokens, view.grid, model.backbone.blocks)
    torch.testing.assert_close(model.backbone.patch_map(tokens, view.grid), view.features)


def test_the_cues_regression_is_the_textbook_one(tiny_dino):
    pair = small(tiny_dino).pair(torch.rand(1, 3, 56, 56), torch.rand(1, 3, 56, 56))
    wanted = (torch.rand(16) > 0.5).float()
    query = wanted.view(1, 1, 4, 4).repeat_interleave(14, 2).repeat_interleave(14, 3)
    x, there = (
        torch.nn.functional.pad(a.joint[0], (0, 1), value=1)
        for a in (pair.affinity.source, pair.affinity.target)
    )
    penalty = torch.diag(torch.tensor([1.0] * 64 + [0.0]))  # the bias is free
    expected = there @ torch.linalg.solve(x.T @ x + penalty, x.T @ wanted)
    torch.testing.assert_close(
        dense_cue(pair.affinity, query)[0, 1].flatten(), expected, atol=1e-4, rtol=0
    )
