"""Random models and loops with a float16 failure planted in them, and a record of how they ran.

Each `in_...` function trains a `Case` in one kind of loop. Without `options` it leaves halfstep
out, and is the float32 reference.
"""

import dataclasses
import random

import lightning
import numpy as np
import torch
import transformers
from torch import nn

import halfstep
from support import on_lightning, on_transformers
from support.torch_device import DEVICE

STEPS = 5
ROWS = 8  # Of a micro-batch.
WIDTH = 8
TOO_LARGE = 1e6

FAILURES = {
    "activations overflow": {"heal": True, "rule": halfstep.Adaptive(256)},
    "gradients overflow": {"retries": 4, "rule": halfstep.Adaptive(2.0**30)},
    "both overflow": {"heal": True, "rule": halfstep.Adaptive(2.0**30)},
    "no plan helps": {"heal": True, "rule": halfstep.Fixed(2.0**30)},
}


@dataclasses.dataclass
class Case:
    seed: int
    failure: str
    blocks: int
    accumulation: int
    clip: float | None
    dropout: bool
    batchnorm: bool
    own_generator: bool
    checkpointing: bool


def draw_case(seed):
    """The failure and the accumulation go by the seed, so that twelve seeds have every pair."""
    chance = random.Random(seed)
    return Case(
        seed,
        failure=list(FAILURES)[seed % len(FAILURES)],
        blocks=chance.randint(1, 3),
        accumulation=1 + seed % 3,
        clip=chance.choice([None, 0.25]),
        dropout=chance.random() < 0.7,
        batchnorm=chance.random() < 0.5,
        own_generator=chance.random() < 0.5,
        checkpointing=chance.random() < 0.3,
    )


def micro_batches(case):
    """A column of `gains` multiplies one block's inputs. Up to two of them are planted."""
    chance = random.Random(case.seed)
    generator = torch.Generator().manual_seed(case.seed)
    batches = []
    for _ in range(STEPS * case.accumulation):
        x = torch.randn(ROWS, WIDTH, generator=generator)
        y = torch.randn(ROWS, 1, generator=generator) + 1
        batches.append({"x": x, "y": y, "gains": torch.ones(ROWS, case.blocks)})
    if case.failure in ("activations overflow", "both overflow"):
        for batch in chance.sample(batches[: -case.accumulation], 2):
            batch["gains"][:, chance.randrange(case.blocks)] = TOO_LARGE
    return batches


def draw_everywhere():
    return torch.rand(()).item(), random.random(), np.random.rand()


class Augmented(torch.utils.data.Dataset):
    """The micro-batches of a case. Loading one draws from every generator, and moves its labels."""

    def __init__(self, case, note):
        self.batches = micro_batches(case)
        self.note = note

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        self.note(f"batch {index} is loaded")
        batch = self.batches[index]
        return batch | {"y": batch["y"] + sum(draw_everywhere())}


class Model(nn.Module):
    """It keeps counts in buffers and in attributes, and has a hook in each direction."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(case.seed)
        self.case = case
        self.blocks = nn.ModuleList(self._block() for _ in range(case.blocks))
        self.norm = nn.BatchNorm1d(WIDTH) if case.batchnorm else nn.Identity()
        self.head = nn.Linear(WIDTH, 1)
        self.generator = torch.Generator().manual_seed(case.seed) if case.own_generator else None
        self.register_buffer("passes", torch.zeros(()))
        self.register_buffer("drawn", torch.zeros(4))
        self.rows_seen = 0
        self.hook_calls = []
        self.to(DEVICE)
        self.head.register_forward_hook(self._halve_output)
        self.blocks[0][0].weight.register_hook(self._mask_first_row)

    def _halve_output(self, module, inputs, output):
        self.hook_calls.append("forward")
        return output / 2

    def _mask_first_row(self, gradient):
        self.hook_calls.append("backward")
        return torch.cat([gradient[:1] * 0, gradient[1:]])

    def _block(self):
        dropout = nn.Dropout(0.25 if self.case.dropout else 0.0)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh(), dropout)

    def forward(self, x, y, gains):
        own_draw = torch.rand((), generator=self.generator).item()
        draws = torch.tensor([*draw_everywhere(), own_draw], device=x.device)
        self.passes += 1
        self.rows_seen += len(x)
        self.drawn += draws
        for index, block in enumerate(self.blocks):
            x = x.float() * gains[:, index, None]
            if self.case.checkpointing:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        prediction = self.head(self.norm(x)).float()
        return {"loss": (prediction - y * draws.mean()).square().mean()}


class Record:
    """One run's model and optimizer, and all that can be seen of it."""

    def __init__(self, case):
        self.model = Model(case)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.optimizer.register_step_post_hook(self._after_update)
        self.weights = [self._flat_weights()]  # At the start, and after each update.
        self.events = []  # The hooks that run between passes, and what they drew.
        self.hooks_in_passes = []
        self.status = None
        random.seed(case.seed)
        np.random.seed(case.seed)

    def _flat_weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach().cpu()

    def _after_update(self, optimizer, args, kwargs):
        self.weights.append(self._flat_weights())
        self.note(f"update at a rate of {optimizer.param_groups[0]['lr']}")

    def note(self, name):
        self.events.append((name, draw_everywhere()))

    def updates(self):
        return torch.stack(self.weights).diff(dim=0)


def _loss(model, batch):
    return model(**batch)["loss"]


def in_plain_pytorch(case, folder, options=None):
    record = Record(case)
    model = record.model
    batches = Augmented(case, record.note)

    def plain_step(parts):
        record.optimizer.zero_grad()
        for part in parts:
            (_loss(model, part) / len(parts)).backward()
        if case.clip:
            nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        record.optimizer.step()
        record.scheduler.step()

    if options:
        trainer = halfstep.torch.Trainer(
            _loss,
            model,
            record.optimizer,
            record.scheduler,
            case.clip,
            accumulation_steps=case.accumulation,
            **options,
        )
    for start in range(0, len(batches), case.accumulation):
        parts = [batches[start + offset] for offset in range(case.accumulation)]
        parts = [{name: x.to(DEVICE) for name, x in part.items()} for part in parts]
        if options:
            trainer.step({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        else:
            plain_step(parts)
        record.note("step ends")
    if options:
        record.status = trainer.status()
    return record


class _CountingTrainer(on_transformers.BatchTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.calls.append("compute_loss")
        return super().compute_loss(model, inputs, *args, **kwargs)


class _TransformersEvents(transformers.TrainerCallback):
    def __init__(self, note):
        self.note = note

    def on_step_begin(self, args, state, control, **kwargs):
        self.note(f"step {state.global_step} begins")

    def on_substep_end(self, args, state, control, **kwargs):
        self.note("micro-batch ends")

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.note("before the optimizer")

    def on_step_end(self, args, state, control, **kwargs):
        self.note(f"step {state.global_step} ends")


def in_transformers(case, folder, options=None):
    record = Record(case)
    trainer = on_transformers.make_trainer(
        _CountingTrainer,
        record.model,
        Augmented(case, record.note),
        folder,
        record.optimizer,
        record.scheduler,
        gradient_accumulation_steps=case.accumulation,
        max_grad_norm=case.clip or 0.0,
        seed=case.seed,
    )
    trainer.calls = []
    trainer.add_callback(_TransformersEvents(record.note))
    if options:
        halfstep.transformers.prepare(trainer, **options)
    trainer.train()
    record.hooks_in_passes = trainer.calls
    if options:
        record.status = trainer.accelerator.scaler.status()
    return record


class _Module(lightning.LightningModule):
    def __init__(self, record):
        super().__init__()
        self.model = record.model
        self.optimizer = record.optimizer
        self.scheduler = record.scheduler
        self.calls = []

    def training_step(self, batch, batch_idx):
        self.calls.append(f"training_step {batch_idx}")
        return _loss(self.model, batch)

    def on_before_backward(self, loss):
        self.calls.append("on_before_backward")

    def on_after_backward(self):
        self.calls.append("on_after_backward")
        self.model.head.weight.grad[:, 0] = 0

    def configure_optimizers(self):
        return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]


class _LightningEvents(lightning.Callback):
    def __init__(self, note):
        self.note = note

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.note(f"batch {batch_idx} starts")

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.note("before the optimizer")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note(f"batch {batch_idx} ends")


def in_lightning(case, folder, options=None):
    record = Record(case)
    module = _Module(record)
    plugin = halfstep.lightning.Precision(**options) if options else None
    on_lightning.fit(
        module,
        Augmented(case, record.note),
        plugin,
        callbacks=[_LightningEvents(record.note)],
        accumulate_grad_batches=case.accumulation,
        gradient_clip_val=case.clip,
    )
    record.hooks_in_passes = module.calls
    if options:
        record.status = plugin.status()
    return record
