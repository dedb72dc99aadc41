from pathlib import Path

import numpy as np
import pytest
from conftest import run

from formats.folders import read_folders
from render.dataset import make_world
from render.rays import FAR, Camera, Part, Thing, intersect, photograph, turn_about_z, unit


def inside(part, points):
    x, y, z = np.linalg.inv(part.axes) @ (points - part.centre[:, None])
    if part.shape == "cone":
        return (abs(z) <= 1) & (np.hypot(x, y) <= 1 + (part.top - 1) * (z + 1) / 2)
    return np.linalg.norm([x, y, z], 2 if part.shape == "ball" else np.inf, axis=0) <= 1


@pytest.mark.parametrize("shape", ["ball", "box", "cone"])
@pytest.mark.parametrize("seed", range(4))
def test_a_ray_stops_where_small_steps_first_enter_the_solid(shape, seed):
    rng = np.random.default_rng(seed)
    axes = turn_about_z(rng.uniform(0, 6)) * rng.uniform(0.3, 0.8, 3)
    part, eye = (
        Part(shape, axes, np.zeros(3), 0, rng.uniform(0.2, 1.8)),
        3 * unit(rng.normal(size=3)),
    )
    rays, steps = unit(rng.normal(0, 0.5, (3, 200)) - eye[:, None]), np.arange(0, 6, 0.002)
    within = np.array([inside(part, eye[:, None] + t * rays) for t in steps])
    expected = np.where(within.any(0), steps[within.argmax(0)], FAR)
    with np.errstate(invalid="ignore"):
        depth = intersect(part, eye, rays.astype(np.float32))
    assert 20 < within.any(0).sum() < 200 and (abs(depth - expected) < 0.003).mean() >= 0.99


def test_a_balls_mask_is_the_disc_that_geometry_gives_less_what_hides_it():
    def thing(shape, centre, size, id=0):
        return Thing([Part(shape, np.eye(3) * size, np.array(centre, float), 0)], id)

    camera = Camera(np.array([0.0, -2, 0]), np.zeros(3), 200, 200, degrees=90)
    things = [thing("box", (0, 0, 0), 5), thing("ball", (0, 0, 0), 1, id=1)]
    textures, lamp = np.full((1, 4, 4, 3), 200, np.uint8), np.array([0.0, -2, 3])
    y, x = np.indices((200, 200)) - 99.5
    disc = np.hypot(x, y) < 100 * np.tan(np.arcsin(1 / 2))
    assert np.array_equal(photograph(things, textures, lamp, camera)[1] == 1, disc)
    things.append(thing("box", (0.3, -1.35, 0), 0.3))
    assert np.array_equal(photograph(things, textures, lamp, camera)[1] == 1, disc & (x < 0))


def test_a_scene_depends_only_on_its_seed_number_and_split(photos):
    run("scenes", "--out", "again", "--count", 1)
    for path in Path("again").glob("*/*/*"):
        assert path.read_bytes() == (photos / path.relative_to("again")).read_bytes()
    lamps = {
        tuple(make_world(*key).lamp)
        for key in [(0, 0), (0, 1), (1, 0), (0, 0, "train"), (0, 0, "val")]
    }
    assert len(lamps) == 5 and len(list(Path("again").glob("*/*/*"))) == 4


def test_videos_have_a_mask_a_frame_and_objects_come_and_go(videos):
    tracks = [
        t
        for s in read_folders(videos).scenes
        for views in s.tracks.values()
        for t in views.values()
    ]
    assert all(track.known.tolist() == [0, 1, 2, 3] for track in tracks)
    assert any(0 < len(track.visible) < 4 for track in tracks)


def test_every_workshop_has_the_same_tools_in_other_places():
    a, b = (make_world(0, number, kind="workshop").objects for number in (0, 1))
    assert all(np.array_equal(p[0][0].axes, q[0][0].axes) for p, q in zip(a, b, strict=True))
    assert not np.allclose([place for *_, place in a], [place for *_, place in b], atol=0.1)
