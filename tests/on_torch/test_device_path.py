"""That a clean step does not wait on the device, tested without a GPU."""

import pytest
import torch
from support.problem import batch
from support.torch_runs import as_on_a_gpu, loss_fn, make_model
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep import SAM, Adaptive
from halfstep.torch import GradScaler, Trainer


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def reads(monkeypatch):
    """Every way to get a value to the host, counted."""
    seen = []
    for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *a, m=method, n=name, **k: seen.append(n) or m(*a, **k)
        )
    return seen


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("options", [{}, {"sam": SAM(), "accumulation_steps": 2, "clip_norm": 1.0}])
@as_on_a_gpu()
def test_with_a_fused_optimizer_the_trainer_reads_only_to_poll(reads, fused, options):
    model = make_model(batchnorm=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    trainer = Trainer(loss_fn, model, optimizer, rule=Adaptive(8), **options)
    trainer.step(batch())
    reads.clear()
    with Operations() as operations:
        for _ in range(24):
            trainer.step(batch())
    assert bool(reads or "_local_scalar_dense" in operations.names) != fused
    trainer.step(batch())
    assert reads


@pytest.mark.parametrize("devices", [["cuda:0"], ["cuda:0", "cuda:1"]])
def test_cuda_gradients_are_measured_by_batched_kernels_and_never_read(devices):
    """Fake CUDA tensors have no values, so a read would raise."""

    def kernels(tensors):
        scaler = GradScaler("cpu", rule=Adaptive(8))
        with FakeTensorMode():
            weights = [
                nn.Parameter(torch.ones(4, device=d)) for d in devices for _ in range(tensors)
            ]
            for weight in weights:
                weight.grad = torch.ones(4, device=weight.device)
            scaler.scale(torch.ones((), device=devices[0]))
            with Operations() as operations:
                scaler.unscale_(torch.optim.SGD(weights))
        return [name for name in operations.names if name != "device"]

    assert kernels(3) == kernels(30)
    assert kernels(3).count("_foreach_norm") == kernels(3).count("_foreach_mul_") == len(devices)
