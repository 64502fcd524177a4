"""`GradScaler` beside the stock class."""

import contextlib
import copy
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch
from support.torch_runs import as_on_a_gpu, everything, loss_fn, make_model, weights
from torch import nn

from halfstep import SAM, Adaptive, Backoff, Fixed, StallError
from halfstep.torch import GradScaler

Stock = torch.amp.GradScaler
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True, params=["as on a CPU", "as on a GPU"])
def _path(request):
    with as_on_a_gpu() if "GPU" in request.param else contextlib.nullcontext():
        yield


def backward(scaler, model, data):
    with torch.autocast("cpu", torch.float16):
        loss = loss_fn(model, data)
    scaler.scale(loss).backward()


def step(scaler, model, optimizer, data, clip=False):
    optimizer.zero_grad()
    backward(scaler, model, data)
    if clip:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("factors", [(2.0, 0.5), (1.5, 0.75)])
def test_classic_settings_match_the_stock_class_bit_for_bit(fused, clip, factors):
    def train(cls):
        model, scaler, scales = make_model(), cls("cpu", 3000.0, *factors, 2), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
        for i in range(40):
            step(scaler, model, optimizer, bad_batch() if i == 9 else batch(i), clip)
            scales.append(scaler.get_scale())
        return [scales, *everything(model, optimizer)]

    ours = train(GradScaler)
    assert_same_bits(ours, train(Stock))
    assert sum(np.diff(ours[0]) < 0) > 3


def test_it_has_the_stock_interface_and_defaults():
    scaler, stock = GradScaler("cpu"), Stock("cpu")
    assert isinstance(scaler, Stock)
    assert scaler.rule == Adaptive(2.0**16)
    assert list(inspect.signature(GradScaler).parameters)[:6] == list(
        inspect.signature(Stock).parameters
    )
    for name in (name for name in dir(Stock) if name.startswith(("get_", "is_"))):
        assert getattr(scaler, name)() == getattr(stock, name)()
    for name, value in (("growth_factor", 4.0), ("backoff_factor", 0.25), ("growth_interval", 9)):
        getattr(scaler, f"set_{name}")(value)
    assert scaler.rule == Backoff(2.0**16, growth_interval=9, growth_factor=4, backoff_factor=0.25)
    one = torch.ones(2, dtype=torch.float16)
    nested = scaler.scale([one, (one,)])
    assert nested[1][0].tolist() == next(scaler.scale(iter([one]))).tolist() == [2.0**16] * 2


def test_disabled_it_passes_everything_through():
    model, scaler = make_model(), GradScaler("cpu", enabled=False)
    step(scaler, model, torch.optim.SGD(model.parameters(), 2.0**-4), batch(), clip=True)
    assert_moved_like(weights(model), problem.train([batch()], clip=1.0))
    assert (scaler.get_scale(), scaler.state_dict(), scaler.is_enabled()) == (1.0, {}, False)
    assert not pickle.loads(pickle.dumps(scaler)).is_enabled()


def test_calls_out_of_order_raise():
    model, scaler = make_model(), GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    loss_fn(model, batch()).backward()
    with pytest.raises(AssertionError, match="never scaled"):
        scaler.step(optimizer)
    with pytest.raises(AssertionError, match="before step"):
        scaler.update()
    backward(scaler, model, batch())
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="Closure"):
        scaler.step(optimizer, closure=print)
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"step\(\)"):
            call(optimizer)


def test_update_takes_a_new_scale():
    model, scaler = make_model(), GradScaler("cpu")
    backward(scaler, model, batch())
    scaler.update(torch.tensor([8.0]))
    assert scaler.scale(torch.ones(())) == scaler.get_scale() == 8
    with pytest.raises(ValueError, match="Received: new_scale=0"):
        scaler.update(0.0)


@pytest.mark.parametrize("fused", [False, True])
def test_of_several_optimizers_only_the_one_that_overflows_skips(fused):
    good, bad, idle = models = [make_model() for _ in range(3)]
    optimizers = [
        torch.optim.SGD(m.parameters(), 2.0**-4, fused=fused and m is not bad) for m in models
    ]
    good.unused = nn.Parameter(torch.ones(1))
    optimizers[0].add_param_group({"params": [good.unused]})
    scaler = GradScaler("cpu", rule=Backoff(256))
    backward(scaler, good, batch())
    backward(scaler, bad, batch(size=2.0**30))
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert_moved_like(weights(good)[1:], problem.train([batch()]))
    assert_same_bits(weights(bad) + weights(idle), [problem.KERNEL, problem.BIAS] * 2)
    assert scaler.get_scale() == 128


def test_accumulation_then_clipping_and_a_nan_micro_batch():
    model, scaler = make_model(), GradScaler("cpu", 256.0)
    optimizer = torch.optim.SGD(model.parameters(), 2.0**-4)
    for x, y, weight in (bad_batch(row=2), batch()):
        optimizer.zero_grad()
        for part in zip(*(np.split(a, 4) for a in (x, y, weight / 4)), strict=True):
            backward(scaler, model, part)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        scaler.step(optimizer)
        scaler.update()
    assert_moved_like(weights(model), problem.train([batch()], clip=2.0))


@pytest.mark.parametrize("sam", [None, SAM(0.5), SAM(0.5, adaptive=True)])
def test_sparse_gradients_stay_sparse_and_equal_dense_ones(sam):
    def train(sparse):
        table = nn.Embedding.from_pretrained(torch.arange(10.0).view(5, 2), False, sparse=sparse)
        scaler, optimizer = GradScaler("cpu"), torch.optim.SGD(table.parameters(), 0.01)
        for size in (1.0, np.inf, 2.0):

            def loss(size=size):
                return size * table(torch.tensor([1, 3, 1])).square().sum()

            optimizer.zero_grad()
            if sam:
                scaler.sam_backward(loss, table, optimizer, sam)
            else:
                scaler.scale(loss()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (table.weight.grad.is_sparse, scaler.status().skipped_steps) == (sparse, 1)
        return table.weight.detach()

    torch.testing.assert_close(train(True), train(False))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(0),
        lambda: torch.ones(8, 16, 16, 16).to(memory_format=torch.channels_last),
        lambda: torch.ones(3, dtype=torch.float64),
        lambda: torch.ones(3, dtype=torch.bfloat16),
        lambda: torch.ones(3, dtype=torch.complex64),
    ],
    ids=["empty", "channels_last", "float64", "bfloat16", "complex"],
)
def test_unusual_gradients(make):
    weight, other = nn.Parameter(make()), nn.Parameter(torch.ones(()))
    scaler, optimizer = GradScaler("cpu", 4.0), torch.optim.SGD([weight, other], 0.5)
    for size in (1.0, np.nan):
        optimizer.zero_grad()
        scaler.scale(
            (weight * size).abs().sum() + other * (1.0 if weight.numel() else size)
        ).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight == 0.5).all()
    assert other == 0.5


def test_fused_sgd_whose_first_step_is_skipped():
    def train(batches):
        model, scaler = make_model(), GradScaler("cpu", rule=Fixed(64))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, dampening=0.5, fused=True)
        for data in batches:
            step(scaler, model, optimizer, data)
        return everything(model, optimizer)

    assert_same_bits(
        train([bad_batch(), batch(0), bad_batch(), batch(1)]), train([batch(0), batch(1)])
    )


def test_the_stall_message_names_a_bad_loss_though_the_loss_decides_nothing():
    model, scaler = make_model(), GradScaler("cpu", rule=Backoff(2, min_scale=1, stall_after=1))
    optimizer = torch.optim.SGD(model.parameters())
    step(scaler, model, optimizer, bad_batch())
    assert scaler.get_scale() == 1
    with pytest.raises(StallError, match="loss itself is NaN"):
        step(scaler, model, optimizer, bad_batch())


def trained(scaler):
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for data in (batch(0, 2.0**30), batch(1, 0.01), batch(2, 0.01)):
        step(scaler, model, optimizer, data)
    return scaler


def test_state_dicts_pass_to_and_from_the_stock_class():
    stock, ours = trained(Stock("cpu", 512.0, growth_interval=7)), GradScaler("cpu")
    ours.load_state_dict(stock.state_dict())
    back = Stock("cpu")
    back.load_state_dict(trained(ours).state_dict())
    assert back.state_dict() == trained(stock).state_dict()
    default = GradScaler("cpu")
    default.load_state_dict(trained(Stock("cpu")).state_dict())
    assert (default.get_scale(), type(default.rule)) == (2.0**15, Adaptive)
    default.load_state_dict(Stock("cpu", 0.0).state_dict())
    assert default.get_scale() == 2.0**16


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_continues_like_the_original(duplicate):
    scaler = trained(GradScaler("cpu", rule=Adaptive(512, stall_after=3)))
    twin = duplicate(scaler)
    assert trained(twin).state_dict() == trained(scaler).state_dict()


def test_format_1_opens_and_a_later_one_is_refused():
    saved, scaler = json.loads((FIXTURES / "grad_scaler_v1.json").read_text()), GradScaler("cpu")
    scaler.load_state_dict(saved)
    saved["halfstep"]["version"] = 2
    assert scaler.state_dict() == saved
    assert (scaler.status().applied_steps, scaler.rule.stall_after) == (2, 3)
    saved["halfstep"]["version"] = 99
    with pytest.raises(ValueError, match="upgrade halfstep"):
        scaler.load_state_dict(saved)


def test_a_stall_names_the_optimizer_that_never_steps():
    model = nn.ModuleDict({"good": nn.Linear(1, 1), "critic": nn.Linear(1, 1)})
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in model.values()]
    scaler = GradScaler("cpu", rule=Adaptive(8, stall_after=3))

    def both():
        for part, optimizer, x in zip(model.values(), optimizers, (1, np.nan), strict=True):
            optimizer.zero_grad()
            scaler.scale(part(torch.tensor([float(x)])).sum()).backward()
            scaler.step(optimizer)
        scaler.update()

    both(), both()
    with pytest.raises(StallError, match=r"taken 3 steps.*'critic.weight'\) is at fault"):
        both()
