"""The table of world.py from close by, with larger objects and nobody in the way.

The objects fill so much of the picture that a tiny DiT learns in minutes to match them.
"""

from render.rays import Camera, Thing, turn_about_z
from render.world import TABLE, UP, World, around

ENLARGED = 1.4


class StillLife(World):
    def at(self, time: float) -> tuple[list[Thing], dict[str, Camera]]:
        """The objects stand still, and the two cameras circle them in opposite directions."""
        things = list(self.furniture)
        for number, (parts, heading, position) in enumerate(self.objects):
            spot = position * (0.9, 1.1, 1)
            placed = [part.moved(ENLARGED * turn_about_z(heading), spot) for part in parts]
            things.append(Thing(placed, id=number + 1))

        middle = (TABLE[2] + 0.04) * UP
        ego_bearing = self.stance + 0.6 * self.rates[0] * time
        exo_bearing = self.phases[0] - 0.3 * self.rates[1] * time
        ego = Camera(middle + 0.5 * around(ego_bearing) + 0.65 * UP, middle, 384, 384, degrees=62)
        exo = Camera(middle + 0.75 * around(exo_bearing) + 0.6 * UP, middle, 640, 360, degrees=60)
        return things, {"ego": ego, "exo": exo}
