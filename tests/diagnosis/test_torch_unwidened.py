"""Diagnosis and healing, where a float32 pass meets something that is kept in half precision."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import messages
from support.torch_device import DEVICE
from torch import nn

import halfstep
from halfstep import diagnose, full_range
from halfstep.torch import Trainer

pytestmark = pytest.mark.usefixtures("on_torch_device")


class HalfOnly(nn.Module):
    """As FlashAttention's wrapper casts, and its kernel checks."""

    def forward(self, x):
        x = x.half()
        if torch.finfo(x.dtype).bits != 16:
            raise RuntimeError("This kernel supports only the fp16 and bf16 data types")
        return x.tanh()


def with_half_only_kernel():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), HalfOnly(), nn.Linear(8, 1))


def mean_square(model, x):
    return model(x).float().square().mean()


def sgd(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.01)


def test_a_bad_batch_is_skipped_although_a_kernel_refuses_float32():
    model = with_half_only_kernel()
    trainer = Trainer(mean_square, model, sgd(model), rule=halfstep.Adaptive(128), heal=True)
    with messages.recorded():
        for gain in (1, torch.nan, 1):
            trainer.step(torch.randn(4, 8) * gain)
    assert (trainer.status().applied_steps, trainer.status().skipped_steps) == (2, 1)


def test_a_diagnosis_names_the_kernel_that_refuses_float32():
    report = diagnose(with_half_only_kernel(), torch.randn(4, 8), mean_square)
    assert [(finding.kind, finding.layer) for finding in report.findings] == [("no_reference", "1")]


def test_full_range_leaves_such_a_kernel_in_float16_and_says_so():
    model = with_half_only_kernel()
    x = torch.randn(4, 8)
    expected = model[2](model[0](x).tanh())
    with pytest.warns(RuntimeWarning, match="could not widen a HalfOnly"):
        torch.testing.assert_close(full_range(model)(x), expected, atol=2e-3, rtol=0)


def test_an_error_of_the_models_own_comes_out_unchanged():
    class Strict(nn.Module):
        def forward(self, x):
            raise ValueError("The dtype of the mask must be bool")

    with pytest.raises(ValueError, match="mask must be bool"):
        full_range(nn.Sequential(Strict()))(torch.ones(2))


def test_a_frozen_half_precision_model_that_the_loss_calls():
    torch.manual_seed(0)
    vae = nn.Conv2d(3, 4, 1).half().requires_grad_(False)
    unet = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.GroupNorm(1, 4))
    unet.append(nn.Conv2d(4, 4, 1))
    images = torch.randn(2, 3, 4, 4)

    def loss_fn(unet, images):
        return mean_square(unet, vae(images.half()).float())

    assert diagnose(unet, images, loss_fn).ok
    unet[0].weight.data *= 1e3
    unet[1].weight.data *= 1e3
    expected = loss_fn(unet, images).item()
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        logs = Trainer(loss_fn, unet, sgd(unet), heal=True).step(images)
    assert logs["loss"].item() == pytest.approx(expected, rel=0.01)
    assert vae(images.half()).dtype == torch.float16


class InThreads(nn.DataParallel):
    """Like replicas on several GPUs, its threads are told only of gradients and of autocast."""

    def forward(self, x):
        with_gradients = torch.is_grad_enabled()
        in_half = torch.is_autocast_enabled(DEVICE)

        def work(part):
            autocast = torch.autocast(DEVICE, torch.float16, in_half)
            with torch.set_grad_enabled(with_gradients), autocast:
                return self.module(part)

        with ThreadPoolExecutor(1) as pool:
            return torch.cat([*pool.map(work, x.chunk(2))])


def test_a_float32_step_reaches_the_threads_of_data_parallel():
    def loss_fn(model, x):  # It overflows outside every layer, so there is no plan.
        z = model(x).float() * 1000
        return (z @ z.T).mean() / 1e6

    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8).half().requires_grad_(False), nn.Linear(8, 8))
        trainer = Trainer(loss_fn, wrap(model), sgd(model), heal=True)
        with messages.recorded():
            trainer.step(torch.randn(4, 8))
        assert trainer.status().applied_steps == 1
        return model[1].weight

    torch.testing.assert_close(train(InThreads), train(lambda model: model))
