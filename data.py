"""Scenes into training pairs (CCMP Sec. 4.1, "Data Preprocessing").

Example i is a function of the seed and of i alone. So a run sees the same examples on any number
of processes, and resumes without remembering anything.
augment.py and synthesise.py make the pictures, and clips.py XTrack's clips.
"""

import sys
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from augment import Pictures, Random, Shot, crop, warp, whole
from config import PairConfig
from errors import Refusal, Unreadable
from formats.images import nearest
from formats.record import Scene
from synthesise import look_alike, synthesise

Kind = Literal["synchronous", "relaxed", "same view", "synthetic", "hidden"]


class Group(NamedTuple):
    """The pairs of one kind for one object and two cameras: one for each source frame."""

    kind: Kind
    scene: Scene
    name: str
    source: str
    target: str
    frames: np.ndarray


def list_groups(scene: Scene, cfg: PairConfig) -> list[Group]:
    """An object that both cameras always see gives a third each of the paper's three kinds."""
    groups = []
    for name, tracks in scene.tracks.items():
        camera_pairs = list(scene.camera_pairs(name))
        for source, target in camera_pairs:
            here, there = tracks[source].visible, tracks[target].visible
            absent = np.setdiff1d(tracks[target].known, there, assume_unique=True)
            kinds: dict[Kind, np.ndarray] = {
                "synchronous": np.intersect1d(here, there, assume_unique=True),
                "hidden": np.intersect1d(here, absent, assume_unique=True),
            }
            if cfg.relaxed and len(there):
                kinds["relaxed"] = here if len(there) > 1 else here[here != there[0]]
            groups += [Group(k, scene, name, source, target, frames) for k, frames in kinds.items()]
        for camera, track in tracks.items():
            if cfg.same_view and len(track.visible) > 1:
                groups.append(Group("same view", scene, name, camera, camera, track.visible))
            if len(scene.views) == 1 and scene.layout == "folders":
                groups.append(Group("synthetic", scene, name, camera, camera, track.visible))
    return [group for group in groups if len(group.frames)]


class Urn:
    """Draws a group and a source frame, with every pair equally likely."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups, self.ends = groups, np.cumsum([len(group.frames) for group in groups])

    def draw(self, rng: Random) -> tuple[Group, int]:
        group = self.groups[np.searchsorted(self.ends, rng.integers(self.ends[-1]), side="right")]
        return group, int(rng.choice(group.frames))


def read_shot(group: Group, camera: str, frame: int, present: bool = True) -> Shot:
    photo, track = group.scene.views[camera](frame), group.scene.tracks[group.name][camera]
    return Shot(photo, track.mask(frame) if present else np.zeros(photo.shape[:2], bool))


class Examples(Dataset[dict[str, Tensor]]):
    """An endless stream, with an equal share from each dataset."""

    seed: int

    def example(self, rng: Random) -> dict[str, Tensor]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.seed, index])
        for _ in range(10):
            try:
                return self.example(rng)
            except Unreadable as error:
                print(f"drawing another example: {error}", file=sys.stderr)
        return self.example(rng)


class Pairs(Examples):
    """source, target: (3, S, S). query, mask: (1, S, S), soft. All are uint8."""

    def __init__(self, datasets: list[list[Scene]], cfg: PairConfig, size: int, seed: int) -> None:
        self.cfg, self.size, self.seed = cfg, size, seed
        self.urns: list[tuple[Urn, Urn]] = []  # where the target shows the object, and where not
        for scenes in datasets:
            groups = [group for scene in scenes for group in list_groups(scene, cfg)]
            if shown := [group for group in groups if group.kind != "hidden"]:
                self.urns.append((Urn(shown), Urn([g for g in groups if g.kind == "hidden"])))
        if not self.urns:
            raise Refusal("the data has no object in two views or frames; check the masks' ids")

    def example(self, rng: Random) -> dict[str, Tensor]:
        shown, hidden = self.urns[rng.integers(len(self.urns))]
        present = rng.random() >= self.cfg.absent
        # The release's absent objects are all in other scenes. The benchmark's are hidden or out of
        # view in the same scene, so by default half of ours are too.
        nearby = not present and rng.random() < 1 - self.cfg.strangers
        group, frame = (hidden if nearby and hidden.groups else shown).draw(rng)
        if not (self.cfg.strangers or group.kind in ("hidden", "synthetic")):
            present = True

        if group.kind == "synthetic" or rng.random() < self.cfg.synthetic:
            source, target = self.synthetic_pair(rng, shown, present)
        else:
            source = self.augment(rng, read_shot(group, group.source, frame))
            if not present and group.kind != "hidden":
                group, frame, present = self.elsewhere(rng, shown, group, frame)
            if group.kind in ("relaxed", "same view"):  # any other instant of the whole take
                frames = group.scene.tracks[group.name][group.target].visible
                frame = int(rng.choice(frames[frames != frame]))
            target = self.augment(rng, read_shot(group, group.target, frame, present))

        (source_image, query), (target_image, mask) = (map(to_tensor, p) for p in (source, target))
        mask = mask * query.any()  # a query lost in the resize asks for nothing
        return {"source": source_image, "query": query, "target": target_image, "mask": mask}

    def augment(self, rng: Random, shot: Shot) -> Pictures:
        if self.cfg.augment == "none":
            return whole(shot, self.size)
        return (crop if self.cfg.augment == "crop" else warp)(rng, shot, self.size)

    def elsewhere(self, rng: Random, urn: Urn, group: Group, frame: int) -> tuple[Group, int, bool]:
        """A pair of another scene, which lacks the object. Failing that, the pair as it was."""
        for _ in range(20):
            other, other_frame = urn.draw(rng)
            # Only Ego-Exo4D's names mean the same thing in two scenes.
            namesake = other.scene.layout == "egoexo" and group.name in other.scene.tracks
            if other.scene.recording != group.scene.recording and not namesake:
                return other, other_frame, False
        return group, frame, True

    def synthetic_pair(self, rng: Random, urn: Urn, present: bool) -> tuple[Pictures, Pictures]:
        shot, scene = self.sizeable_shot(rng, urn)
        props = [self.sizeable_shot(rng, urn, avoid=scene)[0] for _ in range(2)]
        return synthesise(rng, shot, props, self.size, present)

    def sizeable_shot(
        self, rng: Random, urn: Urn, avoid: Scene | None = None
    ) -> tuple[Shot, Scene]:
        """Prefers large objects: a few pixels, enlarged, look like nothing."""
        for _ in range(12):
            group, frame = urn.draw(rng)
            mask = group.scene.tracks[group.name][group.source].mask(frame)
            if (
                group.scene is not avoid
                and np.count_nonzero(mask) / mask.size > 0.03 * rng.random()
            ):
                break
        photo = group.scene.views[group.source](frame)
        shot = Shot(photo, nearest(mask, *photo.shape[:2]))
        if group.scene is avoid:  # the only scene: its own colours would put a second copy in view
            shot = look_alike(rng, shot)
        return shot, group.scene


def to_tensor(image: object) -> Tensor:
    """(H, W) or (H, W, C) pixels -> (C, H, W)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
