"""What bench.py's figures rest on."""

import gc
import platform

import pytest
import torch

from errors import Refusal
from runtime import Runtime
from stopwatch import Row, agreement, clean_slate, measure


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the peak is read from /proc")
def test_an_earlier_row_does_not_count_towards_the_peak():
    def peak():
        return measure(lambda: torch.ones(1), 1, Runtime())[2]

    clean_slate()
    alone = peak()
    model = [torch.ones(25_000) for _ in range(4000)]  # 0.4 GB, in pieces that stay on the heap
    model.append(model)
    gc.collect()  # it is now as old as a model that has been timed
    pinned = torch.ones(25_000)  # so that the heap cannot simply shrink
    del model
    clean_slate()
    assert peak() < alone + 0.1
    del pinned


def test_a_row_fails_if_its_sides_disagree():
    row, ours = Row(None, None), torch.ones(8)
    assert agreement("row", row, ours, ours, Runtime()) == {"difference": 0}
    with pytest.raises(Refusal, match="differs"):
        agreement("row", row, ours, 1.01 * ours, Runtime())
