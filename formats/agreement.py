"""What must agree across a user's scene: the instant of frame i, and the meaning of an id."""

from itertools import combinations
from pathlib import Path

import numpy as np

from common.errors import UserError
from formats.frames import Frames, Stills, ticks
from formats.images import object_ids
from formats.numbering import on_one_count
from formats.objects import ANY_ID, LARGEST_ID, NAMES_FILE, Names, as_id, find_object
from formats.paint import DARK, ONLY_VOID, Mask

SLACK = 0.75  # of a frame's interval: cameras need not fire together, but none may drop a frame
SAVE_AS_IDS = "save all of a scene's masks with the ids 1, 2, 3, ..."


def check_in_step(views: dict[Path, Frames]) -> None:
    """Views are paired by position, so another rate or a dropped frame would shift all the rest."""
    moving = {path: view for path, view in views.items() if len(view) > 1}
    for (path, view), (other_path, other) in combinations(moving.items(), 2):
        apart = np.flatnonzero(drift(view, other) > SLACK)
        if len(apart):
            raise UserError(
                f"{frame_text(path, view, apart[0])} would be paired with "
                f"{frame_text(other_path, other, apart[0])}, which is another instant; give both "
                "views the same rate and the same frames"
            )
        # Where a view does not tell its time, the lengths are the only evidence.
        has_clocks = view.times is not None and other.times is not None
        has_numbers = is_numbered(view) and is_numbered(other)
        if not has_clocks and not has_numbers and len(view) != len(other):
            raise UserError(
                f"{path} has {len(view)} frames and {other_path.name} has {len(other)}, with "
                "nothing to pair them by; give both the same frames"
            )


def is_numbered(view: Frames) -> bool:
    return isinstance(view, Stills) and view.numbering.numbers is not None


def drift(a: Frames, b: Frames) -> np.ndarray:
    """How many frames apart the two views are, at each position that both have."""
    count = min(len(a), len(b))
    if a.times is not None and b.times is not None:
        interval = min(np.median(np.diff(a.times)), np.median(np.diff(b.times)))
        return np.abs(a.times[:count] - b.times[:count]) / interval
    if isinstance(a, Stills) and isinstance(b, Stills):
        counts = on_one_count(a.numbering, b.numbering)
        if counts:
            return np.abs(counts[0][:count] - counts[1][:count])
    return np.abs(ticks(a)[:count] - ticks(b)[:count])


def frame_text(path: Path, view: Frames, index: int) -> str:
    return str(view.paths[index]) if isinstance(view, Stills) else f"frame {index} of {path}"


class SceneIds:
    """Each mask is read by itself. This checks that an id means one object in all of them."""

    def __init__(self) -> None:
        self.objects: dict[int, Path] = {}  # each of these keeps the first file that showed it
        self.labels: dict[str, Path] = {}  # LabelMe's
        self.kinds: dict[str, Path] = {}
        self.paints: dict[tuple[float, ...], Path] = {}
        self.palettes: dict[tuple[int, ...], Path] = {}
        self.void: Path | None = None
        self.outlined: Path | None = None  # has void beside objects

    def add(self, path: Path, mask: Mask) -> list[int]:
        """Returns the mask's objects."""
        found = object_ids(mask.ids)
        for object_id in found:
            self.objects.setdefault(object_id, path)
        if found:
            self.kinds.setdefault(mask.kind, path)
            self.palettes.setdefault(mask.palette, path)
        if found and mask.kind == "one object":
            self.paints.setdefault(tuple(np.round(mask.paint, 1)), path)
        if mask.has_void:
            self.void = path
        if mask.has_void and found:
            self.outlined = path
        return found

    def add_labels(self, path: Path, labels: list[str]) -> None:
        for label in labels:
            self.labels.setdefault(label, path)

    def check_names(self, named: Names) -> None:
        """Nothing says whether a mask's bare id and a new name are one object or two."""
        bare = [i for i in self.objects if i not in named and i <= LARGEST_ID]
        colours = [i for i in self.objects if i > LARGEST_ID and not find_object(named, i)]
        new = [x for x in self.labels if not as_id(x, ANY_ID) and not find_object(named, x)]
        if new and (bare or colours):
            object_id = [*bare, *colours][0]
            raise UserError(
                f"{self.labels[new[0]]} marks {new[0]!r}, which may or may not be id {object_id} "
                f"of {self.objects[object_id]}; label its shapes with ids, or name the masks' ids "
                f'in the scene\'s {NAMES_FILE}, as in {{"1": "mug"}}'
            )

    def check(self, names: Names) -> None:
        """names: of all the objects that the masks could mean."""
        if self.void and not self.objects:
            raise UserError(f"mask {self.void} {ONLY_VOID}")
        if 255 in self.objects and min(self.objects) < DARK and "ids" in self.kinds:
            raise UserError(
                f"{self.objects[255]} uses white beside small ids, as an object or as void; "
                f"{SAVE_AS_IDS}"
            )
        if "one object" in self.kinds and names.keys() != {1}:
            raise UserError(
                f"{self.kinds['one object']} uses white or soft edges, which do not say which of "
                f"the scene's objects it marks; {SAVE_AS_IDS}"
            )
        if "one object" in self.kinds and self.outlined:
            raise UserError(
                f"{self.kinds['one object']} uses white, which is void in {self.outlined}; "
                f"{SAVE_AS_IDS}"
            )
        if "ids" in self.kinds and "colours" in self.kinds:
            raise UserError(
                f"{self.kinds['ids']} marks objects by number, but {self.kinds['colours']} by "
                f"colour; {SAVE_AS_IDS}"
            )
        for (paint, path), (other, other_path) in combinations(self.paints.items(), 2):
            if np.abs(np.subtract(paint, other)).max() > 0.25:
                raise UserError(
                    f"{path} and {other_path} have soft edges and unlike colours, so they may mark "
                    f"two objects; {SAVE_AS_IDS}"
                )
        for object_id in self.objects:
            self.check_colour(object_id)

    def check_colour(self, object_id: int) -> None:
        """A PNG optimiser renumbers each file's palette."""
        entry = slice(3 * object_id, 3 * object_id + 3)
        colours = {palette[entry]: path for palette, path in self.palettes.items()}
        paths = [path for colour, path in colours.items() if any(colour)]  # black only pads
        if len(paths) > 1:
            raise UserError(
                f"the palettes of {paths[0]} and {paths[1]} give id {object_id} different colours, "
                "so it may be two objects; save all of a scene's masks with one palette, or as RGB"
            )
