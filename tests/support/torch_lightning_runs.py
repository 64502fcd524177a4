import lightning
import torch

import halfstep
from support import on_lightning
from support.torch_runs import FrameworkLoop, load_randomness, save_randomness


class _Module(lightning.LightningModule):
    def __init__(self, model, loss_fn, optimizer):
        super().__init__()
        self.model = model
        self.loss_fn = loss_fn
        self.optimizer = optimizer

    def training_step(self, batch):
        return self.loss_fn(self.model, batch)

    def configure_optimizers(self):
        return self.optimizer

    def cpu(self):
        """Stay on the device between fits. A move can replace the weights that are trained."""
        return self


class _Recorder(lightning.Callback):
    """Keeps each micro-batch's share of the loss, and the scale after it."""

    def __init__(self):
        self.losses = []
        self.scales = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())
        self.scales.append(trainer.precision_plugin.status().scale)


class Precision(FrameworkLoop):
    def build(self):
        self.make_model_and_optimizer()
        self.module = _Module(self.model, self.loss, self.inner)
        self.scaler = halfstep.lightning.Precision(rule=self.rule, **self.halfstep_options())

    def train(self, batches, checkpoint=None):
        recorder = _Recorder()
        self.trainer = on_lightning.fit(
            self.module,
            self.micro_batches(batches),
            self.scaler,
            checkpoint,
            callbacks=[recorder],
            accumulate_grad_batches=self.parts,
            gradient_clip_val=self.clip,
        )
        losses = torch.tensor(recorder.losses).reshape(-1, self.parts).sum(1).tolist()
        return losses, recorder.scales[self.parts - 1 :: self.parts]

    def batch_of(self, stall):
        """It carries the arguments of `training_step`."""
        [batch] = stall.batch
        return batch

    def save(self, folder):
        self.trainer.save_checkpoint(folder / "last.ckpt")
        save_randomness(folder)

    def load(self, folder):
        """The checkpoint's one epoch is over, so `fit` only restores it."""
        self.train([self.UNUSED_BATCH], folder / "last.ckpt")
        load_randomness(folder)
