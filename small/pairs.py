"""The small CCMP's training pairs: data.py's, with another camera's colours, and with second views
synthesised from single photos: new angles and scales, other backgrounds, and look-alikes.
"""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from common.affine import (
    Pictures,
    Random,
    Shot,
    log_uniform,
    resample,
    scale,
    shift,
    turn,
    warp,
    window,
)
from common.flags import flag
from common.light import another_camera, balance
from common.masks import bounding_box, box_of, nearest
from data import Group, PairConfig, Pairs, PairSampler, read_shot
from formats.record import Scene
from formats.rigs import may_share_objects, objects_may_recur


@dataclass(frozen=True)
class SmallPairConfig(PairConfig):
    """What the small CCMP's pairs add

    `augment` may also be "warp".
    """

    synthetic: float = flag(0.0, "share of two-view pairs replaced by synthesised ones", most=1)
    cameras: float = flag(0.0, "share of pairs whose views each get a random camera", most=1)


class SmallPairs(Pairs):
    """Every preset uses this class, since a scene with one camera has only synthesised pairs."""

    cfg: SmallPairConfig

    def groups(self, scene: Scene, name: str) -> list[Group]:
        groups = super().groups(scene, name)
        if scene.has_one_camera:
            for camera, track in scene.tracks[name].items():
                groups.append(Group("synthetic", scene, name, camera, camera, track.visible))
        return groups

    def can_be_absent(self, group: Group) -> bool:
        return super().can_be_absent(group) or group.kind == "synthetic"

    def read_pair(
        self, rng: Random, shown: PairSampler, group: Group, frame: int, present: bool
    ) -> tuple[Pictures, Pictures]:
        if group.kind == "synthetic" or rng.random() < self.cfg.synthetic:
            shot, scene = sizeable_shot(rng, shown)
            props = [self.prop(rng, shown, scene) for _ in range(2)]
            source, target = synthesise(rng, shot, props, self.size, present)
        elif not present and group.kind != "hidden" and objects_may_recur(group.scene):
            # A stranger could show the object. The rest of the scene's own target cannot.
            source = self.augment(rng, read_shot(group, group.source, frame))
            instant = int(rng.choice(group.track(group.target).visible))
            target = self.augment(rng, look_away(read_shot(group, group.target, instant)))
        else:
            source, target = super().read_pair(rng, shown, group, frame, present)
        if rng.random() < self.cfg.cameras:  # balanced afterwards, as photos are at test time
            source = source._replace(photo=balance(another_camera(rng, source.photo)))
            target = target._replace(photo=balance(another_camera(rng, target.photo)))
        return source, target

    def prop(self, rng: Random, shown: PairSampler, scene: Scene) -> Shot:
        """An object of another scene, recoloured if its photo could show this scene's objects."""
        shot, its_scene = sizeable_shot(rng, shown, avoid=scene)
        if may_share_objects(scene, its_scene) or not self.cfg.strangers:
            return look_alike(rng, shot)
        return shot

    def augment(self, rng: Random, shot: Shot) -> Pictures:
        if self.cfg.augment == "warp":
            return zoom_and_jitter(rng, shot, self.size)
        return super().augment(rng, shot)


def sizeable_shot(
    rng: Random, sampler: PairSampler, avoid: Scene | None = None
) -> tuple[Shot, Scene]:
    """Prefers large objects: a few pixels, enlarged, look like nothing."""
    for _ in range(12):
        group, frame = sampler.draw(rng)
        mask = group.track(group.source).mask(frame)
        if group.scene is not avoid and np.count_nonzero(mask) / mask.size > 0.03 * rng.random():
            break
    photo = group.scene.views[group.source](frame)
    return Shot(photo, nearest(mask, *photo.shape[:2])), group.scene


def look_away(shot: Shot) -> Shot:
    """The largest crop of the photo's own shape that leaves the object out.

    If the object leaves no room for one, the shot stays as it is, and so does its mask.
    """
    top_left, bottom_right = box_of(shot.mask)  # each (x, y), as shares of the photo
    before = top_left  # the room to the left of the object, and above it
    after = 1 - bottom_right
    share = max(*before, *after) - 0.02  # of each side; an outline is never exact
    height, width = (int(side * share) for side in shot.photo.shape[:2])
    if share < 0.2 or not height or not width:
        return shot
    in_first_corner = max(before) > max(after)
    photo = shot.photo[:height, :width] if in_first_corner else shot.photo[-height:, -width:]
    return Shot(photo, np.zeros((height, width), bool))


def zoom_and_jitter(rng: Random, shot: Shot, size: int) -> Pictures:
    """For pairs that are two views already: a zoom, and another camera's colours."""
    zoom = size / (shot.photo.size / 3) ** 0.5 * log_uniform(rng, 0.8, 2.2)
    image, mask = warp(shot, window(rng, shot, zoom, size, margin=0.15), size)
    return Pictures(colour_jitter(rng, image), mask)


def colour_jitter(rng: Random, image: Image.Image) -> Image.Image:
    """Another camera: its exposure, white balance, saturation, resolution and compression."""
    saturation, contrast = rng.uniform(0.65, 1.3), rng.uniform(0.75, 1.2)
    gains = log_uniform(rng, 0.65, 1.35) * np.exp(rng.normal(0, 0.075, (3, 1)))
    mix = gains * contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
    image = image.convert("RGB", tuple(np.hstack([mix, gains * 100 * (1 - contrast)]).ravel()))
    if rng.random() < 0.5:
        side, buffer = round(image.width / rng.uniform(1, 2.4)), io.BytesIO()
        small = image.resize((side, side), Image.Resampling.BILINEAR)
        small.save(buffer, "JPEG", quality=int(rng.integers(50, 95)))
        image = Image.open(buffer).resize(image.size, Image.Resampling.BICUBIC)
    return image


def viewpoint(rng: Random, shot: Shot, side: float, place: np.ndarray) -> np.ndarray:
    """A random view that shows the object about `side` pixels across, centred on `place`."""
    x0, y0, x1, y1 = bounding_box(shot.mask) or (0, 0, 1, 1)
    zoom = min(side / ((x1 - x0) * (y1 - y0)) ** 0.5, 5)
    angle = rng.uniform(-np.pi, np.pi) if rng.random() < 0.2 else rng.normal(0, 0.2)
    slant, axis = log_uniform(rng, 0.7, 1.4), rng.uniform(0, np.pi)
    tilt = np.eye(3)
    tilt[2, :2] = rng.uniform(-0.4, 0.4, 2) / max(shot.mask.shape)
    return (
        shift(*place)
        @ turn(angle + axis)
        @ scale(zoom * slant, zoom / slant)
        @ turn(-axis)
        @ scale(rng.choice([-1, 1]), 1)
        @ tilt
        @ shift(-(x0 + x1) / 2, -(y0 + y1) / 2)
    )


def look_alike(rng: Random, shot: Shot) -> Shot:
    """The same object in clearly other colours."""
    own = shot.photo[shot.mask].mean(axis=0) if shot.mask.any() else np.zeros(3)
    while np.abs((other := rng.uniform(20, 235, 3)) - own).max() < 70:
        pass
    mix = np.eye(3)[rng.permutation(3)]
    matrix = tuple(np.column_stack([mix, other - mix @ own]).ravel())
    return Shot(np.asarray(Image.fromarray(shot.photo).convert("RGB", matrix)), shot.mask)


def one_side(rng: Random, mask: np.ndarray) -> np.ndarray:
    """The part of the object, a third to three quarters, that lies beyond a random line."""
    rows, columns = np.nonzero(mask)
    depth = rng.normal(size=2) @ [rows, columns]
    keep = np.argsort(depth)[: round(len(depth) * rng.uniform(0.35, 0.75))]
    part = np.zeros_like(mask)
    part[rows[keep], columns[keep]] = True
    return part


def other_face(rng: Random, shot: Shot) -> Shot:
    """Part of the object in another shade and tint, as a side that the first camera never saw."""
    part, photo = shot.mask & ~one_side(rng, shot.mask), shot.photo.copy()
    photo[part] = (
        photo[part] * rng.uniform(0.4, 1.1) + rng.normal(rng.uniform(-10, 70), 20, 3)
    ).clip(0, 255)
    return Shot(photo, shot.mask)


def paste(canvas: Pictures, shot: Shot, view: np.ndarray, is_query: bool) -> None:
    """Cut the object out and lay it on top. Anything but the query hides what it covers."""
    x0, y0, x1, y1 = bounding_box(shot.mask) or (0, 0, 1, 1)
    corners = view @ np.array([[x0, x0, x1, x1], [y0, y1, y0, y1], [1, 1, 1, 1]])
    points = (corners[:2] / corners[2]).clip(0, canvas[0].width).astype(int)
    left, top, side = int(points[0].min()), int(points[1].min()), int(np.ptp(points, 1).max()) + 2
    image, mask = warp(shot, shift(-left, -top) @ view, side)
    hidden = ImageChops.darker(canvas[1].crop((left, top, left + side, top + side)), mask)
    if np.count_nonzero(np.asarray(hidden)) > 0.5 * np.count_nonzero(np.asarray(canvas[1])):
        return  # too little of the query would be left to recognise
    canvas[0].paste(image, (left, top), mask.filter(ImageFilter.BoxBlur(0.5)))
    canvas[1].paste(255 * is_query, (left, top), mask)


def bend(rng: Random, pictures: Pictures, cells: int = 5) -> Pictures:
    """Push the corners of a coarse grid about, as depth and a change of pose would."""
    knots = np.linspace(0, pictures[0].width, cells + 1).astype(int)
    moved = np.stack(np.meshgrid(knots, knots, indexing="ij"), axis=-1).astype(float)
    moved[1:-1, 1:-1] += rng.uniform(-0.2, 0.2, (cells - 1, cells - 1, 2)) * knots[1]
    mesh = [
        (
            (knots[i], knots[j], knots[i + 1], knots[j + 1]),
            moved[[i, i, i + 1, i + 1], [j, j + 1, j + 1, j]].ravel().tolist(),
        )
        for i in range(cells)
        for j in range(cells)
    ]
    image, mask = (
        p.transform(p.size, Image.Transform.MESH, mesh, Image.Resampling.BILINEAR) for p in pictures
    )
    return Pictures(image, mask)


def synthesise(
    rng: Random, shot: Shot, props: list[Shot], size: int, present: bool = True
) -> tuple[Pictures, Pictures]:
    """Two views of the object in one photo. props: two objects of other photos."""
    if rng.random() < 0.4:
        props = [*props, look_alike(rng, shot)]
    sides = [size * log_uniform(rng, 0.06, 0.8) for _ in range(2)]
    if rng.random() < 0.4:  # both cameras close up
        sides = [size * rng.uniform(0.25, 0.75) for _ in range(2)]
    # A real second view shows parts of the object that the first did not.
    partial = rng.random() < 0.3
    first = Shot(shot.photo, one_side(rng, shot.mask)) if partial else shot
    second = other_face(rng, shot) if rng.random() < 0.35 else shot
    return (
        compose(rng, first, props, size, sides[0], in_context=not partial and rng.random() < 0.75),
        compose(rng, second if present else None, props, size, sides[1], rng.random() < 0.75),
    )


def compose(
    rng: Random, shot: Shot | None, props: list[Shot], size: int, side: float, in_context: bool
) -> Pictures:
    """One view of the object among props, or of the props alone.

    Each prop is pasted as the object may be, so that a cut edge does not give the answer away.
    """
    place = size * rng.uniform(0.15, 0.85, 2)
    backdrop = Image.fromarray(props[rng.integers(2)].photo)
    image = ImageOps.fit(
        backdrop, (size, size), Image.Resampling.BILINEAR, rng.uniform(0, 0.2), tuple(rng.random(2))
    )
    canvas = Pictures(image, Image.new("L", image.size))
    layers = [prop for prop in props if rng.random() < 0.65]
    if shot and in_context:  # with its own surroundings, as far as its photo reaches
        view = viewpoint(rng, shot, side, place)
        photo, mask = warp(shot, view, size)
        frame = Image.new("L", shot.photo.shape[1::-1], 255)
        image.paste(photo, mask=resample(frame, view, image.size, smooth=False))
        canvas = Pictures(image, mask)
    elif shot:
        layers.insert(rng.integers(len(layers) + 1), shot)

    for layer in layers:
        if layer is shot:
            paste(canvas, layer, viewpoint(rng, layer, side, place), is_query=True)
            continue
        prop_side = min(side, size * 0.35) * log_uniform(rng, 0.6, 1.3)
        away = turn(rng.uniform(0, 2 * np.pi))[:2, 0] * (side + prop_side) * rng.uniform(0.4, 0.8)
        spot = place + away if rng.random() < 0.5 else size * rng.random(2)
        paste(canvas, layer, viewpoint(rng, layer, prop_side, spot), is_query=False)
    image, mask = bend(rng, canvas) if rng.random() < 0.35 else canvas
    return Pictures(colour_jitter(rng, image), mask)
