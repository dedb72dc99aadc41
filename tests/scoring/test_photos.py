import pytest
from helpers import coded_scene
from matplotlib.figure import Figure

from formats.record import Query, Split
from scoring.photos import Result, Score, list_lines, summarise, table
from scoring.report import draw_calibration, draw_report

SCENE = coded_scene(0)
SPLIT = Split("test", "folders", [SCENE])


def answer(source, target, confidence, iou=None):
    """Without an IoU, the object is absent."""
    query = Query(SCENE.name, 0, source, target, "1")
    if iou is None:
        return Result(query, {}, confidence, False, None)
    return Result(query, {}, confidence, True, Score(iou, 0.1, 0.5, 1, 2, 0.01))


RESULTS = [
    answer("ego", "exo", 0.9, iou=0.8),
    answer("ego", "exo", 0.5, iou=0.4),  # at the threshold, so called absent
    answer("ego", "exo", 0.1),
    answer("ego", "exo", 0.1),
    answer("ego", "exo", 0.7),
    answer("exo", "ego", 0.7, iou=0.6),
    answer("exo", "ego", 0.3)._replace(visible=None),  # not labelled
]
KEYS = "iou", "delivered_iou", "visible_recall", "absent_recall", "absent_queries", "va"


@pytest.mark.parametrize(
    ("way", "above", "expected"),
    [
        ("ego-exo", 0.5, [0.6, 0.4, 1 / 2, 2 / 3, 3, 7 / 12]),
        ("exo-ego", 0.5, [0.6, 0.6, 1, None, 0, 1]),
        ("all", 0.5, [0.6, 1.4 / 3, 2 / 3, 2 / 3, 3, 2 / 3]),
        ("all", 0.8, [0.6, 0.8 / 3, 1 / 3, 1, 3, 2 / 3]),
    ],
)
def test_a_visible_object_that_is_called_absent_delivers_nothing(way, above, expected):
    row = summarise(SPLIT, RESULTS, above)[way]
    assert [row[key] for key in KEYS] == pytest.approx(expected)


@pytest.mark.parametrize("above", [0.5, 0.8])
def test_calibration_takes_the_raw_confidence(above):
    calibration = summarise(SPLIT, RESULTS, above)["all"]["calibration"]
    assert [row["count"] for row in calibration["bins"]] == [2, 0, 1, 2, 1]
    error = (2 * 0.1 + 0.5 + 2 * 0.2 + 0.1) / 6
    assert calibration["expected_calibration_error"] == pytest.approx(error)


def test_labels_that_cannot_show_absence_give_no_figures_of_it():
    split = Split("test", "folders", [SCENE], knows_absence=False)
    row = summarise(split, RESULTS)["all"]
    assert row["absent_recall"] is None
    assert row["calibration"] is None
    assert row["visible_recall"] == pytest.approx(2 / 3)


def test_the_table_shows_what_is_delivered():
    lines = table(summarise(SPLIT, RESULTS)).splitlines()
    assert "           delivered IoU   visible found  absent refused" in lines
    assert "ego-exo           0.4000          0.5000          0.6667  2 visible, 3 absent" in lines
    assert max(map(len, lines)) <= 100


def test_a_long_list_is_broken_between_entries():
    assert list_lines("IoU:", ["a 1", "b 2", "c 3"], width=14) == ["IoU: a 1, b 2,", "  c 3"]


def test_the_diagram_has_a_point_and_a_count_for_each_bin_in_use():
    axes = Figure().add_subplot()
    draw_calibration(axes, summarise(SPLIT, RESULTS)["all"]["calibration"])
    diagonal, curve = axes.lines
    assert diagonal.get_xydata().tolist() == [[0, 0], [1, 1]]
    assert curve.get_xydata().tolist() == [[0.1, 0], [0.5, 1], [0.7, 0.5], [0.9, 1]]
    assert [text.get_text() for text in axes.texts] == ["2", "1", "2", "1"]


def test_a_report_is_drawn_even_if_nothing_could_be_scored(tmp_path):
    draw_report(tmp_path / "report.png", SPLIT, summarise(SPLIT, []), [], pictures=True)
    assert (tmp_path / "report.png").exists()
