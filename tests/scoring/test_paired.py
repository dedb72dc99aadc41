from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import VECTORS, run
from helpers import coded_scene

from common.errors import UserError
from common.files import read_json
from scoring.paired import compare, standard_error, write_rows
from scoring.photos import question


def write(name, ious_by_scene, area=0.1, method="photos", **changes):
    rows = []
    for number, ious in enumerate(ious_by_scene):
        scene = replace(coded_scene(number), **changes)
        for frame, iou in enumerate(ious):
            rows.append(question(scene, 'a, "b"', "ego", "exo", frame) | {"area": area, "iou": iou})
    write_rows(Path(name), method, rows)
    return Path(name)


def test_queries_are_paired_and_repeating_a_scenes_queries_does_not_shrink_the_error(capsys):
    for repeats in (1, 50):
        a = write("a", [[iou] * repeats for iou in (0.1, 0.5, 0.6)])
        b = write("b", [[iou] * repeats for iou in (0.2, 0.7, 0.9)])
        assert compare(a, b)["iou"] == pytest.approx((0.4, 0.6, 0.2, 0.1 / 3**0.5, 3 * repeats, 3))
    run("compare", a, b)
    assert "0.4000   0.6000  +0.2000   0.0577      150        3" in capsys.readouterr().out


def test_the_error_is_the_spread_over_fresh_scenes_of_unequal_size():
    rng = np.random.default_rng(0)
    scene = np.repeat(np.arange(20), rng.integers(1, 30, 20))
    draws = [rng.normal(size=20)[scene] + rng.normal(size=len(scene)) for _ in range(1000)]
    errors = [standard_error(changes, scene) for changes in draws]
    assert np.mean(errors) == pytest.approx(np.mean(draws, axis=1).std(), rel=0.1)


def test_scenes_of_one_recording_give_no_error():
    a = write("a", [[0.1], [0.2]], cut_from="one")
    b = write("b", [[0.3], [0.9]], cut_from="one")
    assert compare(a, b)["iou"].error is None


def test_runs_that_cannot_be_paired_are_refused():
    a = write("a", [[0.1], [0.2]])
    write("two methods", [[0.1]], method="joint")
    for other, cause in [
        (write("fewer", [[0.1]]), "differ in their queries"),
        (write("other masks", [[0.1], [0.2]], area=0.2), "true masks"),
        (write("two methods", [[0.1]]), "several methods"),
        (Path("nowhere"), "holds no scores"),
        (VECTORS / "mini_expected.json", "not a file of scores"),
    ]:
        with pytest.raises(UserError, match=cause):
            compare(a, other)


@pytest.mark.parametrize("kind", ["photos", "videos"])
def test_the_rows_add_up_to_the_runs_figures(kind, clips):
    flags = ["--score", VECTORS / "mini_submission.json", "--truth", VECTORS / "mini_gt.json"]
    if kind == "videos":
        flags = ["--method", "xtrack", "--data", clips, "--objects", 1, "--size", 32]
    run("evaluate", *flags, "--out", "out")
    figures = read_json(Path("out/metrics.json"))["ego-exo"]
    if kind == "videos":
        figures["query_view_jf"] = figures["query_view"]["jf"]
    differences = compare(Path("out"), Path("out"), "ego-exo")
    assert len(differences) >= 6
    for measure, difference in differences.items():
        assert difference.a == pytest.approx(figures[measure])
