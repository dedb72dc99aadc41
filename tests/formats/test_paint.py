"""Masks that could be taken for something else."""

from pathlib import Path

import numpy as np
import pytest
from conftest import USER_FILES
from PIL import Image, ImageFilter

from common.errors import UserError
from formats.images import read_ids, read_mask, read_query

MASKS = USER_FILES / "more/mask"
PHOTO = np.zeros((216, 384, 3), np.uint8)
CLEAN = np.array(Image.open(MASKS / "clean.png")) > 0
THREE = np.array(Image.open(MASKS / "three_ids.png"))


@pytest.mark.parametrize("name", ["lossy.webp", "xmem_style_convert_P.png"])
def test_one_object_saved_with_loss(name):
    assert np.array_equal(read_query(MASKS / name, PHOTO), CLEAN)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("black_on_white.png", "inverted"),
        ("black_on_white.jpg", "inverted"),
        ("plt_imsave.png", "background that is not black"),
        ("palette_255_only.png", "means void"),
        ("davis_palette_on_0_255.png", "means void"),
        ("three_colours.jpg", "several objects, with soft or lossy edges"),
        ("three_colours_smooth.png", "several objects, with soft or lossy edges"),
        ("three_greys_smooth.png", "several objects, with soft or lossy edges"),
        ("ids_1_2_255.png", r"\(ids 1, 2, 255\); give a mask of one, or an array"),
    ],
)
def test_an_unclear_mask_is_refused_with_its_cause(name, cause):
    with pytest.raises(UserError, match=cause):
        read_query(MASKS / name, PHOTO)


def test_an_object_that_fills_the_picture_can_be_given_as_0_and_1():
    Image.fromarray((~CLEAN).astype(np.uint8)).save("table.png")
    assert np.array_equal(read_query("table.png", PHOTO), ~CLEAN)


def test_ids_stay_apart_on_a_clear_ground_and_as_floats():
    Image.fromarray(THREE.astype(np.float32)).save("float.tif")
    assert np.array_equal(read_ids("float.tif"), THREE)
    assert np.array_equal(read_ids(MASKS / "three_ids_clear_ground.png"), THREE)


def test_soft_strokes_on_a_clear_layer_are_one_object_only_if_of_one_colour():
    alpha = Image.fromarray(THREE > 0).convert("L").filter(ImageFilter.GaussianBlur(1))
    layer = np.zeros((*THREE.shape, 4), np.uint8)
    layer[..., 0] = 255
    layer[..., 3] = alpha
    assert np.array_equal(read_ids(layer), np.array(alpha) > 127)
    layer[CLEAN, :3] = (0, 255, 0)
    with pytest.raises(UserError, match="several objects"):
        read_mask(layer)


@pytest.mark.parametrize("array", [CLEAN, CLEAN[None].astype(np.int64), 0.01 + 0.9 * CLEAN])
def test_a_numpy_file(array):
    np.save("mask.npy", array)
    assert np.array_equal(read_query("mask.npy", PHOTO), CLEAN)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_a_numpy_file_is_never_unpickled():
    np.save("mask.npy", np.array([Trap()]))
    with pytest.raises(UserError, match="Python objects"):
        read_ids("mask.npy")
    assert not Path("unpickled").exists()
