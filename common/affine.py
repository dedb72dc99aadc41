"""Move a photo and its mask together, by a 3x3 matrix from the photo's pixels to the output's."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from common.masks import bounding_box

Random = np.random.Generator


class Shot(NamedTuple):
    """One object in one photo. The mask may be larger than the photo, as Ego-Exo4D's are."""

    photo: np.ndarray  # (H, W, 3) uint8
    mask: np.ndarray  # (H', W') bool


class Pictures(NamedTuple):
    """The same after a warp, at one size."""

    photo: Image.Image  # RGB
    mask: Image.Image  # L, soft


def log_uniform(rng: Random, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def scale(x: float, y: float) -> np.ndarray:
    return np.diag([x, y, 1.0])


def turn(angle: float) -> np.ndarray:
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def resample(
    image: Image.Image, matrix: np.ndarray, size: tuple[int, int], smooth: bool
) -> Image.Image:
    """smooth: average before shrinking. CCMP's release does not."""
    zoom = abs(np.linalg.det(matrix)) ** 0.5
    if smooth and zoom < 0.6:
        small_size = [max(1, round(n * zoom * 1.3)) for n in image.size]
        small = image.resize(small_size, Image.Resampling.BOX)
        matrix = matrix @ scale(image.width / small.width, image.height / small.height)
        image = small
    inverse = np.linalg.inv(matrix)
    coefficients = (inverse / inverse[2, 2]).ravel()[:8].tolist()
    return image.transform(
        size, Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR
    )


def warp(shot: Shot, matrix: np.ndarray, size: int, smooth: bool = True) -> Pictures:
    """The photo and its mask through `matrix`, on a square."""
    photo = resample(Image.fromarray(shot.photo), matrix, (size, size), smooth)
    x0, y0, x1, y1 = bounding_box(shot.mask) or (0, 0, 1, 1)  # only this part is worth converting
    part = Image.fromarray(np.pad(shot.mask[y0:y1, x0:x1], 2)).convert("L")
    mask_to_photo = scale(
        shot.photo.shape[1] / shot.mask.shape[1], shot.photo.shape[0] / shot.mask.shape[0]
    )
    mask = resample(part, matrix @ mask_to_photo @ shift(x0 - 2, y0 - 2), (size, size), smooth)
    return Pictures(photo, mask)


def any_point(rng: Random, shot: Shot) -> np.ndarray:
    """(x, y) in the photo's pixels: uniform over the object, or over the photo if it is absent."""
    size = np.array(shot.photo.shape[1::-1])  # width, height
    box = bounding_box(shot.mask)
    if not box:
        return rng.random(2) * size
    x0, y0, x1, y1 = box
    rows, columns = np.nonzero(shot.mask[y0:y1, x0:x1])
    i = rng.integers(len(rows))
    in_mask = np.array([x0 + columns[i], y0 + rows[i]]) + 0.5
    return in_mask * size / shot.mask.shape[::-1]


def window(rng: Random, shot: Shot, zoom: float, size: int, margin: float = 0.0) -> np.ndarray:
    """A random crop and flip that holds a point of the object, and keeps inside the photo."""
    spare = np.array(shot.photo.shape[1::-1]) * zoom - size
    corner = any_point(rng, shot) * zoom - rng.uniform(margin, 1 - margin, 2) * size
    corner = corner.clip(np.minimum(spare, 0), np.maximum(spare, 0))
    mirror = shift(size, 0) @ scale(-1, 1) if rng.random() < 0.5 else np.eye(3)
    return mirror @ shift(*-corner.round()) @ scale(zoom, zoom)
