"""Scenes into XTrack's training clips: a diptych, its masks, a query and a hard negative.

As in data.py, example i is a function of the seed and of i alone.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from augment import Random
from config import ClipConfig, XTrackConfig
from data import Examples, Group, Urn
from diptych import (
    Prompt,
    as_video,
    box_prompt,
    coarse_prompt,
    make_prompt,
    resize,
    view_video,
    view_widths,
)
from errors import Refusal
from formats.images import nearest
from formats.record import Scene, Track
from metrics import jaccard


def list_starts(scene: Scene) -> list[Group]:
    """A clip can start wherever the source shows the object and the target is labelled."""
    groups = [
        Group("synchronous", scene, name, a, b, np.intersect1d(tracks[a].visible, tracks[b].known))
        for name, tracks in scene.tracks.items()
        for a, b in scene.camera_pairs(name)
    ]
    return [group for group in groups if len(group.frames)]


def category(name: str) -> str:
    """Ego-Exo4D calls two bowls bowl_0 and bowl_1. A bare id says nothing of the kind."""
    return re.sub(r"(?<=\D)[_ ]\d+$", "", name).lower()


def siblings(group: Group, frame: int) -> list[str]:
    """The other objects in the query's frame. Those of its category may be labelled as it is."""
    return [
        name
        for name, tracks in group.scene.tracks.items()
        if category(name) != category(group.name)
        and group.source in tracks
        and tracks[group.source].shows(frame)
    ]


def soft_masks(track: Track | None, frames: list[int], width: int, height: int) -> Tensor:
    """(1, T, H, W) uint8. An unknown frame repeats the one before, and so suggests no absence."""
    masks = [empty := np.zeros((height, width, 1), np.uint8)]
    for frame in frames:
        if track and track.shows(frame):
            masks.append(resize(track.mask(frame), width, height))
        else:
            masks.append(empty if track and track.knows(frame) else masks[-1])
    return as_video(masks[1:])


class Clips(Examples):
    """video: (3, T, H, W) and masks: (1, T, H, W), uint8. known: (1, T, 1, W). split: pixels.

    mask, crop and box are the Prompt. The same with `other_` in front are the hard negative's,
    and other_masks is where it lies in the target view.
    """

    def __init__(
        self, datasets: list[list[Scene]], cfg: ClipConfig, net: XTrackConfig, token: int, seed: int
    ) -> None:
        self.cfg, self.net, self.token, self.seed = cfg, net, token, seed
        starts = [
            [group for scene in scenes for group in list_starts(scene)] for scenes in datasets
        ]
        self.kept: dict[tuple[int, str, int], np.ndarray] = {}
        self.urns = [Urn(groups) for groups in starts if groups]
        if not self.urns:
            raise Refusal("XTrack needs an object labelled in two views at once; check the masks")
        labelled = (t.known for s in chain(*datasets) for _, _, t in s.each_track())
        if net.frames > 1 and not any((np.diff(known) == 1).any() for known in labelled):
            raise Refusal("stage 2 needs masks on every frame; make them with curate.py")

    def read(self, scene: Scene, camera: str, frame: int) -> np.ndarray:
        """Opening a video for a tiny frame takes a third of the small model's step. Keep those."""
        if (photo := self.kept.get(key := (id(scene), camera, frame))) is None:
            photo = scene.views[camera](frame)
            if photo.nbytes < 100_000 and len(self.kept) < 10_000:
                self.kept[key] = photo
        return photo

    def choose_frames(self, rng: Random, group: Group, first: int) -> list[int]:
        """Forwards or backwards, as chunks.py runs. Where its labels end, a clip stands still."""
        tracks = [group.scene.tracks[group.name][view] for view in (group.source, group.target)]
        low, high = max(t.first for t in tracks), min(t.last for t in tracks)
        start = int(rng.choice(tracks[1].known)) if rng.random() < self.cfg.jumps else first
        step = 1 if rng.uniform(low, high) >= start else -1  # more likely where there is more room
        return [first, *(start + step * np.arange(1, self.net.frames)).clip(low, high).tolist()]

    def negative(
        self, rng: Random, group: Group, frame: int, query: np.ndarray
    ) -> tuple[np.ndarray, Track | None] | None:
        """A sibling's mask, and its track in the target; failing that, a mask from anywhere.

        The paper keeps a buffer of masks for this. Ours is the dataset, which needs no state.
        """
        if names := siblings(group, frame):
            tracks = group.scene.tracks[names[rng.integers(len(names))]]
            mask, there = tracks[group.source].mask(frame), tracks.get(group.target)
        else:
            other, frame = self.urns[rng.integers(len(self.urns))].draw(rng)
            if other.scene is group.scene and other.name == group.name:
                return None
            mask, there = other.scene.tracks[other.name][other.source].mask(frame), None
        mask = nearest(mask, *query.shape)
        return (mask, there) if mask.any() and jaccard(mask, query) < 0.25 else None

    def example(self, rng: Random) -> dict[str, Tensor]:
        cfg, height = self.cfg, self.net.size
        group, first = self.urns[rng.integers(len(self.urns))].draw(rng)
        frames, cameras = self.choose_frames(rng, group, first), (group.source, group.target)
        reads = [partial(self.read, group.scene, camera) for camera in cameras]
        tracks = [group.scene.tracks[group.name][camera] for camera in cameras]
        firsts = [read(first) for read in reads]
        widths = view_widths(
            [photo.shape for photo in firsts], height, self.token, one_of_each=True
        )
        video, masks, known = [], [], []
        for read, photo, track, width in zip(reads, firsts, tracks, widths, strict=True):
            video.append(view_video(read, frames, photo, width, height))
            masks.append(soft_masks(track, frames, width, height))
            knows = torch.tensor([track.knows(i) or track.shows(i) for i in frames])
            known.append(knows.view(1, -1, 1, 1).expand(-1, -1, 1, width))

        roughen: Callable[[np.ndarray], np.ndarray] = np.asarray
        if rng.random() < cfg.rough_prompts:
            roughen = coarse_prompt if rng.random() < 0.5 else box_prompt
        with_crop, asked = rng.random() >= cfg.crop_dropout, rng.random() >= cfg.query_dropout

        def prompt(mask: np.ndarray) -> Prompt:
            return make_prompt(firsts[0], roughen(mask), widths, self.net, with_crop)

        query = tracks[0].mask(first)
        t = 0.0 if rng.random() < cfg.at_start else rng.random()
        second_pass = asked and t == 0 and rng.random() < cfg.second_pass
        other = self.negative(rng, group, first, query) if second_pass else None
        positive = prompt(query)
        negative = prompt(other[0]) if other else positive
        other_masks = soft_masks(other[1] if other else None, frames, widths[1], height)
        example = {
            "video": torch.cat(video, dim=-1),
            "masks": torch.cat(masks, dim=-1),
            "known": torch.cat(known, dim=-1),
            "other_masks": torch.cat([torch.zeros_like(masks[0]), other_masks], dim=-1),
            **positive._asdict(),
            **{f"other_{key}": value for key, value in negative._asdict().items()},
        }
        if cfg.recolour:
            order = rng.permutation(3).tolist()
            example |= {key: example[key][order] for key in ("video", "crop", "other_crop")}
        facts = {"split": widths[0], "t": t, "seed": int(rng.integers(2**62)), "asked": asked}
        facts |= {"second_pass": second_pass, "has_other": other is not None}
        return example | {key: torch.tensor(value) for key, value in facts.items()}
