"""Which scenes may show each other's objects, so that neither is a picture without them.

A rig is a user's own cameras. Its scenes usually hold the same objects, labelled or not, and their
ids need not agree. So objects are taken to recur unless the scenes are of a kind where they do not.
"""

import re
from dataclasses import replace
from pathlib import Path

from common.runs import read_record
from formats.record import Scene, Split

WORKSHOP = "workshop"  # the rendered scenes that stand for a rig: their tools never change


def objects_may_recur(scene: Scene) -> bool:
    """False for a benchmark's scene, a photo on its own, and a rendered table."""
    is_still = all(len(track.known) <= 1 for _, _, track in scene.each_track())
    is_lone_photo = scene.has_one_camera and is_still
    is_rendered = re.fullmatch(r"scene-\d+-\d{4,}", scene.name) and {*scene.views} == {"ego", "exo"}
    is_table = is_rendered and scene.scenario != WORKSHOP
    return not (scene.is_benchmark or is_lone_photo or is_table)


def may_share_objects(a: Scene, b: Scene) -> bool:
    return a.views is b.views or (objects_may_recur(a) and objects_may_recur(b))


def mark_workshop(split: Split, root: Path) -> Split:
    """Only the record of `crossview scenes` tells a workshop from a table."""
    if read_record(root).get("settings", {}).get("kind") != WORKSHOP:
        return split
    return replace(split, scenes=[replace(scene, scenario=WORKSHOP) for scene in split.scenes])
