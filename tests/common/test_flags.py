from pathlib import Path

import pytest

from common.errors import UserError
from common.flags import parse
from common.runs import OutputConfig
from predict import PredictFlags


@pytest.fixture
def typed(monkeypatch):
    def parse_line(line):
        monkeypatch.setattr("sys.argv", ["predict", *line.split()])
        return parse("", PredictFlags, OutputConfig)

    return parse_line


def test_values_as_people_type_them(typed):
    assert typed("--point 260, 135 --box -5,120,284,149 --out=~/res") == {
        "point": "260,135",
        "box": "-5,120,284,149",
        "out": Path.home() / "res",
    }


def test_a_stray_value_is_told_how_to_be_typed(typed):
    with pytest.raises(UserError, match="135 belongs to no flag; join numbers with commas"):
        typed("--point 260 135")


@pytest.mark.parametrize(
    "line", ["--point 1,2 --point 3,4", "--target a --target=b", "--overwrite --no-overwrite"]
)
def test_a_flag_given_twice_is_refused(typed, line):
    with pytest.raises(UserError, match=f"{line.split()[0]} is given twice"):
        typed(line)
