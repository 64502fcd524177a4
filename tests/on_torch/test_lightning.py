"""`halfstep.lightning.Precision`, beside the same module in float32."""

import lightning
import pytest
import torch
import torchmetrics
from torch import nn

from halfstep import Adaptive, Backoff, StallError
from halfstep.lightning import Precision

CLEAN = [*torch.randn(6, 16, 4, generator=torch.Generator().manual_seed(0))]
BAD = CLEAN[0] * torch.nan
LARGE = CLEAN[1] * 1e6


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
        )
        self.seen = []

    def loss(self, x):
        return (self.net(x).float() - 1).square().mean()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return {"loss": loss}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(outputs.get("loss"))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]


class Manual(Module):
    """Two optimizers on one backward pass."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.net[2].p = False, 0.0

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [
            torch.optim.SGD(part.parameters(), 0.1) for part in (self.net[:2], self.net[2:])
        ]
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
        return optimizers, [self.scheduler]


def fit(module, batches, plugin=None, resume=None, epochs=1, **settings):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=epochs, plugins=plugin, **quiet, **settings)
    torch.manual_seed(1)
    trainer.fit(module, torch.utils.data.DataLoader(batches, None), ckpt_path=resume)
    return trainer


def assert_alike(half, full):
    assert half.scheduler.last_epoch == full.scheduler.last_epoch
    torch.testing.assert_close(half.state_dict(), full.state_dict(), rtol=5e-3, atol=2e-3)
    assert not torch.equal(half.net[0].weight, full.net[0].weight)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_retries_and_healing_lose_no_batch_and_look_like_ordinary_steps(accumulation):
    batches, half, full = [*CLEAN[:2], LARGE, *CLEAN[2:5]], Module(), Module()
    settings = {"accumulate_grad_batches": accumulation, "gradient_clip_val": 0.5}
    plugin = Precision(rule=Adaptive(2.0**30), heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        logs = fit(half, batches, plugin, **settings).callback_metrics
    expected = fit(full, batches, **settings).callback_metrics
    assert_alike(half, full)
    assert logs["loss_epoch"].item() == pytest.approx(expected["loss_epoch"].item(), rel=5e-3)
    assert (logs["healed_steps"], logs["skipped_steps"], plugin.status().retried_steps > 0) == (
        1,
        0,
        True,
    )
    # Only the last micro-batch of a step ends after the step has been healed.
    for index in range(accumulation - 1, len(batches), accumulation):
        assert half.seen[index].item() == pytest.approx(full.seen[index].item(), rel=5e-3)
    assert "training_step" not in vars(half)


@pytest.mark.parametrize("cls", [Module, Manual])
def test_a_bad_batch_leaves_statistics_schedulers_and_logs_clean(cls):
    half, full = cls(), cls()
    half.net[2].p = full.net[2].p = 0.0
    plugin = Precision(rule=Adaptive(64) if cls is Module else Backoff(64, growth_interval=1))
    logs = fit(half, [CLEAN[0], BAD, *CLEAN[1:3]], plugin).callback_metrics
    fit(full, CLEAN[:3])
    assert_alike(half, full)
    assert torch.stack([*logs.values()]).isfinite().all()


def test_a_batch_that_is_run_again_is_counted_once():
    class Counting(Module):
        def __init__(self):
            super().__init__()
            self.rows, self.losses = 0, []
            self.mean, self.every = torchmetrics.MeanMetric(), torchmetrics.CatMetric()

        def training_step(self, batch, batch_idx):
            loss, self.rows = self.loss(batch), self.rows + len(batch)
            self.losses.append(loss.item())
            self.mean(len(self.losses))
            self.every(len(self.losses))
            return {"loss": loss}

        def counts(self):
            return [self.rows, self.mean.compute().item(), *self.every.compute().tolist()]

    batches, half, full = [CLEAN[0], LARGE, *CLEAN[2:4]], Counting(), Counting()
    plugin = Precision(rule=Adaptive(2.0**30), heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        fit(half, batches, plugin, accumulate_grad_batches=2)
    fit(full, batches, accumulate_grad_batches=2)
    assert half.counts() == full.counts()
    assert half.losses == pytest.approx(full.losses, rel=5e-3)


def test_a_checkpoint_resumes_healed(tmp_path):
    first, second = Precision(heal=True), Precision(heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        fit(Module(), [LARGE], first).save_checkpoint(tmp_path / "last.ckpt")
    fit(Module(), [LARGE], second, tmp_path / "last.ckpt", epochs=2)
    assert (second.status().applied_steps, second.status().healed_steps) == (2, 1)


def test_a_stall_is_raised_and_what_cannot_be_done_is_refused():
    with pytest.raises(StallError, match=r"Precision\(heal=True\)") as error:
        fit(Module(), [LARGE] * 3, Precision(rule=Adaptive(stall_after=2)))
    assert error.value.report.culprits == ["net.0"]
    with pytest.raises(ValueError, match="steps its optimizers itself"):
        fit(Manual(), CLEAN, Precision(retries=1))
