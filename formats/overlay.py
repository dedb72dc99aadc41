"""Draw masks on photos and videos."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from tqdm import tqdm

from common.masks import bounding_box, nearest
from formats.footage import Masklet

Colour = tuple[int, int, int]
QUERY = 255, 200, 0  # yellow
FOUND = 0, 230, 255  # blue
TRUTH = 255, 60, 200  # pink
RUNNER_UP = 255, 110, 0  # orange


def mark(
    image: Image.Image, mask: np.ndarray, colour: Colour, tint: float = 0.15, edge: float = 1.0
) -> None:
    """Draw a mask of any size on `image`. tint, edge: the opacity inside it and round it."""
    soft = Image.fromarray(mask).convert("L").resize(image.size, Image.Resampling.BOX)
    cover = np.asarray(soft)
    inside = cover > cover.max() // 2
    blur = ImageFilter.BoxBlur(1 + image.height // 300)
    grown = np.asarray(Image.fromarray(inside).convert("L").filter(blur)) > 0
    opacity = np.where(inside, tint, edge * grown)
    image.paste(colour, mask=Image.fromarray((255 * opacity).astype(np.uint8)))
    box = bounding_box(inside)
    if box:
        x0, y0, x1, y1 = box
        if max(x1 - x0, y1 - y0) < image.height / 30:  # too small to spot unaided
            middle = (x0 + x1) / 2, (y0 + y1) / 2
            pen = ImageDraw.Draw(image, "RGBA")
            pen.circle(middle, image.height / 20, outline=(*colour, round(255 * edge)), width=2)


def at_height(photo: np.ndarray, height: int) -> Image.Image:
    width = np.clip(round(photo.shape[1] * height / photo.shape[0]), 1, 8 * height)
    return Image.fromarray(photo).resize((width, height), Image.Resampling.BILINEAR)


def captioned(image: Image.Image, caption: str) -> np.ndarray:
    size = max(12, min(image.height // 22, image.width // 21))
    pen = ImageDraw.Draw(image)
    pen.text((8, 6), caption, "white", font_size=size, stroke_width=2, stroke_fill="black")
    return np.asarray(image)


def overlay(
    photo: np.ndarray,
    mask: np.ndarray,
    colour: Colour,
    height: int,
    truth: np.ndarray | None = None,
    caption: str = "",
) -> np.ndarray:
    """The photo at `height`, with the mask tinted and outlined, and any truth outlined."""
    image = at_height(photo, height)
    if truth is not None:
        mark(image, truth, TRUTH, tint=0)
    mark(image, mask, colour)
    return captioned(image, caption)


def draw_answer(
    source: np.ndarray,
    query: np.ndarray,
    target: np.ndarray,
    best_guess: np.ndarray,
    found: bool,
    runner_up: np.ndarray | None,
    caption: str,
) -> np.ndarray:
    """The query beside the answer. A best guess that was rejected is only a faint outline."""
    image = at_height(target, 540)
    if runner_up is not None:
        mark(image, runner_up, RUNNER_UP, tint=0)
    if found:
        mark(image, best_guess, FOUND)
    else:
        mark(image, best_guess, FOUND, tint=0, edge=0.45)
    asked = overlay(source, query, QUERY, 540, caption="query")
    return side_by_side(asked, captioned(image, caption))


def glow(photo: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The photo, dark but for where `heat` is high. heat: (h, w) in [0, 1], of any size."""
    heat = nearest(heat, *photo.shape[:2])[..., None]
    return (0.45 * photo * (1 - heat) + heat * np.array(QUERY)).astype(np.uint8)


def side_by_side(*pictures: np.ndarray) -> np.ndarray:
    """Pictures of one height, with a white gap between them."""
    padded = [np.pad(p, [(0, 0), (6, 0), (0, 0)], constant_values=255) for p in pictures]
    return np.hstack(padded)[:, 6:]


def write_overlay_video(path: Path, source: Masklet, target: Masklet) -> None:
    """Both videos on one clock, at the faster one's rate. A camera that is not running is dark."""
    from formats.video import write_video  # photos need not wait for FFmpeg to load

    clocks = [masklet.footage.times for masklet in (source, target)]
    fps = min(60, max((len(t) - 1) / (t[-1] - t[0]) if len(t) > 1 else 1 for t in clocks))
    spans = [np.arange(round(t[0] * fps), round(t[-1] * fps) + 1) for t in clocks]

    def panel(masklet: Masklet, view: str, colour: tuple[int, int, int], time: float) -> np.ndarray:
        frame = masklet.footage.nearest(time)
        caption = f"{view} {frame}" if masklet.shows(frame) else f"{view} {frame}, not visible"
        picture = overlay(masklet.footage.read(frame), masklet[frame], colour, 360, caption=caption)
        return (
            picture // 4
            if masklet.footage.at(time) is None and len(masklet.frames) > 1
            else picture
        )

    with write_video(path, fps) as append:
        for tick in tqdm(np.union1d(*spans), "drawing", unit="frame", disable=None):
            append(
                side_by_side(
                    panel(source, "source", QUERY, tick / fps),
                    panel(target, "target", FOUND, tick / fps),
                )
            )
