"""Photos and masks, as cameras and editors really save them.

In memory a photo is (H, W, 3) uint8 and a mask is (H, W) bool, both as displayed.
"""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from common.errors import Unreadable, UserError
from common.files import atomic

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
MAX_PIXELS = 120_000_000
ImageLike = str | Path | Image.Image | np.ndarray
VOID = 255  # in DAVIS and VOC masks: an outline that belongs to no object


def open_image(source: ImageLike) -> Image.Image:
    """Decoded, and turned as its EXIF orientation says."""
    if isinstance(source, str | Path):
        return open_file(Path(source))
    if isinstance(source, np.ndarray):
        return from_array(source)
    if not isinstance(source, Image.Image):
        raise UserError(f"expected a path, a Pillow image or an array, not {type(source).__name__}")
    upright = ImageOps.exif_transpose(source)
    upright.format = source.format
    return upright


def from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim == 2 and array.dtype.kind in "iu" and array.dtype.itemsize > 2:
        array = array.astype(np.int32)  # the widest that Pillow takes
    try:
        if array.ndim in (2, 3) and array.size:
            return Image.fromarray(array)
    except TypeError:
        pass
    raise UserError(
        f"an array of {array.dtype} with shape {array.shape} is no picture; give (H, W, 3) uint8 "
        "for a photo, and (H, W) for a mask"
    )


def name_of(source: ImageLike) -> str:
    return str(source) if isinstance(source, str | Path) else "in memory"


def open_file(path: Path) -> Image.Image:
    if not path.is_file():
        fault = "is not a file" if path.exists() else "does not exist"
        raise UserError(f"{path} {fault}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own size limit is below ours
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                ImageOps.exif_transpose(image, in_place=True)
                return image
    except Image.DecompressionBombError:
        raise UserError(
            f"{path} has over {MAX_PIXELS // 10**6} megapixels; scale it down"
        ) from None
    except UnidentifiedImageError:
        raise UserError(f"{path} is not a readable picture; export it as JPEG or PNG") from None
    except (OSError, SyntaxError) as error:
        raise UserError(f"{path} is cut short or damaged ({error}); copy it again") from None


def read_photo(source: ImageLike) -> np.ndarray:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8:
            raise UserError(f"a photo's array must be uint8, from 0 to 255, not {source.dtype}")
        if source.size and source.shape[2:] == (3,):
            return np.ascontiguousarray(source)
    image = open_image(source)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def read_benchmark_photo(path: Path) -> np.ndarray:
    """A damaged one is reported, and the run goes on."""
    try:
        return read_photo(path)
    except UserError as error:
        raise Unreadable(str(error)) from None


def read_ids(source: ImageLike) -> np.ndarray:
    """A mask -> (H, W) object ids, 0 for background.

    Palette indices and grey levels are ids, and so are flat colours (as 0xRRGGBB). A lone white,
    soft-edged or JPEG mask is object 1.
    """
    if isinstance(source, np.ndarray) and source.dtype == bool and source.ndim == 2:
        return source.astype(np.uint8)
    image = open_image(source)
    if image.mode == "P" and palette_holds_ids(image):
        ids = np.array(image)
        ids[ids == VOID] = 0
        return ids

    # A pixel's id says which paint it has, and its strength how much. Without colour they are one.
    if image.mode.startswith(("I", "F", "1")) or image.mode == "L":
        strength = np.asarray(image.convert("L") if image.mode == "1" else image)
        ids = strength
    else:
        r, g, b, alpha = map(np.asarray, image.convert("RGBA").split())
        strength = np.maximum(np.maximum(r, g), b)
        coloured = (r != g) | (g != b)
        ids = pack_colours(r, g, b) if coloured.any() else strength
        if alpha.min() < alpha.max():
            if is_paint_layer(ids, coloured, alpha):
                return np.where(alpha > 0, np.maximum(ids, 1), 0)  # black paint is object 1
            strength = alpha
            ids = alpha

    top = strength.max()
    strongest_id = ids.flat[strength.argmax()]
    between = (ids != 0) & (ids != strongest_id)
    is_grey = ids is strength
    is_lone_white = is_grey and top in (255, 65535) and not between.any()
    if top == 0 or is_lone_white:
        return (ids != 0).astype(np.uint8)
    if image.format in ("JPEG", "MPO") or image.mode == "F" or has_soft_edges(ids, between, top):
        midtones = (strength > top * 0.25) & (strength < top * 0.75)
        if np.count_nonzero(midtones) > 0.25 * ids.size:
            raise UserError(
                f"mask {name_of(source)} looks like a photo; paint the object white on black"
            )
        return (strength > top / 2).astype(np.uint8)
    if top == VOID and between.any() and ids[between].max() < 64:  # ids too dark to be paint
        return np.where(ids == VOID, 0, ids)
    return ids


def pack_colours(r: np.ndarray, g: np.ndarray, b: np.ndarray) -> np.ndarray:
    """As 0xRRGGBB."""
    return (r.astype(np.int32) << 16) | (g.astype(np.int32) << 8) | b


def is_paint_layer(ids: np.ndarray, coloured: np.ndarray, alpha: np.ndarray) -> bool:
    """Whether a partly clear picture is a few flat colours, and not a cut-out photo."""
    painted = alpha > 0
    if alpha[painted].min() != alpha.max():
        return False
    return len(np.unique(ids[painted])) <= 16 and bool(coloured[painted].any())


def palette_holds_ids(image: Image.Image) -> bool:
    """False where the palette only compresses a painted mask, and its order means nothing."""
    swatch = image.crop((0, 0, 256, 1))  # keeps the palette and its transparency
    swatch.putdata(range(256))
    rgba = np.asarray(swatch.convert("RGBA"))[0]  # (256, 4)
    used = np.flatnonzero(image.histogram())
    colours = rgba[used, :3]
    blank = (colours.max(axis=1) == 0) | (rgba[used, 3] == 0)  # black or clear
    background_is_first = used[0] == 0 and blank[0]
    if blank.any() and not background_is_first:
        return False
    all_grey = (colours == colours[:, :1]).all()
    ends_in_white = VOID in used and rgba[VOID, 0] == 255
    is_grey_ramp = all_grey and (len(used) > 3 or ends_in_white)
    return not is_grey_ramp


def has_soft_edges(ids: np.ndarray, between: np.ndarray, top: float) -> bool:
    """Whether the values below the brightest form ramps, as edges do, and not flat regions."""
    same_below = ids[:-1, :-1] == ids[1:, :-1]
    same_right = ids[:-1, :-1] == ids[:-1, 1:]
    flat = between[:-1, :-1] & same_below & same_right
    ramps = np.count_nonzero(flat) < np.count_nonzero(between) / 2
    return bool(top >= 64 and ramps and len(np.unique(ids[between])) >= 3)


def check_mask_size(ids: np.ndarray, photo: np.ndarray, name: str, picture: str) -> None:
    """picture: what the message calls it, such as "the photo"."""
    if ids.shape != photo.shape[:2]:
        raise UserError(
            f"mask {name} is {size_text(ids)} but {picture} as displayed is {size_text(photo)}; "
            f"export it upright, at {picture}'s size"
        )


def object_ids(ids: np.ndarray) -> list[int]:
    return np.unique(ids[ids != 0]).tolist()


def read_query(source: ImageLike, photo: np.ndarray, chosen: int | None = None) -> np.ndarray:
    """The mask of one object in `photo`."""
    ids = read_ids(source)
    name = name_of(source)
    check_mask_size(ids, photo, name, "the photo")
    found = object_ids(ids)
    names = ", ".join(map(str, found[:12]))
    if len(found) > 12:
        names += ", ..."
    if not found:
        raise UserError(f"mask {name} is empty; paint the object white on black")
    if chosen is None and len(found) > 1:
        raise UserError(
            f"mask {name} holds several objects (ids {names}); give a mask of one, or choose "
            "with --object"
        )
    if chosen is not None and chosen not in found:
        raise UserError(f"mask {name} has no object {chosen}; its ids are {names}")
    return ids == (chosen or found[0])


def size_text(array: np.ndarray) -> str:
    return f"{array.shape[1]}x{array.shape[0]}"


def write_image(path: Path, pixels: np.ndarray) -> None:
    """A photo, or a bool mask as 0 and 255."""
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    image = Image.fromarray(pixels)
    with atomic(path) as partial:
        image.save(partial, quality=95, compress_level=3)


def id_palette() -> list[int]:
    """Black for 0, then bright colours that differ between neighbouring ids."""
    palette = [0, 0, 0]
    for i in range(1, 256):
        palette += [64 + (i * stride) % 192 for stride in (157, 67, 23)]
    return palette


ID_PALETTE = id_palette()


def write_ids(path: Path, ids: np.ndarray) -> None:
    """(H, W) object ids below 255, as a palette PNG that shows each in its own colour."""
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(ID_PALETTE)
    with atomic(path) as partial:
        image.save(partial)
