"""What a Lightning module does in and around its step, beside float32 and the stock plugin."""

import tracemalloc
import types

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from support import messages
from support.on_lightning import fit
from torch import nn

from halfstep import Adaptive, Backoff, Fixed, SkipWarning, StallError
from halfstep.lightning import Precision

TOO_LARGE = 1e6


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, x, y):
        return (self.net(x).float() - y).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch["x"], batch["y"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def batches(sizes=(1.0,) * 6):
    generator = torch.Generator().manual_seed(1)
    result = []
    for size in sizes:
        x = torch.randn(16, 8, generator=generator) * size
        y = torch.randn(16, 1, generator=generator) + 3
        result.append({"x": x, "y": y})
    return result


def one_too_large():
    return batches([1.0, 1.0, TOO_LARGE, 1.0, 1.0, 1.0])


def stock(scale=256.0, **settings):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale, **settings))


def update(module, data, plugin=None, **settings):
    before = nn.utils.parameters_to_vector(module.parameters())
    fit(module, data, plugin, **settings)
    return (nn.utils.parameters_to_vector(module.parameters()) - before).detach()


def assert_alike(actual, expected):
    assert (actual - expected).norm() < 0.01 * expected.norm()


class Assigns(Module):
    def training_step(self, batch, batch_idx):
        batch["y"] = batch["y"] - 2
        return super().training_step(batch, batch_idx)


class Pops(Module):
    def training_step(self, batch, batch_idx):
        y = batch.pop("y")
        return self.loss(batch["x"], y)


class SetsStateAtBatchStart(Module):
    def on_train_batch_start(self, batch, batch_idx):
        self.shift = 2.0 * (batch_idx % 2)

    def training_step(self, batch, batch_idx):
        return self.loss(batch["x"], batch["y"] - self.shift)


class SetsATensorAtBatchStart(SetsStateAtBatchStart):
    def on_train_batch_start(self, batch, batch_idx):
        self.shift = torch.tensor(2.0 * (batch_idx % 2))


class FillsATensorOfARecordAtBatchStart(Module):
    def __init__(self):
        super().__init__()
        self.schedule = types.SimpleNamespace(shift=torch.zeros(()))

    def on_train_batch_start(self, batch, batch_idx):
        self.schedule.shift.fill_(2.0 * (batch_idx % 2))

    def training_step(self, batch, batch_idx):
        return self.loss(batch["x"], batch["y"] - self.schedule.shift)


class HasItsOwnGenerator(Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def training_step(self, batch, batch_idx):
        return self.loss(batch["x"], batch["y"] * torch.rand((), generator=self.generator))


class DrawsBetweenBatches(Module):
    """As a loader that augments does."""

    def on_train_batch_start(self, batch, batch_idx):
        batch["y"] += torch.randn(())

    def training_step(self, batch, batch_idx):
        return self.loss(batch["x"], batch["y"] * torch.rand(()))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        torch.rand(3)


class MasksAGradient(Module):
    def on_after_backward(self):
        self.net[3].weight.grad.zero_()


class ReturnsNoneOnNaN(Module):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss if loss.isfinite() else None


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    "cls",
    [
        Assigns,
        Pops,
        SetsStateAtBatchStart,
        SetsATensorAtBatchStart,
        FillsATensorOfARecordAtBatchStart,
        HasItsOwnGenerator,
        DrawsBetweenBatches,
        MasksAGradient,
    ],
)
def test_a_step_that_is_run_again_gives_the_update_of_a_first_attempt(cls, accumulation):
    plugin = Precision(rule=Adaptive(2.0**30), heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        half = update(cls(), one_too_large(), plugin, accumulate_grad_batches=accumulation)
    full = update(cls(), one_too_large(), accumulate_grad_batches=accumulation)
    assert plugin.status().retried_steps > 0
    assert plugin.status().healed_steps == 1
    assert_alike(half, full)


def test_the_draws_after_a_retry_go_on_from_the_last_draw_of_a_hook():
    def draws(plugin):
        drawn = []

        class Draws(lightning.Callback):
            def on_before_zero_grad(self, trainer, module, optimizer):
                drawn.append(torch.rand(()).item())

            def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
                drawn.append(torch.rand(()).item())

        fit(Module(), batches(), plugin, callbacks=[Draws()])
        return drawn

    plugin = Precision(rule=Adaptive(2.0**30), retries=4)
    assert draws(plugin) == draws(None)
    assert plugin.status().retried_steps > 0


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_none_in_place_of_a_nan_loss_is_healed():
    plugin = Precision(rule=Fixed(64), heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        half = update(ReturnsNoneOnNaN(), one_too_large(), plugin)
    status = plugin.status()
    assert (status.applied_steps, status.skipped_steps, status.healed_steps) == (6, 0, 1)
    assert_alike(half, update(ReturnsNoneOnNaN(), one_too_large()))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_many_batches_that_are_dropped_by_returning_none_are_told():
    plugin = Precision(rule=Fixed(64))
    with messages.recorded() as caught:
        fit(ReturnsNoneOnNaN(), batches([1.0, TOO_LARGE] * 30), plugin)
    assert any(issubclass(w.category, SkipWarning | RuntimeWarning) for w in caught)
    assert (plugin.status().applied_steps, plugin.status().skipped_steps) == (30, 30)


@pytest.mark.filterwarnings("ignore:`training_step` returned")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_batch_that_is_left_out_on_purpose_leaves_the_statistics_and_draws_of_float32(
    accumulation,
):
    class LeavesOutTheThird(Module):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch["x"], batch["y"] * torch.rand(()))
            return None if batch_idx == 2 else loss

    def train(plugin):
        module = LeavesOutTheThird()
        module.net[1] = nn.BatchNorm1d(8)
        fit(module, batches(), plugin, accumulate_grad_batches=accumulation)
        return module.state_dict(), torch.rand(())

    half = train(Precision(rule=Fixed(256), heal=True))
    torch.testing.assert_close(half, train(None), rtol=1e-2, atol=1e-3)


def test_a_stall_is_diagnosed_with_the_draws_of_the_step_that_failed():
    drawn = []

    class Draws(Module):
        def training_step(self, batch, batch_idx):
            drawn.append(torch.rand(()).item())
            return super().training_step(batch, batch_idx)

    with pytest.raises(StallError, match="was diagnosed"):
        fit(Draws(), batches([TOO_LARGE]), Precision(rule=Adaptive(stall_after=1), retries=1))
    assert len(drawn) > 1
    assert set(drawn) == {drawn[0]}


def test_a_scheduler_of_epochs_steps_after_an_epoch_that_ends_in_a_skip():
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def last_rate(plugin):
        trainer = fit(Scheduled(), batches([1.0, TOO_LARGE]), plugin, max_epochs=2)
        return trainer.optimizers[0].param_groups[0]["lr"]

    plugin = Precision(rule=Fixed(64))
    assert last_rate(plugin) == last_rate(None) == 0.005
    assert plugin.status().skipped_steps == 2


def test_a_skipped_step_calls_the_hooks_that_the_stock_plugin_calls():
    def calls(plugin):
        called = []

        class Hooked(Module):
            def on_before_backward(self, loss):
                called.append("on_before_backward")

            def on_after_backward(self):
                called.append("on_after_backward")

            def on_before_optimizer_step(self, optimizer):
                called.append("on_before_optimizer_step")

            def configure_gradient_clipping(self, optimizer, *args, **kwargs):
                called.append("configure_gradient_clipping")

            def on_before_zero_grad(self, optimizer):
                called.append("on_before_zero_grad")

        fit(Hooked(), batches([1.0, TOO_LARGE, 1.0]), plugin)
        return called

    plugin = Precision(rule=Backoff(256))
    assert calls(plugin) == calls(stock())
    assert plugin.status().skipped_steps == 1


def test_the_plugin_has_the_stock_ones_scaler_and_device():
    ours = Precision(rule=Backoff(256, growth_interval=2))
    theirs = stock(growth_interval=2)
    fit(Module(), batches(), ours)
    fit(Module(), batches(), theirs)
    assert ours.scaler.get_scale() == theirs.scaler.get_scale() == 2048
    assert ours.device == theirs.device


@pytest.mark.parametrize("heal", [False, True])
def test_stochastic_weight_averaging_updates_batchnorm_as_under_the_stock_plugin(heal):
    def train(plugin):
        module = Module()
        module.net[1] = nn.BatchNorm1d(8)
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1)
        fit(module, batches(), plugin, callbacks=[averaging], max_epochs=3)
        return module.state_dict()

    ours = train(Precision(rule=Fixed(256), heal=heal))
    torch.testing.assert_close(ours, train(stock()), rtol=1e-3, atol=1e-4)


def test_a_weight_that_is_changed_inside_the_step_is_cast_anew():
    class Clamps(Module):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                target = self.net(batch["x"])
                self.net[3].weight.clamp_(-0.01, 0.01)
            return self.loss(batch["x"], target + 1)

    half = update(Clamps(), batches(), Precision(rule=Fixed(256)))
    assert_alike(half, update(Clamps(), batches()))


@pytest.mark.parametrize("clips", [False, True])
def test_two_optimizers_on_one_backward_pass_follow_a_scale_that_moves(clips):
    class TwoOptimizers(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            if clips:
                for optimizer in self.optimizers():
                    self.clip_gradients(optimizer, 1.0, "norm")
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            parts = self.net[:2], self.net[2:]
            return [torch.optim.SGD(part.parameters(), 0.02) for part in parts]

    plugin = Precision(rule=Backoff(1, growth_interval=1))
    half = update(TwoOptimizers(), batches(), plugin)
    assert plugin.status().skipped_steps == 0
    assert plugin.status().scale >= 64
    assert_alike(half, update(TwoOptimizers(), batches()))


def test_what_the_module_holds_is_neither_walked_nor_copied():
    walks = []
    peaks = []

    class Vocabulary(dict):
        def __iter__(self):
            walks.append("keys")
            return super().__iter__()

        def values(self):
            walks.append("values")
            return super().values()

        def items(self):
            walks.append("items")
            return super().items()

    class Memory(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 2:
                walks.clear()
                tracemalloc.start()

        def on_train_end(self, trainer, module):
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            peaks.append(len(walks))

    module = Module()
    module.words = {str(index): index for index in range(250_000)}
    module.watched_words = Vocabulary(module.words)
    module.examples = list(range(250_000))
    fit(module, batches(), Precision(rule=Fixed(64), heal=True), callbacks=[Memory()])
    most_bytes, walk_count = peaks
    assert walk_count == 0
    assert most_bytes < 500_000  # A copy of the list alone takes 2 MB.
