from pathlib import Path

import pytest

from common.files import write_json
from formats.splits import DataConfig
from training.start import TrainFlags, tunes


@pytest.mark.parametrize("out", [None, Path("mine")])
def test_an_unfinished_stage_2_keeps_its_preset(out):
    flags, data = TrainFlags(stage=2), DataConfig((Path("rig"),))
    assert tunes(flags, data, out)
    settings = {"method": "ccmp", "stage": 2, "preset": "small", "data": ["rig"]}
    record = {"settings": settings, "outputs": []}
    write_json((out or Path("runs/train-ccmp-stage2")) / "run.json", record)
    assert not tunes(flags, data, out)
    assert tunes(flags, DataConfig((Path("another"),)), out)
