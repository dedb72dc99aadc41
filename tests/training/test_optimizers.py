import torch
from torch.optim import Muon
from torch.utils._python_dispatch import TorchDispatchMode

from training.optimizers import MuonWithoutBf16


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "mm" in operation.__name__:
            self.dtypes.add(args[0].dtype)
        return operation(*args, **kwargs or {})


def test_muon_takes_the_same_steps_without_a_product_in_bfloat16():
    gradients = torch.randn(3, 48, 16)
    weights, dtypes = [], []
    for kind in (Muon, MuonWithoutBf16):
        weight = torch.zeros(48, 16, requires_grad=True)
        optimizer = kind([weight])
        with Products() as products:
            for weight.grad in gradients.clone():
                optimizer.step()
        weights.append(weight.detach())
        dtypes.append(products.dtypes)
    assert dtypes == [{torch.bfloat16}, {torch.float32}]
    assert (weights[0] - weights[1]).norm() < 0.03 * weights[0].norm()
