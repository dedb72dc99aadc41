"""From a mask's pixels to object ids.

Palette indices and grey levels are ids, and so are flat colours (as 0xRRGGBB). A white, soft-edged
or lossy mask has no ids of its own, and is object 1. What could mean two things is refused.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

MAX_PIXELS = 120_000_000
VOID = 255  # in DAVIS and VOC palettes: an outline that belongs to no object
DARK = 64  # a grey below this is too dark to be paint, so it is a number
WHITE = (1.0, 1.0, 1.0)
ONLY_VOID = "marks only palette entry 255, which means void; use entry 1, or save it as greyscale"
SEVERAL = "seems to hold several objects, with soft or lossy edges; save it as a PNG of flat ids"


class UnclearMask(Exception):
    """Its message goes on from the words "mask NAME"."""


@dataclass(frozen=True)
class Mask:
    ids: np.ndarray  # (H, W), 0 for background
    kind: Literal["ids", "colours", "one object"]
    is_drawn: bool = False  # by eye, so that black and white may have been swapped
    paint: tuple[float, ...] = WHITE  # of the one object, as RGB in [0, 1]
    palette: tuple[int, ...] = ()  # R, G, B of each id in turn, if another program chose them
    has_void: bool = False


def id_palette() -> list[int]:
    """Black for 0, then bright colours that differ between neighbouring ids."""
    palette = [0, 0, 0]
    for i in range(1, 256):
        palette += [64 + (i * stride) % 192 for stride in (157, 67, 23)]
    return palette


ID_PALETTE = id_palette()
DAVIS_START = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]  # VOC's palette too


def from_paint(image: Image.Image, lossy: bool) -> Mask:
    if image.mode == "P":
        mask = from_palette(image)
        if mask:
            return mask
    if image.mode.startswith(("I", "F")) or image.mode == "L":
        return from_numbers(np.asarray(image), lossy)
    if image.mode == "1":
        return from_numbers(np.asarray(image.convert("L")))

    rgba = np.array(image.convert("RGBA"))
    rgb = rgba[..., :3]
    alpha = rgba[..., 3]
    if alpha.min() == alpha.max():
        return from_colours(rgb, lossy)

    solid = alpha > alpha.max() // 2
    colours = pack_colours(rgb)
    paints = flat_paints(colours, solid)
    is_soft = alpha[alpha > 0].min() < alpha.max()
    if lossy or not any(paints):  # a cut-out photo, or black paint
        return from_numbers(alpha if is_soft else solid * np.uint8(255))
    if is_soft:
        if len(paints) > 1:
            raise UnclearMask(SEVERAL)
        return one_object(alpha, lossy)
    rgb[~solid] = 0
    if not is_grey(rgb):
        rgb[solid & (colours == 0)] = (0, 0, 1)  # black paint is object 1
    return from_colours(rgb, lossy)


def from_palette(image: Image.Image) -> Mask | None:
    """None where the palette only compresses a painted mask, and its order means nothing."""
    palette = image.getpalette() or []
    ids = np.array(image)
    is_ours = palette == ID_PALETTE
    is_standard = is_ours or palette[: len(DAVIS_START)] == DAVIS_START
    if not is_standard and not palette_holds_ids(image, ids):
        return None
    void = ids == VOID
    has_void = bool(void.any())
    if has_void:
        ids[void] = 0
    theirs = () if is_ours else tuple(palette)
    return Mask(ids, "ids", not is_standard, palette=theirs, has_void=has_void)


def palette_holds_ids(image: Image.Image, indices: np.ndarray) -> bool:
    swatch = image.crop((0, 0, 256, 1))  # keeps the palette and its transparency
    swatch.putdata(range(256))
    rgba = np.asarray(swatch.convert("RGBA"))[0]  # (256, 4)
    used = np.flatnonzero(image.histogram())
    colours = rgba[used, :3]
    blank = (colours.max(axis=1) == 0) | (rgba[used, 3] == 0)  # black or clear
    background_is_first = used[0] == 0 and blank[0]
    if blank.any() and not background_is_first:
        return False
    ends_in_white = VOID in used and rgba[VOID, 0] == 255
    is_grey_ramp = is_grey(colours) and (len(used) > 3 or ends_in_white)
    return not is_grey_ramp and not has_soft_edges(indices)


def from_numbers(grey: np.ndarray, lossy: bool = False) -> Mask:
    """grey: (H, W) of any kind of number."""
    if grey.dtype == bool:
        return Mask(grey.astype(np.uint8), "one object")
    if grey.dtype.kind not in "iuf" or not grey.min() >= 0 or grey.max() >= 2**31:
        raise UnclearMask("holds values that are not ids; use 0 for background, and 1, 2, 3, ...")
    if grey.dtype.kind == "f":
        if (grey % 1).any():  # shares of a pixel, or chances
            scale = 255 if grey.max() < 1.5 else 1
            return one_object((grey * scale).round().astype(np.int32), lossy=False)
        grey = grey.astype(np.int32)

    top = int(grey.max())
    is_white = top in (255, 65535)
    if is_white and np.count_nonzero(grey) == np.count_nonzero(grey == top):
        return Mask((grey != 0).astype(np.uint8), "one object", is_drawn=True)
    if top == VOID and not lossy and has_void_outline(grey):
        return Mask(np.where(grey == VOID, 0, grey), "ids", has_void=True)
    if top and (lossy or (top >= DARK and has_soft_edges(grey))):
        return one_object(grey, lossy)
    return Mask(grey, "ids", is_drawn=top >= DARK)


def has_void_outline(grey: np.ndarray) -> bool:
    """Whether 255 is a thin line round small ids, as when VOC's indices are saved as greys."""
    void = grey == VOID
    objects = (grey != 0) & ~void
    if grey[objects].max() >= DARK:
        return False
    rim = within(objects, 1) & ~objects
    return bool(void[rim].mean() > 0.75 and within(objects, 6)[void].mean() > 0.9)


def within(mask: np.ndarray, pixels: int) -> np.ndarray:
    """The mask, grown by up to 7 pixels: beyond that, a lone pixel's blur rounds to 0."""
    image = Image.fromarray(mask * np.uint8(255))
    return np.asarray(image.filter(ImageFilter.BoxBlur(pixels))) > 0


def from_colours(rgb: np.ndarray, lossy: bool) -> Mask:
    if is_grey(rgb):
        return from_numbers(rgb[..., 0], lossy)
    ids = pack_colours(rgb)
    if lossy or has_soft_edges(ids):
        return one_object(rgb, lossy)
    return Mask(ids, "colours", is_drawn=True)


def is_grey(rgb: np.ndarray) -> bool:
    return np.array_equal(rgb[..., 0], rgb[..., 1]) and np.array_equal(rgb[..., 1], rgb[..., 2])


def pack_colours(rgb: np.ndarray) -> np.ndarray:
    """As 0xRRGGBB."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    return (red.astype(np.int32) << 16) | (green.astype(np.int32) << 8) | blue


def is_flat(values: np.ndarray) -> np.ndarray:
    """(H, W) -> (H - 1, W - 1): whether a pixel equals those below it and to its right."""
    corner = values[:-1, :-1]
    return (corner == values[1:, :-1]) & (corner == values[:-1, 1:])


def flat_paints(colours: np.ndarray, solid: np.ndarray) -> list[int]:
    """The colours that fill the solid part of a clear layer. Empty if it is a cut-out photo."""
    flat = colours[:-1, :-1][is_flat(colours) & solid[:-1, :-1]]
    if len(flat) > 0.8 * np.count_nonzero(solid):
        return np.unique(flat).tolist()
    paints = np.unique(colours[solid])
    return paints.tolist() if len(paints) <= 16 else []


def has_soft_edges(values: np.ndarray) -> bool:
    """Whether three values or more form ramps, as edges do, and not flat regions."""
    marked = values[:-1, :-1] != 0
    painted = values[:-1, :-1][marked]
    flat = is_flat(values)[marked]
    levels, areas = np.unique(painted, return_counts=True)
    flat_levels, flat_areas = np.unique(painted[flat], return_counts=True)
    # An object is flat in a third of its pixels, unless it is a speck or a line.
    is_region = flat_areas >= areas[levels.searchsorted(flat_levels)] / 3
    regions = int(is_region.sum())
    return len(levels) - regions >= max(3, regions)


def one_object(pixels: np.ndarray, lossy: bool) -> Mask:
    """What is over half as strong as the strongest. pixels: (H, W) grey or (H, W, 3) colour."""
    pixels = np.atleast_3d(pixels)
    strength = np.maximum.reduce(list(np.moveaxis(pixels, -1, 0)))  # (H, W)
    top = int(strength.max())
    if top < DARK:
        raise UnclearMask("is too faint to read with soft or lossy edges; save it as a PNG of ids")
    midtones = (strength > top * 0.25) & (strength < top * 0.75)
    if np.count_nonzero(midtones) > 0.25 * strength.size:
        raise UnclearMask(
            "looks like a photo, or its background is not black; paint the object white on black"
        )
    ids = (strength > top / 2).astype(np.uint8)

    rows, columns = (np.flatnonzero(strength.max(axis) > 0.08 * top) for axis in (1, 0))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    pixels = pixels[box] / np.float32(top)
    strength = strength[box]
    strong = pixels[strength > top / 2]  # (N, 1 or 3)
    hues = strong / strong.max(axis=1, keepdims=True)
    # Objects of one hue differ only in strength, which edges do too.
    inside = pixels[is_interior(strength, top, lossy)]
    if varies(hues, 0.6 if lossy else 0.2) or varies(inside, 0.25 if lossy else 0.1):
        raise UnclearMask(SEVERAL)
    brightness = min(1, top / 255) if len(inside) else 1  # a speck is all edge, and so is dimmed
    paint = np.median(hues, axis=0) * brightness
    return Mask(ids, "one object", is_drawn=True, paint=tuple(np.resize(paint, 3)))


def varies(colours: np.ndarray, tolerance: float) -> bool:
    """Whether more than a few of these (N, C) are far from the usual one."""
    if not len(colours):
        return False
    distances = np.abs(colours - np.median(colours, axis=0)).max(axis=1)
    return bool(np.count_nonzero(distances > tolerance) >= max(4, 0.002 * len(colours)))


def is_interior(strength: np.ndarray, top: int, lossy: bool) -> np.ndarray:
    """Whether a pixel is painted, and as strongly as those round it but for a codec's noise."""
    reach = 2 if lossy else 1
    low = high = np.pad(strength, reach)
    for _ in range(2):  # down the columns, then along the rows
        shifts = [np.s_[i : len(low) - 2 * reach + i] for i in range(2 * reach + 1)]
        low = np.minimum.reduce([low[shift] for shift in shifts]).T
        high = np.maximum.reduce([high[shift] for shift in shifts]).T
    noise = (0.25 if lossy else 0) * high
    return (low > 0.08 * top) & (high - low <= noise)


def check_background(mask: Mask, before: np.ndarray | None = None) -> None:
    """A drawn object that fills most of the picture and of its border is really the background.

    before: the ids of the video's previous mask. If most pixels agree, the object has come closer.
    """
    if not mask.is_drawn:
        return
    ids = mask.ids
    border = np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]])
    values, counts = np.unique(border, return_counts=True)
    commonest = values[counts.argmax()]
    surrounds = commonest != 0 and counts.max() > 2 / 3 * len(border)
    fills = ids.all() or (surrounds and np.count_nonzero(ids == commonest) > ids.size / 2)
    if not fills:
        return
    if before is None or before.shape != ids.shape or np.mean(before == ids) <= 0.5:
        raise UnclearMask(
            "has a background that is not black, so it may be inverted; paint the object white on "
            "black, or save it as 0 and 1 if it does fill the picture"
        )
