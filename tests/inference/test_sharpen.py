import numpy as np
import pytest
import torch

from common.masks import box_of, jaccard
from common.runtime import Runtime
from inference.match import MatchConfig
from inference.sharpen import TILE, WHOLE, Outliner, input_shape
from pretrained.sam import load_image_sam


def test_sam_sees_every_pixel_of_a_middling_crop_and_at_most_one_tile_too_many():
    for height, width in np.random.default_rng(0).integers(113, 897, (200, 2)):
        shape = np.array(input_shape(height, width))
        undistorted = np.array([height, width]) * 896 / max(height, width)
        assert (shape % TILE == 0).all() and (shape >= (height, width)).all()
        assert (shape - undistorted < TILE).all()


@torch.no_grad()
@pytest.mark.parametrize("is_upright", [False, True])
def test_a_long_photo_is_outlined_in_the_right_place(is_upright):
    both = np.zeros((2, 100, 400), bool)
    both[0, 10:50, 300:360] = both[1, 55:95, 40:100] = True
    wanted, other = both.transpose(0, 2, 1) if is_upright else both
    photo = np.where((wanted | other)[..., None], (250, 140, 0), 60).astype(np.uint8)
    outliner = Outliner(load_image_sam(MatchConfig.sam, Runtime()), photo, WHOLE)
    point = box_of(wanted).mean(axis=0, keepdims=True)
    [region] = outliner.outlines([torch.from_numpy(wanted).float()], point=point)
    assert jaccard(region.mask(photo.shape), wanted) > 0.9
