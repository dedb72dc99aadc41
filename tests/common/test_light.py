import numpy as np
import pytest
from conftest import USER_FILES
from PIL import Image

from common.light import another_camera, balance
from render.dataset import SceneConfig, write_scenes

PHOTO = Image.open(USER_FILES / "photos/plain.jpg").convert("RGB")


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b)).mean()


@pytest.mark.parametrize("seed", range(5))
def test_balance_undoes_any_exposure_and_cast(seed):
    gains = np.random.default_rng(seed).uniform(0.25, 1, 3)
    tinted = Image.fromarray((np.asarray(PHOTO) * gains).round().astype(np.uint8))
    assert distance(balance(tinted), balance(PHOTO)) < 4 < distance(tinted, PHOTO) / 3


def test_balance_leaves_black_alone():
    assert not np.asarray(balance(Image.new("RGB", (4, 4)))).any()


def test_cameras_range_from_dark_and_tinted_to_nearly_true():
    seen = [another_camera(np.random.default_rng(seed), PHOTO) for seed in range(30)]
    gains = np.array([np.mean(image, (0, 1)) / np.mean(PHOTO, (0, 1)) for image in seen])
    assert gains.mean(1).min() < 0.4 and (gains.max(1) / gains.min(1)).max() > 1.6
    assert np.abs(gains - 1).max(1).min() < 0.1


def test_rendered_cameras_change_the_pictures_and_not_the_masks(tmp_path):
    for cameras in (False, True):
        write_scenes(tmp_path / str(cameras), SceneConfig(count=1, scale=0.2, cameras=cameras))

    def change(name):
        return distance(*map(Image.open, tmp_path.glob(f"*/*/{name}")))

    assert change("views/ego.jpg") > 3 and change("masks/ego.png") == 0
