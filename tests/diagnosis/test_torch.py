"""`diagnose` and `repair` on PyTorch modules with faults built in."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support.problem import assert_same_bits
from support.torch_device import DEVICE
from support.versions import needs_a_known_device
from torch import nn

from halfstep import diagnose, repair

pytestmark = pytest.mark.usefixtures("on_torch_device")


class Apply(nn.Module):
    def __init__(self, function, eps=None):
        super().__init__()
        self.function, self.eps = function, eps

    def forward(self, x):
        return self.function(x)


def linear(gain=1.0):
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.data = torch.linalg.qr(torch.randn(8, 8))[0] * gain
    return layer


class Block(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), linear(gain**0.5), linear(gain**0.5)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x))))


def blocks(*gains):
    return nn.Sequential(*map(Block, gains), nn.LayerNorm(8), linear())


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def data():
    return torch.randn(16, 8), torch.randn(16, 8)


def loss_fn(model, batch):
    return (model(batch[0]).float() - batch[1]).square().mean()


def kinds(report):
    return [finding.kind for finding in report.findings]


def assert_repaired(model, report, loss=loss_fn):
    """On a new batch, real float16 gradients now match those of the untouched float32 model."""
    batch, results = data(), []
    for half, copied in ((False, copy.deepcopy(model)), (True, repair(model, report))):
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.float16, half):
            value = loss(copied, batch)
        scale = report.scale_window[1] / 8
        grads = torch.autograd.grad(value * scale, list(copied.parameters()))
        results.append(torch.cat([g.flatten() / scale for g in grads]))
    assert (results[1] - results[0]).norm() < 0.02 * results[0].norm()


def test_a_healthy_model_is_clean_and_left_as_it_was():
    model = nn.Sequential(
        linear(), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), linear()
    ).eval()
    batch, model[0].weight.grad = data(), torch.ones(8, 8)

    def state():
        return [
            t.cpu().clone()
            for t in (*model.state_dict().values(), model[0].weight.grad, torch.get_rng_state())
        ]

    before, report = state(), diagnose(model, batch, loss_fn)
    assert (report.ok, report.culprits, report.float32_layers, report.passes) == (True, [], [], 2)
    assert report.scale_window[0] < 1 < report.scale_window[1]
    assert_same_bits(state(), before)
    assert not any(m.training or m._forward_hooks or "forward" in vars(m) for m in model.modules())
    assert model[4].weight.grad is None
    assert report.float32_loss != pytest.approx(loss_fn(model, batch).item())  # Dropout was on.


def test_overflow_is_named_where_it_starts_and_the_plan_follows_the_large_values():
    model = nn.Sequential(linear(300), linear(300), linear(), linear(1e-3), linear(1e-2), linear())
    report = diagnose(model, data(), loss_fn)
    assert (report.culprits, report.float32_layers) == (["1"], ["1", "2", "3"])
    assert np.isnan(report.float16_loss)
    assert_repaired(model, report)
    assert diagnose(model, data(), loss_fn).ok


def test_the_plan_takes_in_the_same_layer_of_other_blocks_and_applies_to_a_fresh_model(tmp_path):
    model = blocks(1, 1e5, 1)
    report = diagnose(model, data(), loss_fn)
    assert (report.culprits, report.float32_layers) == (["1.down"], ["0.down", "1.down", "2.down"])
    (tmp_path / "plan.json").write_text(report.to_json(), encoding="utf-16")
    other = blocks(1e5, 1, 1)
    names = list(other.state_dict())
    repaired = pickle.loads(pickle.dumps(copy.deepcopy(repair(other, tmp_path / "plan.json"))))
    assert list(repaired.state_dict()) == names
    assert diagnose(torch.compile(repaired), data(), loss_fn).ok
    with pytest.raises(ValueError, match=r"no Linear at '2\.down'"):
        repair(blocks(1, 1), report)


def test_the_number_of_passes_does_not_grow_with_depth():
    shallow, deep = (diagnose(blocks(*[1, 1e5, 1] * n), data(), loss_fn) for n in (1, 10))
    assert shallow.passes == deep.passes == 3
    assert len(deep.culprits) == 10


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: (x * x) / (x * x + 1), "overflow"),
        (lambda x: x / ((x * x).sum(-1, keepdim=True) + 1).sqrt(), "wrong_values"),
    ],
)
def test_overflow_inside_a_layer(function, kind):
    model = nn.Sequential(linear(300), Apply(function), linear())
    report = diagnose(model, data(), loss_fn)
    assert (kinds(report), report.culprits, report.float32_layers) == ([kind], ["1"], ["1"])
    assert_repaired(model, report)


class Gate(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.a, self.b, self.out, self.product = linear(300), linear(300), linear(1e-5), product

    def forward(self, x):
        return self.out(self.product(self.a(x), self.b(x)))


@pytest.mark.parametrize(
    ("product", "plan"), [(torch.mul, ["1.b", "1.out"]), (lambda a, b: a @ b.T[:, :8], ["1"])]
)
def test_overflow_between_layers(product, plan):
    model = nn.Sequential(linear(), Gate(product), linear())
    report = diagnose(model, data(), loss_fn)
    assert (report.culprits, report.float32_layers) == (["1"], plan)
    assert "between its layers" in report.findings[0].detail
    assert_repaired(model, report)


def test_overflow_in_the_loss_function():
    def loss(model, batch):
        out = model(batch[0])
        return (out * out).mean()

    model = nn.Sequential(linear(), linear(300))
    report = diagnose(model, data(), loss)
    assert (report.culprits, report.float32_layers) == (["<loss>"], ["1"])
    assert_repaired(model, report, loss)


def test_a_one_sided_overflow_is_no_mask():
    first = linear()
    first.weight.data = -torch.full((8, 8), 2e4)
    report = diagnose(nn.Sequential(first, linear(1e-5)), (torch.ones(16, 8), data()[1]), loss_fn)
    assert (report.culprits, report.float32_layers) == (["0"], ["0", "1"])


def test_when_no_plan_works_it_says_so():
    def loss(model, batch):
        result = model(batch[0])
        if torch.is_autocast_enabled(DEVICE):
            result = result.half()
        return (result * 1e6).float().square().mean()

    model = nn.Sequential(linear())
    report = diagnose(model, data(), loss)
    assert (report.culprits, report.float32_layers) == (["<loss>"], [])
    with pytest.raises(ValueError, match="No plan of float32 layers"):
        repair(model, report)


def test_faults_that_are_not_about_float16():
    model, (x, y) = nn.Sequential(linear(), Apply(torch.log), linear()), data()
    report = diagnose(model, (x, y), loss_fn)
    assert (kinds(report), report.culprits) == (["float32_fails"], ["1"])
    x[3, 3] = np.nan
    assert kinds(diagnose(blocks(1), [data(), (x, y)], loss_fn)) == ["bad_input"]
    model[2].weight.data[0, 0] = np.inf
    report = diagnose(model, data(), loss_fn)
    assert (kinds(report), report.culprits) == (["bad_weights"], ["2"])
    assert kinds(diagnose(linear().half(), data(), loss_fn)) == ["float16_weights"]
    root = nn.Sequential(linear(0.0), Apply(lambda x: x.abs().sqrt()), linear())
    assert diagnose(root, data(), loss_fn).culprits == ["1"]


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_the_window_of_scales_holds_in_real_float16(size):
    model, batch = blocks(1), data()
    low, high = diagnose(model, batch, lambda m, b: loss_fn(m, b) * size).scale_window

    def error(scale):
        grads = []
        for half in (False, True):
            torch.manual_seed(0)
            with torch.autocast(DEVICE, torch.float16, half):
                loss = loss_fn(model, batch) * size * scale
            each = torch.autograd.grad(loss, list(model.parameters()))
            grads.append(torch.cat([g.flatten() for g in each]))
        return float((grads[1] - grads[0]).norm() / grads[0].norm())

    assert max(error(low), error(high / 2)) < 0.02
    assert not error(high * 4) < 0.02
    assert low == 2.0**-24 or error(low / 256) > 0.02


def test_layers_that_leave_no_window():
    damp = Apply(lambda x: x.detach() + (x.float() - x.detach()) * 1e-13)
    model = nn.Sequential(linear(), damp, linear(), linear(), linear())
    report = diagnose(model, data(), loss_fn)
    assert (kinds(report), report.float32_layers) == (["gradient_underflow"], ["0"])
    assert report.scale_window is not None


def test_an_epsilon_that_vanishes_unless_the_layer_widens():
    def unit(x):
        return x / ((x * x).mean(-1, keepdim=True) + 1e-12).sqrt()

    class Widens(Apply):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    harmless = [Widens(unit, 1e-12), nn.LayerNorm(8, 1e-12)]
    model = nn.Sequential(linear(), Apply(unit, 1e-12), linear(), *harmless)
    report = diagnose(model, data(), loss_fn)
    assert (kinds(report), report.float32_layers) == (["epsilon"], ["1"])
    in_float16 = 2 if DEVICE == "cpu" else 1  # An accelerator's autocast widens LayerNorm.
    assert report.notes[0].startswith(f"{in_float16} layer(s), from 3 on, have an epsilon")


def test_close_to_the_limit():
    report = diagnose(nn.Sequential(linear(100), linear(100), nn.LayerNorm(8)), data(), loss_fn)
    assert (kinds(report), report.culprits, report.float32_layers) == (
        ["near_limit"],
        ["1"],
        ["1"],
    )


@pytest.mark.parametrize("fill", [-np.inf, -1e4, -1e9, torch.finfo(torch.float32).min, None])
def test_attention_masks_are_no_finding(fill):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.key, self.softmax = linear(), nn.Softmax(-1)
            self.layer = nn.TransformerEncoderLayer(8, 2, 8)

        def forward(self, x):
            scores = self.key(x) @ x.T
            lowest = torch.finfo(scores.dtype).min if fill is None else fill
            mask = torch.full((16, 16), lowest).triu(1)
            return self.layer(self.softmax(scores + mask.to(scores.dtype)) @ x, mask)

    assert diagnose(Attention(), data(), loss_fn).findings == ()


def test_several_batches_and_wrong_use():
    model, (x, y) = nn.Sequential(linear(), nn.LayerNorm(8)), data()
    assert diagnose(model, [x, y], loss_fn).ok
    assert diagnose(model, iter([(x, y), (x * 1e5, y)]), loss_fn).culprits == ["0"]
    with pytest.raises(TypeError, match="needs `loss_fn"):
        diagnose(model, (x, y))
    with pytest.raises(ValueError, match="scalar"):
        diagnose(model, (x, y), lambda m, b: m(b[0]))


@needs_a_known_device("recurrent kernels")
def test_no_false_alarm_from_a_long_recurrence_or_unusual_parts():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.scripted = nn.GRUCell(8, 8), torch.jit.script(nn.Tanh())
            self.least, self.rows = (
                nn.Buffer(torch.tensor(np.inf)),
                nn.Buffer(torch.ones(8).expand(2, 8)),
            )

        def forward(self, x):
            hidden = None
            for _ in range(80):
                hidden = self.cell(x, hidden)
            return self.scripted(hidden)

    critic = linear()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data()), 8)
    report = diagnose(Recurrent(), loader, lambda m, b: loss_fn(nn.Sequential(m, critic), b))
    assert (report.findings, report.passes, critic.weight.grad) == ((), 4, None)


def test_a_repair_holds_on_the_fused_inference_path():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(2, 4, 8)
    layer.linear1.weight.data *= 500
    layer.linear2.weight.data *= 1000
    layer = repair(layer, diagnose(layer, (x, x), loss_fn)).eval()
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16):
        assert layer(x).isfinite().all()
