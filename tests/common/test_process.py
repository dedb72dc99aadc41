"""startup.py, errors.py and runtime.py: how a command begins and ends."""

import subprocess
import sys

import pytest
import torch
from conftest import ROOT

from common.errors import UserError
from common.runtime import TORCHRUN, DeviceConfig, start

CTRL_C_AT_TORCH = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(self, name, *_):
        if name == "torch":
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def python(*words):
    line = [sys.executable, "-c", *words]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("line", ["train.py", "predict.py", "scripts/__main__.py explain"])
def test_ctrl_c_during_the_imports_is_one_line(line):
    done = python(CTRL_C_AT_TORCH, *line.split(), "--help")
    assert (done.returncode, done.stderr) == (130, "interrupted\n")


def test_a_name_that_is_not_utf_8_is_printed():
    done = python(
        "import os, sys; from common.errors import run_script;"
        "sys.stdout.reconfigure(errors='strict');"
        "run_script(lambda: print(os.fsdecode(b'K\\xfcche')))"
    )
    assert done.stdout == "K\\udcfcche\n"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("RANK=1", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1", "not below"),
        ("RANK=first", "not a number"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1", "no route.*GLOO_SOCKET_IFNAME"),
    ],
)
def test_ranks_that_cannot_form_a_group_are_refused(variables, cause, monkeypatch):
    def unreachable(backend, timeout):
        assert timeout.days > 30  # longer than any rank's share of a curation
        raise RuntimeError("no route")

    monkeypatch.setattr("torch.distributed.init_process_group", unreachable)
    for name in TORCHRUN:
        monkeypatch.delenv(name, raising=False)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(UserError, match=cause), start(DeviceConfig("cpu")):
        pass


def test_torch_running_out_of_memory_is_a_memory_error():
    with pytest.raises(MemoryError), start(DeviceConfig("cpu")):
        torch.empty(2**60, dtype=torch.uint8)
