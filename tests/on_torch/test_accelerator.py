"""What differs on an accelerator. Those tests that can run without one do."""

import contextlib
import subprocess
import sys

import pytest
import torch
from support.torch_device import DEVICE
from support.versions import needs_a_known_device
from torch import nn

import halfstep
from halfstep.torch import GradScaler, Trainer

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")


def regression(scaler, **options):
    """A step that reads its batch from fixed memory, that batch's gain, and the model."""
    torch.manual_seed(0)
    model, x = nn.Linear(16, 1, device=DEVICE), torch.randn(32, 16, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True, **options)
    gain = torch.ones((), device=DEVICE)

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16, cache_enabled=False):
            loss = model(x).float().square().mean() * gain
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step, gain, model


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"growth_interval": 9}], ids=["adaptive", "backoff"])
def test_replays_of_a_cuda_graph_train_as_eager_steps_do(options):
    def run(captures):
        scaler = GradScaler(DEVICE, 1024.0, **options)
        step, gain, model = regression(scaler, capturable=True)
        with torch.cuda.stream(side := torch.cuda.Stream()):  # PyTorch's recipe for warming up.
            side.wait_stream(torch.cuda.default_stream())
            step(), step(), step()
        torch.cuda.synchronize()
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        gain.fill_(1e4)
        for _ in range(40):
            graph.replay() if captures else step()
        return scaler.status(), model.weight

    (status, weight), (eager_status, eager_weight) = run(captures=True), run(captures=False)
    assert status == eager_status
    assert 25 < status.applied_steps < 43
    torch.testing.assert_close(weight, eager_weight)


@needs_cuda
def test_a_clean_step_never_drains_the_queue():
    step, _, _ = regression(scaler := GradScaler(DEVICE, rule=halfstep.Adaptive(8)))
    step(), step(), step()
    with contextlib.ExitStack() as undo:
        undo.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(10):
            step()
    assert scaler.status().applied_steps == 13


@needs_a_known_device("recurrent kernels")
def test_a_retry_has_the_same_dropout_inside_an_lstm():
    """cuDNN draws these masks from a generator of its own."""
    torch.manual_seed(0)
    model, outputs = nn.LSTM(8, 8, 2, dropout=0.5, device=DEVICE), []

    def loss_fn(model, x):
        with torch.autocast(DEVICE, enabled=DEVICE == "cuda"):  # Not all devices have it in half.
            outputs.append(model(x)[0].half())
        return outputs[-1].float().square().sum()

    optimizer, x = torch.optim.SGD(model.parameters(), 0.0), torch.randn(5, 4, 8, device=DEVICE)
    trainer = Trainer(loss_fn, model, optimizer, rule=halfstep.Adaptive(2.0**24), retries=8)
    trainer.step(x)
    assert (trainer.status().applied_steps, len(outputs) > 1) == (1, True)
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    trainer.step(x)
    assert not torch.equal(outputs[-1], outputs[0])


class Moves(nn.Linear):
    """Its first argument is on the CPU, wherever its weights are."""

    def forward(self, gain, x):
        return super().forward(x * gain.item())


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 8)
        self.plain, self.large = nn.Linear(8, 8, device=DEVICE), Moves(8, 8, device=DEVICE)
        self.dtypes = []

    def forward(self, ids):
        hidden = self.plain(self.table(ids).to(DEVICE))
        output = self.large(torch.tensor(1e6), hidden)
        self.dtypes += hidden.dtype, output.dtype
        return output


def test_a_model_that_starts_on_the_cpu_is_autocast_and_repaired():
    model = halfstep.repair(Spread(), ["large"])
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    trainer = Trainer(lambda m, ids: m(ids).mean() / 1e6, model, optimizer, rule=halfstep.Fixed(8))
    trainer.step(torch.arange(4))
    assert model.dtypes == [torch.float16, torch.float32]
    assert trainer.status().applied_steps == 1


TF32_SCRIPT = """
import torch, halfstep
matmul, cudnn, seen = torch.backends.cuda.matmul, torch.backends.cudnn, []

def switches():
    for owner in (matmul, cudnn, getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None)):
        for name in ("allow_tf32", "fp32_precision"):
            try:
                yield getattr(owner, name, None)
            except RuntimeError:
                yield "mixed"

def loss_fn(model, x):
    seen.append([*switches()])
    return model(x).sum()

settings = ["pass", "matmul.allow_tf32 = True", "torch.set_float32_matmul_precision('medium')"]
if hasattr(cudnn, "conv"):
    settings += ["matmul.allow_tf32 = False; matmul.fp32_precision = 'tf32'"]
    settings += ["cudnn.conv.fp32_precision = 'ieee'"]
for setting in settings:
    exec(setting)
    before, seen[:] = [*switches()], []
    halfstep.diagnose(torch.nn.Linear(2, 2), torch.ones(2), loss_fn)
    assert not {True, "tf32"} & {*seen[0]}, (setting, seen[0])
    assert "mixed" in before or "mixed" not in seen[0], (setting, seen[0])
    assert seen[-1] == before == [*switches()], (setting, before, seen)
"""


def test_tf32_is_off_in_the_reference_alone_whichever_switches_were_used():
    """In a process of its own, since PyTorch has no way back from a mix of them."""
    result = subprocess.run([sys.executable, "-c", TF32_SCRIPT], capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()
