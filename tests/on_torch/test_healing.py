"""Healing in `halfstep.torch.Trainer`: what it costs, and what it leaves when it cannot finish."""

import contextlib
import itertools
import warnings

import pytest
import torch
from support.problem import assert_same_bits
from support.torch_runs import everything
from support.versions import needs
from torch import nn

import halfstep
from halfstep import Adaptive, Backoff, Fixed
from halfstep.torch import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:Step [0-9]+. (?!halfstep could not)")

TOO_LARGE = 1e6


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))


def inputs(seed=0, size=1.0):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(seed)) * size


def distance_from_one(model, x):
    return (model(x).float() - 1).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train_in_float32(model, loss_fn, batches):
    optimizer = sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
    return model


def assert_moved_alike(model, reference):
    movement = flat(reference) - flat(make_model())
    assert (flat(model) - flat(reference)).norm() < 0.01 * movement.norm()


def computes_in_float16(layer):
    with torch.autocast("cpu", torch.float16):
        return layer(torch.ones(1, layer.in_features)).dtype == torch.float16


def test_searches_that_find_no_plan_become_rare():
    calls = []

    def counted(model, x):
        calls[-1] += 1
        return overflows_outside_the_model(model, x)

    model = make_model()
    trainer = Trainer(counted, model, sgd(model), rule=Fixed(64), heal=True)
    for _ in range(20):
        calls.append(0)
        trainer.step(inputs(size=TOO_LARGE))
    searches = [step for step, count in enumerate(calls) if count > min(calls)]
    assert trainer.status().healed_steps == 20
    assert searches[0] == 0
    assert len(searches) <= 4


def test_the_scale_after_a_repair_is_inside_the_window():
    x = inputs(size=TOO_LARGE)
    lowest, highest = halfstep.diagnose(make_model(), x, distance_from_one).scale_window
    model = make_model()
    trainer = Trainer(distance_from_one, model, sgd(model), rule=Backoff(highest * 64), heal=True)
    trainer.step(x)
    status = trainer.status()
    assert (status.applied_steps, status.healed_steps, status.retried_steps) == (1, 1, 0)
    assert lowest <= status.scale <= highest


@pytest.mark.parametrize("rule", [Adaptive(1024), Backoff(1024)], ids=["adaptive", "backoff"])
def test_a_failure_that_no_scale_mends_costs_the_scale_only_one_skip(rule):
    def with_nan_gradients(model, x):
        return (model(x).float() * 0).sqrt().mean()

    def status_after_it(heal):
        model = make_model()
        trainer = Trainer(with_nan_gradients, model, sgd(model), rule=rule, heal=heal)
        assert trainer.step(inputs())["loss"] == 0
        return trainer.status()

    healing = status_after_it(heal=True)
    assert healing.skipped_steps == 1
    assert healing.scale == status_after_it(heal=False).scale


@needs("torch", "2.9", "a compiled backward pass is always autocast before it")
@pytest.mark.parametrize("compiled", ["model", "model in place", "loss function"])
def test_code_that_was_compiled_before_a_repair_follows_it(compiled):
    torch.compiler.reset()
    model = make_model()
    runs = model
    loss_fn = distance_from_one
    if compiled == "model":
        runs = torch.compile(model, backend="aot_eager")
    elif compiled == "model in place":
        model.compile(backend="aot_eager")
    else:
        loss_fn = torch.compile(loss_fn, backend="aot_eager")
    batches = [inputs(0), *(inputs(seed, TOO_LARGE) for seed in (1, 2, 3))]
    trainer = Trainer(loss_fn, runs, sgd(model), rule=Fixed(64), heal=True)
    for x in batches:
        trainer.step(x)
    assert (trainer.status().applied_steps, trainer.status().healed_steps) == (4, 1)
    assert_moved_alike(model, train_in_float32(make_model(), distance_from_one, batches))


def test_an_unlucky_draw_spoils_only_its_own_step():
    def divided_by_a_draw(model, x):
        return distance_from_one(model, x) / torch.randint(4, ())

    model = make_model()
    trainer = Trainer(divided_by_a_draw, model, sgd(model), rule=Fixed(64), heal=True)
    torch.manual_seed(0)
    is_lucky = [torch.randint(4, ()).item() != 0 for _ in range(20)]
    torch.manual_seed(0)
    is_applied = [trainer.step(inputs())["loss"].isfinite().item() for _ in range(20)]
    assert is_applied == is_lucky
    assert trainer.status().applied_steps == sum(is_lucky) < 20


@pytest.mark.parametrize("options", [{"heal": True}, {"retries": 4}], ids=["heal", "retries"])
def test_outliers_that_clipping_tames_leave_the_run_as_good_as_float32s(options):
    def squared_error(model, batch):
        x, y = batch
        return (model(x).float() - y).square().mean()

    def final_loss(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        trainer = Trainer(squared_error, model, optimizer, clip_norm=1.0, **options)
        for step in range(150):
            x = inputs(step)
            y = x.sum(1, keepdim=True) / 3
            if step % 15 == 10:
                y[0] = 1e12
            trainer.step((x, y))
        x = inputs(1000)
        return squared_error(model, (x, x.sum(1, keepdim=True) / 3)).item()

    assert final_loss(**options) < 1.5 * final_loss(dtype=torch.float32, rule=Fixed(1))


def assigns(model, batch):
    batch["x"] = batch["x"] + batch["x"].mean(0)
    return distance_from_one(model, batch["x"])


def pops(model, batch):
    return distance_from_one(model, batch.pop("x"))


def assigns_inside(model, batch):
    batch["more"]["weights"][0] *= 2
    return distance_from_one(model, batch["x"]) * batch["more"]["weights"][0]


@pytest.mark.parametrize("loss_fn", [assigns, pops, assigns_inside])
def test_a_step_that_changes_its_batch_gets_it_unchanged_each_time(loss_fn):
    def batches():
        sizes = enumerate([1.0, TOO_LARGE, 1.0])
        return [{"x": inputs(seed, size), "more": {"weights": [0.5]}} for seed, size in sizes]

    model = make_model()
    trainer = Trainer(loss_fn, model, sgd(model), rule=Adaptive(2.0**24), heal=True)
    for batch in batches():
        trainer.step(batch)
    assert trainer.status().retried_steps > 0
    assert trainer.status().healed_steps == 1
    assert_moved_alike(model, train_in_float32(make_model(), loss_fn, batches()))


def test_an_error_of_the_diagnosis_is_told_once_with_its_text():
    def refuses_hooks(model, x):
        if model[0]._forward_hooks:
            raise LookupError("This model cannot be watched.")
        return distance_from_one(model, x)

    model = make_model()
    batches = [inputs(seed, TOO_LARGE) for seed in range(3)]
    trainer = Trainer(refuses_hooks, model, sgd(model), rule=Fixed(64), heal=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in batches:
            trainer.step(x)
    assert sum("This model cannot be watched." in str(w.message) for w in caught) == 1
    assert_moved_alike(model, train_in_float32(make_model(), distance_from_one, batches))


def test_an_unused_lazy_layer_is_repaired_around_or_named():
    model = nn.ModuleDict({"used": make_model(), "spare": nn.LazyLinear(2)})
    trainer = Trainer(
        lambda model, x: distance_from_one(model["used"], x), model, sgd(model["used"]), heal=True
    )
    with pytest.warns(RuntimeWarning, match="halfstep repaired|lazy"):
        trainer.step(inputs(size=TOO_LARGE))
    assert trainer.status().applied_steps == 1


def test_a_batch_that_is_skipped_in_the_end_leaves_no_repair():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    trainer = Trainer(distance_from_one, model, sgd(model), rule=Adaptive(64), heal=True)
    x = inputs()
    x[0, 0] = 1e15  # Its gradients are finite in float32, and their squares are not.
    trainer.step(x)
    assert (trainer.status().skipped_steps, trainer.status().healed_steps) == (1, 0)
    assert computes_in_float16(model[0])
    assert computes_in_float16(model[2])


def overflows_outside_the_model(model, x):
    """No plan of layers mends it, so its step is taken in float32."""
    return distance_from_one(model, x / TOO_LARGE) + (x @ x.T).float().mean() / TOO_LARGE**2


class Stopped:
    """One step on a batch that needs healing, with a scheduler, and all that it may change."""

    def __init__(self, loss_fn):
        self.model = make_model()
        self.optimizer = sgd(self.model)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.trainer = Trainer(
            loss_fn, self.model, self.optimizer, self.scheduler, rule=Backoff(1024), heal=True
        )
        self.x = inputs(size=TOO_LARGE)

    def assert_whole_or_undone(self, loss_fn):
        status = self.trainer.status()
        assert status.scale == 1024
        assert status.skipped_steps == 0
        assert status.applied_steps == status.healed_steps == self.scheduler.last_epoch
        if status.applied_steps:
            assert_moved_alike(self.model, train_in_float32(make_model(), loss_fn, [self.x]))
        else:
            assert_same_bits(
                everything(self.model, self.optimizer), make_model().state_dict().values()
            )
            assert computes_in_float16(self.model[0])


@pytest.mark.filterwarnings("ignore:.*halfstep could not")
@pytest.mark.parametrize("error", [KeyboardInterrupt, LookupError])
@pytest.mark.parametrize("loss_fn", [distance_from_one, overflows_outside_the_model])
def test_an_exception_in_any_pass_leaves_a_heal_whole_or_undone(loss_fn, error):
    for failing_pass in itertools.count():
        passes = itertools.count()

        def fails_once(model, x, failing_pass=failing_pass, passes=passes):
            if next(passes) == failing_pass:
                raise error
            return loss_fn(model, x)

        run = Stopped(fails_once)
        with contextlib.suppress(error):
            run.trainer.step(run.x)
        run.assert_whole_or_undone(loss_fn)
        if next(passes) <= failing_pass:
            break
    assert failing_pass >= 3
    assert run.trainer.status().applied_steps == 1


def test_a_warning_that_is_an_error_leaves_a_heal_whole_or_undone():
    run = Stopped(distance_from_one)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="repaired"):
        run.trainer.step(run.x)
    run.assert_whole_or_undone(distance_from_one)


def test_a_stall_is_diagnosed_on_the_batch_as_it_was_given():
    model = make_model()
    trainer = Trainer(pops, model, sgd(model), rule=Adaptive(stall_after=1))
    with pytest.raises(halfstep.StallError) as stall:
        trainer.step({"x": inputs(size=TOO_LARGE)})
    assert list(stall.value.batch) == ["x"]
    assert "0" in stall.value.report.float32_layers
