import numpy as np
import torch

from flow import BLANK
from small.colour import colour_cue, object_colours


def test_the_colour_cue_marks_both_of_the_crops_colours_even_in_shade_and_nothing_without_a_crop():
    red, blue, green = torch.tensor(
        [[220, 30, 30], [30, 30, 220], [30, 220, 30]], dtype=torch.uint8
    )
    video = green.view(1, 3, 1, 1, 1).repeat(1, 1, 1, 40, 40)
    video[0, :, 0, 0, :3] = torch.stack([red, blue, (red * 0.8).byte()], dim=1)
    crop = torch.full((1, 3, 1, 2, 2), BLANK, dtype=torch.uint8)
    assert not colour_cue(video, crop).any()
    crop[0, :, 0, 0] = torch.stack([red, blue], dim=1)
    _, whole, *halves = colour_cue(video, crop)[0, :, 0, 0, :4] > 0.3
    assert whole.tolist() == [True, True, True, False]
    assert sorted(half[:2].tolist() for half in halves) == [[False, True], [True, False]]


def test_relit_colours_are_the_same_in_shade_and_differ_for_another_object():
    photo, top = np.zeros((40, 40, 3), np.uint8), np.zeros((40, 40), bool)
    photo[:20], photo[20:], top[:20] = (220, 40, 40), (40, 40, 220), True

    def overlaps(other, mask):
        return (object_colours(photo, top) * object_colours(other, mask)).sqrt().sum(1)

    as_seen, relit = overlaps(photo // 3, top[::2, ::2])
    assert as_seen < 0.7 and relit > 0.95
    assert overlaps(photo, ~top).max() < 0.05
