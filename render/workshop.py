"""Another kind of scene, which no shipped model has seen: tools on a gaudy mat.

It stands for a user's own rig. The tools and the mat never change; their places, the room and the
cameras do. The mat is printed in the colours of the tools' paint, which misleads the shipped model.
"""

import numpy as np
from PIL import Image, ImageDraw

from render.props import SIDE, Design, build_prop, hsv
from render.rays import Part, Thing
from render.world import SPOTS, TABLE, UP, World, solid

STEEL, MAT = (185, 190, 198), (70, 80, 85)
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
        *[("cup", (x, 0, 1), (2.6, 2.6, 1), 1, 1) for x in (-9, 9)],
    ],
    "clamp": [
        ("box", (0, -4, 1.5), (6, 1.2, 1.6), 1, 0),
        *[("box", (x, 0, 1.5), (1.2, 4, 1.5), 1, 1) for x in (-5, 5)],
    ],
}


def printed_mat() -> np.ndarray:
    rng, image = np.random.default_rng(0), Image.new("RGB", (SIDE, SIDE), MAT)
    for colour in [*PAINTS, STEEL] * 6:
        circle = (*rng.uniform(0, SIDE, 2), rng.uniform(7, 16))
        ImageDraw.Draw(image).regular_polygon(circle, int(rng.integers(3, 7)), fill=colour)
    return np.asarray(image)


class Workshop(World):
    def furnish(self) -> list[Thing]:
        self.textures.append(printed_mat())
        mat = solid("box", TABLE[2] * UP, (*TABLE[:2] * 0.97, 0.001), len(self.textures) - 1)
        return [Thing([mat]), *super().furnish()]

    def lay_table(self) -> list[tuple[list[Part], float, np.ndarray]]:
        steel, objects = self.texture("plain", STEEL), []
        for tool, colour, spot in zip(
            TOOLS.values(), PAINTS, self.rng.permutation(SPOTS), strict=False
        ):
            parts = build_prop(tool, np.ones(3), (self.texture("plain", colour), steel))
            objects.append((parts, self.rng.uniform(0, 2 * np.pi), self.near(spot)))
        return objects
