"""LabelMe's JSON, which X-AnyLabeling writes too: labelled shapes on one picture (docs/data.md)."""

import base64
import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from common.errors import UserError
from common.files import read_json
from formats.paint import MAX_PIXELS

OUTLINES = ("polygon", "circle", "mask")
BOXES = ("rectangle", "rotation", "oriented_rectangle")
FEWEST_POINTS = {"polygon": 3, "point": 1}  # any other shape has two
NO_OBJECT = ("_background_", "__ignore__")  # LabelMe's own labels


@dataclass(frozen=True)
class Drawing:
    """What one file marks, by the objects' labels. Only one with no outline has a box or clicks."""

    ids: np.ndarray  # (H, W), 0 for background
    outlined: dict[str, int]  # its value in `ids`
    boxes: dict[str, np.ndarray] = field(default_factory=dict)  # (2, 2) pixels
    clicks: dict[str, np.ndarray] = field(default_factory=dict)  # (n, 2) pixels

    @property
    def labels(self) -> list[str]:
        return list(self.outlined | self.boxes | self.clicks)

    def outline(self, label: str) -> np.ndarray:
        return self.ids == self.outlined[label]

    def require_outline(self, label: str, path: Path | str) -> None:
        if label not in self.outlined:
            raise UserError(
                f"{path} marks {label!r} with a rectangle or a point, which is not an outline; "
                "run predict.py --data first and use its output, or draw a polygon"
            )


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def is_labelme(path: Path) -> bool:
    """Cameras leave JSON beside their pictures too. A damaged one of LabelMe's still counts."""
    return is_json(path) and path.is_file() and b'"shapes"' in path.read_bytes()


def read_labelme(path: Path) -> Drawing:
    content = read_json(path)
    try:
        return draw(content, path)
    except KeyError as error:
        fault = f"{error} is missing"
    except (TypeError, ValueError, AttributeError, OSError, Image.DecompressionBombError) as error:
        fault = str(error)
    raise UserError(f"{path} is not in LabelMe's format ({fault}); save it again from LabelMe")


def draw(content: dict[str, Any], path: Path) -> Drawing:
    """A later outline covers an earlier one, as in LabelMe's own exports."""
    shapes = content["shapes"]
    size = (content["imageWidth"], content["imageHeight"])
    if not all(isinstance(side, int) for side in size) or not 0 < math.prod(size) <= MAX_PIXELS:
        raise ValueError(f"its picture's size is {size!r:.40}")
    canvas = Image.new("I", size)
    outlined: dict[str, int] = {}
    corners: dict[str, list[np.ndarray]] = {}
    clicked: dict[str, list[np.ndarray]] = {}
    for shape in shapes:
        label = label_of(shape)
        kind = shape.get("shape_type") or "polygon"
        if kind not in (*OUTLINES, *BOXES, "point"):
            raise UserError(
                f"{path} marks {label!r} with a {kind!r:.40}, which is not read; draw a polygon, a "
                "rectangle or a point"
            )
        points = points_of(shape, kind)
        if label is None:
            if kind in OUTLINES:
                fill(canvas, shape, kind, points, 0)
        elif kind in OUTLINES:
            fill(canvas, shape, kind, points, outlined.setdefault(label, len(outlined) + 1))
        elif kind in BOXES:
            corners.setdefault(label, []).extend(points.clip(0, size))
        else:
            clicked.setdefault(label, []).extend(points)

    boxes = {label: extent(points) for label, points in corners.items() if label not in outlined}
    clicks = {label: np.array(points) for label, points in clicked.items() if label not in outlined}
    drawing = Drawing(np.asarray(canvas), outlined, boxes, clicks)
    check_each_marks_something(drawing, path)
    return drawing


def label_of(shape: dict[str, Any]) -> str | None:
    """With its group, which tells instances apart. None if the shape is of no object."""
    label = " ".join(shape["label"].split())
    if not label:
        raise ValueError("a shape has no label")
    if label in NO_OBJECT:
        return None
    group = shape.get("group_id")
    return label if group in (None, "") else f"{label}-{group}"


def points_of(shape: dict[str, Any], kind: str) -> np.ndarray:
    """(n, 2) pixels."""
    points = np.array(shape["points"], float)
    is_enough = points.shape[1:] == (2,) and len(points) >= FEWEST_POINTS.get(kind, 2)
    if not is_enough or not (abs(points) < 1e6).all():
        raise ValueError(f"a {kind} has the points {shape['points']!r:.40}")
    return points


def extent(points: list[np.ndarray] | np.ndarray) -> np.ndarray:
    return np.array([np.min(points, axis=0), np.max(points, axis=0)])


def fill(
    canvas: Image.Image, shape: dict[str, Any], kind: str, points: np.ndarray, value: int
) -> None:
    if kind == "polygon":
        ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), value, outline=value)
    elif kind == "circle":  # its centre, and a point on its rim
        ImageDraw.Draw(canvas).circle(points[0].tolist(), math.dist(*points[:2]), value)
    else:  # a PNG of what lies in a box
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        left, top = extent(points)[0].astype(int).tolist()
        canvas.paste(value, (left, top), Image.fromarray(np.asarray(patch.convert("L")) > 0))


def check_each_marks_something(drawing: Drawing, path: Path) -> None:
    size = drawing.ids.shape[::-1]
    lost = [label for label in drawing.outlined if not drawing.outline(label).any()]
    lost += [label for label, box in drawing.boxes.items() if (box[1] - box[0]).min() < 1]
    lost += [label for label, xy in drawing.clicks.items() if (xy != xy.clip(0, size)).any()]
    if lost:
        raise UserError(
            f"{path} marks {lost[0]!r} with a shape that is empty, outside the picture or wholly "
            "under a later one; draw it again"
        )
