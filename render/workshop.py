"""Another kind of scene, which no shipped model has seen: tools on a gaudy mat.

It stands for a user's own rig. The tools and the mat never change; their places, the room and the
cameras do. The mat is printed in the colours of the tools' paint, which misleads the shipped model.
"""

import numpy as np
from PIL import Image, ImageDraw

from render.props import SIDE, Design, build_prop, hsv
from render.rays import Thing
from render.world import SPOTS, TABLE, UP, Prop, World, solid

STEEL = (185, 190, 198)
MAT = (70, 80, 85)
PAINTS = [hsv(i / 8, 0.8, 0.9) for i in range(8)]  # one for each tool
TOOLS: dict[str, Design] = {
    "hammer": [("box", (7, 0, 2), (2, 6, 2), 1, 1), ("box", (-2, 0, 1.5), (9, 1.2, 1.2), 1, 0)],
    "square": [("box", (0, -5, 1), (8, 1.5, 1), 1, 0), ("box", (-7, 0, 1), (1.5, 6, 1.1), 1, 1)],
    "nut": [("cup", (0, 0, 2), (4.5, 4.5, 2), 1, 0), ("cup", (0, 0, 2), (4, 4, 2), 1, 1)],
    "bolt": [("cone", (0, 0, 1), (4, 4, 1), 1, 0), ("cone", (0, 0, 6), (1.6, 1.6, 5), 1, 1)],
    "oil can": [("cone", (0, 0, 3), (5, 5, 3), 0.5, 0), ("cone", (0, 0, 10), (1, 1, 4), 0.4, 1)],
    "anvil": [("box", (0, 0, 2), (3, 2.5, 2), 1, 1), ("box", (1, 0, 5), (7, 2.8, 1.2), 1, 0)],
    "spanner": [
        ("box", (0, 0, 1), (8, 1.3, 1), 1, 0),
        ("cup", (-9, 0, 1), (2.6, 2.6, 1), 1, 1),
        ("cup", (9, 0, 1), (2.6, 2.6, 1), 1, 1),
    ],
    "clamp": [
        ("box", (0, -4, 1.5), (6, 1.2, 1.6), 1, 0),
        ("box", (-5, 0, 1.5), (1.2, 4, 1.5), 1, 1),
        ("box", (5, 0, 1.5), (1.2, 4, 1.5), 1, 1),
    ],
}


def printed_mat() -> np.ndarray:
    rng = np.random.default_rng(0)
    image = Image.new("RGB", (SIDE, SIDE), MAT)
    draw = ImageDraw.Draw(image)
    for colour in [*PAINTS, STEEL] * 6:
        x, y = rng.uniform(0, SIDE, 2)
        radius = rng.uniform(7, 16)
        corners = int(rng.integers(3, 7))
        draw.regular_polygon((x, y, radius), corners, fill=colour)
    return np.asarray(image)


class Workshop(World):
    def furnish(self) -> list[Thing]:
        self.textures.append(printed_mat())
        half = (0.97 * TABLE[0], 0.97 * TABLE[1], 0.001)
        mat = solid("box", TABLE[2] * UP, half, texture=len(self.textures) - 1)
        return [Thing([mat]), *super().furnish()]

    def lay_table(self) -> list[Prop]:
        steel = self.texture("plain", STEEL)
        spots = self.rng.permutation(SPOTS)
        objects = []
        for tool, colour, spot in zip(TOOLS.values(), PAINTS, spots, strict=False):
            paintwork = self.texture("plain", colour)
            parts = build_prop(tool, np.ones(3), (paintwork, steel))
            heading = self.rng.uniform(0, 2 * np.pi)
            objects.append(Prop(parts, heading, self.near(spot)))
        return objects
