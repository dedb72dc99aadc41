"""Scenes into the papers' training examples: CCMP's pairs (its Sec. 4.1), then XTrack's clips.

A scene (formats/record.py) is some cameras, with a track of masks for each object in each.
Example i is a function of the seed and of i alone. So a run sees the same examples on any number
of processes, and resumes without remembering anything.

The source is the camera in which the object is marked, and the target the one to search. A track's
`known` frames are labelled, and its `visible` ones show the object. "The release" is the code that
CCMP's authors published.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from common.affine import Pictures, Random, Shot, warp, window
from common.errors import Unreadable, UserError
from common.flags import flag
from common.masks import bounding_box, jaccard, letterbox, nearest
from common.pixels import channels_first, resize, resized_frames
from common.runtime import Batch
from flow import Prompt, XTrackConfig, diptych, make_prompt, view_widths
from formats.record import Scene, Track
from formats.rigs import objects_may_recur


class Group(NamedTuple):
    """The examples of one kind for one object and two cameras: one for each source frame."""

    kind: str  # see list_groups
    scene: Scene
    name: str  # of the object
    source: str  # a camera
    target: str
    frames: np.ndarray  # of the source

    def track(self, camera: str) -> Track:
        return self.scene.tracks[self.name][camera]


class PairSampler:
    """Draws a group and a source frame, with every such pair equally likely."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.ends = np.cumsum([len(group.frames) for group in groups])

    def draw(self, rng: Random) -> tuple[Group, int]:
        index = rng.integers(self.ends[-1])  # so a group's chance is in proportion to its frames
        group = self.groups[np.searchsorted(self.ends, index, side="right")]
        return group, int(rng.choice(group.frames))


class Examples(Dataset[Batch]):
    """An endless stream, with an equal share from each dataset."""

    seed: int

    def example(self, rng: Random) -> Batch:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Batch:
        rng = np.random.default_rng([self.seed, index])
        for _ in range(10):  # a damaged file should not end a long run, unless most are damaged
            try:
                return self.example(rng)
            except Unreadable as error:
                print(f"drawing another example: {error}", file=sys.stderr)
        return self.example(rng)


# CCMP's pairs.


@dataclass(frozen=True)
class PairConfig:
    """CCMP's training pairs (Sec. 4.1)"""

    same_view: bool = flag(True, "include ego-ego and exo-exo pairs (Table 4)")
    relaxed: bool = flag(True, "include pairs of different instants (Table 4)")
    absent: float = 0.0  # share of the pairs whose target lacks the object; stage 3 raises it
    # A stranger is a cross-scene negative: a target from another scene. The release's absent pairs
    # are all strangers. In the benchmark an absent object is hidden or out of view in the same
    # scene, so by default half of ours are too. Where objects may recur, small/pairs.py crops.
    strangers: float = flag(0.5, "share of absent pairs from another scene, or a crop", most=1)
    side: int | None = None  # of the training pictures, if not the model's size
    augment: str = "crop"  # the release's, or "none"


def list_groups(scene: Scene, name: str, cfg: PairConfig) -> list[Group]:
    """One object's pairs, by kind. The first three are CCMP's "Data Preprocessing" (Sec. 4.1).

    synchronous: two cameras at one instant, in both directions (Ego2Exo and Exo2Ego).
    same view: one camera at different instants (Ego2Ego and Exo2Exo).
    relaxed: two cameras at different instants (relaxed temporal alignment, Table 4's RTA).
    hidden: synchronous, but the target lacks the object. These teach the visibility head.

    If two cameras always see the object, the paper's three kinds have equally many pairs.
    """
    tracks = scene.tracks[name]
    groups = []
    for source, target in scene.camera_pairs(name):
        in_source = tracks[source].visible
        in_target = tracks[target].visible
        not_in_target = np.setdiff1d(tracks[target].known, in_target, assume_unique=True)
        frames = {
            "synchronous": np.intersect1d(in_source, in_target, assume_unique=True),
            "hidden": np.intersect1d(in_source, not_in_target, assume_unique=True),
        }
        if cfg.relaxed and len(in_target) > 1:
            frames["relaxed"] = in_source
        elif cfg.relaxed and len(in_target) == 1:  # that one instant cannot be paired with itself
            frames["relaxed"] = in_source[in_source != in_target[0]]
        groups += [Group(kind, scene, name, source, target, frames[kind]) for kind in frames]
    for camera, track in tracks.items():
        if cfg.same_view and len(track.visible) > 1:
            groups.append(Group("same view", scene, name, camera, camera, track.visible))
    return groups


def read_shot(group: Group, camera: str, frame: int, present: bool = True) -> Shot:
    """A photo with the object's mask, which is empty unless the object is `present`."""
    photo = group.scene.views[camera](frame)
    if not present:
        return Shot(photo, np.zeros(photo.shape[:2], bool))
    return Shot(photo, group.track(camera).mask(frame))


def random_crop(rng: Random, shot: Shot, size: int) -> Pictures:
    """The release's training input: short side to size + 1, a crop on the object, and a flip."""
    zoom = (size + 1) / min(shot.photo.shape[:2])
    return warp(shot, window(rng, shot, zoom, size), size, smooth=False)


def whole_picture(shot: Shot, size: int) -> Pictures:
    """The release's test-time input: padded to a square, and resized."""
    photo = Image.fromarray(letterbox(shot.photo, size))
    mask = Image.fromarray(letterbox(shot.mask, size)).convert("L")
    return Pictures(photo, mask)


class Pairs(Examples):
    """CCMP's examples, all uint8 and `size` pixels square. small/pairs.py extends them.

    source, target: I_s and I_t, (3, S, S). query, mask: M_s and M_t, (1, S, S), with soft edges.
    """

    def __init__(self, datasets: list[list[Scene]], cfg: PairConfig, size: int, seed: int) -> None:
        self.cfg = cfg
        self.size = size
        self.seed = seed
        # For each dataset: the pairs whose target shows the object, and those where it is hidden.
        self.samplers: list[tuple[PairSampler, PairSampler]] = []
        for scenes in datasets:
            groups = []
            for scene in scenes:
                for name in scene.tracks:
                    groups += self.groups(scene, name)
            shown = [g for g in groups if len(g.frames) and g.kind != "hidden"]
            hidden = [g for g in groups if len(g.frames) and g.kind == "hidden"]
            if shown:
                self.samplers.append((PairSampler(shown), PairSampler(hidden)))
        if not self.samplers:
            raise UserError("the data has no object in two views or frames; check the masks' ids")

    def groups(self, scene: Scene, name: str) -> list[Group]:
        return list_groups(scene, name, self.cfg)

    @property
    def has_absences(self) -> bool:
        return self.cfg.strangers > 0 or any(hidden.groups for _, hidden in self.samplers)

    def can_be_absent(self, group: Group) -> bool:
        return self.cfg.strangers > 0 or group.kind == "hidden"

    def example(self, rng: Random) -> Batch:
        shown, hidden = self.samplers[rng.integers(len(self.samplers))]
        absent = rng.random() < self.cfg.absent
        in_same_scene = absent and rng.random() < 1 - self.cfg.strangers
        sampler = hidden if in_same_scene and hidden.groups else shown
        group, frame = sampler.draw(rng)
        present = not (absent and self.can_be_absent(group))

        source, target = self.read_pair(rng, shown, group, frame, present)
        query = channels_first(source.mask)
        return {
            "source": channels_first(source.photo),
            "query": query,
            "target": channels_first(target.photo),
            "mask": channels_first(target.mask) * query.any(),  # empty if resizing lost the query
        }

    def read_pair(
        self, rng: Random, shown: PairSampler, group: Group, frame: int, present: bool
    ) -> tuple[Pictures, Pictures]:
        """The source at `frame`, and its target. present: whether that should show the object."""
        source = self.augment(rng, read_shot(group, group.source, frame))
        if not present and group.kind != "hidden":  # this scene's target shows it; use another's
            other = other_scene(rng, shown, group)
            if other:
                group, frame = other
            else:  # no other scene will do, so this stays an ordinary pair
                present = True
        if group.kind in ("relaxed", "same view"):  # any other instant of the whole video
            frames = group.track(group.target).visible
            frame = int(rng.choice(frames[frames != frame]))
        target = self.augment(rng, read_shot(group, group.target, frame, present))
        return source, target

    def augment(self, rng: Random, shot: Shot) -> Pictures:
        if self.cfg.augment == "none":
            return whole_picture(shot, self.size)
        return random_crop(rng, shot, self.size)


def other_scene(rng: Random, sampler: PairSampler, group: Group) -> tuple[Group, int] | None:
    """A cross-scene negative: a pair from a scene that lacks this group's object."""
    if objects_may_recur(group.scene):
        return None
    for _ in range(20):
        other, frame = sampler.draw(rng)
        has_namesake = other.scene.shares_names and group.name in other.scene.tracks
        if other.scene.recording != group.scene.recording and not has_namesake:
            return other, frame
    return None


# XTrack's clips.


@dataclass(frozen=True)
class ClipConfig:
    """XTrack's training clips; the paper gives none of these shares"""

    at_start: float = flag(0.5, "share at t = 0, where the input shows nothing of the mask", most=1)
    second_pass: float = flag(1.0, "share of those that get a negative and the cycle", most=1)
    rough_prompts: float = 0.4  # share of the queries that are coarse or a box
    crop_dropout: float = 0.2  # share of the local crops that are left out
    query_dropout: float = 0.1  # share without any query, for classifier-free guidance
    # Not in the paper: at inference a clip may open with an old frame, the last to show the object.
    jumps: float = 0.1  # share whose first frame is from another time than the rest


# The appendix's "Conditioning Mask Augmentation": a query is the mask itself, or one of these two.


def coarse_prompt(mask: np.ndarray, cells: int = 6) -> np.ndarray:
    """The mask, shrunk until the object is a few cells across, and enlarged again."""
    height, width = mask.shape
    x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 1, 1)
    cell = max(1, max(x1 - x0, y1 - y0) // cells)  # in pixels
    small = resize(mask, max(1, width // cell), max(1, height // cell))[..., 0]
    soft = resize(small, width, height)[..., 0]
    return soft > soft.max() // 2


def box_prompt(mask: np.ndarray) -> np.ndarray:
    """The mask's bounding box, filled."""
    x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 0, 0)
    box = np.zeros_like(mask)
    box[y0:y1, x0:x1] = True
    return box


def list_starts(scene: Scene) -> list[Group]:
    """A clip can start wherever the source shows the object and the target is labelled."""
    groups = []
    for name, tracks in scene.tracks.items():
        for source, target in scene.camera_pairs(name):
            frames = np.intersect1d(tracks[source].visible, tracks[target].known)
            if len(frames):
                groups.append(Group("synchronous", scene, name, source, target, frames))
    return groups


def category(name: str) -> str:
    """Ego-Exo4D calls two bowls bowl_0 and bowl_1. A bare id says nothing of the kind."""
    return re.sub(r"(?<=\D)[_ ]\d+$", "", name).lower()


def siblings(group: Group, frame: int) -> list[str]:
    """The other objects in the query's frame, as hard negatives (appendix).

    Those of its own category are left out, since the labels may confuse them with it.
    """
    return [
        name
        for name, tracks in group.scene.tracks.items()
        if category(name) != category(group.name)
        and group.source in tracks
        and tracks[group.source].shows(frame)
    ]


def soft_masks(track: Track | None, frames: list[int], width: int, height: int) -> list[np.ndarray]:
    """The track's mask in each frame, (H, W, 1) uint8. Without a track, all are empty.

    An unlabelled frame has no loss, but its mask still enters z_t. So it repeats the one before,
    where an empty one would say that the object had gone.
    """
    empty = np.zeros((height, width, 1), np.uint8)
    mask = empty
    masks = []
    for frame in frames:
        if track and track.shows(frame):
            mask = resize(track.mask(frame), width, height)
        elif track and track.knows(frame):
            mask = empty
        masks.append(mask)
    return masks


def known_columns(track: Track, frames: list[int], width: int) -> list[np.ndarray]:
    """Each is (1, W, 1) bool: whether that frame of this view was labelled."""
    return [np.full((1, width, 1), track.knows(i) or track.shows(i)) for i in frames]


def has_adjacent_labels(track: Track) -> bool:
    return bool((np.diff(track.known) == 1).any())


class Negative(NamedTuple):
    """A hard negative: another object, whose mask is M_neg of XTrack Eq. 9."""

    query: np.ndarray  # its mask in the query's frame
    track: Track | None  # in the target view, if it has one


class Clips(Examples):
    """Diptychs with their masks, a prompt and a hard negative. `example` lists the tensors."""

    def __init__(
        self, datasets: list[list[Scene]], cfg: ClipConfig, net: XTrackConfig, token: int, seed: int
    ) -> None:
        """net: its `frames` is 1 in stage 1, on images. token: a token's side, in pixels."""
        self.cfg = cfg
        self.net = net
        self.token = token
        self.seed = seed
        self.samplers: list[PairSampler] = []  # one for each dataset
        for scenes in datasets:
            groups = [group for scene in scenes for group in list_starts(scene)]
            if groups:
                self.samplers.append(PairSampler(groups))
        if not self.samplers:
            raise UserError("XTrack needs an object labelled in two views at once; check the masks")
        tracks = [track for scene in chain(*datasets) for _, _, track in scene.each_track()]
        if net.frames > 1 and not any(has_adjacent_labels(track) for track in tracks):
            raise UserError("stage 2 needs masks on every frame; make them with curate.py")

    def example(self, rng: Random) -> Batch:
        cfg = self.cfg
        group, first = self.draw(rng)
        frames = self.choose_frames(rng, group, first)

        # The pictures and the truth. On the left is the source, and on the right the target.
        read_left = partial(self.read, group.scene, group.source)
        read_right = partial(self.read, group.scene, group.target)
        first_left = read_left(first)
        first_right = read_right(first)
        height = self.net.size
        shapes = [first_left.shape, first_right.shape]
        widths = view_widths(shapes, height, self.token)
        left_width, right_width = widths
        video = diptych(
            resized_frames(read_left, frames, first_left, left_width, height),
            resized_frames(read_right, frames, first_right, right_width, height),
        )
        source = group.track(group.source)
        target = group.track(group.target)
        masks = diptych(
            soft_masks(source, frames, left_width, height),
            soft_masks(target, frames, right_width, height),
        )
        known = diptych(
            known_columns(source, frames, left_width),
            known_columns(target, frames, right_width),
        )

        # How the object is asked for, and at which time of the flow.
        roughen: Callable[[np.ndarray], np.ndarray] = np.asarray  # which leaves a mask as it is
        if rng.random() < cfg.rough_prompts:
            roughen = coarse_prompt if rng.random() < 0.5 else box_prompt
        with_crop = rng.random() >= cfg.crop_dropout
        conditioned = rng.random() >= cfg.query_dropout
        t = 0.0 if rng.random() < cfg.at_start else rng.random()
        query = source.mask(first)
        prompt = self.prompt(first_left, roughen(query), widths, with_crop)

        # The hard negative. Without one, its tensors only keep the batch's shape.
        second_pass = conditioned and t == 0 and rng.random() < cfg.second_pass
        other = self.negative(rng, group, first, query) if second_pass else None
        other_prompt = prompt
        if other:
            other_prompt = self.prompt(first_left, roughen(other.query), widths, with_crop)
        other_masks = diptych(
            soft_masks(None, frames, left_width, height),
            soft_masks(other.track if other else None, frames, right_width, height),
        )

        example = {
            "video": video,  # (3, T, H, W) uint8
            "masks": masks,  # (1, T, H, W) uint8
            "known": known,  # (1, T, 1, W) bool
            "split": torch.tensor(left_width),
            "t": torch.tensor(t),
            "conditioned": torch.tensor(conditioned),  # or else the prompt is to be dropped
            "second_pass": torch.tensor(second_pass),  # whether it gets the cycle
            "has_other": torch.tensor(other is not None),  # whether it gets the hard negative
            "other_masks": other_masks,  # (1, T, H, W) uint8, in the target view only
            **prompt._asdict(),  # "mask", "crop" and "box"
            **{f"other_{key}": part for key, part in other_prompt._asdict().items()},
        }
        example = self.augment(rng, example)
        example["seed"] = torch.tensor(int(rng.integers(2**62)))  # of the noise, if there is any
        return example

    def draw(self, rng: Random) -> tuple[Group, int]:
        return self.samplers[rng.integers(len(self.samplers))].draw(rng)

    def choose_frames(self, rng: Random, group: Group, first: int) -> list[int]:
        """`first`, then consecutive frames that run forwards or backwards, as at inference.

        Where the labels end, the last labelled frame repeats.
        """
        source = group.track(group.source)
        target = group.track(group.target)
        low = max(source.first, target.first)
        high = min(source.last, target.last)
        start = int(rng.choice(target.known)) if rng.random() < self.cfg.jumps else first
        step = 1 if rng.uniform(low, high) >= start else -1  # more likely where there is more room
        later = start + step * np.arange(1, self.net.frames)
        return [first, *later.clip(low, high).tolist()]

    def negative(self, rng: Random, group: Group, frame: int, query: np.ndarray) -> Negative | None:
        """A sibling or, failing that, a mask from anywhere. None if it is too like the query.

        The paper keeps a buffer of masks for this. Ours is the dataset, which needs no state.
        """
        names = siblings(group, frame)
        if names:
            tracks = group.scene.tracks[names[rng.integers(len(names))]]
            mask = tracks[group.source].mask(frame)
            track = tracks.get(group.target)
        else:
            other, frame = self.draw(rng)
            if other.scene is group.scene and other.name == group.name:
                return None
            mask = other.track(other.source).mask(frame)
            track = None
        mask = nearest(mask, *query.shape)
        if not mask.any() or jaccard(mask, query) >= 0.25:
            return None
        return Negative(mask, track)

    def read(self, scene: Scene, camera: str, frame: int) -> np.ndarray:
        return scene.views[camera](frame)

    def prompt(
        self, photo: np.ndarray, query: np.ndarray, widths: tuple[int, int], with_crop: bool
    ) -> Prompt:
        return make_prompt(photo, query, widths, self.net, with_crop)

    def augment(self, rng: Random, example: Batch) -> Batch:
        return example  # the paper names no augmentation
