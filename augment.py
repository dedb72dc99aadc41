"""Change a photo and its mask together: the release's letterbox and crops, and our warps.

A view is a 3x3 matrix that carries points of the photo to points of the output.
"""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from formats.images import bounding_box, nearest

Random = np.random.Generator
Pictures = tuple[Image.Image, Image.Image]  # an RGB picture and its soft mask, the same size


class Shot(NamedTuple):
    """One object in one photo. The mask may be larger than the photo, as Ego-Exo4D's are."""

    photo: np.ndarray  # (H, W, 3) uint8
    mask: np.ndarray  # (H', W') bool


def letterbox(array: np.ndarray, size: int) -> np.ndarray:
    """The release's test-time input: padded with black to a square, then resized by nearest."""
    height, width = array.shape[:2]
    side = max(height, width)
    rows, columns = (np.arange(size) * side // size - (side - n) // 2 for n in (height, width))
    out = array[np.ix_(rows.clip(0, height - 1), columns.clip(0, width - 1))]
    out[(rows < 0) | (rows >= height)] = 0
    out[:, (columns < 0) | (columns >= width)] = 0
    return out


def unletterbox(square: np.ndarray, height: int, width: int) -> np.ndarray:
    side = max(height, width)
    top, left = (side - height) // 2, (side - width) // 2
    return nearest(square, side, side)[top : top + height, left : left + width]


def whole(shot: Shot, size: int) -> Pictures:
    photo, mask = (letterbox(array, size) for array in shot)
    return Image.fromarray(photo), Image.fromarray(mask).convert("L")


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def scale(x: float, y: float) -> np.ndarray:
    return np.diag([x, y, 1.0])


def turn(angle: float) -> np.ndarray:
    return np.array(
        [[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
    )


def resample(
    image: Image.Image, view: np.ndarray, size: tuple[int, int], smooth: bool
) -> Image.Image:
    """smooth: average before shrinking. The release's resize does not."""
    if smooth and (zoom := abs(np.linalg.det(view)) ** 0.5) < 0.6:
        small = image.resize(
            [max(1, round(n * zoom * 1.3)) for n in image.size], Image.Resampling.BOX
        )
        image, view = small, view @ scale(image.width / small.width, image.height / small.height)
    inverse = np.linalg.inv(view)
    coefficients = (inverse / inverse[2, 2]).ravel()[:8].tolist()
    return image.transform(
        size, Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR
    )


def look(shot: Shot, view: np.ndarray, size: int, smooth: bool = True) -> Pictures:
    """The photo and mask through `view`, which is in the photo's pixels."""
    x0, y0, x1, y1 = bounding_box(shot.mask) or (0, 0, 1, 1)  # only this part is worth converting
    mask = Image.fromarray(np.pad(shot.mask[y0:y1, x0:x1], 2)).convert("L")
    ratio = shot.photo.shape[1] / shot.mask.shape[1], shot.photo.shape[0] / shot.mask.shape[0]
    return (
        resample(Image.fromarray(shot.photo), view, (size, size), smooth),
        resample(mask, view @ scale(*ratio) @ shift(x0 - 2, y0 - 2), (size, size), smooth),
    )


def any_point(rng: Random, shot: Shot) -> np.ndarray:
    """(x, y) in the photo's pixels: uniform over the object, or over the photo if it is absent."""
    size = np.array(shot.photo.shape[1::-1])
    if not (box := bounding_box(shot.mask)):
        return rng.random(2) * size
    rows, columns = np.nonzero(shot.mask[box[1] : box[3], box[0] : box[2]])
    i = rng.integers(len(rows))
    return (np.add(box[:2], (columns[i], rows[i])) + 0.5) * size / shot.mask.shape[::-1]


def window(rng: Random, shot: Shot, zoom: float, size: int, margin: float = 0.0) -> np.ndarray:
    """A view that holds a point of the object at a random place, and keeps inside the photo."""
    spare = np.array(shot.photo.shape[1::-1]) * zoom - size
    corner = any_point(rng, shot) * zoom - rng.uniform(margin, 1 - margin, 2) * size
    corner = corner.clip(np.minimum(spare, 0), np.maximum(spare, 0))
    mirror = shift(size, 0) @ scale(-1, 1) if rng.random() < 0.5 else np.eye(3)
    return mirror @ shift(*-corner.round()) @ scale(zoom, zoom)


def crop(rng: Random, shot: Shot, size: int) -> Pictures:
    """The release's training input: short side to size + 1, a crop on the object, and a flip."""
    return look(shot, window(rng, shot, (size + 1) / min(shot.photo.shape[:2]), size), size, False)


def log_uniform(rng: Random, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def warp(rng: Random, shot: Shot, size: int) -> Pictures:
    """For pairs that are two views already: a zoom, and another camera's colours."""
    zoom = size / (shot.photo.size / 3) ** 0.5 * log_uniform(rng, 0.8, 2.2)
    image, mask = look(shot, window(rng, shot, zoom, size, margin=0.15), size)
    return develop(rng, image), mask


def develop(rng: Random, image: Image.Image) -> Image.Image:
    """Another camera: its exposure, white balance, saturation, resolution and compression."""
    saturation, contrast = rng.uniform(0.65, 1.3), rng.uniform(0.75, 1.2)
    gains = log_uniform(rng, 0.65, 1.35) * np.exp(rng.normal(0, 0.075, (3, 1)))
    mix = gains * contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
    image = image.convert("RGB", tuple(np.hstack([mix, gains * 100 * (1 - contrast)]).ravel()))
    if rng.random() < 0.5:
        side, buffer = round(image.width / rng.uniform(1, 2.4)), io.BytesIO()
        small = image.resize((side, side), Image.Resampling.BILINEAR)
        small.save(buffer, "JPEG", quality=int(rng.integers(50, 95)))
        image = Image.open(buffer).resize(image.size, Image.Resampling.BICUBIC)
    return image
