"""Draw masks on photos and videos."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from tqdm import tqdm

from common.masks import bounding_box, nearest
from formats.footage import Masklet

QUERY, FOUND, TRUTH = (255, 200, 0), (0, 230, 255), (255, 60, 200)


def overlay(
    photo: np.ndarray,
    mask: np.ndarray,
    colour: tuple[int, int, int],
    height: int,
    truth: np.ndarray | None = None,
    caption: str = "",
) -> np.ndarray:
    """The photo at `height`, with the mask tinted and outlined, and any truth outlined."""
    size = min(max(1, round(photo.shape[1] * height / photo.shape[0])), 8 * height), height
    image = Image.fromarray(photo).resize(size, Image.Resampling.BILINEAR)
    for shown, ink, tint in [(truth, TRUTH, 0.0), (mask, colour, 0.15)]:
        if shown is None:
            continue
        cover = np.asarray(Image.fromarray(shown).convert("L").resize(size, Image.Resampling.BOX))
        inside = cover > cover.max() // 2
        alpha = Image.fromarray(inside).convert("L")
        grown = np.asarray(alpha.filter(ImageFilter.BoxBlur(1 + height // 300))) > 0
        image.paste(
            ink, mask=Image.fromarray(np.where(inside, 255 * tint, 255 * grown).astype(np.uint8))
        )
        if (box := bounding_box(inside)) and max(box[2] - box[0], box[3] - box[1]) < height / 30:
            middle = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2  # too small to spot unaided
            ImageDraw.Draw(image).circle(middle, height / 20, outline=ink, width=2)
    ImageDraw.Draw(image).text(
        (8, 6),
        caption,
        "white",
        font_size=max(12, height // 22),
        stroke_width=2,
        stroke_fill="black",
    )
    return np.asarray(image)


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
