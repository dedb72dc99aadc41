import pytest
import torch

from common.errors import UserError
from inference.match import MatchConfig
from pretrained.sam import load_sam


@torch.no_grad()
def test_the_encoder_gives_what_transformers_own_does_at_each_size(monkeypatch):
    ours = load_sam(MatchConfig.sam, "Sam2Model", 96).vision_encoder
    monkeypatch.setattr("pretrained.sam.spare_work", lambda encoder: None)
    theirs = load_sam(MatchConfig.sam, "Sam2Model", 96).vision_encoder
    for size in (96, 160, 96):
        image = torch.randn(1, 3, size, size)
        torch.testing.assert_close(dict(ours(image)), dict(theirs(image)), atol=1e-4, rtol=1e-4)


def test_a_size_that_the_encoder_cannot_halve_five_times_is_refused():
    with pytest.raises(UserError, match="multiple of 32"):
        load_sam(MatchConfig.sam, "Sam2Model", 400)
