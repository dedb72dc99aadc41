"""The judge's training data: several objects in two views, some of them gone from the second.

A scene with two cameras gives its own views, and a single photo is seen from two random angles.
Objects go missing by leaving the frame or by being painted over, while their look-alikes stay.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from common.affine import Random, Shot, log_uniform, resample, scale
from common.light import another_camera
from common.masks import nearest
from formats.record import Scene
from formats.rigs import may_share_objects
from small.pairs import look_alike, viewpoint

CANVAS = 512, 384  # of a view that is made from a single photo
LARGEST = 640 * 480  # pixels of any other view
HIDDEN = 0.2  # share of the objects that are painted over
SMALLEST = 60  # pixels of a query


class Sight(NamedTuple):
    """One view, with a mask for each object. An object that it does not show has an empty one."""

    photo: Image.Image
    masks: list[np.ndarray]


def read_sight(scene: Scene, camera: str, frame: int, names: list[str]) -> Sight:
    photo = scene.views[camera](frame)
    masks = []
    for name in names:
        track = scene.tracks[name][camera]
        mask = track.mask(frame) if track.shows(frame) else np.zeros((1, 1), bool)
        masks.append(nearest(mask, *photo.shape[:2]))
    return Sight(Image.fromarray(photo), masks)


def moved(sight: Sight, matrix: np.ndarray, backdrop: Image.Image) -> Sight:
    """Through `matrix`, onto a backdrop that shows wherever the photo does not reach."""

    def soft(mask: np.ndarray) -> Image.Image:
        return resample(Image.fromarray(mask).convert("L"), matrix, backdrop.size, smooth=True)

    photo = resample(sight.photo, matrix, backdrop.size, smooth=True)
    reach = soft(np.ones(sight.photo.size[::-1], bool))
    masks = [np.asarray(soft(mask)) > 127 for mask in sight.masks]
    return Sight(Image.composite(photo, backdrop, reach), masks)


def shrunk(rng: Random, sight: Sight) -> Sight:
    width, height = sight.photo.size
    zoom = min(1, (LARGEST / (width * height)) ** 0.5) * rng.uniform(0.7, 1)
    size = max(1, int(width * zoom)), max(1, int(height * zoom))
    return moved(sight, scale(zoom, zoom), Image.new("RGB", size))


def from_another_angle(rng: Random, sight: Sight, backdrop: Image.Image) -> Sight:
    """Centred on any point of the photo's middle, from half its size to twice."""
    width, height = sight.photo.size
    side = 1 + min(width, height) // 10
    x, y = (rng.uniform(0.25, 0.7, 2) * (width, height)).astype(int)
    spot = np.zeros((height, width), bool)
    spot[y : y + side, x : x + side] = True
    new_side = CANVAS[1] / 10 * log_uniform(rng, 0.55, 2)
    matrix = viewpoint(rng, Shot(np.asarray(sight.photo), spot), new_side, np.divide(CANVAS, 2))
    return moved(sight, matrix, ImageOps.fit(backdrop, CANVAS))


def with_some_hidden(rng: Random, sight: Sight, paint: Image.Image) -> Sight:
    gone = np.zeros(sight.photo.size[::-1], bool)
    for mask in sight.masks:
        if rng.random() < HIDDEN:
            gone |= mask
    blurred = Image.fromarray(gone).convert("L").filter(ImageFilter.BoxBlur(4))
    cover = blurred.point(lambda value: min(255, 8 * value))  # a little larger than the objects
    photo = Image.composite(paint.resize(cover.size), sight.photo, cover)
    return Sight(photo, [mask & (np.asarray(cover) < 128) for mask in sight.masks])


def any_sight(rng: Random, scene: Scene) -> Sight:
    """A labelled frame of any of the scene's cameras, with the objects that it shows."""
    tracks = [(camera, track) for _, camera, track in scene.each_track() if len(track.visible)]
    camera, track = tracks[rng.integers(len(tracks))]
    frame = int(rng.choice(track.visible))
    names = [name for name, c, track in scene.each_track() if c == camera and track.shows(frame)]
    return read_sight(scene, camera, frame, names)


def two_cameras(rng: Random, scene: Scene) -> list[Sight]:
    """One instant, with the objects that the source shows and that are labelled in the target."""
    queries = [q for q in scene.queries() if scene.tracks[q.object][q.target].knows(q.frame)]
    if not queries:
        return []
    _, frame, source, target, _ = queries[rng.integers(len(queries))]
    names = [q.object for q in queries if (q.frame, q.source, q.target) == (frame, source, target)]
    return [shrunk(rng, read_sight(scene, camera, frame, names)) for camera in (source, target)]


def trial(
    rng: Random, scene: Scene, others: list[Scene], stranger: bool = False
) -> tuple[Sight, Sight]:
    """The source and the target, with up to seven objects, or none.

    others: for backdrops. stranger: the target is one of those, and has none of the objects.
    Scenes that could show these very objects give no stranger, and only a recoloured backdrop.
    """
    unrelated = [other for other in others if not may_share_objects(scene, other)]

    def backdrop() -> Image.Image:
        if unrelated:
            return any_sight(rng, unrelated[rng.integers(len(unrelated))]).photo
        photo, masks = any_sight(rng, others[rng.integers(len(others))])
        objects = Shot(np.asarray(photo), np.logical_or.reduce(masks))
        return Image.fromarray(look_alike(rng, objects).photo)

    sights = two_cameras(rng, scene)
    if not sights:
        sight = any_sight(rng, scene)
        sights = [from_another_angle(rng, sight, backdrop()) for _ in range(2)]
    source, target = sights
    target = with_some_hidden(rng, target, backdrop())
    if stranger and unrelated:
        photo = shrunk(rng, Sight(backdrop(), [])).photo
        target = Sight(photo, [np.zeros(photo.size[::-1], bool)] * len(source.masks))

    large = [i for i, mask in enumerate(source.masks) if np.count_nonzero(mask) > SMALLEST]
    asked = rng.permutation(large)[: rng.integers(3, 8)]
    return (
        Sight(another_camera(rng, source.photo), [source.masks[i] for i in asked]),
        Sight(another_camera(rng, target.photo), [target.masks[i] for i in asked]),
    )
