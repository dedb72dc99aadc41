"""Another kind of scene, which no shipped model has seen: steel tools on a printed mat.

It stands for a user's own rig. The tools and the mat never change; their places, the room and the
cameras do. The tools are all grey, so only their shapes tell them apart.
"""

import numpy as np

from render.props import Design, build_prop, paint
from render.rays import Part, Thing
from render.world import SPOTS, TABLE, UP, World, solid

STEEL, DARK, MAT, PRINT = (185, 190, 198), (95, 98, 105), (70, 110, 100), (150, 165, 165)
TOOLS: dict[str, Design] = {
    "hammer": [("box", (7, 0, 2), (2, 6, 2), 1, 1), ("box", (-2, 0, 1.5), (9, 1.2, 1.2), 1, 0)],
    "square": [("box", (0, -5, 1), (8, 1.5, 1), 1, 0), ("box", (-7, 0, 1), (1.5, 6, 1), 1, 0)],
    "nut": [("cup", (0, 0, 2), (4.5, 4.5, 2), 1, 1), ("cup", (0, 0, 2), (4, 4, 2), 1, 1)],
    "bolt": [("cone", (0, 0, 1), (4, 4, 1), 1, 0), ("cone", (0, 0, 6), (1.6, 1.6, 5), 1, 0)],
    "oil can": [("cone", (0, 0, 3), (5, 5, 3), 0.5, 1), ("cone", (0, 0, 10), (1, 1, 4), 0.4, 0)],
    "spanner": [
        ("box", (0, 0, 1), (8, 1.3, 1), 1, 0),
        *[("cup", (x, 0, 1), (2.6, 2.6, 1), 1, 0) for x in (-9, 9)],
    ],
    "clamp": [
        ("box", (0, -4, 1.5), (6, 1.2, 1.5), 1, 1),
        *[("box", (x, 0, 1.5), (1.2, 4, 1.5), 1, 1) for x in (-5, 5)],
    ],
    "anvil": [("box", (0, 0, 2), (3, 2.5, 2), 1, 0), ("box", (1, 0, 5), (7, 2.8, 1.2), 1, 0)],
}


class Workshop(World):
    def furnish(self) -> list[Thing]:
        self.textures.append(paint(np.random.default_rng(0), "dots", MAT, PRINT))
        mat = solid("box", TABLE[2] * UP, (*TABLE[:2] * 0.97, 0.001), len(self.textures) - 1)
        return [Thing([mat]), *super().furnish()]

    def lay_table(self) -> list[tuple[list[Part], float, np.ndarray]]:
        rng, finish = self.rng, (self.texture("plain", STEEL), self.texture("plain", DARK))
        return [
            (build_prop(tool, np.ones(3), finish), rng.uniform(0, 2 * np.pi), self.near(spot))
            for tool, spot in zip(TOOLS.values(), rng.permutation(SPOTS), strict=False)
        ]
