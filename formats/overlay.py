"""Draw masks on photos and videos."""

import math
from colorsys import hsv_to_rgb
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from tqdm import tqdm

from common.masks import bounding_box, nearest
from formats.footage import Masklet
from formats.images import write_image

Colour = tuple[int, int, int]
QUERY = 255, 200, 0  # yellow
FOUND = 0, 230, 255  # blue
TRUTH = 255, 60, 200  # pink
RUNNER_UP = 255, 110, 0  # orange
PANEL_HEIGHT = 360
font = cache(ImageFont.load_default)  # by size


def colour_of(object_id: int) -> Colour:
    """Bright, and far in hue from the ids next to it."""
    hue = (0.52 + 0.382 * (object_id - 1)) % 1
    red, green, blue = (round(255 * share) for share in hsv_to_rgb(hue, 0.65, 1))
    return red, green, blue


def mark(
    image: Image.Image,
    mask: np.ndarray,
    colour: Colour,
    tint: float = 0.15,
    edge: float = 1.0,
    label: str = "",
) -> None:
    """Draw a mask of any size on `image`. tint, edge: the opacity inside it and round it."""
    if not mask.any():
        return
    soft = Image.fromarray(mask).convert("L").resize(image.size, Image.Resampling.BOX)
    cover = np.asarray(soft)
    inside = cover > cover.max() // 2
    box = bounding_box(inside)
    if not box:
        return
    x0, y0, x1, y1 = box
    width = 1 + image.height // 300  # of the outline
    part = np.pad(inside[y0:y1, x0:x1], width)
    grown = np.asarray(Image.fromarray(part).convert("L").filter(ImageFilter.BoxBlur(width))) > 0
    opacity = np.where(part, tint, edge * grown)
    stencil = Image.fromarray((255 * opacity).astype(np.uint8))
    image.paste(colour, (x0 - width, y0 - width), stencil)
    pen = ImageDraw.Draw(image, "RGBA")
    if label:
        above = (x0 + x1) / 2, max(y0 - width, 16)
        pen.text(above, label, colour, font(14), "mb", stroke_width=2, stroke_fill="black")
    elif max(x1 - x0, y1 - y0) < image.height / 30:  # too small to spot unaided
        middle = (x0 + x1) / 2, (y0 + y1) / 2
        pen.circle(middle, image.height / 20, outline=(*colour, round(255 * edge)), width=2)


def at_height(photo: np.ndarray, height: int) -> Image.Image:
    width = np.clip(round(photo.shape[1] * height / photo.shape[0]), 1, 8 * height)
    return Image.fromarray(photo).resize((width, height), Image.Resampling.BILINEAR)


def captioned(image: Image.Image, caption: str) -> np.ndarray:
    size = max(12, min(image.height // 22, image.width // 21))
    pen = ImageDraw.Draw(image)
    pen.text((8, 6), caption, "white", font(size), stroke_width=2, stroke_fill="black")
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


class Panel(NamedTuple):
    """One view of a scene."""

    name: str
    objects: list[tuple[str, Masklet, Colour]]  # each with its label, which may be empty

    @property
    def times(self) -> np.ndarray:
        return self.objects[0][1].footage.times

    def draw(self, time: float) -> np.ndarray:
        """A camera that is not running is dark."""
        footage = self.objects[0][1].footage
        frame = footage.nearest(time)
        image = at_height(footage.read(frame), PANEL_HEIGHT)
        shown = [thing for thing in self.objects if thing[1].shows(frame)]
        for label, masklet, colour in shown:
            mark(image, masklet[frame], colour, label=" ".join(label.split()))
        is_photo = len(self.times) == 1
        caption = self.name if is_photo else f"{self.name}, frame {frame}"
        picture = captioned(image, caption if shown else f"{caption}, not visible")
        return picture // 4 if footage.at(time) is None and not is_photo else picture


def in_rows(pictures: list[np.ndarray]) -> np.ndarray:
    """Up to three pictures of one height make a row, and more make a grid."""
    columns = len(pictures) if len(pictures) <= 3 else math.ceil(math.sqrt(len(pictures)))
    rows = [side_by_side(*pictures[i : i + columns]) for i in range(0, len(pictures), columns)]
    width = max(row.shape[1] for row in rows)
    return np.vstack([np.pad(row, [(0, 0), (0, width - row.shape[1]), (0, 0)]) for row in rows])


def write_overlay(path: Path, panels: list[Panel]) -> None:
    """A PNG of their first frames, or a video of all on one clock, at the fastest one's rate."""
    if path.suffix == ".png":
        write_image(path, in_rows([panel.draw(panel.times[0]) for panel in panels]))
        return
    from formats.video import write_video  # photos need not wait for FFmpeg to load

    clocks = [panel.times for panel in panels]
    fps = min(60, max((len(t) - 1) / (t[-1] - t[0]) if len(t) > 1 else 1 for t in clocks))
    spans = [np.arange(round(t[0] * fps), round(t[-1] * fps) + 1) for t in clocks]
    ticks = np.unique(np.concatenate(spans))
    with write_video(path, fps, preset="superfast") as append, ThreadPoolExecutor(1) as encoder:
        encoding = encoder.submit(lambda: None)  # of the last frame, while the next is drawn
        for tick in tqdm(ticks, "drawing", unit="frame", disable=None, leave=False):
            picture = in_rows([panel.draw(tick / fps) for panel in panels])
            encoding.result()
            encoding = encoder.submit(append, picture)
        encoding.result()
