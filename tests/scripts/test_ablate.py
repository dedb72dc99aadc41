import json
import re
from pathlib import Path

import pytest
from conftest import run

import evaluate
import train
from common.errors import UserError
from scripts import ablate


@pytest.mark.parametrize("name", ablate.TABLES)
def test_every_row_is_made_of_flags_that_the_scripts_take(name, monkeypatch):
    table = ablate.TABLES[name]
    for training, scoring in table.rows.values():
        lines = [(f"{stage} {training}", train) for stage in table.stages]
        for line, script in [*lines, (f"{table.scoring} {scoring}", evaluate)]:
            monkeypatch.setattr("sys.argv", ["script", *line.split()])
            typed = script.parse_flags()
            for name in re.findall(r"--(?:no-)?(\S+)", line):
                assert name.replace("-", "_") in typed


def test_a_rows_change_is_paired_by_seed():
    seeds = [
        {"a": {"IoU": a, "change": 0}, "b": {"IoU": a + 0.1, "change": 0.1}}
        for a in (0.2, 0.4, 0.6)
    ]
    assert ablate.markdown(seeds).endswith("| b | 0.500 ± 0.200 | +0.100 ± 0.000 |")


def test_a_table_holds_what_its_commands_gave_and_resumes_after_a_failure(monkeypatch, capsys):
    table = ablate.TABLES["xtrack"]._replace(
        scenes="--count 1 --frames 2 --scale 0.2",
        stages=["--method xtrack --batch 2 --val-count 1 --data clips --val-data clips"],
        scoring="--method xtrack --objects 1",
        rows={"IV": ("", ""), "guided": ("", "--guidance 2"), "again": ("", "")},
    )
    monkeypatch.setitem(ablate.TABLES, "xtrack", table)
    flags = "--table", "xtrack", "--seeds", 1, "--steps", 1, "--out", "out"
    with pytest.raises(UserError, match=r"train failed in .*clips is not a folder"):
        run("ablate", *flags)
    run("scenes", *table.scenes.split(), "--out", "clips")
    capsys.readouterr()
    run("ablate", *flags)
    assert re.findall(r"crossview (\w+)", capsys.readouterr().out) == ["train", *["evaluate"] * 2]
    [figures] = json.loads(Path("out/table.json").read_text())
    scores = json.loads(Path("out/runs/seed-0/scores--guidance2/metrics.json").read_text())
    assert figures["guided"]["Target J&F"] == scores["all"]["jf"]
