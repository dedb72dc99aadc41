"""From what the user gives, be it a mask, a box, a point or clicks in a window, to the query."""

import os
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.runtime import Runtime
from formats.frames import Frames
from formats.images import choose_object, size_text
from formats.marks import MarkedScene, save_marks
from inference.click import click_marks, mask_from_clicks, require_display
from pretrained.sam import load_image_sam


def coordinates(text: str, form: str, photo: np.ndarray) -> np.ndarray:
    """form: X,Y or X0,Y0,X1,Y1. Returns them as (n, 2)."""
    is_box = form != "X,Y"
    try:
        points = np.array(text.split(","), float).reshape(2 if is_box else 1, 2)
    except ValueError:
        raise UserError(f"expected {form} in pixels, not {text}") from None
    height, width = photo.shape[:2]
    if (abs(points) <= 1).all() and (is_box or (points % 1).any()):
        raise UserError(
            f"{text} looks like fractions; give {form} in pixels of the {size_text(photo)} source"
        )
    if (points[-1] < points[0]).any():
        raise UserError(
            f"the second corner of {text} is before the first; give {form}, the top left and "
            "then the bottom right, and not a width and height"
        )
    inside = points.clip(0, (width, height))
    usable = (inside == points).all()
    if is_box:  # it may overhang the edge, so long as a pixel is left
        usable = np.ptp(inside, axis=0).min() >= 1
    if not usable:
        raise UserError(
            f"{text} marks nothing in the {size_text(photo)} source; give {form} in pixels"
        )
    return inside


def outlined(
    photo: np.ndarray,
    points: np.ndarray | None,
    box: np.ndarray | None,
    what: str,
    sam: str,
    runtime: Runtime,
) -> np.ndarray:
    """SAM 2's mask for points or a box. what: to call them in a message."""
    with runtime.autocast():
        model = load_image_sam(sam, runtime)
        mask = mask_from_clicks(model, photo, points, box=box)
    if not mask.any():
        raise UserError(f"SAM 2 found no object at {what}; give a mask instead")
    return mask


def typed_query(
    photo: np.ndarray, box: str | None, point: str | None, sam: str, runtime: Runtime
) -> np.ndarray:
    if box:
        return outlined(photo, None, coordinates(box, "X0,Y0,X1,Y1", photo), box, sam, runtime)
    assert point
    return outlined(photo, coordinates(point, "X,Y", photo), None, point, sam, runtime)


def file_query(
    photo: np.ndarray, path: Path, chosen: str | None, sam: str, runtime: Runtime
) -> np.ndarray:
    """One object of a mask or a LabelMe file."""
    drawing, label = choose_object(path, photo, chosen, chooser="--object")
    if label in drawing.outlined:
        return drawing.outline(label)
    what = f"the mark of {label} in {path}"
    return outlined(photo, drawing.clicks.get(label), drawing.boxes.get(label), what, sam, runtime)


def clicked(
    views: dict[str, Frames], single: bool, instead: str, sam: str, runtime: Runtime
) -> dict[tuple[str, int], np.ndarray]:
    """The ids that the user marks in a window, by view and frame. instead: if there is none."""
    if runtime.world > 1:
        raise UserError(f"no window opens under torchrun; {instead}")
    require_display(instead)
    return click_marks(views, load_image_sam(sam, runtime), runtime, single)


def click_scene(folder: Path, scene: MarkedScene, sam: str, runtime: Runtime) -> None:
    """Saves what the user marks in a window as the scene's masks."""
    masks = folder / "masks"
    if not os.access(masks if masks.exists() else folder, os.W_OK):
        raise UserError(
            f"no marks can be saved in {masks}; copy the scene, or name a marked one as --prompt"
        )
    instead = f"put a mask in {masks}, or name a marked scene as --prompt"
    save_marks(folder, scene.views, clicked(scene.views, False, instead, sam, runtime))
