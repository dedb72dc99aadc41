import pytest
import torch

from training.state import TrainingState


def test_the_average_lags_the_weights_and_swaps_back():
    layer = torch.nn.Linear(1, 1, bias=False)
    state, seen = (
        TrainingState(layer, [torch.optim.AdamW(layer.parameters(), weight_decay=0)], 0.05),
        [],
    )
    for _ in range(2):
        layer.weight.sum().backward()
        state.update(lr=1.0)
        seen.append(layer.weight.item())
    with state.using_ema():
        assert layer.weight.item() == pytest.approx(0.05 * seen[0] + 0.95 * seen[1])
    assert layer.weight.item() == seen[1]
