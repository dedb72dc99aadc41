"""Objects' ids and names (docs/data.md).

A label is what one file calls an object: a mask's id as text, or a name typed into LabelMe.
"""

import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from common.errors import UserError
from common.files import read_json
from formats.numbering import folded
from formats.paint import VOID

NAMES_FILE = "objects.json"
LARGEST_ID = VOID - 1  # that a palette PNG holds
ANY_ID = 2**31  # where nothing is written, an id may be a colour
Names = dict[int, str]


def as_id(label: str, largest: int = LARGEST_ID) -> int | None:
    is_number = re.fullmatch("[1-9][0-9]{0,9}", label)
    return int(label) if is_number and int(label) <= largest else None


def find_object(names: Names, label: str | int) -> int | None:
    """The id of the object with this name or this id."""
    for object_id, name in names.items():
        if str(label) in (name, str(object_id)):
            return object_id
    return None


def list_objects(names: Names) -> str:
    """For a message."""
    texts = [name if name == str(i) else f"{i} ({name})" for i, name in names.items()]
    if len(texts) > 12:
        texts[12:] = ["..."]
    return ", ".join(texts)


def read_names(scene: Path) -> Names:
    """Its objects.json, if it has one."""
    path = scene / NAMES_FILE
    if not path.exists():
        return {}
    content = read_json(path)
    form = f'write ids from 1 to {LARGEST_ID} with their names, as in {{"1": "mug", "2": "lid"}}'
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a table of names; {form}")
    names: Names = {}
    for key, name in content.items():
        if not as_id(key) or not isinstance(name, str) or not name.strip():
            raise UserError(f"{path} gives {key!r:.40} the name {name!r:.40}; {form}")
        name = name.strip()
        if name in names.values() or as_id(name) not in (None, int(key)):
            raise UserError(f"{path} names id {key} {name!r}, which is another object; rename it")
        names[int(key)] = name
    return names


def merge_names(taken: Names, own: Names, scene: Path) -> Names:
    """Those of other scenes with a scene's own. A bare number gives way to a name."""
    names = dict(taken)
    for object_id, name in own.items():
        if name == str(object_id):
            names.setdefault(object_id, name)
            continue
        is_renamed = names.get(object_id, name) not in (name, str(object_id))
        if is_renamed or find_object(taken, name) not in (None, object_id):
            raise UserError(
                f"{scene / NAMES_FILE} says that {object_id} is {name!r}, but the ids in use are "
                f"{list_objects(taken)}; make it agree"
            )
        names[object_id] = name
    return names


def number_objects(
    labels: Iterable[str], known: Names, where: Path | str, largest: int = LARGEST_ID
) -> Names:
    """`known`, and an id for every other label.

    A number up to `largest` is its own id. The rest take the lowest free ids in alphabetical order,
    so that it does not matter which files hold them.
    """
    names = dict(known)
    new = sorted(label for label in set(labels) if not find_object(known, label))
    names |= {int(label): label for label in new if as_id(label, largest)}
    free = (i for i in count(1) if i not in names)
    for label in new:
        if not as_id(label, largest):
            names[next(free)] = label
    if max(names, default=0) > largest:
        raise UserError(f"{where} marks over {largest} objects; divide them between two scenes")

    spellings: dict[str, str] = {}
    for name in names.values():
        other = spellings.setdefault(folded(name), name)
        if other != name:
            raise UserError(f"{where} has objects {other!r} and {name!r}; spell a name one way")
    return dict(sorted(names.items()))


def by_id(labels: Iterable[str], names: Names, path: Path) -> dict[int, str]:
    """One file's labels."""
    found: dict[int, str] = {}
    for label in labels:
        object_id = find_object(names, label)
        assert object_id is not None
        if object_id in found:
            raise UserError(f"{path} calls one object {found[object_id]!r} and {label!r}; keep one")
        found[object_id] = label
    return dict(sorted(found.items()))
