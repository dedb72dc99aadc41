"""A small ray tracer: textured balls, boxes and cones under one lamp.

Lengths are metres and z is up. Arrays of points and directions are (3, N).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

Shape = Literal["ball", "box", "cone", "cup"]  # a cup is a cone with its top left open
FAR = np.float32(1e9)
CAP_HEIGHTS = {"ball": (), "cone": (-1, 1), "cup": (-1,)}


@dataclass(frozen=True)
class Part:
    """A shape that fills [-1, 1]^3, carried into the world by x -> axes @ x + centre."""

    shape: Shape
    axes: np.ndarray  # (3, 3)
    centre: np.ndarray  # (3,)
    texture: int
    top: float = 1.0  # a cone's radius at its top; 1 makes a cylinder

    @cached_property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.axes)

    def moved(self, rotation: np.ndarray, shift: np.ndarray) -> "Part":
        return replace(self, axes=rotation @ self.axes, centre=rotation @ self.centre + shift)


@dataclass(frozen=True)
class Thing:
    parts: list[Part]
    id: int = 0  # its value in the masks

    @cached_property
    def bounding_sphere(self) -> tuple[np.ndarray, float]:
        """Its centre and radius."""
        centre = np.mean([part.centre for part in self.parts], axis=0)
        reaches = []
        for part in self.parts:
            part_radius = np.linalg.norm(part.axes) * max(1, part.top)
            reaches.append(np.linalg.norm(part.centre - centre) + part_radius)
        return centre, float(max(reaches))


@dataclass(frozen=True)
class Camera:
    eye: np.ndarray
    looks_at: np.ndarray
    width: int
    height: int
    degrees: float  # field of view, across the width
    fisheye: bool = False
    roll: float = 0.0

    def scaled(self, scale: float) -> "Camera":
        width = 2 * round(self.width * scale / 2)  # H.264 needs even sides
        height = 2 * round(self.height * scale / 2)
        return replace(self, width=width, height=height)

    def rays(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Unit directions (3, N) through points of the picture, given in pixels."""
        u = (2 * x - self.width) / self.width  # from -1 to 1 across the width
        v = (2 * y - self.height) / self.width
        half_fov = float(np.radians(self.degrees)) / 2
        if self.fisheye:  # the angle off the axis grows with the distance from the middle
            r = np.hypot(u, v) + 1e-9
            angle = r * half_fov
            local = np.stack([u / r * np.sin(angle), v / r * np.sin(angle), np.cos(angle)])
        else:
            focal_length = 1 / np.tan(half_fov)
            local = unit(np.stack([u, v, np.full_like(u, focal_length)]))
        ahead = unit(self.looks_at - self.eye)
        right = unit(np.cross(ahead, [0, 0, 1]))
        down = np.cross(ahead, right)
        camera_to_world = np.stack([right, down, ahead], axis=1) @ turn_about_z(self.roll)
        return transform(camera_to_world, local)


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(3, N) and (3, N) -> (N,)."""
    return (a * b).sum(axis=0)


def unit(v: np.ndarray) -> np.ndarray:
    return v / np.sqrt(dot(v, v) + 1e-18)


def as_column(point: np.ndarray) -> np.ndarray:
    """(3,) -> (3, 1) float32, to broadcast against the rays."""
    return point.astype(np.float32)[:, None]


def transform(matrix: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("...j,jn->...n", matrix.astype(np.float32), v)  # on one thread, unlike @


def turn_about_z(angle: float) -> np.ndarray:
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def to_local(part: Part, origin: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rays' origin (3, 1) and directions (3, N) in the frame where the part fills [-1, 1]^3."""
    return as_column(part.inverse @ (origin - part.centre)), transform(part.inverse, rays)


def intersect(part: Part, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """The t at which each ray o + t d meets the part's surface: (N,), FAR for a miss."""
    o, d = to_local(part, origin, rays)
    if part.shape == "box":
        return intersect_box(o, d)
    return intersect_quadric(part, o, d)


def intersect_box(o: np.ndarray, d: np.ndarray) -> np.ndarray:
    """The slab test: a ray is in the box while it is between all three pairs of faces."""
    low = (-1 - o) / d  # (3, N)
    high = (1 - o) / d
    enter = np.minimum(low, high).max(axis=0)  # (N,)
    leave = np.maximum(low, high).min(axis=0)
    first_ahead = np.where(enter > 0, enter, leave)  # the room is seen from inside
    return np.where((enter < leave) & (leave > 0), first_ahead, FAR)


def intersect_quadric(part: Part, o: np.ndarray, d: np.ndarray) -> np.ndarray:
    """A ball, or a cone's side, is met where a t^2 + 2 b t + c = 0. A cone also has flat caps."""
    skip = -dot(o, d) / dot(d, d)  # solving from the nearest point keeps float32 exact
    o = o + skip * d
    slope = float(part.top - 1) / 2
    radius = 1 + slope * (o[2] + 1)  # the cone's, at the height of o
    growth = slope * d[2]  # of that radius, along the ray
    if part.shape == "ball":
        a = dot(d, d)
        b = 0 * skip  # at the nearest point, o is perpendicular to d
        c = dot(o, o) - 1
    else:
        a = d[0] ** 2 + d[1] ** 2 - growth**2
        b = o[0] * d[0] + o[1] * d[1] - radius * growth
        c = o[0] ** 2 + o[1] ** 2 - radius**2
    root = np.sqrt(b * b - a * c)  # NaN for a miss, which fails every test below

    def distance(t: np.ndarray, on_part: np.ndarray) -> np.ndarray:
        return np.where(on_part & (t + skip > 0), t + skip, FAR)

    distances = []
    for t in ((-b - root) / a, (-b + root) / a):
        height = o[2] + t * d[2]
        distances.append(distance(t, abs(height) <= 1))
    for cap_height in CAP_HEIGHTS[part.shape]:
        t = (cap_height - o[2]) / d[2]
        off_axis = np.hypot(o[0] + t * d[0], o[1] + t * d[1])
        distances.append(distance(t, off_axis <= radius + t * growth))
    return np.min(distances, axis=0)


def trace(
    things: list[Thing], origin: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each ray: the distance to the first part that it meets, and that part's number."""
    depth = np.full(rays.shape[1], FAR)
    part_numbers = np.zeros(rays.shape[1], np.int16)
    number = 0
    for thing in things:
        # Only the rays that meet the bounding sphere are tested. From inside it, all do.
        centre, radius = thing.bounding_sphere
        tangent_squared = float(((centre - origin) ** 2).sum() - radius**2)
        tangent = tangent_squared**0.5 if tangent_squared > 0 else -np.inf
        near = np.flatnonzero(transform(centre - origin, rays) > tangent)
        if not len(near):
            number += len(thing.parts)
            continue
        directions = rays.take(near, axis=1)
        for part in thing.parts:
            with np.errstate(divide="ignore", invalid="ignore"):
                t = intersect(part, origin, directions)
            closer = t < depth[near]
            hit = near[closer]
            depth[hit] = t[closer]
            part_numbers[hit] = number
            number += 1
    return depth, part_numbers


def surface(part: Part, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Normals (3, N) and texture coordinates u, v in [-1, 1], at points in the part's own frame."""
    x = points[0]
    y = points[1]
    z = points[2]
    if part.shape == "box":
        face = abs(points) == abs(points).max(axis=0)  # (3, N): the axis that each point faces
        normal = points * face
        u = np.where(face[0], y, x)
        v = np.where(face[2], y, z)
    elif part.shape == "ball":
        normal = points
        u = np.arctan2(y, x) / np.pi
        v = z
    else:
        on_cap = abs(z) > 0.998
        cap_normal = np.array([[0], [0], [1]], np.float32)
        side_normal = np.stack([x, y, np.hypot(x, y) * float(1 - part.top) / 2])
        normal = np.where(on_cap, cap_normal, side_normal)
        u = np.where(on_cap, 0, np.arctan2(y, x) / np.pi)  # a cap has one texel's colour
        v = np.where(on_cap, 0.97, z)
    return unit(transform(part.inverse.T, normal)), u, v


def sample_texture(texture: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The nearest texels (3, N). Squaring stands for the step from sRGB to linear light."""
    side = len(texture)
    column = ((1 + u) * side / 2).astype(int).clip(0, side - 1)
    row = ((1 - v) * side / 2).astype(int).clip(0, side - 1)
    return (texture[row, column].T / 255) ** 2


def shade(
    things: list[Thing], textures: np.ndarray, lamp: np.ndarray, eye: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The colour (3, N) and the object id (N,) that each ray sees. things[0] is the room."""
    depth, part_numbers = trace(things, eye, rays)
    normal = np.empty_like(rays)
    albedo = np.empty_like(rays)
    ids = np.zeros(len(depth), np.uint8)
    parts = [(thing.id, part) for thing in things for part in thing.parts]
    for number, (object_id, part) in enumerate(parts):
        hit = np.flatnonzero(part_numbers == number)
        if len(hit):
            o, d = to_local(part, eye, rays.take(hit, axis=1))
            normal[:, hit], u, v = surface(part, o + depth[hit] * d)
            albedo[:, hit] = sample_texture(textures[part.texture], u, v)
            ids[hit] = object_id
    normal *= -np.sign(dot(normal, rays))  # the inside of a cup faces the eye too
    points = as_column(eye) + depth * rays

    # Blinn-Phong shading, with hard shadows. Only the objects are glossy.
    from_lamp = points + 0.003 * normal - as_column(lamp)  # lifted, so as not to shadow itself
    light = unit(from_lamp)
    blocker_depth, _ = trace(things[1:], lamp, light)
    lit = blocker_depth > dot(from_lamp, light)
    diffuse = lit * (-dot(normal, light)).clip(0)
    halfway = unit(light + rays)
    specular = diffuse * (ids > 0) * (-dot(normal, halfway)).clip(0.5) ** 48

    ambient = 0.42 + 0.1 * normal[2] - 0.14 * dot(normal, rays)
    for thing in things:
        if thing.id:
            ambient *= 1 - ambient_occlusion(thing, points, normal) * (ids != thing.id)
    return np.sqrt(albedo * (ambient + 0.6 * diffuse) + 0.3 * specular), ids


def ambient_occlusion(thing: Thing, points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """(N,): about what share of the sky this thing hides from each point."""
    centre, radius = thing.bounding_sphere
    towards = as_column(centre) - points
    distance_squared = dot(towards, towards) + 1e-9
    distance_cubed = distance_squared * np.sqrt(distance_squared)
    hidden = dot(normal, towards).clip(0) * 0.35 * radius**2 / distance_cubed
    return hidden.clip(0, 0.6)


def photograph(
    things: list[Thing], textures: np.ndarray, lamp: np.ndarray, camera: Camera
) -> tuple[np.ndarray, np.ndarray]:
    """The picture (H, W, 3), and (H, W) the id of the object at the middle of each pixel."""
    shape = camera.height, camera.width
    y, x = np.indices(shape, np.float32).reshape(2, -1) + 0.5  # (H * W,) each
    colour, ids = shade(things, textures, lamp, camera.eye, camera.rays(x, y))

    # Antialias with three more rays, only where neighbouring pixels differ.
    gradient = np.gradient(colour.reshape(3, *shape), axis=(1, 2))  # (2, 3, H, W)
    contrast = np.abs(gradient).sum(axis=0).max(axis=0)  # (H, W)
    edges = np.flatnonzero(contrast > 0.04)
    dx = np.array([[-0.38], [0.1], [0.28]], np.float32)
    dy = np.array([[-0.1], [0.38], [-0.28]], np.float32)
    rays = camera.rays((x[edges] + dx).ravel(), (y[edges] + dy).ravel())  # (3, 3 * edges)
    samples, _ = shade(things, textures, lamp, camera.eye, rays)
    samples = samples.reshape(3, 3, -1)  # (channels, samples, edges)
    colour[:, edges] = (colour[:, edges] + samples.sum(axis=1)) / 4

    if camera.fisheye:  # the lens's circle falls short of the corners
        r = np.hypot(2 * x - camera.width, 2 * y - camera.height) / camera.width
        rim = ((1.3 - r) * 12).clip(0, 1)
        vignette = 1 - 0.12 * r * r
        colour *= rim * vignette
        ids[r > 1.28] = 0
    picture = (colour.T.clip(0, 1) * 255).astype(np.uint8)  # (H * W, 3)
    return picture.reshape(*shape, 3), ids.reshape(shape)
