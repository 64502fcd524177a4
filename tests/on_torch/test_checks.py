"""The checks of `heal=True` in PyTorch: what they leave alone, and what memory they take."""

import collections

import numpy as np
import pytest
import torch
from support import front_ends, messages
from support.problem import batch
from support.torch_device import DEVICE
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep
from halfstep import Fixed
from halfstep.torch import Trainer

pytestmark = pytest.mark.usefixtures("on_torch_device")

CALLS = 0


def count_in_a_global(module, args):
    global CALLS
    CALLS += 1


def mean_square(model, x):
    return (model(x).float() - 1).square().mean()


def trainer_of(model, loss_fn=mean_square):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return Trainer(loss_fn, model, torch.optim.SGD(trained, 1e-3), rule=Fixed(64), heal=True)


@pytest.mark.parametrize("start", front_ends.ON_TORCH)
def test_hooks_see_each_step_once(start):
    class Collector:
        def __init__(self):
            self.shapes = []

        def note(self, module, args, output):
            self.shapes.append(output.shape)

    counts = collections.Counter()
    gradients = []
    collector = Collector()
    in_closure = 0

    def count_in_a_closure(module, args):
        nonlocal in_closure
        in_closure += 1

    run = start(Fixed(64), heal=True)
    layer = run.model[-1]
    layer.register_forward_pre_hook(count_in_a_global)
    layer.register_forward_pre_hook(count_in_a_closure)
    layer.register_forward_hook(collector.note)
    layer.register_full_backward_hook(lambda *_: counts.update(["backward"]))
    layer.weight.register_hook(gradients.append)
    before = CALLS
    with torch.device("cpu"):
        run.steps([batch(0), batch(1)])
    seen = [CALLS - before, in_closure, len(collector.shapes), counts["backward"], len(gradients)]
    assert seen == [2] * 5


def test_a_loss_that_counts_its_steps_is_not_taken_to_be_wrong():
    steps = [0]

    def warmed_up(model, x):
        steps[0] += 1
        return mean_square(model, x) * steps[0]

    trainer = trainer_of(nn.Linear(8, 1), warmed_up)
    with messages.recorded() as caught:
        trainer.step(torch.randn(4, 8))
    assert (steps, caught) == ([1], [])


def test_a_layer_in_evaluation_mode_is_checked_in_that_mode():
    class OnlyEvaluates(nn.Linear):
        def forward(self, x):
            assert not self.training
            return super().forward(x)

    trainer = trainer_of(OnlyEvaluates(8, 1).eval())
    with messages.recorded():
        for _ in range(3):
            trainer.step(torch.randn(4, 8))
    assert trainer.status().applied_steps == 3


class SquaresInItsOwnDtype(nn.Module):
    """A norm that gives zeros, and no NaN, once its squares overflow."""

    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3)


def with_a_dead_norm(first):
    torch.manual_seed(0)
    return nn.Sequential(first, SquaresInItsOwnDtype(), nn.Linear(32, 1))


def test_a_norm_whose_squares_overflow_is_healed_behind_attention_with_dropout():
    """On an accelerator, the attention kernel's masks depend on the dtype."""

    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(32, 2, dropout=0.3, batch_first=True)
            self.out = nn.Linear(32, 32)

        def forward(self, x):
            return self.out(self.attention(x, x, x, need_weights=False)[0]) * 4e3

    torch.manual_seed(0)
    model = with_a_dead_norm(Attends())
    with pytest.warns(RuntimeWarning, match="Step 1: halfstep repaired"):
        trainer_of(model).step(torch.randn(4, 6, 32))
    assert halfstep.plan_of(model).layers
    assert model[0].attention.dropout == 0.3


def test_full_range_is_the_reference_where_float32_does_not_fit():
    class LargeInFloat32(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ in ("mm", "addmm") and args[-1].dtype == torch.float32:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return func(*args, **(kwargs or {}))

    model = with_a_dead_norm(nn.Linear(32, 32))
    model[2] = nn.Linear(32, 4)
    trainer = trainer_of(model)
    with LargeInFloat32(), pytest.warns(RuntimeWarning, match="(?s)out of memory.*full_range"):
        trainer.step(torch.randn(2, 32) * 2e3)
    assert halfstep.plan_of(model).rescaled_layers == ("<model>",)


class ByAddmm(nn.Linear):
    """As GPT-2 multiplies."""

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight.T)


class ByConvolution(nn.Conv1d):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, 1)

    def forward(self, x):
        return super().forward(x[..., None])[..., 0]


class ByEinsum(nn.Linear):
    def forward(self, x):
        return torch.einsum("bi,oi->bo", x, self.weight)


class Float32Bytes(TorchDispatchMode):
    """The most bytes of large float32 results that were alive at once."""

    def __init__(self):
        super().__init__()
        self.storages = {}
        self.most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            storage = result.untyped_storage()
            reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
            self.storages[reference] = storage.nbytes()
            self.storages = {ref: n for ref, n in self.storages.items() if not ref.expired()}
            self.most = max(self.most, sum(self.storages.values()))
        return result


@pytest.mark.parametrize("kind", [nn.Linear, ByAddmm, ByConvolution, ByEinsum])
def test_a_check_and_a_heal_hold_no_float32_copy_of_a_frozen_base(kind):
    torch.manual_seed(0)
    base = nn.Sequential(*(kind(256, 256) for _ in range(12))).half().requires_grad_(False)
    model = nn.Sequential(nn.Linear(4, 256), base, nn.LayerNorm(256), nn.Linear(256, 1))
    base_in_float32 = 4 * sum(weight.numel() for weight in base.parameters())
    trainer = trainer_of(model)
    x = torch.randn(2, 4)
    with Float32Bytes() as held, messages.recorded():
        trainer.step(x)
        trainer.step(x * 2e5)
    assert trainer.status().healed_steps == 1
    assert held.most < base_in_float32 / 3


def test_the_bytes_that_a_diagnosis_copies_to_the_host_do_not_grow_with_the_batch(monkeypatch):
    def copied(rows):
        sizes = []
        to_numpy = torch.Tensor.numpy

        def counted(tensor, **options):
            sizes.append(tensor.nbytes)
            return to_numpy(tensor, **options)

        torch.manual_seed(0)
        model = with_a_dead_norm(nn.Linear(32, 32))
        x = torch.randn(512, 32).repeat(rows // 512, 1) * 2e3
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "numpy", counted)
            assert halfstep.diagnose(model.to(DEVICE), x, mean_square).float32_layers
        return sum(sizes)

    assert 0 < copied(8192) <= 1.1 * copied(512)


def test_a_saturated_sigmoid_is_not_trained_on_at_a_scale_that_leaves_nothing():
    def cross_entropy(model, x):
        return nn.functional.binary_cross_entropy(model(x).float(), (x[:, :1] > 0).float())

    def update(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())
        model[0].weight.data *= 2
        before = model[0].weight.detach().clone()
        trainer = Trainer(cross_entropy, model, torch.optim.SGD(model.parameters(), 0.1), **options)
        with messages.recorded():
            trainer.step(torch.randn(64, 8) * 5)
        return model[0].weight.detach() - before

    expected = update(dtype=torch.float32)
    assert (update(heal=True) - expected).norm() < 0.02 * expected.norm()


def test_batches_that_now_and_then_need_a_scale_that_leaves_nothing_are_healed():
    def direction(model, x):
        """A row of zeros has a gradient of 1e12."""
        hidden = model(x).float()
        return (
            (hidden * (hidden.square().sum(-1, keepdim=True) + 1e-24).rsqrt() - 1).square().mean()
        )

    torch.manual_seed(0)
    model = nn.Linear(8, 8, bias=False)
    trainer = Trainer(direction, model, torch.optim.SGD(model.parameters(), 1.0), heal=True)
    x = torch.randn(8, 8)
    padded = torch.cat([x[:7], 0 * x[7:]])
    with messages.recorded() as caught:
        for data in (x, x, padded, x):
            trainer.step(data)
    repaired, lost = messages.of_steps(caught)
    assert repaired.startswith("Step 3: halfstep repaired the model.")
    assert "may have kept little of its gradient" in lost
    before = model.weight.detach().clone()
    wide = before.clone().requires_grad_()
    [expected] = torch.autograd.grad(direction(lambda x: x @ wide.T, padded), wide)
    trainer.step(padded)
    assert (before - model.weight - expected).norm() < 0.02 * expected.norm()


def test_a_generator_in_the_batch_is_drawn_from_once():
    def with_noise(model, data):
        x, generator = data
        return mean_square(model, x + torch.tensor(generator.normal(size=x.shape)).float())

    generator = np.random.default_rng(0)
    with messages.recorded() as caught:
        trainer_of(nn.Linear(8, 1), with_noise).step((torch.randn(4, 8), generator))
    assert generator.normal() == np.random.default_rng(0).normal(size=33)[-1]
    assert caught == []


def test_a_loss_that_takes_from_an_iterator_is_not_checked_and_that_is_told(caplog):
    unlabelled = iter(torch.randn(3, 4, 8))
    trainer = trainer_of(nn.Linear(8, 1), lambda model, x: mean_square(model, x + next(unlabelled)))
    for _ in range(3):
        trainer.step(torch.randn(4, 8))
    assert trainer.status().applied_steps == 3
    assert caplog.text.count("takes items from an iterator") == 1


@pytest.mark.costly
def test_a_fault_in_every_second_batch_is_found():
    trainer = trainer_of(with_a_dead_norm(nn.Linear(32, 32)))
    with messages.recorded() as caught:
        for number in range(200):
            trainer.step(torch.randn(2, 32) * (2e3 if number % 2 else 1))
    [message] = messages.of_steps(caught)
    assert "halfstep repaired" in message
