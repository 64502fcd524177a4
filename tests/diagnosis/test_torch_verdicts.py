"""A verdict is true, whatever autocast, dtypes, data and randomness a PyTorch model comes with."""

import random
import weakref

import numpy as np
import pytest
import torch
from support.torch_device import DEVICE
from support.torch_range import stored_bytes
from support.versions import needs_a_known_device
from support.zoo import on_torch as zoo
from support.zoo.truth import BROKEN, REPAIRED, SEEN, UNSEEN
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from halfstep import diagnose, full_range, repair
from halfstep.torch import GradScaler

pytestmark = pytest.mark.usefixtures("on_torch_device")

X = torch.randn(8, 6, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE)
ENTRIES = {entry.name: entry for entry in zoo.ENTRIES}


def loss_fn(model, x):
    return zoo.squared_error(model, x)


def overflowing():
    torch.manual_seed(0)
    first, second = (zoo.scaled(nn.Linear(16, 16), {"": 500}) for _ in range(2))
    return nn.Sequential(first, second, nn.LayerNorm(16), nn.Linear(16, 1))


@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.costly
def test_the_zoo(name):
    entry = ENTRIES[name]
    model, wanted = entry.build(), entry.wanted()
    report = diagnose(model, map(entry.batch, SEEN), entry.loss_fn)
    if entry.error(entry.build(), wanted) > BROKEN:
        assert (report.ok, report.at_risk) == (False, False)
        assert entry.error(repair(model, report), wanted) < REPAIRED
        unrepaired = entry.build() if entry.loss_fn else entry.build().half()
        assert stored_bytes(model) == stored_bytes(unrepaired)
        assert entry.float16_share(model) >= 0.99
        assert report.float16_share > 0.9
    else:
        assert report.verdict.startswith("Healthy")


@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.costly
@pytest.mark.filterwarnings("ignore:halfstep cannot rescale `lstm`")
def test_the_zoo_with_full_range_and_no_loss_scale(name):
    entry = ENTRIES[name]
    model = full_range(entry.build())
    if entry.unscaled_error(model, entry.wanted()) >= REPAIRED:
        batches = [entry.batch(seed) for seed in UNSEEN]
        torch.manual_seed(0)  # The error is that of a few ReLUs that flip, under these masks.
        report = diagnose(model, iter(batches), entry.loss_fn)
        assert "needs_digits" in [finding.kind for finding in report.findings]
    assert entry.float16_share(model) >= 0.99 or name == "LSTM"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_models_own_autocast_changes_no_verdict(dtype):
    from accelerate import Accelerator

    def own(model, x):
        with torch.autocast(DEVICE, dtype):
            return loss_fn(model, x)

    accelerator = Accelerator(mixed_precision="fp16", cpu=DEVICE == "cpu")
    accelerator.native_amp = True
    expected = diagnose(overflowing(), X, loss_fn)
    with torch.autocast(DEVICE, dtype):
        inside = diagnose(overflowing(), X, loss_fn)
        assert torch.get_autocast_dtype(DEVICE) == dtype
    prepared = diagnose(accelerator.prepare(overflowing()), X, loss_fn)
    for report in (inside, prepared, diagnose(overflowing(), X, own)):
        assert (report.culprits, report.float32_loss) == (["1"], expected.float32_loss)
    type(accelerator.state)._reset_state(True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_base_is_widened_a_layer_at_a_time_and_left_as_it_was(dtype):
    class Alive(TorchDispatchMode):
        """The most float32 copies of the base's matrices that ever exist at once."""

        copies, most = [], 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if getattr(result, "shape", None) == (64, 64) and result.dtype == torch.float32:
                self.copies.append(weakref.ref(result))
                self.most = max(self.most, sum(copy() is not None for copy in self.copies))
            return result

    base = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12))).requires_grad_(False).to(dtype)
    model, weights = nn.Sequential(nn.Linear(16, 64), base), [*base.parameters()]
    with Alive() as alive:
        report = diagnose(model, X, loss_fn)
    assert 0 < alive.most <= 2
    assert all(a is b and a.dtype == dtype for a, b in zip(weights, base.parameters(), strict=True))
    assert report.float32_loss == pytest.approx(loss_fn(model.float(), X).item(), rel=1e-6)


def test_a_pass_that_met_float16_is_no_reference():
    @torch.library.custom_op("tests::narrow", mutates_args=())
    def narrow(x: torch.Tensor) -> torch.Tensor:
        return x.half().clone()

    model = nn.Sequential(zoo.Apply(narrow), nn.Linear(16, 1))
    for x in (X, X * 1e6):
        report = diagnose(model, x, loss_fn)
        assert [(f.kind, f.layer) for f in report.findings] == [("no_reference", "0")]


def test_a_model_that_runs_nothing_in_float16_is_not_called_healthy():
    def stubborn(model, x):
        with torch.autocast(DEVICE, enabled=False):
            return loss_fn(model, x)

    report = diagnose(overflowing(), X, stubborn)
    assert (report.float16_share, "Healthy" in report.verdict) == (0, False)


def test_an_error_in_float16_comes_with_the_line_and_what_to_write():
    model = zoo.around(lambda: zoo.Attention(lambda s, future: s.masked_fill(future, -1e9)))()
    [finding] = diagnose(model, X, loss_fn).findings
    assert (finding.kind, finding.layer) == ("raises", "1")
    assert "test_torch_verdicts.py:" in finding.detail
    assert "s.masked_fill(future, -1e4)" in finding.detail


def test_a_plan_undoes_a_cast_in_a_layer():
    class Narrow(nn.Module):
        def forward(self, x):
            return x.half().float()

    model = nn.Sequential(Narrow(), nn.LayerNorm(16), nn.Linear(16, 1))
    report = diagnose(model, X * 1e5, loss_fn)
    assert (report.culprits, report.float32_layers) == (["0"], ["0"])
    assert torch.equal(repair(model, report)[0](X * 1e5), X * 1e5)


def test_a_cast_that_no_plan_can_undo_is_pointed_out():
    def narrowing(model, x):
        return model(x).half().float().square().mean()

    report = diagnose(nn.Linear(16, 1), X * 1e6, narrowing)
    assert report.float32_layers == []
    assert "Take it out of `return model(x).half().float()" in str(report.findings)


def test_a_loss_that_is_cut_off_is_told_by_the_diagnosis_and_on_the_first_step():
    def cut(model, x):
        return loss_fn(model, x).detach().requires_grad_()

    model, scaler = nn.Linear(16, 1), GradScaler(DEVICE)
    assert [f.kind for f in diagnose(model, X, cut).findings] == ["no_gradient"]
    scaler.scale(cut(model, X)).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    with pytest.warns(RuntimeWarning, match="No gradient reached"):
        scaler.update()


def test_an_overflow_in_evaluation_alone_is_found():
    model = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(16), overflowing()[0], nn.Linear(16, 1))
    model[3].weight.data /= 500
    report = diagnose(model, X * 300, loss_fn)
    assert (report.culprits, report.modes) == (["2"], ("training", "evaluation"))
    assert "evaluation mode" in report.findings[0].detail


def test_a_layer_near_the_limit_is_at_risk_and_not_broken():
    model = overflowing()
    assert not diagnose(model, X, loss_fn).at_risk
    report = diagnose(model, X / 8, loss_fn)
    assert (report.ok, report.at_risk, report.verdict[:7]) == (False, True, "At risk")
    assert report.float16_share == 1


def test_it_says_how_many_batches_it_tried_and_can_try_them_all():
    x = torch.cat([X] * 3)
    x[23] *= 1e6
    loader, model = DataLoader(TensorDataset(x), 2), nn.Linear(16, 1)
    some, every = (
        diagnose(model, loader, lambda m, b: loss_fn(m, b[0]), **limit)
        for limit in ({}, {"max_batches": None})
    )
    assert (some.ok, some.batches, every.ok, every.batches) == (True, 8, False, 12)
    assert "first 8 of 12 batches" in str(some)
    assert not diagnose(model, [(part,) for part in x.split(2)], lambda m, b: loss_fn(m, b[0])).ok


def test_a_batch_of_two_dicts_and_a_loss_inside_an_output():
    def pair(model, batch):
        return {"loss": loss_fn(model, batch[0]["x"] - batch[1]["x"]), "logits": None}

    report = diagnose(overflowing(), [{"x": X}, {"x": -X}], pair)
    assert (report.batches, report.culprits) == (1, ["1"])
    with pytest.raises(TypeError, match=r"diagnose\(model, \(x, y\), loss_fn\)"):
        diagnose(overflowing(), X, X)


@needs_a_known_device("generators of its own")
def test_every_generator_is_replayed_and_put_back():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.torchs = np.random.default_rng(0), torch.Generator(DEVICE)

        def draw(self):
            own = self.own.normal() + torch.randn((), generator=self.torchs).item()
            return own + np.random.normal() + random.random()

        def forward(self, x):
            return x * self.draw() + torch.randn_like(x)

    def next_draw(between):
        random.seed(0), np.random.seed(0)
        model = zoo.around(Noisy)()
        return between(model), model[1].draw()

    report, draw = next_draw(lambda model: diagnose(model, X, loss_fn))
    assert (report.ok, report.notes, draw) == (True, (), next_draw(id)[1])
    assert report.gradient_error < 0.01


def test_randomness_out_of_reach_is_owned_up_to():
    source = random.SystemRandom()
    report = diagnose(
        zoo.around(
            lambda: zoo.Apply(lambda x: x * torch.tensor([source.gauss() for _ in range(16)]))
        )(),
        X,
        loss_fn,
    )
    assert (report.findings, report.gradient_error) == ((), None)
    assert "could not be replayed" in report.notes[0]
