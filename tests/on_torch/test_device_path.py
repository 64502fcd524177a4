"""That a clean step does not wait on the device, tested without a GPU."""

import pytest
import torch
from support.problem import batch
from support.torch_runs import as_on_a_gpu, loss_fn, make_model
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from halfstep import SAM, Adaptive, Backoff
from halfstep._arrays import torch as arrays
from halfstep.torch import GradScaler, Trainer


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.kernels = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(name := func.overloadpacket.__name__)
        self.kernels += (
            func.namespace == "aten"
            and not func.is_view
            and not name.startswith(("empty", "lift", "promote"))
        )
        return func(*args, **(kwargs or {}))


@pytest.fixture
def reads(monkeypatch):
    """Every way to get a value to the host, counted."""
    seen = []
    for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *a, m=method, n=name, **k: seen.append(n) or m(*a, **k)
        )
    return seen


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("options", [{}, {"sam": SAM(), "accumulation_steps": 2, "clip_norm": 1.0}])
@as_on_a_gpu()
def test_with_a_fused_optimizer_the_trainer_reads_only_the_last_steps_verdict(
    reads, fused, options
):
    model = make_model(batchnorm=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    trainer = Trainer(loss_fn, model, optimizer, rule=Adaptive(8), **options)
    trainer.step(batch())
    trainer.step(batch())
    reads.clear()
    with Operations() as operations:
        for _ in range(60):
            trainer.step(batch())
    if fused:
        assert reads == ["tolist"] * 60  # Of the copy on the host, as the next loss is scaled.
        assert "_local_scalar_dense" not in operations.names
    else:
        assert "item" in reads


@pytest.mark.parametrize("devices", [["cuda:0"], ["cuda:0", "cuda:1"]])
def test_cuda_gradients_are_measured_by_batched_kernels_and_never_read(devices):
    """Fake CUDA tensors have no values, so a read would raise."""

    def kernels(tensors):
        scaler = GradScaler("cpu", rule=Adaptive(8))
        with FakeTensorMode():
            weights = [
                nn.Parameter(torch.ones(4, device=d)) for d in devices for _ in range(tensors)
            ]
            for weight in weights:
                weight.grad = torch.ones(4, device=weight.device)
            scaler.scale(torch.ones((), device=devices[0]))
            with Operations() as operations:
                scaler.unscale_(torch.optim.SGD(weights))
        return [name for name in operations.names if name != "device"]

    assert kernels(3) == kernels(30)
    assert kernels(3).count("_foreach_norm") == kernels(3).count("_foreach_mul_") == len(devices)


def launches(step):
    for _ in range(3):
        step()
    with Operations() as operations:
        step()
    return operations.kernels


def fused_step(scaler, weights, sam=None):
    optimizer, gradients = torch.optim.AdamW(weights, fused=True), [torch.ones(4) for _ in weights]

    def loss():
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        return torch.ones((), requires_grad=True)

    def step():
        scaler.sam_backward(loss, weights, optimizer, sam) if sam else scaler.scale(loss())
        scaler.step(optimizer)
        scaler.update()

    return step


@as_on_a_gpu()
def test_a_clean_step_launches_few_kernels_however_many_tensors_there_are(monkeypatch, reads):
    monkeypatch.setattr(arrays, "_squares_of_like", arrays._squares_in_batches)
    few, many = (nn.ParameterList(torch.ones(4) for _ in range(count)) for count in (2, 200))
    step = fused_step(GradScaler("cpu"), many)
    assert launches(step) <= 24
    reads.clear()
    for _ in range(60):
        step()
    assert reads == ["tolist"] * 60  # Of the copy on the host, as the next loss is scaled.
    for sam in (SAM(), SAM(adaptive=True)):
        counts = [launches(fused_step(GradScaler("cpu"), weights, sam)) for weights in (few, many)]
        assert counts[0] == counts[1] < 100


class Recording(TorchDispatchMode):
    """What a CUDA graph does: it runs the same operations on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(
                tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


@pytest.mark.parametrize("rule", [Adaptive(1024), Backoff(1024, growth_interval=9)], ids="ab")
@as_on_a_gpu()
def test_replays_of_a_captured_step_move_the_scale_as_eager_steps_do(rule, monkeypatch):
    def run(captures):
        weight, x, graph = nn.Parameter(torch.ones(4)), torch.ones(4), Recording()
        optimizer, scaler = (
            torch.optim.SGD([weight], 1e-3, fused=True),
            GradScaler("cpu", rule=rule),
        )
        weight.grad = torch.zeros(4)

        def step():
            weight.grad.copy_((x * scaler.scale(torch.ones(()))).half())
            scaler.step(optimizer)
            scaler.update()

        step(), step()
        with monkeypatch.context() as patch, graph:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: captures)
            step()
        x.fill_(1e4)
        for _ in range(40):
            graph.replay() if captures else step()
        return scaler.status(), weight.tolist()

    assert run(captures=True) == run(captures=False)
    assert 30 < run(captures=True)[0].applied_steps < 43


def test_another_librarys_fused_optimizer_gets_what_the_stock_scaler_gives_it():
    class Fused(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self):
            self.saw = self.found_inf.item(), self.grad_scale.item()

    def run(cls):
        weight, scaler = nn.Parameter(torch.ones(2)), cls("cpu", 4.0, growth_interval=9)
        scaler.scale(weight.sum()).backward()
        scaler.step(fused := Fused([weight]))
        scaler.update()
        weight.grad[0] = torch.inf
        scaler.step(plain := torch.optim.SGD([weight]))
        return fused.saw, [*scaler._found_inf_per_device(plain).values()], weight.grad.tolist()

    assert run(GradScaler) == run(torch.amp.GradScaler)


@as_on_a_gpu()
def test_the_logs_of_a_step_that_is_still_pending_are_those_of_that_step():
    def logs_of_run(fused):
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        trainer = Trainer(loss_fn, model, optimizer, rule=Backoff(8, growth_interval=2))
        x, y, weight = batch()
        weights = [weight, weight, weight * 1e6, weight, weight]
        logs = [trainer.step((x, y, each)) for each in weights]
        scales = torch.stack([each["loss_scale"] for each in logs])
        return scales.tolist(), [f"{each['skipped_steps']:d}" for each in logs]

    assert logs_of_run(fused=True) == logs_of_run(fused=False)
    assert logs_of_run(fused=True) == ([8, 16, 8, 8, 16], ["0", "0", "1", "1", "1"])
