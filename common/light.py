"""Two cameras never see the same light. This file imitates that, and undoes most of it."""

import io

import numpy as np
from PIL import Image, ImageFilter, ImageStat

from common.affine import Random, log_uniform

LEVEL = 128  # the root mean square of each channel of a balanced picture
DARKEST = 8  # added to each channel's level, so that a black one is not all noise afterwards


def balance(image: Image.Image) -> Image.Image:
    """Scale red, green and blue to one level, which removes the exposure and any colour cast."""
    levels = np.hypot(ImageStat.Stat(image).rms, DARKEST)  # (3,)
    table = np.arange(256) * LEVEL / levels[:, None]  # (3, 256)
    return image.point(table.round().clip(0, 255).astype(int).ravel().tolist())


def another_camera(rng: Random, image: Image.Image) -> Image.Image:
    """The picture with a random camera's blur, colour, exposure, vignette, noise and compression.

    Half of the cameras are as poor as a head-worn one indoors.
    """
    poor = rng.random() < 0.5
    blurred = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.3)))
    x = np.asarray(blurred, np.float32) / 255  # (H, W, 3)

    grey = x.mean(axis=2, keepdims=True)
    saturation = rng.uniform(0.7, 1.25)
    gamma = log_uniform(rng, 0.8, 1.25)
    x = (grey + saturation * (x - grey)).clip(0, 1) ** gamma

    exposure = log_uniform(rng, 0.3 if poor else 0.7, 1.2)
    cast = np.exp(rng.normal(0, 0.22 if poor else 0.05, 3))
    rows = np.linspace(-1, 1, image.height)[:, None, None]
    columns = np.linspace(-1, 1, image.width)[:, None]
    vignette = 1 - rng.uniform(0, 0.35 if poor else 0.1) * (rows**2 + columns**2)  # (H, W, 1)
    noise = rng.uniform(0, 0.015) * rng.standard_normal(x.shape, np.float32)
    x = x * (exposure * cast * vignette) + noise

    file = io.BytesIO()
    exposed = Image.fromarray((255 * x.clip(0, 1)).astype(np.uint8))
    exposed.save(file, "JPEG", quality=int(rng.integers(55, 95)))
    return Image.open(file).convert("RGB")
