import collections
import dataclasses

import numpy as np
import psutil
import pytest
import torch
from support import lost_runs, problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch
from support.torch_runs import everything, loss_fn, make_model, weights
from support.versions import needs
from torch import nn

from halfstep import SAM, Backoff, Fixed
from halfstep.torch import Trainer

MEGABYTE = 2**20


def sgd(model):
    return torch.optim.SGD(model.parameters(), problem.LEARNING_RATE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [False, True])
def test_the_schedule_counts_applied_steps(fused):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1.0, fused=fused)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = Trainer(loss_fn, model, optimizer, scheduler=scheduler, rule=Backoff(64))
    for size in (2.0**30, 1, 1, 2.0**30, 1):
        logs = trainer.step(batch(0, size))
    assert scheduler.get_last_lr() == [0.5**3]
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]
    assert (logs["loss_scale"], logs["skipped_steps"]) == (16, 2)


def test_a_compiled_model_is_compiled_once_through_retries_and_sam():
    graphs = []

    def train(wrap):
        torch.manual_seed(0)
        model = make_model(batchnorm=True, dropout=True)
        trainer = Trainer(
            loss_fn, wrap(model), sgd(model), rule=Backoff(2.0**18), retries=8, sam=SAM()
        )
        for data in (batch(0), bad_batch(), batch(1)):
            trainer.step(data)
        assert trainer.status().retried_steps > 0
        return everything(model, trainer.optimizer)

    compiled = train(lambda m: torch.compile(m, backend=lambda g, _: graphs.append(g) or g.forward))
    assert_same_bits(compiled, train(lambda model: model))
    assert len(graphs) == 1


@pytest.mark.parametrize("failing_call", [1, 2])
def test_everything_comes_back_when_the_loss_function_raises(failing_call):
    def loss(model, data):
        calls.append(loss_fn(model, data))
        if len(calls) == failing_call:
            raise KeyError("label")
        return calls[-1]

    model, calls = make_model(batchnorm=True), []
    trainer = Trainer(loss, model, sgd(model), rule=Fixed(8), sam=SAM(0.5))
    before = everything(model, trainer.optimizer)
    with pytest.raises(KeyError):
        trainer.step(batch())
    assert_same_bits(everything(model, trainer.optimizer), before)


def test_sam_inside_an_outer_autocast_and_with_a_frozen_weight():
    model = make_model()
    model.register_parameter("frozen", nn.Parameter(torch.ones(1), requires_grad=False))
    trainer = Trainer(loss_fn, model, sgd(model), rule=Fixed(8), sam=SAM(0.5))
    with torch.autocast("cpu", torch.float16):
        trainer.step(batch())
    assert_moved_like(weights(model)[1:], problem.train([batch()], sam=SAM(0.5)))
    assert model.frozen == 1


def test_buffers_that_are_reassigned_or_hold_inf():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.mask = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(1))
            self.rows, self.phase = (
                nn.Buffer(torch.ones(2).expand(2, 2)),
                nn.Buffer(torch.tensor(1j)),
            )

        def forward(self, x):
            self.count = self.count + 1
            self.mask = self.mask.clamp(min=0) - np.inf
            return x

    model = make_model().append(Counter())
    trainer = Trainer(loss_fn, model, sgd(model), rule=Fixed(8))
    for data in (batch(), bad_batch(), batch()):
        trainer.step(data)
    assert (model[-1].count, model[-1].mask) == (2, -np.inf)


@dataclasses.dataclass(frozen=True)
class Example:
    inputs: dict
    name: str


def test_nested_batches_are_split_and_logs_are_weighted():
    def loss(model, example):
        data = example.inputs["data"]
        return loss_fn(model, data), {"mean_y": data[1].mean() * example.inputs["one"]}

    model, data = make_model(), tuple(map(torch.tensor, batch(examples=7)))
    inputs = collections.UserDict(data=data, one=torch.tensor(1.0))
    trainer = Trainer(loss, model, sgd(model), rule=Fixed(8), accumulation_steps=3)
    assert trainer.step(Example(inputs, "a"))["mean_y"] == pytest.approx(data[1].mean())
    assert_moved_like(weights(model), problem.train([batch(examples=7)]))
    with pytest.raises(ValueError, match=r"first dimensions \[2, 7\]"):
        trainer.step((data, torch.ones(2)))


def test_wrong_use_is_refused():
    model = make_model()
    optimizer = sgd(model)
    with pytest.raises(ValueError, match="step it yourself"):
        Trainer(loss_fn, model, optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer))
    with pytest.raises(ValueError, match="Received: clip_norm=0"):
        Trainer(loss_fn, model, optimizer, clip_norm=0)
    with pytest.raises(ValueError, match=r"scalar tensor. Received: shape \(8, 1\)"):
        Trainer(lambda m, b: m(torch.tensor(b[0])), model, optimizer).step(batch())


@pytest.mark.filterwarnings("ignore:Step 1. halfstep repaired")
def test_healing_goes_on_in_pieces_where_float32_does_not_fit_in_memory():
    class Cramped(nn.Linear):
        def forward(self, x):
            if len(x) > 2 and not torch.is_autocast_enabled("cpu"):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(x)

    model = nn.Sequential(Cramped(4, 1))
    model[0].load_state_dict(make_model()[-1].state_dict())
    x, y, weight = batch()
    batches = [(x * 2.0**18, y, weight * 2.0**-36), batch(1)]
    trainer = Trainer(loss_fn, model, sgd(model), rule=Fixed(64), heal=True)
    for data in batches:
        trainer.step(data)
    assert_moved_like(weights(model), problem.train(batches))


@needs("torch", "2.9", "a compiled backward pass is always autocast before it")
@pytest.mark.filterwarnings("ignore:Step 2. halfstep repaired")
def test_a_compiled_model_heals_and_bad_data_costs_one_more_pass():
    calls, model = [], make_model()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    trainer = Trainer(
        lambda *a: calls.append(1) or loss_fn(*a), compiled, sgd(model), rule=Fixed(64), heal=True
    )
    x, y, weight = batch()
    for data in [batch(), *[(x * 2.0**18, y, weight * 2.0**-36)] * 2]:
        trainer.step(data)
    assert (trainer.status().applied_steps, trainer.status().healed_steps) == (3, 1)
    assert len(calls) <= 3 + 10
    calls.clear()
    with pytest.warns(RuntimeWarning, match="fails in float32 too"):
        trainer.step(bad_batch())
    assert len(calls) == 2


@pytest.mark.parametrize("name", lost_runs.SCENARIOS)
@pytest.mark.costly
def test_a_run_that_stock_float16_loses_ends_like_float32(name):
    """One run's last loss is a matter of chance in float32 too, so this compares medians."""

    def runs(way, seeds):
        return [lost_runs.train(lost_runs.SCENARIOS[name], way, seed) for seed in range(seeds)]

    full, healed = runs("float32", 15), runs("healed", 15)
    [stock] = runs("stock", 1)
    for run in healed:
        assert (run.skipped, 1 <= len(run.repairs) <= 3) == (0, True)
        assert run.loss < stock.loss - 0.5
    assert np.median([run.loss for run in healed]) < np.median([run.loss for run in full]) + 0.08


class Quantized(nn.Module):
    """Keeps its weights in a buffer, as GPTQ and AWQ do. They are never written."""

    def __init__(self, megabytes, on_forward):
        super().__init__()
        self.register_buffer("qweight", torch.ones(megabytes * MEGABYTE // 4, dtype=torch.int32))
        self.on_forward = on_forward

    def forward(self, x):
        self.qweight.data_ptr()  # As launching a kernel does. It turns a lazy copy into a real one.
        self.on_forward()
        return x


@pytest.mark.costly
def test_weights_that_are_kept_in_buffers_are_not_duplicated():
    resident = []

    def measure():
        resident.append(psutil.Process().memory_info().rss / MEGABYTE)

    model = make_model().extend(Quantized(32, measure) for _ in range(32))
    trainer = Trainer(loss_fn, model, sgd(model), rule=Fixed(8))
    measure()
    trainer.step(batch())
    assert max(resident) - resident[0] < 400  # Of the model's 1,024.
    assert_moved_like(weights(model), problem.train([batch()]))
