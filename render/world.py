"""One scene as a function of time: a person walks round a table and carries something off it.

They wear the `ego` camera, and the `exo` camera watches from across the room. Their arm and body
hide objects in both views, their gaze wanders, and what they carry can leave either view.

Two stories add the cases on which trackers fail. In "visitor", someone blocks the exo camera at
first, so objects appear in it late. In "turn", the wearer also looks away before the visitor
leaves, so both cameras never see those objects at once.
"""

from typing import NamedTuple

import numpy as np

from render.props import PATTERNS, PROPS, Colour, any_colour, build_prop, hsv, limb, paint
from render.rays import Camera, Part, Shape, Thing, photograph, turn_about_z, unit

TABLE = np.array([0.55, 0.38, 0.75])  # half its length, half its width, and its height
SPOTS = [(x, y) for x in (-0.39, -0.13, 0.13, 0.39) for y in (-0.24, 0, 0.24)]
STORIES = ("plain", "visitor", "turn")
UP = np.array([0.0, 0.0, 1.0])


class Prop(NamedTuple):
    """An object on the table."""

    parts: list[Part]  # standing at the origin
    heading: float
    position: np.ndarray


def solid(shape: Shape, centre: object, half: object, texture: int, top: float = 1.0) -> Part:
    return Part(shape, np.diag(np.array(half, float)), np.array(centre, float), texture, top)


def around(angle: float) -> np.ndarray:
    """The level unit vector at this bearing."""
    return np.array([np.cos(angle), np.sin(angle), 0.0])


def pulse(time: float, start: float, end: float, ramp: float) -> float:
    """Rises from 0 to 1 after `start` and is back at 0 by `end`, every ten seconds."""
    rising = (time % 10 - start) / ramp
    falling = (end - time % 10) / ramp
    return float(np.clip(min(rising, falling), 0, 1))


class World:
    def __init__(self, rng: np.random.Generator, story: str = "plain") -> None:
        self.rng = rng
        self.story = story
        self.textures: list[np.ndarray] = []
        self.furniture = self.furnish()
        self.objects = self.lay_table()
        self.lamp = rng.uniform([-1.2, -1.2, 2.3], [1.2, 1.2, 2.8])
        self.shirt = self.texture(rng.choice(["plain", "stripes"]), any_colour(rng))
        self.trousers = self.texture("plain", hsv(0.6, 0.4, rng.uniform(0.2, 0.5)))
        skin_colour = hsv(0.06, rng.uniform(0.3, 0.55), rng.uniform(0.45, 0.95))
        self.skin = self.texture("plain", skin_colour)
        self.phases = rng.uniform(0, 2 * np.pi, 6)  # of the six sine waves that move the wearer
        self.rates = rng.uniform(0.6, 1.2, 6)
        bearing = rng.uniform(0, 2 * np.pi)
        self.exo = Camera(
            eye=around(bearing) * rng.uniform(1.5, 2.1) + UP * rng.uniform(1.35, 2.1),
            looks_at=rng.uniform([-0.15, -0.15, 0.78], [0.15, 0.15, 0.9]),
            width=640,
            height=360,
            degrees=rng.uniform(42, 60),
        )
        self.stance = bearing + rng.choice([-1, 1]) * rng.uniform(1.0, 2.6)
        self.coat = self.texture("plain", any_colour(rng))
        towards_wearer = around(self.stance)
        self.carried = int(np.argmax([prop.position @ towards_wearer for prop in self.objects]))

    def texture(self, pattern: str, ground: Colour, ink: Colour | None = None) -> int:
        """Paints a new one, and returns its number."""
        self.textures.append(paint(self.rng, pattern, ground, ink or any_colour(self.rng)))
        return len(self.textures) - 1

    def furnish(self) -> list[Thing]:
        rng = self.rng
        wall_colour = hsv(rng.random(), 0.12, rng.uniform(0.7, 0.95))
        walls = self.texture("posters", wall_colour, (60, 50, 45))
        hue = rng.random()
        value = rng.uniform(0.4, 0.8)
        floor = self.texture("tiles", hsv(hue, 0.12, value), hsv(hue, 0.16, value * 0.85))
        wood_colour = hsv(rng.uniform(0.06, 0.11), rng.uniform(0.3, 0.6), rng.uniform(0.55, 0.92))
        wood = self.texture("wood", wood_colour)
        cloth_pattern = rng.choice(["plain", "tiles"])
        cloth = self.texture(cloth_pattern, hsv(hue, 0.04, 0.92), hsv(hue, 0.2, 0.85))

        room = [
            solid("box", (0, 0, 1.4), (3, 3, 1.6), walls),
            solid("box", (0, 0, -1), (3, 3, 1), floor),
        ]
        x, y, z = TABLE
        finish = wood if rng.random() < 0.65 else cloth
        top = solid("box", (0, 0, z - 0.02), (x, y, 0.02), finish)
        things = [Thing(room), Thing([top])]
        half_leg = z / 2 - 0.02
        for corner_x, corner_y in [(-x, -y), (-x, y), (x, -y), (x, y)]:
            centre = (0.88 * corner_x, 0.88 * corner_y, half_leg)
            leg = solid("box", centre, (0.03, 0.03, half_leg), wood)
            things.append(Thing([leg]))
        for angle in rng.uniform(0, 2 * np.pi, 6):  # cupboards and crates along the walls
            half = rng.uniform([0.15, 0.2, 0.15], [0.25, 0.5, 0.5])
            paintwork = self.texture(rng.choice(["wood", "label"]), hsv(rng.random(), 0.3, 0.7))
            crate = solid("box", (2.6, 0, half[2]), half, paintwork)
            things.append(Thing([crate.moved(turn_about_z(angle), np.zeros(3))]))
        return things

    def lay_table(self) -> list[Prop]:
        """Six to ten objects. Look-alikes share a shape, not a finish."""
        rng = self.rng
        objects = []
        designs: list[tuple[str, np.ndarray, str, Colour]] = []
        spots = rng.permutation(SPOTS)
        count = rng.integers(6, 11)
        for number, spot in enumerate(spots[:count]):
            kind = rng.choice(list(PROPS))
            pattern = rng.choice(PATTERNS)
            stretch = rng.uniform(0.85, 1.15, 3) * rng.uniform(0.85, 1.35)
            colour = any_colour(rng)
            if number in (1, 3):  # the same thing in another colour
                kind, stretch, pattern, first = designs[-1]
                while np.abs(np.subtract(colour, first)).max() < 90:
                    colour = any_colour(rng)
            if number == 5:  # the same thing and colour, with another pattern
                kind, stretch, other, colour = designs[-1]
                pattern = rng.choice([p for p in PATTERNS if p != other])
            designs.append((kind, stretch, pattern, colour))
            body = self.texture(pattern, colour)
            trim = self.texture("plain", any_colour(rng))
            parts = build_prop(PROPS[kind], stretch, (body, trim))
            position = self.near(spot)
            heading = rng.uniform(0, 2 * np.pi)
            objects.append(Prop(parts, heading, position))
        return objects

    def near(self, spot: np.ndarray) -> np.ndarray:
        x, y = spot + self.rng.uniform(-0.035, 0.035, 2)
        return np.array([x, y, TABLE[2]])

    def body(self, shirt: int, rotation: np.ndarray, feet: np.ndarray) -> Thing:
        """A person, without the arm that reaches."""
        torso = solid("ball", (0.04, 0, 0.97), (0.12, 0.2, 0.27), shirt)
        shoulder = solid("ball", (0, 0.17, 1.1), (0.055, 0.055, 0.055), shirt)
        hanging_arm = solid("ball", (0.02, -0.2, 0.93), (0.045, 0.045, 0.22), shirt)
        head = solid("ball", (0, 0, 1.32), (0.09, 0.085, 0.105), self.skin)
        parts = [torso, shoulder, hanging_arm, head]
        for y in (-0.08, 0.08):
            parts.append(solid("cone", (0.04, y, 0.42), (0.05, 0.05, 0.42), self.trousers, 1.6))
        return Thing([part.moved(rotation, feet) for part in parts])

    def arm(self, shoulder: np.ndarray, hand: np.ndarray, side: np.ndarray) -> Thing:
        elbow = (shoulder + hand) / 2 + 0.07 * side - 0.02 * UP
        parts = [
            limb(shoulder, elbow, 0.045, self.shirt),
            limb(elbow, hand, 0.03, self.skin),
            solid("ball", elbow, (0.036, 0.036, 0.036), self.shirt),
            solid("ball", hand, (0.042, 0.042, 0.028), self.skin),
        ]
        return Thing(parts)

    def visitor(self, time: float) -> Thing:
        """Stands before the exo camera, then steps aside, away from the wearer."""
        bearing = np.arctan2(self.exo.eye[1], self.exo.eye[0])
        aside = -np.sign(self.stance - bearing) * 1.3 * pulse(time, 1.5, 8.5, 1.5)
        feet = 0.82 * around(bearing) + aside * around(bearing + np.pi / 2)
        return self.body(self.coat, 1.15 * turn_about_z(bearing), feet)

    def at(self, time: float) -> tuple[list[Thing], dict[str, Camera]]:
        """Everything in the room, and both cameras, after `time` seconds."""
        walk, reach, pan, tilt, roll, lean = np.sin(self.phases + self.rates * time)
        angle = self.stance + 0.5 * walk
        out = around(angle)  # from the table to the wearer
        side = around(angle + np.pi / 2)
        feet = out * (TABLE + [0.22, 0.22, 0])
        head = feet - out * 0.24 + UP * (1.2 + 0.07 * lean)

        things = list(self.furniture)
        lift = max(0.0, reach) ** 2
        for number, (parts, heading, position) in enumerate(self.objects):
            if number == self.carried:  # up, then away to the person's side, and back
                up = UP * 0.16 * min(1, 5 * lift)
                away = lift * (0.55 * side + 0.3 * out)
                position = position + up + away
                heading = heading + 2 * lift
                hand = position + 0.08 * unit(out + side) + 0.05 * UP
            placed = [part.moved(turn_about_z(heading), position) for part in parts]
            things.append(Thing(placed, id=number + 1))

        shoulder = feet + 0.17 * side + 1.1 * UP
        hand = hand + max(0.0, -reach) * (0.16 * UP - 0.25 * side)  # an idle hand hovers
        things.append(self.arm(shoulder, hand, side))
        things.append(self.body(self.shirt, turn_about_z(angle), feet))
        if self.story != "plain":
            things.append(self.visitor(time))

        gaze = TABLE[2] * UP + 0.3 * pan * side + (0.14 + 0.08 * tilt) * out
        if self.story == "turn":  # up, towards the far wall
            gaze = gaze + pulse(time, 0.5, 9.5, 0.9) * (0.75 * UP - 0.1 * out + 0.2 * side)
        ego = Camera(head, gaze, 384, 384, degrees=84, fisheye=True, roll=0.25 * roll)
        return things, {"ego": ego, "exo": self.exo}

    def shoot(self, time: float, scale: float = 1.0) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each camera's picture and object ids. scale: of the pictures' sides."""
        things, cameras = self.at(time)
        textures = np.stack(self.textures)
        return {
            name: photograph(things, textures, self.lamp, camera.scaled(scale))
            for name, camera in cameras.items()
        }
