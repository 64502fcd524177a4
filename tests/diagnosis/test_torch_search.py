"""The search: widening a plan that fails, refining an imprecise one, and cutting a large one."""

import pytest
import torch
from support.torch_device import DEVICE
from support.zoo.on_torch import Apply, squared_error
from torch import nn

from halfstep import diagnose, repair

pytestmark = pytest.mark.usefixtures("on_torch_device")

WIDTH = 16
X = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def linear(gain=1.0):
    """A layer that multiplies the length of each row by `gain`, and is the same on any device."""
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    matrix = torch.randn(WIDTH, WIDTH, device="cpu")
    layer.weight.data.copy_(torch.linalg.qr(matrix).Q * gain)
    return layer


def healthy_layers(count):
    return [linear() for _ in range(count)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def gradient_error(model, scale=64):
    """That of real float16 gradients, measured without the diagnosis."""
    gradients = {}
    for half in (False, True):
        with torch.autocast(DEVICE, torch.float16, enabled=half):
            loss = squared_error(model, X)
        each = torch.autograd.grad(loss * scale, list(model.parameters()))
        gradients[half] = torch.cat([gradient.flatten() for gradient in each])
    return float((gradients[True] - gradients[False]).norm() / gradients[False].norm())


def found(report):
    return [(finding.kind, finding.layer) for finding in report.findings]


def overflowing():
    return Apply(lambda x: x * 1e3 * 1e3 / 1e3 / 1e3)


def offset_and_norm(offset):
    """float16 rounds the sum coarsely, and the norm then takes the offset out again."""
    return [Apply(lambda x: x + offset), nn.LayerNorm(WIDTH)]


class CancellingGradient(torch.autograd.Function):
    """The identity, whose gradient is what remains when large terms cancel."""

    @staticmethod
    def forward(context, x, size):
        context.size = size
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        large = context.size * gradient.abs().max()
        return gradient + large - large, None


def cancelling_gradient():
    return Apply(lambda x: CancellingGradient.apply(x, 1000))


class GainWithCancellingGradient(nn.Module):
    """Only its own weight's gradient suffers, so no value between layers shows the fault."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * CancellingGradient.apply(self.gain.to(x.dtype), 1000)


IMPRECISE = {
    "values": (lambda: offset_and_norm(400), ("wrong_values", "2")),
    "gradients": (lambda: [cancelling_gradient()], ("wrong_gradients", "1")),
    "a weight's gradient": (lambda: [GainWithCancellingGradient()], ("wrong_gradients", "1")),
}


@pytest.mark.parametrize("what", IMPRECISE)
def test_a_model_that_is_finite_but_imprecise_is_repaired(what):
    make_layers, finding = IMPRECISE[what]
    model = nn.Sequential(linear(0.85), *make_layers(), *healthy_layers(4))
    assert 0.05 < gradient_error(model) < 1

    report = diagnose(model, X, squared_error)
    assert found(report) == [finding]
    assert report.float32_layers == ["1"]
    assert gradient_error(repair(model, report)) < 0.005


def test_a_small_error_is_refined_only_in_a_model_that_needs_a_plan_anyway():
    model = nn.Sequential(linear(), *offset_and_norm(200), *healthy_layers(4))
    assert 0.02 < gradient_error(model) < 0.05
    assert diagnose(model, X, squared_error).ok

    failing = nn.Sequential(*model, overflowing())
    assert diagnose(failing, X, squared_error).float32_layers == ["1", "7"]


def test_a_refinement_of_one_layer_takes_one_pass():
    """The other three are in float32, in float16, and to see that float32 agrees with itself."""
    model = nn.Sequential(linear(), cancelling_gradient(), linear())
    assert diagnose(model, X, squared_error).passes == 4


class ProductWithCancellingGradient(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = linear().weight
        self.size = size

    def forward(self, x):
        return CancellingGradient.apply(x @ self.weight, self.size)


@pytest.mark.parametrize(("size", "plan"), [(150, ["2"]), (1000, ["0", "2"])])
def test_half_of_the_products_are_given_up_only_for_a_large_error(size, plan):
    model = nn.Sequential(ProductWithCancellingGradient(size), linear(), overflowing())
    report = diagnose(model, X, squared_error)
    assert report.float32_layers == plan
    assert (report.gradient_error > 0.02) == (plan == ["2"])


def test_an_error_that_no_cure_lessens_leaves_no_plan():
    def off_under_any_plan(x):
        return x + 0.08 * x.detach() if in_float16 else x

    def loss_fn(model, x):
        nonlocal in_float16
        in_float16 = torch.is_autocast_enabled(DEVICE)
        return squared_error(model, x)

    in_float16 = False
    model = nn.Sequential(linear(), Apply(off_under_any_plan), *healthy_layers(4))
    report = diagnose(model, X, loss_fn)
    assert report.gradient_error > 0.05
    assert report.findings == ()
    assert report.float32_layers == []


def test_layers_that_were_added_in_vain_go_back_to_float16():
    """The norm is blamed, so it and all that feeds it are tried. Only the sum needs float32."""
    model = nn.Sequential(linear(), *offset_and_norm(2000), *healthy_layers(4))
    report = diagnose(model, X, squared_error)
    assert report.culprits == ["2"]
    assert report.float32_layers == ["1"]
    assert report.float16_share == 1
    assert gradient_error(repair(model, report)) < 0.005


class GateBesideABranch(nn.Module):
    """The product of `left` and `right` overflows, after a healthy branch has run."""

    def __init__(self):
        super().__init__()
        self.left = Apply(lambda x: x * 300)
        self.right = linear(300)
        self.first = linear()
        self.second = linear()
        self.last = linear()
        self.out = linear(1e-5)

    def forward(self, x):
        left = self.left(x)
        right = self.right(x)
        branch = self.last(self.second(self.first(x)))
        return self.out(left * right) + branch


def test_a_block_that_was_taken_whole_is_opened_and_its_products_go_first():
    """It is enough that either operand is float32, and `left` costs no multiply-adds."""
    model = nn.Sequential(linear(), GateBesideABranch(), linear())
    report = diagnose(model, X, squared_error)
    plan = set(report.float32_layers)
    assert report.culprits == ["1"]
    assert plan.isdisjoint({"1", "1.right", "1.first", "1.second"})
    assert "1.left" in plan
    assert gradient_error(repair(model, report)) < 0.005


class GainInEvaluation(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x if self.training else x * self.gain


def test_large_values_in_evaluation_count_only_if_evaluation_fails():
    near_the_limit = [linear(), GainInEvaluation(1e4), nn.Tanh()]
    assert diagnose(nn.Sequential(*near_the_limit), X, squared_error).ok

    failing = nn.Sequential(*near_the_limit, GainInEvaluation(1e6), nn.Tanh())
    assert found(diagnose(failing, X, squared_error)) == [("near_limit", "1"), ("overflow", "3")]


def test_an_error_that_an_earlier_one_hid_is_found_too():
    def masked():
        return Apply(lambda x: x.masked_fill(x > 100, -1e9))

    model = nn.Sequential(linear(), masked(), linear(), nn.Sequential(linear(), masked()))
    assert found(diagnose(model, X, squared_error)) == [("raises", "1"), ("raises", "3.1")]


def test_the_scale_is_not_lowered_for_one_layer_if_that_would_starve_another():
    """Inside the last layer the gradient is 1,000 times as large as at its ends."""
    needs_a_high_scale = [linear(), Apply(lambda x: x / 1e4 / 1e4 + 3)]
    model = nn.Sequential(*needs_a_high_scale, Apply(lambda x: x / 1e3 * 1e3))
    report = diagnose(model, X, squared_error)
    assert found(report) == [("gradient_overflow", "2")]
    assert report.float32_layers == ["2"]
    assert gradient_error(repair(model, report), scale=report.scale_window[1] / 2) < 0.01
