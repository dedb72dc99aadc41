import numpy as np
import pytest

from common.affine import Shot
from common.masks import nearest
from data import random_crop, whole_picture
from small import pairs as synthesis
from small.pairs import zoom_and_jitter


@pytest.mark.parametrize("seed", range(12))
def test_every_change_keeps_the_mask_on_the_object(seed, monkeypatch):
    for name in ("colour_jitter", "other_face"):
        monkeypatch.setattr(synthesis, name, lambda rng, unchanged: unchanged)
    rng, mask = np.random.default_rng(seed), np.zeros((120, 200), bool)
    mask[30:90, 110:170] = True

    def shot(colour, scale=1):
        return Shot(
            np.where(mask[..., None], colour, (0, 0, 90)).astype(np.uint8),
            nearest(mask, 120 * scale, 200 * scale),
        )

    monkeypatch.setattr(synthesis, "look_alike", lambda *_: shot((0, 200, 0)))
    red, big, props = shot((255, 0, 0)), shot((255, 0, 0), scale=4), [shot((0, 255, 0))] * 2
    views = [whole_picture(big, 256), random_crop(rng, big, 256), zoom_and_jitter(rng, big, 256)]
    for image, soft in [*views, *synthesis.synthesise(rng, red, props, 256)]:
        painted, marked = np.array(image)[..., 0] > 127, np.array(soft) > 127
        perimeter = 4 * marked.sum() ** 0.5
        assert (painted ^ marked).sum() < 0.75 * perimeter
    image, soft = synthesis.synthesise(rng, red, props, 256, present=False)[1]
    assert not np.array(soft).any() and np.array(image)[..., 0].max() == 0
