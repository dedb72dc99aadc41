import numpy as np
import pytest
import torch

from common.errors import UserError
from common.masks import jaccard
from common.runtime import Runtime
from inference.match import MatchConfig
from pretrained.sam import SIZE, Sam, load_sam, sam_input
from pretrained.sam_video import Memory, VideoSam


@torch.no_grad()
def test_sam_gives_what_transformers_own_does_at_each_size(monkeypatch):
    ours = Sam(MatchConfig.sam, torch.device("cpu"))
    monkeypatch.setattr("pretrained.sam.spare_work", lambda model: None)
    theirs = Sam(MatchConfig.sam, torch.device("cpu"))
    box = np.array([[0.2, 0.3], [0.6, 0.9]])
    for seed, size in enumerate((96, (160, 96), 96)):
        photo = np.random.default_rng(seed).integers(0, 255, (12, 16, 3), np.uint8)
        masks = [sam.propose(sam.embed(photo, size), box) for sam in (ours, theirs)]
        torch.testing.assert_close(*masks, atol=1e-3, rtol=1e-3)

    out = theirs.model(
        sam_input(photo, theirs.device, SIZE),
        input_boxes=torch.tensor(box * SIZE).float().view(1, 1, 4),
        input_points=torch.tensor([[[[0.4 * SIZE, 0.5 * SIZE]]]]),
    )
    embedding = ours.embed(photo)
    torch.testing.assert_close(embedding, out.image_embeddings, atol=1e-3, rtol=1e-3)
    expected = out.pred_masks[0, 0], out.iou_scores[0, 0]
    proposed = ours.propose(embedding, box, np.array([[0.4, 0.5]]))
    torch.testing.assert_close(proposed, expected, atol=1e-3, rtol=1e-3)


def test_a_size_that_the_encoder_cannot_halve_five_times_is_refused():
    with pytest.raises(UserError, match="multiple of 32"):
        load_sam(MatchConfig.sam, "Sam2Model", 400)


@torch.no_grad()
def test_one_mask_is_the_one_that_transformers_chooses():
    sam = Sam(MatchConfig.sam, torch.device("cpu"))
    photo = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
    embedding = sam.embed(photo)
    for box in np.array([[[0.2, 0.3], [0.6, 0.9]], [[0.0, 0.0], [0.13, 0.17]]]):
        corners = torch.tensor(box * SIZE).float().view(1, 1, 4)
        out = sam.model(image_embeddings=embedding, input_boxes=corners, multimask_output=False)
        expected = out.pred_masks[0, 0], out.iou_scores[0, 0]
        proposed = sam.propose(embedding, box, several=False)
        torch.testing.assert_close(proposed, expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_bfloat16_outlines_and_tracks_as_float32_does():
    photo = np.full((64, 64, 3), 60, np.uint8)
    photo[16:48, 8:40] = 250, 140, 0
    mask = torch.from_numpy(photo[None, None, ..., 0] > 99)

    def masks(runtime):
        sam = Sam(MatchConfig.sam, runtime.device, runtime.dtype)
        video = VideoSam(MatchConfig.sam, runtime)
        with runtime.autocast():
            box = np.array([[8, 16], [40, 48]]) / 64
            outlined, _ = sam.propose(sam.embed(photo, 64), box, np.array([[0.4, 0.5]]))
            features = video.encode(photo, 64)
            tracked = video.find(features, Memory(video.prompt(features, mask))).logits
        return (torch.cat([outlined, tracked[0]]) > 0).numpy()

    for exact, rounded in zip(masks(Runtime()), masks(Runtime(dtype=torch.bfloat16)), strict=True):
        assert exact.any() and jaccard(exact, rounded) > 0.8
