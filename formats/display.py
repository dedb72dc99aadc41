"""From stored pixels to the picture that a player shows: its orientation, and HDR made ordinary."""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

PQ = 16  # the two HDR transfer curves, by their numbers in ITU-T H.273
HLG = 18
WHITE = 203  # nits of a white sheet of paper in HDR (ITU-R BT.2408)
KNEE = 0.75  # light above this share of white is squeezed, so that highlights keep some detail
BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def orient(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Quarter turns and mirrors. matrix: (2, 2), which sends a pixel (x, y) to (x, y) @ matrix."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels = pixels.swapaxes(0, 1)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return pixels.copy()


def pq_to_nits(signal: np.ndarray) -> np.ndarray:
    """ITU-R BT.2100, Table 4."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10000 * ratio ** (1 / 0.1593017578125)


def hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """ITU-R BT.2100, Table 5, on a display of 1000 nits. signal: (N, 3)."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    luminance = scene @ [0.2627, 0.6780, 0.0593]  # (N,)
    return 1000 * luminance[:, None] ** 0.2 * scene


@cache
def tone_table(curve: int, size: int = 52) -> ImageFilter.Color3DLUT:
    """FFmpeg can make such a table too, but takes seconds over it for each open file."""
    blue, green, red = np.indices((size, size, size)).reshape(3, -1) / (size - 1)
    signal = np.stack([red, green, blue], axis=1)  # (N, 3)
    nits = pq_to_nits(signal) if curve == PQ else hlg_to_nits(signal)
    light = np.maximum(nits / WHITE @ BT2020_TO_SRGB.T, 0)
    squeezed = KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE))
    light = np.where(light > KNEE, squeezed, light)
    srgb = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(size, srgb.astype(np.float32).ravel())


def tone_map(pixels: np.ndarray, curve: int | None) -> np.ndarray:
    """(H, W, 3) uint8 -> the same in sRGB if `curve` is one of HDR's, and otherwise unchanged."""
    if curve not in (PQ, HLG):
        return pixels
    return np.array(Image.fromarray(pixels).filter(tone_table(curve)))
