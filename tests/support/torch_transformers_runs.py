import tempfile

import transformers
from torch import nn

import halfstep
from support import on_transformers
from support.torch_runs import FrameworkLoop, load_randomness, save_randomness


class _WithLoss(nn.Module):
    def __init__(self, model, loss_fn):
        super().__init__()
        self.model = model
        self.loss_fn = loss_fn

    def forward(self, x, y, weight):
        return {"loss": self.loss_fn(self.model, (x, y, weight))}


class _Recorder(transformers.TrainerCallback):
    """Keeps the logs of each step."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.logs.append(logs.copy())


class Prepared(FrameworkLoop):
    def build(self):
        self.make_model_and_optimizer()
        self.folder = tempfile.TemporaryDirectory()
        self.trainer = on_transformers.make_trainer(
            on_transformers.BatchTrainer,
            _WithLoss(self.model, self.loss),
            [],
            self.folder.name,
            self.inner,
            gradient_accumulation_steps=self.parts,
            max_grad_norm=self.clip or 0.0,
        )
        self.recorder = _Recorder()
        self.trainer.add_callback(self.recorder)
        halfstep.transformers.prepare(self.trainer, rule=self.rule, **self.halfstep_options())

    def train(self, batches, checkpoint=None):
        self.trainer.train_dataset = [
            {"x": x, "y": y, "weight": weight} for x, y, weight in self.micro_batches(batches)
        ]
        self.recorder.logs.clear()
        self.trainer.train(resume_from_checkpoint=checkpoint)
        losses = [logs["loss"] for logs in self.recorder.logs]
        scales = [logs["loss_scale"] for logs in self.recorder.logs]
        return losses, scales

    def status(self):
        return self.trainer.accelerator.scaler.status()

    def save(self, folder):
        self.trainer.args.output_dir = str(folder)
        self.trainer._save_checkpoint(self.trainer.model, trial=None)
        save_randomness(folder)

    def load(self, folder):
        """The checkpoint's one epoch is over, so `train` only restores it."""
        [checkpoint] = folder.glob("checkpoint-*")
        self.train([self.UNUSED_BATCH], str(checkpoint))
        load_randomness(folder)
