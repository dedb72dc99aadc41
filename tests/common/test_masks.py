import numpy as np
import pytest

from common.masks import letterbox, nearest, refit, unletterbox


@pytest.mark.parametrize("shape", [(540, 960), (960, 540), (704, 704), (193, 320)])
def test_letterbox_is_the_releases_pad_then_nearest(shape):
    array, side = np.random.default_rng(0).integers(1, 255, shape), max(shape)
    padded = np.pad(array, [((side - n) // 2, (side - n + 1) // 2) for n in shape])
    assert np.array_equal(letterbox(array, 512), nearest(padded, 512, 512))
    assert np.array_equal(unletterbox(padded, *shape), array)


@pytest.mark.parametrize("order", "CF")
def test_nearest_reads_the_floor(order):
    grid = np.arange(35).reshape(5, 7).copy(order)
    assert np.array_equal(nearest(grid, 2, 10), grid[[0, 2]][:, [0, 0, 1, 2, 2, 3, 4, 4, 5, 6]])


@pytest.mark.parametrize("seed", range(10))
def test_a_query_survives_any_shrinking_in_its_place(seed):
    y, x = np.random.default_rng(seed).integers(400, size=2)
    mask = np.zeros((400, 400), bool)
    mask[y, x] = True
    assert np.argwhere(refit(mask, 100, 50)).tolist() == [[y // 4, x // 8]]
