"""A small ray tracer: textured balls, boxes and cones under one lamp.

Lengths are metres and z is up. Arrays of points and directions are (3, N).
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

Shape = Literal["ball", "box", "cone", "cup"]  # a cup is a cone with its top left open
FAR = np.float32(1e9)


@dataclass(frozen=True)
class Part:
    """A shape that fills [-1, 1]^3, carried into the world by x -> axes @ x + centre."""

    shape: Shape
    axes: np.ndarray  # (3, 3)
    centre: np.ndarray  # (3,)
    texture: int
    top: float = 1.0  # a cone's radius at its top; 1 makes a cylinder

    def moved(self, turn: np.ndarray, shift: np.ndarray) -> "Part":
        return replace(self, axes=turn @ self.axes, centre=turn @ self.centre + shift)


@dataclass(frozen=True)
class Thing:
    parts: list[Part]
    id: int = 0  # its value in the masks

    def ball(self) -> tuple[np.ndarray, float]:
        """Centre and radius of a ball that holds it."""
        centre = np.mean([part.centre for part in self.parts], axis=0)
        reach = [
            np.linalg.norm(p.centre - centre) + np.linalg.norm(p.axes) * max(1, p.top)
            for p in self.parts
        ]
        return centre, float(max(reach))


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
        width, height = (2 * round(side * scale / 2) for side in (self.width, self.height))
        return replace(self, width=width, height=height)  # H.264 needs even sides

    def rays(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Unit directions (3, N) through points of the picture, given in pixels."""
        u, v = (2 * x - self.width) / self.width, (2 * y - self.height) / self.width
        half = float(np.radians(self.degrees)) / 2
        if self.fisheye:  # the angle off the axis grows with the distance from the middle
            r = np.hypot(u, v) + 1e-9
            local = np.stack([u / r * np.sin(r * half), v / r * np.sin(r * half), np.cos(r * half)])
        else:
            local = unit(np.stack([u, v, np.full_like(u, 1 / np.tan(half))]))
        ahead = unit(self.looks_at - self.eye)
        right = unit(np.cross(ahead, [0, 0, 1]))
        basis = np.stack([right, np.cross(ahead, right), ahead], axis=1) @ turn_about_z(self.roll)
        return transform(basis, local)


def unit(v: np.ndarray) -> np.ndarray:
    return v / np.sqrt((v * v).sum(axis=0) + 1e-18)


def transform(matrix: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("...j,jn->...n", matrix.astype(np.float32), v)  # on one thread, unlike @


def turn_about_z(angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def to_local(part: Part, origin: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inverse = np.linalg.inv(part.axes)
    return (inverse @ (origin - part.centre)).astype(np.float32)[:, None], transform(inverse, rays)


def intersect(part: Part, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """How far each ray travels before it meets the part's surface: (N,), FAR for a miss."""
    o, d = to_local(part, origin, rays)
    if part.shape == "box":
        low, high = (-1 - o) / d, (1 - o) / d
        enter, leave = np.minimum(low, high).max(axis=0), np.maximum(low, high).min(axis=0)
        return np.where((enter < leave) & (leave > 0), np.where(enter > 0, enter, leave), FAR)
    skip = -(o * d).sum(axis=0) / (d * d).sum(axis=0)  # solving from nearby keeps float32 exact
    o = o + skip * d
    slope = float(part.top - 1) / 2  # a cone's radius at height z is 1 + slope * (z + 1)
    radius, growth = 1 + slope * (o[2] + 1), slope * d[2]
    if part.shape == "ball":
        a, b, c = (d * d).sum(axis=0), 0 * skip, (o * o).sum(axis=0) - 1
    else:
        a = d[0] ** 2 + d[1] ** 2 - growth**2
        b = o[0] * d[0] + o[1] * d[1] - radius * growth
        c = o[0] ** 2 + o[1] ** 2 - radius**2
    root = np.sqrt(b * b - a * c)  # NaN for a miss, which fails every test below
    hits = [(t, abs(o[2] + t * d[2]) <= 1) for t in ((-b - root) / a, (-b + root) / a)]
    for z in {"ball": (), "cone": (-1, 1), "cup": (-1,)}[part.shape]:
        t = (z - o[2]) / d[2]
        hits.append((t, np.hypot(o[0] + t * d[0], o[1] + t * d[1]) <= radius + t * growth))
    return np.min([np.where(ok & (t + skip > 0), t + skip, FAR) for t, ok in hits], axis=0)


def trace(
    things: list[Thing], origin: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each ray: the distance to the first part that it meets, and that part's number."""
    depth, which, number = np.full(rays.shape[1], FAR), np.zeros(rays.shape[1], np.int16), 0
    for thing in things:
        centre, radius = thing.ball()
        tangent = float(((centre - origin) ** 2).sum() - radius**2)
        reach = tangent**0.5 if tangent > 0 else -np.inf
        near = np.flatnonzero(transform(centre - origin, rays) > reach)  # rays that meet its ball
        directions = rays.take(near, axis=1)
        for part in thing.parts:
            with np.errstate(divide="ignore", invalid="ignore"):
                t = intersect(part, origin, directions)
            closer = t < depth[near]
            depth[near[closer]], which[near[closer]] = t[closer], number
            number += 1
    return depth, which


def surface(part: Part, p: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Normals (3, N) and texture coordinates u, v in [-1, 1], at points in the part's own frame."""
    x, y, z = p[0], p[1], p[2]
    normal, u, v = p, np.arctan2(y, x) / np.pi, z
    if part.shape == "box":
        face = abs(p) == abs(p).max(axis=0)
        normal, u, v = p * face, np.where(face[0], y, x), np.where(face[2], y, z)
    elif part.shape != "ball":
        side = np.stack([x, y, np.hypot(x, y) * float(1 - part.top) / 2])
        cap = abs(z) > 0.998
        normal = np.where(cap, np.array([[0], [0], [1]], np.float32), side)
        u, v = u * ~cap, np.where(cap, 0.97, v)
    return unit(transform(np.linalg.inv(part.axes).T, normal)), u, v


def shade(
    things: list[Thing], textures: np.ndarray, lamp: np.ndarray, eye: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The colour (3, N) and the object id (N,) that each ray sees. things[0] is the room."""
    depth, which = trace(things, eye, rays)
    normal, colour = np.empty_like(rays), np.empty_like(rays)
    ids, side = np.zeros(len(depth), np.uint8), textures.shape[1]
    for number, (thing, part) in enumerate((t, p) for t in things for p in t.parts):
        if len(hit := np.flatnonzero(which == number)):
            o, d = to_local(part, eye, rays.take(hit, axis=1))
            normal[:, hit], u, v = surface(part, o + depth[hit] * d)
            column, row = (((1 + w) * side / 2).astype(int).clip(0, side - 1) for w in (u, -v))
            colour[:, hit], ids[hit] = (textures[part.texture, row, column].T / 255) ** 2, thing.id
    normal *= -np.sign((normal * rays).sum(axis=0))  # the inside of a cup faces the eye too
    points = eye.astype(np.float32)[:, None] + depth * rays

    from_lamp = points + 0.003 * normal - lamp.astype(np.float32)[:, None]
    light = unit(from_lamp)
    lit = trace(things[1:], lamp, light)[0] > (from_lamp * light).sum(axis=0)
    direct = lit * (-(normal * light).sum(axis=0)).clip(0)
    gloss = direct * (ids > 0) * (-(normal * unit(light + rays)).sum(axis=0)).clip(0.5) ** 48
    ambient = 0.42 + 0.1 * normal[2] - 0.14 * (normal * rays).sum(axis=0)
    for thing in (thing for thing in things if thing.id):  # each object hides some of the sky
        centre, radius = thing.ball()
        towards = centre.astype(np.float32)[:, None] - points
        squared = (towards * towards).sum(axis=0) + 1e-9
        hidden = (
            (normal * towards).sum(axis=0).clip(0) * 0.35 * radius**2 / (squared * np.sqrt(squared))
        )
        ambient *= 1 - hidden.clip(0, 0.6) * (ids != thing.id)
    return np.sqrt(colour * (ambient + 0.6 * direct) + 0.3 * gloss), ids


def photograph(
    things: list[Thing], textures: np.ndarray, lamp: np.ndarray, camera: Camera
) -> tuple[np.ndarray, np.ndarray]:
    """The picture (H, W, 3), and (H, W) the id of the object at the middle of each pixel."""
    shape = camera.height, camera.width
    y, x = np.indices(shape, np.float32).reshape(2, -1) + 0.5
    colour, ids = shade(things, textures, lamp, camera.eye, camera.rays(x, y))

    # Smooth the edges with three more rays, only where neighbouring pixels differ.
    picture = colour.reshape(3, *shape)
    edges = np.flatnonzero(np.abs(np.gradient(picture, axis=(1, 2))).sum(axis=0).max(axis=0) > 0.04)
    dx, dy = np.array([[-0.38, 0.1, 0.28], [-0.1, 0.38, -0.28]], np.float32)[..., None]
    rays = camera.rays((x[edges] + dx).ravel(), (y[edges] + dy).ravel())
    extra = shade(things, textures, lamp, camera.eye, rays)[0].reshape(3, 3, -1)
    colour[:, edges] = (colour[:, edges] + extra.sum(axis=1)) / 4

    if camera.fisheye:  # the lens's circle falls short of the corners
        r = np.hypot(2 * x - camera.width, 2 * y - camera.height) / camera.width
        colour *= ((1.3 - r) * 12).clip(0, 1) * (1 - 0.12 * r * r)
        ids[r > 1.28] = 0
    return (colour.T.clip(0, 1) * 255).astype(np.uint8).reshape(*shape, 3), ids.reshape(shape)
