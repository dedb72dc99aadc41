import pytest

from common.runtime import Runtime
from training.loader import micro_batches


@pytest.mark.parametrize(("count", "world"), [(256, 8), (8, 3), (2, 8)])
def test_the_ranks_share_a_batch_exactly(count, world):
    parts = [
        p for rank in range(world) for p in micro_batches(count, 2, Runtime(rank=rank, world=world))
    ]
    assert [i for part in parts for i in part] == list(range(count)) and max(map(len, parts)) <= 2
