"""Lightning's loop as people use it, with its tuner, hooks and copies, beside float32."""

import copy
import csv
import io
import pickle

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.tuner import Tuner
from support.on_lightning import fit, make_trainer
from torch import nn

from halfstep import Adaptive, Fixed
from halfstep.lightning import Precision

pytestmark = pytest.mark.filterwarnings("ignore:Step [0-9]+. halfstep repaired")

TOO_LARGE = 1e6
FIRST_OF_AN_UPDATE_FAILS = [1.0, 1.0, 1.0, TOO_LARGE, 1.0, 1.0]


class Module(lightning.LightningModule):
    """`seen` holds whatever numbers a test compares besides the weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        self.seen = []

    def training_step(self, x, batch_idx):
        return (self.net(x).float() - 3).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def batches(sizes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(16, 8, generator=generator) * size for size in sizes]


def update(module, sizes, plugin, **settings):
    before = nn.utils.parameters_to_vector(module.parameters())
    fit(module, batches(sizes), plugin, **settings)
    return (nn.utils.parameters_to_vector(module.parameters()) - before).detach()


def assert_trains_as_in_float32(cls, sizes, plugin, **settings):
    half = cls()
    full = cls()
    actual = update(half, sizes, plugin, **settings)
    expected = update(full, sizes, None, **settings)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert half.seen == pytest.approx(full.seen, rel=0.01)


def healing():
    return Precision(rule=Fixed(64), heal=True)


class ReadsOutputs(Module):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(outputs["loss"].item())


class DropsANanLoss(ReadsOutputs):
    def training_step(self, x, batch_idx):
        loss = super().training_step(x, batch_idx)
        return loss if loss.isfinite() else None


class CarriesStateThroughAHook(Module):
    """As truncated backpropagation through time does."""

    state = 0.0

    def training_step(self, x, batch_idx):
        self.state = self.net(x).float().mean() + self.state / 2
        return (self.state - 3).square()

    def on_train_batch_end(self, *args):
        self.state = self.state.detach()


class HasAMetricOfLists(Module):
    history = 0

    def __init__(self):
        super().__init__()
        self.metric = torchmetrics.CatMetric()
        for _ in range(self.history):
            self.metric.update(1.0)

    def training_step(self, x, batch_idx):
        loss = super().training_step(x, batch_idx)
        self.metric(torch.tensor(float(batch_idx)))
        self.metric.to(self.device)  # As logging it does.
        return loss

    def on_train_batch_end(self, *args):
        self.metric.to(self.device)

    def on_train_end(self):
        self.seen = self.metric.compute().tolist()


class HasALongHistory(HasAMetricOfLists):
    history = 1100


class LogsInBackward(Module):
    def backward(self, loss):
        self.log("step", float(self.trainer.fit_loop.total_batch_idx))
        loss.backward()

    def on_train_batch_end(self, *args):
        self.seen.append(self.trainer.callback_metrics["step"].item())


class StopsAtNan(Module):
    def training_step(self, x, batch_idx):
        loss = super().training_step(x, batch_idx)
        if not loss.isfinite():
            self.trainer.should_stop = True
        return loss

    def on_train_batch_end(self, *args):
        self.seen.append(float(self.trainer.should_stop))


class ReusesABuffer(Module):
    def __init__(self):
        super().__init__()
        buffer = torch.zeros(16, 8)
        self.on_after_batch_transfer = lambda x, _: buffer.copy_(x)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(
    "cls",
    [
        ReadsOutputs,
        DropsANanLoss,
        CarriesStateThroughAHook,
        HasAMetricOfLists,
        HasALongHistory,
        LogsInBackward,
        StopsAtNan,
        ReusesABuffer,
    ],
)
def test_what_a_failed_attempt_computed_is_seen_nowhere(cls, accumulation):
    plugin = healing()
    assert_trains_as_in_float32(
        cls, FIRST_OF_AN_UPDATE_FAILS, plugin, accumulate_grad_batches=accumulation
    )
    assert (plugin.status().healed_steps, plugin.status().skipped_steps) == (1, 0)


class ChangesWhatItHasLogged(Module):
    def __init__(self):
        super().__init__()
        self.metric = torchmetrics.MeanMetric()

    def training_step(self, x, batch_idx):
        loss = super().training_step(x, batch_idx)
        self.metric(loss.detach())
        self.log("tensor", loss)
        self.log("metric", self.metric)
        loss += 100
        self.metric.reset()
        return loss

    def on_train_batch_end(self, *args):
        self.seen += [self.trainer.callback_metrics[name].item() for name in ("tensor", "metric")]


class LogsInAHookToo(Module):
    def training_step(self, x, batch_idx):
        self.log("index", batch_idx + 1.0, on_step=False, on_epoch=True, batch_size=1)
        return super().training_step(x, batch_idx)

    def on_after_backward(self):
        self.log("hook", 1.0)

    def on_train_end(self):
        self.seen = [self.trainer.callback_metrics["index"].item()]


class ValidatesWithItsTrainingStep(Module):
    def val_dataloader(self):
        return torch.utils.data.DataLoader(batches([1.0, 1.0]), batch_size=None)

    def validation_step(self, x, batch_idx):
        self.seen.append(self.training_step(x, batch_idx=batch_idx).item())


class CopiesItself(Module):
    def on_train_batch_end(self, outputs, x, batch_idx):
        file = io.BytesIO()
        torch.save(self, file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for twin in (copy.deepcopy(self), saved):
            twin.net[2].bias.data += 1
            self.seen.append(twin.training_step(x, batch_idx).item())


@pytest.mark.parametrize("options", [{}, {"heal": True}], ids=["plain", "heal"])
@pytest.mark.parametrize(
    "cls", [ChangesWhatItHasLogged, LogsInAHookToo, ValidatesWithItsTrainingStep, CopiesItself]
)
def test_a_healthy_run_is_left_as_it_is(cls, options):
    assert_trains_as_in_float32(cls, [1.0] * 3, Precision(rule=Fixed(64), **options))


def test_a_copy_that_was_made_during_fit_can_be_trained():
    copies = []

    class Copies(lightning.Callback):
        def on_train_start(self, trainer, module):
            copies.append(copy.deepcopy(module))

    fit(Module(), batches([1.0]), healing(), callbacks=[Copies()])
    assert torch.equal(update(copies[0], [1.0], None), update(Module(), [1.0], None))


def test_gradients_that_a_hook_makes_for_other_weights_are_left_alone():
    class HasAProbe(Module):
        def __init__(self):
            super().__init__()
            self.probe = nn.Parameter(torch.zeros(()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), 0.02)

        def on_train_batch_end(self, *args):
            self.probe.backward()
            self.seen.append(self.probe.grad.item())

    assert_trains_as_in_float32(
        HasAProbe, [1.0, TOO_LARGE, 1.0], healing(), accumulate_grad_batches=3
    )


@pytest.mark.parametrize("heal", [False, True])
def test_the_micro_batches_of_an_epoch_that_was_cut_short_are_dropped(heal):
    class CutsShort(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    plugin = Precision(rule=Fixed(64), heal=heal)
    sizes = [1.0, 1.0, TOO_LARGE, 1.0]
    assert_trains_as_in_float32(CutsShort, sizes, plugin, accumulate_grad_batches=2, max_epochs=2)
    assert plugin.status().skipped_steps == 0


def test_a_closure_that_is_run_twice_is_warned_of():
    class RunsTwice(Module):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure()
            optimizer.zero_grad()
            optimizer.step(closure=closure)

    with pytest.warns(RuntimeWarning, match="runs its closure more than once"):
        assert_trains_as_in_float32(RunsTwice, [1.0, 1.0], healing())


def test_the_batch_size_finder_goes_on_after_running_out_of_memory(tmp_path):
    class Small(Module):
        batch_size = 2

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(256, 8), self.batch_size)

        def training_step(self, x, batch_idx):
            if len(x) > 16:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().training_step(x, batch_idx)

    def found(plugin):
        return Tuner(make_trainer(plugin, default_root_dir=tmp_path)).scale_batch_size(Small())

    assert found(healing()) == found(None) == 16


class ClipsMoreOftenThanItSteps(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(super().training_step(x, batch_idx))
        self.clip_gradients(optimizer, 1000.0, "value")
        if batch_idx % 2:
            optimizer.step()
            optimizer.zero_grad()


def test_gradients_can_be_added_to_ones_that_were_clipped():
    assert_trains_as_in_float32(ClipsMoreOftenThanItSteps, [1.0] * 4, Precision(rule=Fixed(64)))


def test_an_overflow_that_clipping_has_hidden_still_skips_the_step():
    plugin = Precision(rule=Fixed(2.0**15))
    assert not update(ClipsMoreOftenThanItSteps(), [1.0, 1.0], plugin).any()
    assert plugin.status().skipped_steps == 1


def test_a_pickled_plugin_keeps_its_record_and_repairs_the_next_model_too():
    plugin = healing()
    fit(Module(), batches([TOO_LARGE] * 3), plugin)
    twin = pickle.loads(pickle.dumps(plugin))
    assert twin.state_dict() == plugin.state_dict()
    for each in (plugin, twin):
        fit(Module(), batches([TOO_LARGE] * 3), each)
        assert each.status().healed_steps == 2


def test_a_step_without_a_loss_need_not_fit_in_float32():
    class Large(Module):
        def training_step(self, x, batch_idx):
            if self.net(x).dtype == torch.float32:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return None if batch_idx == 1 else super().training_step(x, batch_idx)

    plugin = healing()
    with (
        pytest.warns(RuntimeWarning, match="returned None.*float32 runs out of memory"),
        pytest.warns(RuntimeWarning, match="not enough memory to compare float16"),
    ):
        fit(Large(), batches([1.0] * 3), plugin)
    assert plugin.status().applied_steps == 2


def test_loggers_get_the_scalers_numbers_on_each_of_their_steps(tmp_path):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    plugin = Precision(rule=Adaptive(64, max_scale=64))
    trainer = lightning.Trainer(
        plugins=plugin,
        logger=logger,
        log_every_n_steps=2,
        max_epochs=3,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(batches([1.0] * 3), batch_size=None))
    with open(logger.experiment.metrics_file_path) as file:
        assert [row["loss_scale"] for row in csv.DictReader(file)] == ["64.0"] * 4
