"""Photos and masks, as cameras and editors really save them.

In memory a photo is (H, W, 3) uint8 and a mask is (H, W) bool, both as displayed.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from common.errors import Unreadable, UserError
from common.files import atomic
from formats.display import tone_map
from formats.labelme import Drawing, is_json, read_labelme
from formats.objects import ANY_ID, find_object, list_objects, number_objects
from formats.paint import (
    ID_PALETTE,
    MAX_PIXELS,
    ONLY_VOID,
    Mask,
    UnclearMask,
    check_background,
    from_numbers,
    from_paint,
)

ImageLike = str | Path | Image.Image | np.ndarray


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


def identify(path: Path) -> Image.Image | None:
    """The open file with only its header read, or None if Pillow knows no such picture."""
    if not path.is_file():
        fault = "is not a file" if path.exists() else "does not exist"
        raise UserError(f"{path} {fault}")
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        import pillow_heif  # other pictures need not wait for it to load

        if not pillow_heif.is_supported(path):
            return None
        pillow_heif.register_heif_opener()
        return Image.open(path)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns Pillow's errors about this file into ours."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own size limit is below ours
            yield
    except Image.DecompressionBombError:
        raise UserError(
            f"{path} has over {MAX_PIXELS // 10**6} megapixels; scale it down"
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is cut short or damaged ({cause}); copy it again") from None


def open_header(path: Path) -> Image.Image:
    image = identify(path)
    if image is None:
        raise UserError(f"{path} is not a readable picture; export it as JPEG or PNG")
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def is_animated(image: Image.Image) -> bool:
    """A phone's extra pictures, an editor's layers and a TIFF's preview are not frames."""
    if image.format in ("MPO", "HEIF", "PSD") or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    size = image.size
    image.seek(1)
    is_stack = image.size == size
    image.seek(0)
    return is_stack


def open_file(path: Path) -> Image.Image:
    with reading(path), open_header(path) as image:
        if is_animated(image):
            raise UserError(f"{path} holds several frames where one is needed; export that one")
        is_deep_colour = image.mode == "RGB" and ";16" in str(getattr(image, "tile", ""))
        ImageOps.exif_transpose(image, in_place=True)
        if is_deep_colour and 0 < np.max(image.getextrema()) < 16:  # Pillow keeps the top 8 bits
            raise UserError(f"{path} uses 12 or fewer of its 16 bits; export it with 8")
        return image


def read_photo(source: ImageLike) -> np.ndarray:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8:
            raise UserError(f"a photo's array must be uint8, from 0 to 255, not {source.dtype}")
        if source.size and source.shape[2:] == (3,):
            return np.ascontiguousarray(source)
    image = open_image(source)
    curve = image.info.get("nclx_profile", {}).get("transfer_characteristics")  # of a HEIC
    if image.mode.startswith(("I", "F")):  # convert() would clip these
        image = Image.fromarray(eight_bits(np.asarray(image), name_of(source)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":  # or convert() would copy it
        image = image.convert("RGB")
    return tone_map(np.array(image), curve)


def eight_bits(grey: np.ndarray, name: str) -> np.ndarray:
    """Cameras put 10, 12 or 14 bits into 16, so the brightest pixel has to say what white is."""
    if not np.isfinite(grey).all() or grey.min() < 0:
        raise UserError(f"photo {name} has negative or missing values; export it with 8 bits")
    if grey.dtype.kind == "f":
        return (grey / max(1, grey.max()) * 255).round().astype(np.uint8)
    bits = max(8, int(grey.max()).bit_length())
    return (grey >> (bits + bits % 2 - 8)).astype(np.uint8)


def read_benchmark_photo(path: Path) -> np.ndarray:
    """A damaged one is reported, and the run goes on."""
    try:
        return read_photo(path)
    except UserError as error:
        raise Unreadable(str(error)) from None


def is_array_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(6) == b"\x93NUMPY"


def open_array(path: Path) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise UserError(
            f"{path} is cut short or holds Python objects; save one (H, W) array of numbers"
        ) from None
    if array.size > MAX_PIXELS:
        raise UserError(f"{path} has over {MAX_PIXELS // 10**6} megapixels; scale it down")
    return np.array(array)


def is_lossy(image: Image.Image, source: ImageLike) -> bool:
    if image.format == "WEBP" and isinstance(source, str | Path):
        return b"VP8 " in Path(source).read_bytes()  # a lossless one has "VP8L"
    is_jpeg_inside = image.info.get("compression") == "jpeg"
    return is_jpeg_inside or image.format in ("JPEG", "MPO", "AVIF", "HEIF")


def read_mask(source: ImageLike, check: bool = True, before: np.ndarray | None = None) -> Mask:
    """check: refuse one whose background seems to be marked in place of its objects.

    before: the ids of the previous mask in the same view.
    """
    name = name_of(source)
    if isinstance(source, str | Path) and is_array_file(Path(source)):
        source = open_array(Path(source))
    try:
        if isinstance(source, np.ndarray) and source.squeeze().ndim == 2 and source.size:
            mask = from_numbers(source.squeeze())
        else:
            image = open_image(source)
            mask = from_paint(image, is_lossy(image, source))
        if check:
            check_background(mask, before)
    except UnclearMask as fault:
        raise UserError(f"mask {name} {fault}") from None
    return mask


def read_ids(source: ImageLike) -> np.ndarray:
    """A mask -> (H, W) object ids, 0 for background."""
    return read_mask(source, check=False).ids


def check_mask_size(ids: np.ndarray, photo: np.ndarray, name: str, picture: str) -> None:
    """picture: what the message calls it, such as "the photo"."""
    if ids.shape != photo.shape[:2]:
        raise UserError(
            f"mask {name} is {size_text(ids)} but {picture} as displayed is {size_text(photo)}; "
            f"export it upright, at {picture}'s size"
        )


def object_ids(ids: np.ndarray) -> list[int]:
    pixels = ids.ravel()
    run_starts = pixels[1:][pixels[1:] != pixels[:-1]]  # far fewer to sort than all pixels
    return [i for i in np.union1d(pixels[:1], run_starts).tolist() if i]


def as_drawing(ids: np.ndarray) -> Drawing:
    return Drawing(ids, {str(i): i for i in object_ids(ids)})


def read_drawing(path: Path) -> Drawing:
    """A mask or a LabelMe file that has been checked already."""
    return read_labelme(path) if is_json(path) else as_drawing(read_ids(path))


def read_prompt(source: ImageLike, photo: np.ndarray) -> Drawing:
    """A mask or a LabelMe file that marks something in `photo`."""
    name = name_of(source)
    if isinstance(source, str | Path) and is_json(Path(source)):
        drawing = read_labelme(Path(source))
        if_empty = "has no shapes; draw one on the object"
    else:
        mask = read_mask(source)
        drawing = as_drawing(mask.ids)
        if_empty = ONLY_VOID if mask.has_void else "is empty; paint the object white on black"
    check_mask_size(drawing.ids, photo, name, "the photo")
    if not drawing.labels:
        raise UserError(f"mask {name} {if_empty}")
    return drawing


def choose_object(
    source: ImageLike, photo: np.ndarray, chosen: int | str | None, chooser: str
) -> tuple[Drawing, str]:
    """What a file marks in `photo`, and the label of the one object that is meant.

    chosen: its id or its name. chooser: the flag that gives `chosen`, if there is one.
    """
    drawing = read_prompt(source, photo)
    name = name_of(source)
    names = number_objects(drawing.labels, {}, name, ANY_ID)
    listed = list_objects(names)
    if chosen is None and len(names) > 1:
        advice = f"choose with {chooser}" if chooser else f"an array such as `ids == {min(names)}`"
        raise UserError(
            f"mask {name} holds several objects (ids {listed}); give a mask of one, or {advice}"
        )
    object_id = min(names) if chosen is None else find_object(names, chosen)
    if object_id is None:
        raise UserError(f"mask {name} has no object {chosen}; its ids are {listed}")
    return drawing, names[object_id]


def read_query(
    source: ImageLike, photo: np.ndarray, chosen: int | str | None = None, chooser: str = ""
) -> np.ndarray:
    """The mask of one object in `photo`, which must be outlined."""
    drawing, label = choose_object(source, photo, chosen, chooser)
    drawing.require_outline(label, name_of(source))
    return drawing.outline(label)


def size_text(array: np.ndarray) -> str:
    return f"{array.shape[1]}x{array.shape[0]}"


def write_image(path: Path, pixels: np.ndarray) -> None:
    """A photo, or a bool mask as 0 and 255."""
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    image = Image.fromarray(pixels)
    with atomic(path) as partial:
        image.save(partial, quality=95, compress_level=3)


def write_ids(path: Path, ids: np.ndarray) -> None:
    """(H, W) object ids below 255, as a palette PNG that shows each in its own colour."""
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(ID_PALETTE)
    with atomic(path) as partial:
        image.save(partial)
