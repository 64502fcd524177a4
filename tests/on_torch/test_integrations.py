"""The scaler under Lightning and Accelerate."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from support import problem
from support.problem import assert_moved_like, batch
from support.torch_runs import loss_fn, make_model, weights

from halfstep import Adaptive, Backoff
from halfstep.torch import GradScaler

CLEAN = [batch(0), batch(1)]
BATCHES = [CLEAN[0], batch(2, 2.0**30), CLEAN[1]]
RULES = pytest.mark.parametrize("rule", [Adaptive(256), Backoff(256)], ids="ab")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, data):
        assert torch.get_autocast_dtype("cpu") == torch.float16
        return loss_fn(self.model, data)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), problem.LEARNING_RATE)


@RULES
def test_lightning(rule, tmp_path):
    def fit(epochs, **options):
        module, scaler = Module(), GradScaler("cpu", rule=rule)
        trainer = lightning.Trainer(
            accelerator="cpu",
            plugins=[MixedPrecision("16-mixed", "cpu", scaler)],
            gradient_clip_val=2.0,
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, torch.utils.data.DataLoader(BATCHES, batch_size=None), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module, scaler.status()

    fit(1)
    module, status = fit(2, ckpt_path=tmp_path / "last.ckpt")
    assert (status.applied_steps, status.skipped_steps) == (4, 2)
    assert status.scale <= 64
    assert_moved_like(weights(module), problem.train(CLEAN * 2, clip=2.0))


@RULES
def test_accelerate(rule, tmp_path):
    accelerator = Accelerator(cpu=True, mixed_precision="fp16")
    accelerator.scaler = GradScaler("cpu", rule=rule)
    accelerator.native_amp = True  # Accelerate turns float16 off on CPU.
    model = make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 2.0**-4))
    skipped = []
    for data in BATCHES:
        optimizer.zero_grad()
        accelerator.backward(loss_fn(model, data))
        accelerator.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        skipped.append(accelerator.optimizer_step_was_skipped)
    assert skipped == [False, True, False]
    assert_moved_like(weights(model), problem.train(CLEAN, clip=2.0))

    accelerator.save_state(tmp_path)
    status, accelerator.scaler = accelerator.scaler.status(), GradScaler("cpu")
    accelerator.load_state(tmp_path)
    accelerator.scaler._lazy_init_scale_growth_tracker(accelerator.scaler._device)  # As for FSDP2.
    assert accelerator.scaler.status() == status
    assert accelerator.scaler.scale(torch.ones(())) == status.scale < 256
