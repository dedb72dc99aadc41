import subprocess
import sys

import pytest
from conftest import ROOT, run

from common.errors import UserError
from scripts.__main__ import COMMANDS, main


def help_of(script, capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        run(script, *flags, "--help")
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("script", [name for name in COMMANDS if name != "compare"])
def test_every_command_explains_itself_and_names_a_mistyped_flag(script, capsys):
    assert "--out" in help_of(script, capsys)
    with pytest.raises(UserError, match="did you mean --overwrite"):
        run(script, "--overwirte")


@pytest.mark.parametrize(
    "script, of_ccmp, of_xtrack",
    [
        ("train", "--cells", "--rank"),
        ("predict", "--ttt-steps", "--guidance"),
        ("evaluate", "--ttt-steps", "--guidance"),
    ],
)
def test_help_shows_only_the_chosen_methods_flags(script, of_ccmp, of_xtrack, capsys):
    ccmp = help_of(script, capsys)
    xtrack = help_of(script, capsys, "--method", "xtrack")
    assert of_ccmp in ccmp and of_xtrack not in ccmp and "diptych's height" not in ccmp
    assert of_xtrack in xtrack and of_ccmp not in xtrack and "diptych's height" in xtrack


def test_a_checkouts_command_renders_without_loading_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "scripts/__main__.py"]
    flags = ["scenes", "--count", "1", "--scale", "0.1"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert "wrote 1 scenes" in done.stdout and "numpy" in done.stderr and "torch" not in done.stderr


def test_an_unknown_command_gets_the_list(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["crossview", "model"])
    with pytest.raises(SystemExit, match="usage: crossview {predict,"):
        main()
