import numpy as np
import pytest

from common.masks import letterbox, nearest, pieces, refit, tidy, unletterbox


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


@pytest.mark.parametrize("seed", range(20))
def test_pieces_are_what_a_flood_fill_finds(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 25, 2)) < rng.random()
    numbers = pieces(mask)
    assert np.array_equal(numbers > 0, mask)
    left = set(map(tuple, np.argwhere(mask)))
    while left:
        piece = [left.pop()]
        for y, x in piece:
            near = left & {(y + dy, x + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)}
            left -= near
            piece += near
        assert set(map(tuple, np.argwhere(numbers == numbers[piece[0]]))) == set(piece)


def test_tidy_removes_specks_and_pinholes_but_not_a_handle_or_a_second_part():
    clean = np.zeros((100, 100), bool)
    clean[:60, :60] = clean[80:95, 80:95] = True
    clean[20:35, 20:35] = clean[0, 0] = False
    dirty = clean.copy()
    dirty[70:73, 5:8] = True
    dirty[50:52, 50:52] = False
    assert np.array_equal(tidy(dirty), clean)
    assert tidy(np.eye(3, dtype=bool)).sum() == 3 and not tidy(clean & False).any()
