"""What a `loss_fn` changes besides the gradients counts once, wherever it keeps that."""

import copy
import dataclasses
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from halfstep import Adaptive, Fixed
from halfstep.torch import Trainer, _copies

pytestmark = pytest.mark.filterwarnings("ignore:Step [0-9]+. halfstep repaired")

TOO_LARGE = 1e6
SIZES = [1.0, 1.0, TOO_LARGE, 1.0]
RNG = np.random.default_rng(0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def distance(outputs):
    return (outputs.float() - 1).square().mean()


class Case:
    """A model, a loss and batches. `kept` lists the tensors that the loss changes."""

    options = ()

    def __init__(self):
        self.model = network()
        self.trained = self.model

    def loss_fn(self):
        return lambda model, x: distance(model(x))

    def batch(self, x):
        return x

    def kept(self):
        return []


class MomentumEncoder(Case):
    """As in MoCo. Its first step writes the values that are there already."""

    needs_gradients = False

    def __init__(self):
        super().__init__()
        self.key = copy.deepcopy(self.trained).requires_grad_(self.needs_gradients)
        self.model = nn.ModuleDict({"query": self.trained, "key": self.key})

    def loss_fn(self):
        def loss_fn(model, x):
            for query, key in zip(model.query.parameters(), model.key.parameters(), strict=True):
                key.data = key.data * 0.5 + query.data * 0.5
            return distance(model.query(x))

        return loss_fn

    def kept(self):
        return self.key.parameters()


class AverageThatWasNeverFrozen(MomentumEncoder):
    needs_gradients = True


class CriterionInAClosure(Case):
    def __init__(self):
        super().__init__()
        self.criterion = nn.BatchNorm1d(2, affine=False)

    def loss_fn(self):
        criterion = self.criterion
        return lambda model, x: distance(criterion(model(x)) * x[:, :2].sign())

    def kept(self):
        return self.criterion.buffers()


class CriterionInAListOfADecoratedHelper(CriterionInAClosure):
    def loss_fn(self):
        def helper(outputs, *, criteria=(self.criterion,)):
            return sum(criterion(outputs) for criterion in criteria)

        @torch.enable_grad()
        def loss_fn(model, x):
            return distance(helper(model(x)) * x[:, :2].sign())

        return loss_fn


class ScriptedCriterion(CriterionInAClosure):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
            self.criterion = torch.jit.script(self.criterion)

    def loss_fn(self):
        criterion = self.criterion
        return lambda model, x: distance(criterion(model(x).float()) * x[:, :2].sign())


class MethodOfAnObject(Case):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        self.sums = {"steps": torch.zeros(()), "loss": torch.zeros(())}

    def loss_fn(self):
        return self.noisy

    def noisy(self, model, x):
        loss = distance(model(x) + torch.randn(2, generator=self.generator))
        self.sums["steps"] += 1
        self.sums["loss"] += loss.detach()
        return loss

    def kept(self):
        return self.sums.values()


def shifted(outputs):
    return outputs + RNG.normal()


class GlobalGeneratorOfAHelper(Case):
    def loss_fn(self):
        RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
        return lambda model, x: distance(shifted(model(x)))


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor
    shift: float = 0.0
    dtype: torch.dtype = torch.float32


class BatchWithSlots(Case):
    def batch(self, x):
        return Slotted(x)

    def loss_fn(self):
        def loss_fn(model, batch):
            batch.shift += 1
            return distance(model(batch.x) + batch.shift)

        return loss_fn


class AccumulatedEncoding(Case):
    options = (("accumulation_steps", 2),)

    def batch(self, x):
        return transformers.BatchEncoding({"x": x})

    def loss_fn(self):
        return lambda model, batch: distance(model(batch.pop("x")))


def changes_in_training(cls, **options):
    case = cls()
    before = flat([*case.trained.parameters(), *case.kept()])
    optimizer = torch.optim.SGD(case.trained.parameters(), 0.05)
    trainer = Trainer(case.loss_fn(), case.model, optimizer, **dict(case.options), **options)
    generator = torch.Generator().manual_seed(1)
    for size in SIZES:
        trainer.step(case.batch(torch.randn(16, 8, generator=generator) * size))
    changes = flat([*case.trained.parameters(), *case.kept()]) - before
    trained = len(flat(case.trained.parameters()))
    return (changes[:trained], changes[trained:]), trainer.status()


@pytest.mark.parametrize(
    "case",
    [
        MomentumEncoder,
        AverageThatWasNeverFrozen,
        CriterionInAClosure,
        CriterionInAListOfADecoratedHelper,
        ScriptedCriterion,
        MethodOfAnObject,
        GlobalGeneratorOfAHelper,
        BatchWithSlots,
        AccumulatedEncoding,
    ],
)
def test_a_run_that_is_retried_and_healed_changes_what_float32_changes(case):
    full, _ = changes_in_training(case, dtype=torch.float32, rule=Fixed(1))
    half, status = changes_in_training(case, rule=Adaptive(2.0**24), heal=True)
    assert status.retried_steps > 0
    assert (status.healed_steps, status.skipped_steps) == (1, 0)
    for actual, expected in zip(half, full, strict=True):
        assert (actual - expected).norm() <= 0.01 * expected.norm()


def test_frozen_weights_beyond_the_budget_are_put_back_once_their_turn_has_come(monkeypatch):
    monkeypatch.setattr(_copies, "_LEARNING_BUDGET", 100)
    frozen = nn.ParameterList(nn.Parameter(torch.zeros(16), False) for _ in range(3))
    model = nn.ModuleDict({"net": network(), "frozen": frozen})

    def loss_fn(model, x):
        if x.isnan().any():
            for weight in model.frozen:
                weight.data.add_(1)
        return distance(model.net(x))

    trainer = Trainer(loss_fn, model, torch.optim.SGD(model.net.parameters()), rule=Fixed(64))
    for value in (1.0, 1.0, torch.nan):
        trainer.step(torch.full((4, 8), value))
    assert not flat(frozen).any()


def test_items_that_are_taken_from_a_large_list_are_told_of():
    model = network()
    model.queue = list(range(2000))

    def loss_fn(model, x):
        model.queue.pop()
        return distance(model(x))

    optimizer = torch.optim.SGD(model.parameters())
    trainer = Trainer(loss_fn, model, optimizer, rule=Adaptive(2.0**24), retries=4)
    with pytest.warns(RuntimeWarning, match="took items from a list of 2,000"):
        trainer.step(torch.randn(4, 8))


def test_a_batch_that_float32_cannot_hold_or_split_is_skipped():
    def loss_fn(model, batch):
        hidden = model[0](batch["nodes"])
        if hidden.dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return distance(model[1:](hidden))

    model = network()
    trainer = Trainer(loss_fn, model, torch.optim.SGD(model.parameters()), heal=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.step({"nodes": torch.randn(16, 8) * TOO_LARGE, "edges": torch.zeros(2, 40)})
    assert trainer.status().skipped_steps == 1
    assert "float32 runs out of memory" in str(caught[-1].message)


@pytest.mark.parametrize("size", [1.0, TOO_LARGE])
def test_a_graph_that_was_built_before_a_step_can_be_used_after_it(size):
    """A GAN's generator runs forward, then the critic is trained, and then the generator."""

    def gradient(trains_the_critic):
        torch.manual_seed(0)
        generator = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
        critic = network()

        def loss_fn(model, x):
            return distance(model(x)) * generator.training

        fake = generator(torch.randn(16, 8))
        if trains_the_critic:
            optimizer = torch.optim.SGD(critic.parameters())
            Trainer(loss_fn, critic, optimizer, heal=True).step(fake.detach() * size)
        distance(fake).backward()
        return generator[0].weight.grad

    assert torch.equal(gradient(trains_the_critic=True), gradient(trains_the_critic=False))
