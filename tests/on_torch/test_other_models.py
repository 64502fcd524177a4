"""Healing reaches every model that a step runs, and not only the one that it trains."""

import copy
import types

import pytest
import torch
from support import messages
from torch import nn

import halfstep
from halfstep import Fixed
from halfstep.torch import Trainer

pytestmark = pytest.mark.usefixtures("on_torch_device")


def make_network(size=1.0, seed=0):
    """With a `size` of some hundreds, its second layer overflows."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    for layer in network[:2]:
        layer.weight.data *= size
    return network


def inputs(seed):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(seed), device="cpu").to(
        torch.empty(0).device
    )


def distance(a, b):
    return (a.float() - b.float()).square().mean()


def named_teacher(other):
    def loss_fn(model, x):
        with torch.no_grad():
            target = other(x)
        return distance(model(x), target)

    return loss_fn


def teacher_in_a_pipeline(other):
    pipeline = types.SimpleNamespace(parts=types.SimpleNamespace(teacher=other))
    return lambda model, x: distance(model(x), pipeline.parts.teacher(x))


def critic(other):
    """The gradients go through it, as through the network of a perceptual loss."""
    return lambda model, x: distance(other(model(x)), x)


def train(model, loss_fn, **options):
    """The update of three steps, and the trainer."""
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer = Trainer(loss_fn, model, torch.optim.SGD(model.parameters(), 0.01), **options)
    for seed in range(3):
        trainer.step(inputs(seed))
    return nn.utils.parameters_to_vector(model.parameters()).detach() - before, trainer


@pytest.mark.parametrize("stored", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("use", [named_teacher, teacher_in_a_pipeline, critic])
def test_another_model_is_repaired_once_and_the_trained_one_is_left_alone(use, stored):
    def make_other():
        return make_network(900.0, seed=1).requires_grad_(False).eval().to(stored)

    expected, _ = train(make_network(), use(make_other().float()), dtype=torch.float32)
    other = make_other()
    with messages.recorded() as caught:
        actual, trainer = train(make_network(), use(other), rule=Fixed(64), heal=True)
    [message] = messages.of_steps(caught)
    assert "Forward overflow in <Sequential>.1" in message
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert trainer.status().healed_steps == 1
    assert "1" in halfstep.plan_of(other).layers
    assert not halfstep.plan_of(trainer).layers
    assert {weight.dtype for weight in other.parameters()} == {stored}
    assert not other.training


def test_a_single_layer_is_trained_on_a_backbone_that_overflows():
    def update(**options):
        backbone = make_network(900.0).requires_grad_(False)
        return train(nn.Linear(8, 8), lambda head, x: distance(head(backbone(x)), x), **options)

    expected, _ = update(dtype=torch.float32)
    with pytest.warns(RuntimeWarning, match="Forward overflow in <Sequential>.1"):
        actual, trainer = update(rule=Fixed(64), heal=True)
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert not halfstep.plan_of(trainer).layers


def test_a_teacher_is_repaired_beside_a_model_that_has_full_range():
    other = make_network(900.0, seed=1).requires_grad_(False)
    model = halfstep.full_range(make_network())
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        _, trainer = train(model, named_teacher(other), rule=Fixed(64), heal=True)
    assert trainer.status().healed_steps == 1
    assert "1" in halfstep.plan_of(other).layers


def test_a_moving_average_that_the_step_does_not_run_is_repaired_with_its_original():
    model = nn.ModuleDict({"network": make_network(900.0)})
    model["average"] = copy.deepcopy(model["network"]).requires_grad_(False)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        train(model, lambda m, x: distance(m["network"](x), x), rule=Fixed(64), heal=True)
    assert "1" in halfstep.plan_of(model["average"]).layers


def test_a_check_leaves_the_statistics_of_a_model_that_it_first_meets():
    def statistics(heal):
        other = nn.Sequential(make_network(seed=1), nn.BatchNorm1d(8))
        train(make_network(), teacher_in_a_pipeline(other), rule=Fixed(64), heal=heal)
        return other.state_dict()

    torch.testing.assert_close(statistics(heal=True), statistics(heal=False), rtol=0, atol=0)


def test_a_resumed_run_repairs_the_other_model_again():
    def make_loss():
        return named_teacher(make_network(900.0, seed=1).requires_grad_(False))

    with messages.recorded():
        _, first = train(make_network(), make_loss(), rule=Fixed(64), heal=True)
        model = make_network()
        resumed = Trainer(make_loss(), model, torch.optim.SGD(model.parameters(), 0.01), heal=True)
        resumed.load_state_dict(first.state_dict())
        resumed.step(inputs(0))
    assert (resumed.status().skipped_steps, resumed.status().healed_steps) == (0, 2)
