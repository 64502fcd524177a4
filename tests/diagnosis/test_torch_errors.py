"""Which errors a diagnosis puts down to the model, which it raises, and what it leaves untried."""

import pytest
import torch
from support.torch_device import DEVICE
from torch import nn

from halfstep import Fixed, diagnose, repair
from halfstep.torch import Trainer

pytestmark = pytest.mark.usefixtures("on_torch_device")

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)

MOMENTS = {
    "in float16": lambda layer, x: x.dtype == torch.float16,
    "in evaluation": lambda layer, x: not layer.training,
    "on zeros": lambda layer, x: not x.any(),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Fails(nn.Module):
    def __init__(self, moment, fail):
        super().__init__()
        self.is_the_moment = MOMENTS[moment]
        self.fail = fail

    def forward(self, x):
        if self.is_the_moment(self, x):
            self.fail()
        return x


def around(layer):
    return nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 1))


def loss_fn(model, x):
    return (model(x).float() - 1).square().mean()


def run_out_of_memory():
    raise torch.OutOfMemoryError("Tried to allocate 20.00 GiB")


def fail_inside_halfstep():
    Fixed(scale="large")


def refuse():
    raise RuntimeError("The model refuses.")


@pytest.mark.parametrize("moment", MOMENTS)
def test_running_out_of_memory_is_raised(moment):
    with pytest.raises(torch.OutOfMemoryError):
        diagnose(around(Fails(moment, run_out_of_memory)), X, loss_fn)


@pytest.mark.parametrize("moment", MOMENTS)
def test_an_error_inside_halfstep_is_raised(moment):
    with pytest.raises(TypeError, match="large"):
        diagnose(around(Fails(moment, fail_inside_halfstep)), X, loss_fn)


def test_an_error_of_the_progress_callback_is_not_put_down_to_float16():
    def progress(title, done):
        if "float16" in title:
            raise RuntimeError("Cancelled.")

    with pytest.raises(RuntimeError, match="Cancelled"):
        diagnose(around(nn.ReLU()), X, loss_fn, progress=progress)


def test_the_models_own_error_in_float16_is_a_finding():
    [finding] = diagnose(around(Fails("in float16", refuse)), X, loss_fn).findings
    assert (finding.kind, finding.layer) == ("raises", "1")


@pytest.mark.parametrize(
    ("moment", "note"),
    [
        ("in evaluation", "Evaluation mode was left out: there the loss function raises Runtime"),
        ("on zeros", "1 layer(s), from 1 on, could not be run on zeros"),
    ],
)
def test_what_the_models_own_error_left_untried_is_noted(moment, note):
    report = diagnose(around(Fails(moment, refuse)), X, loss_fn)
    assert report.ok
    assert report.notes[0].startswith(note)


def test_a_loss_function_may_return_no_loss_in_float16_or_in_evaluation():
    def finite_loss_in_training(model, x):
        loss = loss_fn(model, x)
        return loss if model.training and loss.isfinite() else None

    report = diagnose(around(nn.LayerNorm(8)), X * 1e6, finite_loss_in_training)
    assert report.float32_layers == ["0"]
    assert "Evaluation mode was left out" in report.notes[0]


def test_an_error_that_a_builtin_raises_in_a_repaired_half_precision_layer_is_the_models():
    class Masks(nn.Linear):
        def forward(self, x):
            if was_float16:
                torch.cat([x], dim=5)
            return super().forward(x)

    def loss(model, x):
        nonlocal was_float16
        was_float16 = torch.is_autocast_enabled(DEVICE)
        return loss_fn(model, x)

    was_float16 = False
    layer = Masks(8, 8).bfloat16()
    report = diagnose(repair(around(layer), ["1"]), X, loss)
    assert report.findings[0].kind == "raises"


def test_an_epsilon_that_could_not_be_tried_is_not_called_harmless():
    class Ratio(nn.Module):
        def __init__(self):
            super().__init__()
            self.eps = 1e-12

        def forward(self, a, b):
            return a / (b + self.eps)

    def loss(model, x):
        hidden = model["first"](x)
        return model["ratio"](hidden, hidden.abs() + 1).float().square().mean()

    model = nn.ModuleDict({"first": nn.Linear(8, 8), "ratio": Ratio()})
    [note] = diagnose(model, X, loss).notes
    assert "from ratio on, could not be run on zeros" in note


@pytest.mark.parametrize(
    ("name", "is_statistic"),
    [
        ("running_var", True),
        ("ema_mean", True),
        ("variances", True),
        ("variant_mask", False),
        ("meaningless", False),
    ],
)
def test_only_a_buffer_that_is_a_statistic_must_be_finite(name, is_statistic):
    model = around(nn.ReLU())
    model[1].register_buffer(name, torch.tensor([0.0, torch.inf]))
    kinds = [finding.kind for finding in diagnose(model, X, loss_fn).findings]
    assert kinds == (["bad_weights"] if is_statistic else [])


class WithSpare(nn.Module):
    def __init__(self, spare):
        super().__init__()
        self.net = around(nn.LayerNorm(8))
        self.net[0].weight.data *= 1e3
        self.spare = spare

    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize("loss", [loss_fn, None])
@pytest.mark.parametrize(
    "make_spare", [lambda: nn.LazyLinear(2), lambda: nn.LazyBatchNorm1d(affine=False)]
)
def test_an_unused_lazy_module_is_left_out_and_stays_as_it_was(make_spare, loss):
    model = WithSpare(make_spare())
    report = diagnose(model, X * 1e3, loss)
    assert report.culprits == ["net.0"]
    assert "1 lazy module(s), from spare on" in report.notes[0]
    assert diagnose(repair(model, report), X * 1e3, loss).ok

    assert model.spare.has_uninitialized_params()
    assert model.spare(X).dtype == torch.float32
    assert all(x.dtype != torch.float16 for x in model.spare.state_dict().values())


def test_a_model_with_an_unused_lazy_module_heals_like_one_without():
    def healed(make_spare):
        torch.manual_seed(0)
        model = WithSpare(make_spare())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        trainer = Trainer(loss_fn, model, optimizer, heal=True)
        with pytest.warns(RuntimeWarning, match=r"repaired the model.* from now on: net\.0\. "):
            trainer.step(X * 1e3)
        trainer.step(X * 1e3)
        return model, trainer.status()

    expected_model, expected_status = healed(nn.Identity)
    model, status = healed(lambda: nn.LazyLinear(2))
    assert status == expected_status
    assert status.applied_steps == 2
    torch.testing.assert_close(model.net.state_dict(), expected_model.net.state_dict())
    assert model.spare.has_uninitialized_params()


@pytest.mark.parametrize("make_spare", [lambda: nn.LazyLinear(2), nn.LazyBatchNorm1d])
def test_a_plan_may_cover_a_lazy_module(make_spare):
    model = repair(WithSpare(make_spare()), ["<model>"])
    assert diagnose(model, X * 1e3, loss_fn).ok
    with torch.autocast(DEVICE, torch.float16):
        assert model.spare(X).dtype == torch.float32


@pytest.mark.parametrize("wrap", [around, lambda layer: layer])
def test_a_lazy_module_that_is_used_is_refused_and_gets_no_weights(wrap):
    lazy = nn.LazyLinear(8)
    with pytest.raises(ValueError, match="Run it once"):
        diagnose(wrap(lazy), X, loss_fn)
    assert lazy.has_uninitialized_params()
    assert lazy(X).shape == X.shape
