import pytest
from helpers import coded_scene

from formats.record import Split
from scoring.absent import with_strangers


@pytest.mark.parametrize("count", [2, 4])
def test_asked_elsewhere_each_query_has_one_absent_twin_in_another_scene(count):
    cameras = "ego", "exo", "top"
    scenes = [coded_scene(n, cameras=cameras, hidden=(2,)) for n in range(count)]
    shown, absent = [], []
    for scene in with_strangers(Split("", "folders", scenes)).scenes:
        for q in scene.queries():
            here, there = (scene.views[c](q.frame)[0, 0, 0] for c in (q.source, q.target))
            assert scene.tracks["1"][q.target].shows(q.frame) == (here == there)
            (shown if here == there else absent).append((here, *q[1:]))
    assert sorted(shown) == sorted(absent) and len(shown) == count * (6 * 8 - 4)
