"""runs.py and flags.py."""

from pathlib import Path

import pytest
from conftest import run
from torch.utils.data import DataLoader, Dataset

from common.errors import UserError, run_script
from common.runs import OutputConfig, open_run


def write(text, out=None, overwrite=False, fail=False, inputs=()):
    with open_run(
        OutputConfig(out, overwrite), "job", {"text": text}, ["result"], inputs
    ) as folder:
        resumed = (folder / "result").exists()
        (folder / "result").write_text(text)
        if fail:
            raise KeyboardInterrupt
    return folder, resumed


def test_a_default_folder_resumes_its_own_run_or_takes_the_next_name():
    with pytest.raises(KeyboardInterrupt):
        write("a", fail=True)
    assert [write(text) for text in "baa"] == [
        (Path("runs/job-2"), False),
        (Path("runs/job"), True),
        (Path("runs/job-3"), False),
    ]


def test_only_overwrite_replaces_a_run_and_nothing_replaces_a_users_file():
    out = Path("out")
    write("a", out)
    (out / "notes").write_text("mine")
    for text, cause in [("a", "a finished run"), ("b", "its text differs")]:
        with pytest.raises(UserError, match=cause):
            write(text, out)
    for source in (out / "result", out):
        with pytest.raises(UserError, match="is an input"):
            write("b", out, overwrite=True, inputs=[source])
    assert (out / "result").read_text() == "a"
    assert write("b", out, overwrite=True) == (out, False) and (out / "notes").exists()
    Path("result").write_text("mine")
    with pytest.raises(UserError, match="not from a run"):
        write("a", Path(), overwrite=True)
    assert Path("result").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--stpes", 3], "did you mean --steps"),
        (["--steps", 0], "at least 1"),
        (["--lr", "nan"], "at least 0"),
        (["--stage", 5], "invalid choice"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    with pytest.raises(UserError, match=cause):
        run("train", *flags)


class Unreadable(Dataset):
    def __getitem__(self, index):
        raise UserError("a.jpg is cut short")


def test_a_refusal_from_a_loader_worker_is_one_line():
    with pytest.raises(SystemExit, match="^error: a.jpg is cut short$"):
        run_script(lambda: list(DataLoader(Unreadable(), sampler=[0], num_workers=1)))


def test_a_killed_run_resumes_even_if_its_command_said_overwrite():
    with pytest.raises(KeyboardInterrupt):
        write("a", Path("out"), overwrite=True, fail=True)
    assert write("a", Path("out"), overwrite=True) == (Path("out"), True)


def test_another_programs_record_is_left_alone():
    Path("run.json").write_text("[1]")
    with pytest.raises(UserError, match="another program"):
        write("a", Path(), overwrite=True)
