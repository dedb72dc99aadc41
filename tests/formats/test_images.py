from pathlib import Path

import numpy as np
import pytest
from conftest import USER_FILES
from helpers import USER_FILES_EXPECTED
from PIL import Image

from common.errors import UserError
from common.files import file_name
from common.masks import bounding_box
from formats import images
from formats.images import read_ids, read_photo, read_query, write_ids

PHOTO = np.zeros((240, 320, 3), np.uint8)
REFUSED = {
    "masks/empty.png": "is empty",
    "masks/sideways.png": "is 240x320 but the photo as displayed is 320x240",
    "masks/half_resolution.png": "is 160x120 but the photo as displayed is 320x240",
    "masks/palette_ids_void.png": r"several objects \(ids 1, 2\)",
}


@pytest.mark.parametrize(
    "name", [name for name in USER_FILES_EXPECTED if name.startswith("photos/")]
)
def test_photos_as_people_save_them(name):
    expected = USER_FILES_EXPECTED[name]
    if "refuse" in expected:
        with pytest.raises(UserError, match="cut short"):
            read_photo(USER_FILES / name)
        return
    photo = read_photo(USER_FILES / name)
    assert photo.shape == (expected["height"], expected["width"], 3)
    for probe in expected["rgb_at"]:
        x, y = probe["xy"]
        assert np.abs(photo[y, x] - np.array(probe["rgb"])).max() <= expected["rgb_tolerance"]


@pytest.mark.parametrize(
    "name", [name for name in USER_FILES_EXPECTED if name.startswith("masks/")]
)
def test_masks_as_people_save_them(name):
    expected = USER_FILES_EXPECTED[name]
    if "refuse" in expected or "may_refuse" in expected:
        with pytest.raises(UserError, match=REFUSED[name]):
            read_query(USER_FILES / name, PHOTO)
        return
    mask = read_query(USER_FILES / name, PHOTO)
    assert abs(mask.sum() - expected["area"]) <= expected.get("area_tolerance", 0)
    assert np.abs(np.subtract(bounding_box(mask), expected["bbox"])).max() <= expected.get(
        "bbox_tolerance", 0
    )


def test_one_object_is_chosen_by_its_id():
    path = USER_FILES / "masks/palette_ids_void.png"
    assert [read_query(path, PHOTO, i).sum() for i in (1, 2)] == [10505, 2500]
    with pytest.raises(UserError, match="no object 255"):
        read_query(path, PHOTO, 255)


@pytest.mark.parametrize(
    "name", ["binary_0_255", "antialiased", "rgba_alpha_only", "rgb_red_on_black"]
)
def test_a_png_optimiser_changes_nothing(name):
    path = USER_FILES / f"masks/{name}.png"
    image = Image.open(path)
    (image if image.mode == "RGBA" else image.convert("RGB")).quantize(256).save("small.png")
    assert np.array_equal(read_query(Path("small.png"), PHOTO), read_query(path, PHOTO))


@pytest.mark.parametrize("seed", range(20))
def test_id_maps_come_back_exactly(seed):
    rng, ids = np.random.default_rng(seed), np.zeros((60, 80), np.uint8)
    for i in rng.integers(1, rng.choice([9, 255]), rng.integers(1, 12)):
        y, x, h, w = rng.integers([0, 0, 5, 5], [50, 70, 25, 25])
        ids[y : y + h, x : x + w] = i
    write_ids(Path("palette.png"), ids)
    Image.fromarray(ids).save("grey.png")
    Image.fromarray(ids.astype(np.uint16)).save("deep.png")
    Image.fromarray(ids).convert("RGB").save("rgb.png")
    for name in ("palette", "grey", "deep", "rgb"):
        assert np.array_equal(read_ids(Path(f"{name}.png")), ids), name


def test_what_is_not_a_usable_picture_is_refused(monkeypatch):
    Path("notes.jpg").write_text("not a picture")
    for path, cause in [
        (Path("notes.jpg"), "not a readable picture"),
        (Path("gone.jpg"), "does not exist"),
    ]:
        with pytest.raises(UserError, match=cause):
            read_photo(path)
    with pytest.raises(UserError, match="looks like a photo"):
        read_ids(USER_FILES / "photos/plain.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UserError, match="megapixels"):
        read_photo(USER_FILES / "photos/plain.jpg")


def test_names_stay_distinct_and_inside_their_folder():
    names = ["..", "../up", "a/b", "a%2Fb", "a\\b", "C:x", "crème brûlée_0"]
    safe = [file_name(name) for name in names]
    assert len(set(safe)) == len(names) and safe[-1] == names[-1]
    assert not any(s.startswith(".") or set(s) & set("/\\:") for s in safe)


def test_colours_painted_on_a_clear_layer_are_separate_objects():
    layer = np.zeros((20, 30, 4), np.uint8)
    layer[:5], layer[10:12] = (255, 0, 0, 255), (0, 255, 0, 255)
    Image.fromarray(layer).save("layer.png")
    assert images.object_ids(read_ids(Path("layer.png"))) == [0x00FF00, 0xFF0000]
