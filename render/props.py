"""What stands on the table: everyday objects built from a few parts, and painted textures."""

import colorsys

import numpy as np
from PIL import Image, ImageDraw

from render.rays import Part, Shape, unit

SIDE = 256  # of a texture, in pixels
PATTERNS = ["plain", "plain", "plain", "stripes", "dots", "checks", "label", "label"]
Colour = tuple[int, int, int]
Triple = tuple[float, float, float]

# Each part: shape, centre and half sizes in centimetres, top radius, and texture (0 body, 1 trim).
Design = list[tuple[Shape, Triple, Triple, float, int]]
PROPS: dict[str, Design] = {
    "ball": [("ball", (0, 0, 5), (5, 5, 5), 1, 0)],
    "block": [("box", (0, 0, 3.5), (4.5, 3.5, 3.5), 1, 0)],
    "carton": [("box", (0, 0, 8), (5.5, 2.6, 8), 1, 0)],
    "plate": [("cup", (0, 0, 1), (6, 6, 0.9), 1.45, 0)],
    "bowl": [("cup", (0, 0, 3), (4, 4, 2.9), 1.9, 0)],
    "ring": [("cup", (0, 0, 1.6), (5, 5, 1.7), 1, 0), ("cup", (0, 0, 1.6), (4.6, 4.6, 1.7), 1, 1)],
    "can": [("cone", (0, 0, 6), (3.8, 3.8, 6), 1, 0), ("cone", (0, 0, 12), (3.9, 3.9, 0.3), 1, 1)],
    "cone": [("cone", (0, 0, 7), (4, 4, 6), 0.2, 0), ("box", (0, 0, 0.6), (5, 5, 0.6), 1, 1)],
    "fruit": [("ball", (0, 0, 4.3), (5, 5, 4.3), 1, 0), ("ball", (1, 0, 9), (2, 1, 0.6), 1, 1)],
    "marrow": [("ball", (0, 0, 3), (8, 3, 3), 1, 0), ("ball", (8, 0, 3), (1.5, 1, 1), 1, 1)],
    "book": [
        ("box", (0, 0, 1.6), (6, 8, 1.6), 1, 0),
        ("box", (0.3, 0, 1.6), (5.8, 8.1, 1.2), 1, 1),
    ],
    "mallet": [("box", (6, 0, 2.5), (2.5, 5, 2.5), 1, 0), ("box", (-2, 0, 2), (7, 1.2, 1.2), 1, 1)],
    "mushroom": [("ball", (0, 0, 8), (6, 6, 3), 1, 0), ("cone", (0, 0, 3.5), (3, 3, 3.5), 0.7, 1)],
    "mug": [
        ("cup", (0, 0, 5.1), (4.2, 4.2, 5), 1.08, 0),
        ("box", (5.8, 0, 8), (1.5, 0.8, 0.5), 1, 1),
        ("box", (5.8, 0, 2.6), (1.5, 0.8, 0.5), 1, 1),
        ("box", (7.3, 0, 5.3), (0.5, 0.8, 3.2), 1, 1),
    ],
    "bottle": [
        ("cone", (0, 0, 6), (3.6, 3.6, 6), 1, 0),
        ("cone", (0, 0, 14), (3.6, 3.6, 2), 0.4, 0),
        ("cone", (0, 0, 17.3), (1.7, 1.7, 1.3), 1, 1),
    ],
    "pan": [
        ("cup", (-2, 0, 2.6), (5.5, 5.5, 2.5), 1.1, 0),
        ("box", (7.5, 0, 4.2), (3.8, 1, 0.6), 1, 1),
    ],
    "teapot": [
        ("ball", (0, 0, 4.5), (5.6, 5.6, 4.5), 1, 0),
        ("ball", (0, 0, 9.4), (1.3, 1.3, 1.3), 1, 1),
        ("ball", (6, 0, 6), (3.2, 1.1, 1.1), 1, 0),
        ("ball", (-6, 0, 5), (2, 0.7, 2.8), 1, 1),
    ],
    "duck": [
        ("ball", (0, 0, 3.5), (6, 4.2, 3.5), 1, 0),
        ("ball", (3.2, 0, 8.6), (2.9, 2.9, 2.9), 1, 0),
        ("ball", (6.3, 0, 8.2), (1.8, 1.4, 0.6), 1, 1),
        ("ball", (-5.2, 0, 5.4), (1.6, 1.6, 1.6), 1, 0),
    ],
    "car": [
        ("box", (0, 0, 3), (7, 3.2, 1.5), 1, 0),
        ("box", (-1, 0, 5.8), (3.6, 2.9, 1.3), 1, 0),
        ("ball", (-4, -3.2, 1.8), (1.8, 0.9, 1.8), 1, 1),
        ("ball", (-4, 3.2, 1.8), (1.8, 0.9, 1.8), 1, 1),
        ("ball", (4, -3.2, 1.8), (1.8, 0.9, 1.8), 1, 1),
        ("ball", (4, 3.2, 1.8), (1.8, 0.9, 1.8), 1, 1),
    ],
}


def build_prop(design: Design, stretch: np.ndarray, textures: tuple[int, int]) -> list[Part]:
    """The parts of one object, standing at the origin. stretch: (3,), a factor for each axis."""
    parts = []
    for shape, centre, half, top, texture in design:
        axes = np.diag(stretch * half) / 100  # in metres
        parts.append(Part(shape, axes, stretch * centre / 100, textures[texture], top))
    return parts


def limb(start: np.ndarray, end: np.ndarray, radius: float, texture: int) -> Part:
    along = (end - start) / 2
    across = unit(np.cross(along, [0.3, 0.2, 1.0]))
    third = unit(np.cross(along, across))
    axes = np.stack([radius * across, radius * third, along], axis=1)
    return Part("cone", axes, start + along, texture, top=0.75)


def hsv(hue: float, saturation: float, value: float) -> Colour:
    r, g, b = colorsys.hsv_to_rgb(hue % 1, saturation, value)
    return int(255 * r), int(255 * g), int(255 * b)


def any_colour(rng: np.random.Generator) -> Colour:
    if rng.random() < 0.2:  # white, grey or black
        return hsv(rng.random(), 0.06, rng.choice([0.2, 0.55, 0.95]))
    return hsv(rng.random(), rng.uniform(0.45, 0.92), rng.uniform(0.55, 1))


def paint(rng: np.random.Generator, pattern: str, ground: Colour, ink: Colour) -> np.ndarray:
    """One texture, (SIDE, SIDE, 3) uint8."""
    image = Image.new("RGB", (SIDE, SIDE), ground)
    draw = ImageDraw.Draw(image)
    step = int(rng.choice([32, 43, 64]))  # the period of a pattern that repeats, in pixels
    if pattern == "stripes":
        draw_stripes(draw, step, ink)
    elif pattern == "checks":
        draw_checks(draw, step, ink)
    elif pattern == "tiles":
        draw_checks(draw, step // 3, ink)
    elif pattern == "dots":
        draw_dots(draw, step, ink)
    elif pattern == "label":
        draw_label(draw, rng, ground, ink)
    elif pattern == "posters":
        draw_posters(draw, rng, ink)

    if pattern == "wood":
        shading = grain(rng, cells=(90, 3), depth=0.16)
    else:
        shading = grain(rng, cells=(24, 24), depth=0.06)
    return (np.asarray(image) * shading).astype(np.uint8)


def draw_stripes(draw: ImageDraw.ImageDraw, step: int, ink: Colour) -> None:
    for y in range(0, SIDE, step):
        draw.rectangle((0, y + step * 0.3, SIDE, y + step * 0.7), ink)


def draw_checks(draw: ImageDraw.ImageDraw, step: int, ink: Colour) -> None:
    for row, y in enumerate(range(0, SIDE, step)):
        for column, x in enumerate(range(0, SIDE, step)):
            if (row + column) % 2:
                draw.rectangle((x, y, x + step, y + step), ink)


def draw_dots(draw: ImageDraw.ImageDraw, step: int, ink: Colour) -> None:
    for y in range(0, SIDE, step):
        for column, x in enumerate(range(0, SIDE, step)):
            top = y + step / 2 if column % 2 else y
            draw.ellipse((x, top, x + step / 2, top + step * 0.6), ink)


def draw_label(
    draw: ImageDraw.ImageDraw, rng: np.random.Generator, ground: Colour, ink: Colour
) -> None:
    """A band, with a logo and two lines of "text" on the front and on the back."""
    draw.rectangle((0, 70, SIDE, 190), ink)
    for x in (20, 148):
        corners = int(rng.integers(3, 9))
        draw.regular_polygon((x + 44, 112, 32), corners, fill=ground)
        for y in (154, 170):
            draw.line((x, y, x + rng.uniform(50, 90), y), ground, 6)


def draw_posters(draw: ImageDraw.ImageDraw, rng: np.random.Generator, ink: Colour) -> None:
    for _ in range(7):
        x, y, w, h = rng.uniform([0, 70, 12, 24], [SIDE - 30, 170, 30, 50])
        draw.rectangle((x, y, x + w, y + h), any_colour(rng), ink)
        draw.ellipse((x + 3, y + 6, x + w - 3, y + h / 1.5), any_colour(rng))


def grain(rng: np.random.Generator, cells: tuple[int, int], depth: float) -> np.ndarray:
    """(SIDE, SIDE, 1): smooth noise that darkens by up to about `depth`."""
    noise = Image.fromarray(rng.uniform(1 - depth, 1, cells).astype(np.float32))
    smooth = noise.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return np.asarray(smooth)[..., None].clip(0, 1)
