"""runs.py and flags.py."""

import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import run
from torch.utils.data import DataLoader, Dataset

from common import source as source_code
from common import written
from common.errors import UserError, run_script
from common.files import atomic, read_json, write_json
from common.runs import OutputConfig, open_run
from formats.journal import Journal


def put(path, text="ours"):
    with atomic(path) as partial:
        partial.write_text(text)


def write(text, out=None, overwrite=False, fail=False, inputs=()):
    with open_run(
        OutputConfig(out, overwrite), "job", {"text": text}, ["result"], inputs
    ) as folder:
        resumed = (folder / "result").exists()
        put(folder / "result", text)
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


def tree(folder):
    files = [path for path in Path(folder).rglob("[!.]*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def write_frames(count, outputs=("frames", "masks"), during=None):
    with open_run(OutputConfig(Path("out"), True), "job", {"count": count}, list(outputs)) as out:
        for i in range(count):
            put(out / f"frames/{i}.png")
        Journal(out / "frames/progress.jsonl", "heading").add("in place")
        if during:
            during()


def put_by_hand(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")


@pytest.mark.parametrize("name", ["masks/a.png", "frames/a.txt", "frames/a.jsonl", "frames/0.png"])
def test_overwrite_deletes_nothing_while_a_users_file_is_in_the_way(name):
    write_frames(2)
    put_by_hand(f"out/{name}")
    before = tree("out")
    with pytest.raises(UserError, match=f"{name} is not from a run"):
        write_frames(1)
    assert tree("out") == before
    Path("out", name).unlink()
    put_by_hand("out/frames/.DS_Store")
    write_frames(1)
    assert set(tree("out")) == {"run.json", "frames/0.png", "frames/progress.jsonl"}


def test_a_users_log_in_a_killed_runs_folder_is_not_taken_for_the_runs():
    def add_a_log_and_fail():
        put_by_hand("out/frames/mine.jsonl")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_frames(2, during=add_a_log_and_fail)
    write_frames(2)
    with pytest.raises(UserError, match=r"mine\.jsonl is not from a run"):
        write_frames(1)


def test_overwrite_knows_a_killed_runs_files_in_a_copy_and_spares_those_added_meanwhile():
    def add_a_file_and_die():
        put_by_hand("out/frames/notes.txt")
        shutil.copytree("out", "as killed", copy_function=shutil.copy)

    write_frames(2, during=add_a_file_and_die)
    write("a", Path("as killed"), overwrite=True)
    assert set(tree("as killed")) == {"run.json", "result", "frames/notes.txt"}


def test_without_a_list_of_its_files_only_a_runs_plain_files_are_replaced():
    record = {"settings": {}, "outputs": ["result", "frames", ".."], "finished": True}
    write_json(Path("out/run.json"), record)
    for name in ("out/result", "out/frames/0.png", "beside"):
        put_by_hand(name)
    write("a", Path("out"), overwrite=True)
    assert Path("out/result").read_text() == "a"
    assert Path("out/frames/0.png").exists() and Path("beside").exists()


def test_overwrite_reads_the_list_once_however_many_outputs_there_are(monkeypatch):
    write_frames(1, outputs=["frames", *"abc"])
    reads = []
    own_files = written.own_files
    monkeypatch.setattr(written, "own_files", lambda *args: reads.append(1) or own_files(*args))
    write("a", Path("out"), overwrite=True)
    assert len(reads) == 1 and not Path("out/frames").exists()


def test_overwrite_replaces_what_a_runs_worker_processes_wrote():
    for count in (2, 1):
        run("scenes", "--count", count, "--scale", 0.1, "--out", "out", "--overwrite")
    assert [path.name for path in Path("out").glob("scene-*")] == ["scene-0-0000"]


@pytest.mark.parametrize("given", ["data", "curated"])
@pytest.mark.parametrize("out", ["data", "data/scene/results", "link/results"])
def test_nothing_is_written_inside_the_data_or_the_dataset_behind_labels(given, out):
    Path("data").mkdir()
    Path("link").symlink_to("data")
    write_json(Path("curated/labels.json"), {"data": "../data"})
    with pytest.raises(UserError, match="would be written inside"):
        write("a", Path(out), overwrite=True, inputs=[Path(given)])
    assert not list(Path("data").iterdir())


def test_results_may_lie_beside_their_model_but_not_in_data_that_holds_runs():
    put_by_hand("trained/model.safetensors")
    write("a", Path("trained/scores"), inputs=[Path("trained")])
    with pytest.raises(UserError, match="would be written inside"):
        write("a", inputs=[Path()])


def test_the_record_has_each_state_of_the_source_and_an_edit_does_not_stop_a_resume(monkeypatch):
    put_by_hand("checkout/model.py")
    git = ["git", "-C", "checkout", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in ("init -q", "add .", "commit -q -m first"):
        subprocess.run([*git, *words.split()], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    monkeypatch.setattr(source_code, "ROOT", Path("checkout"))
    with pytest.raises(KeyboardInterrupt):
        write("a", Path("out"), fail=True)
    Path("checkout/model.py").write_text("edited")
    assert write("a", Path("out")) == (Path("out"), True)
    starts = read_json(Path("out/run.json"))["starts"]
    assert [(s["commit"], s["modified"]) for s in starts] == [(commit, False), (commit, True)]
