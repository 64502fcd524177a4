"""Whatever a forward pass carries into the next is rolled back, and constants cost nothing."""

import pytest
import torch
from support.problem import bad_batch, batch
from support.torch_runs import loss_fn, make_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep import SAM, Backoff, Fixed
from halfstep.torch import Trainer

LARGE = 2**17


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("small", torch.zeros(4))
        self.register_buffer("large", torch.zeros(LARGE, 4))
        self.register_buffer("rebound", torch.zeros(4))
        self.register_buffer("lazy", None)
        self.register_buffer("tiny_floats", torch.zeros(4).to(torch.float8_e4m3fn))
        self.teacher = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.attribute, self.history = torch.zeros(4), torch.zeros(0, 4)

    def forward(self, x):
        mean = x.mean(0)
        self.small += mean
        self.large.data[5] += mean
        self.rebound = self.rebound + mean
        self.lazy = mean if self.lazy is None else self.lazy + mean
        self.tiny_floats.copy_(mean)
        self.teacher.data.add_(mean)
        self.attribute = self.attribute + mean
        self.history = torch.cat([self.history, mean[None]])
        return x

    def everything(self):
        tensors = [*self.buffers(), self.teacher, self.attribute, self.history]
        return [tensor.float().numpy().tobytes() for tensor in tensors]


def trainer_of(first, **options):
    model = nn.Sequential(first, make_model())
    return Trainer(loss_fn, model, torch.optim.SGD(model[1].parameters(), 0.01), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rule": Fixed(64)},
        {"rule": Fixed(64), "sam": SAM()},
        {"rule": Backoff(2.0**24, backoff_factor=2.0**-8), "retries": 2},
    ],
    ids=["skip", "sam", "retry"],
)
def test_only_applied_passes_leave_a_trace(options):
    expected, trainer = Remembers(), trainer_of(Remembers(), **options)
    for data in (bad_batch(), batch(0), bad_batch(), batch(1), bad_batch(), batch(2)):
        trainer.step(data)
    for seed in range(3):
        expected(torch.as_tensor(batch(seed)[0]))
    assert trainer.model[0].everything() == expected.everything()


def test_a_large_constant_is_not_copied():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view and "lazy" not in str(func):
                self.largest = max(self.largest, result.numel())
            return result

    first = nn.Identity()
    first.register_buffer("table", torch.ones(LARGE, 4))
    address, trainer = first.table.data_ptr(), trainer_of(first)
    with Sizes() as sizes:
        for data in (batch(), bad_batch(), batch()):
            trainer.step(data)
    assert 0 < sizes.largest < LARGE
    assert first.table.data_ptr() == address


def test_lists_are_split_along_with_the_tensors():
    seen = []

    def loss(model, data):
        seen.append((data["texts"], len(data["tensors"][0]), data["shape"]))
        return loss_fn(model, data["tensors"])

    model = make_model()
    trainer = Trainer(loss, model, torch.optim.SGD(model.parameters()), accumulation_steps=2)
    trainer.step({"tensors": batch(examples=4), "texts": [*"abcd"], "shape": (1, 2, 3, 4)})
    assert seen == [(["a", "b"], 2, (1, 2, 3, 4)), (["c", "d"], 2, (1, 2, 3, 4))]
