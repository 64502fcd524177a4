"""One rank of Transformers' trainer or of Lightning's under DDP. Only rank 1 meets large values."""

import os
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from support.processes import finish

import halfstep

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
os.environ.update(
    RANK=str(rank),
    LOCAL_RANK=str(rank),
    WORLD_SIZE="2",
    LOCAL_WORLD_SIZE="2",
    MASTER_ADDR="127.0.0.1",
    MASTER_PORT="1",
)
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

X = torch.randn(8, 4, 4, generator=torch.Generator().manual_seed(0))
X[5] *= 1e6


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.validated = 0
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1)
        )

    def forward(self, x):
        return {"loss": (self.net(x).float() - 1).square().mean()}

    def training_step(self, batch):
        self.log("loss", loss := self(batch)["loss"], sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.validated += 1
        self.log("val_loss", self(batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_transformers(half):
    settings = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "use_cpu": True,
        "save_strategy": "no",
        "num_train_epochs": 1,
    }
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        **settings,
    )
    trainer = transformers.Trainer(
        model := Module(), arguments, train_dataset=[{"x": x} for x in X]
    )
    (halfstep.transformers.prepare(trainer, heal=True) if half else trainer).train()
    return model, half and trainer.accelerator.scaler.status()


def with_lightning(half):
    plugins = [LightningEnvironment(), *[halfstep.lightning.Precision(heal=True)] * half]
    settings = {
        "strategy": "ddp",
        "devices": 2,
        "accumulate_grad_batches": 2,
        "use_distributed_sampler": False,
    }
    trainer = lightning.Trainer(
        max_epochs=1, plugins=plugins, logger=False, enable_checkpointing=False, **settings
    )
    trainer.fit(model := Module(), torch.utils.data.DataLoader(X[rank::2], None))
    return model, half and plugins[1].status()


def validation(half):
    """Only the validation data overflows, and only on rank 1."""
    plugins = [LightningEnvironment(), *[halfstep.lightning.Precision(heal=True)] * half]
    trainer = lightning.Trainer(
        max_epochs=2,
        plugins=plugins,
        strategy="ddp",
        devices=2,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    loaders = [torch.utils.data.DataLoader(data, None) for data in (X[rank:2:2], X[rank::2])]
    trainer.fit(model := Module(), *loaders)
    assert model.validated == 8
    return trainer.callback_metrics["val_loss"].item(), halfstep.plan_of(model).layers


(expected_loss, _), (loss, layers) = validation(False), validation(True)
assert abs(loss - expected_loss) < 0.01 * expected_loss
assert layers, "This rank's checkpoint would lack the repair."


def teacher_that_one_rank_has_repaired():
    """Rank 0 evaluates it on large values, and then a step of rank 1 meets such values."""
    teacher = Module().net.requires_grad_(False)
    student = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))

    def loss_fn(model, x):
        return (model(x.sign()).float() - teacher(x).float()).square().mean()

    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    trainer = halfstep.torch.Trainer(loss_fn, student, optimizer, heal=True)
    trainer.step(X[rank])
    if rank == 0:
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            teacher(X[5])
    trainer.step(X[4 + rank])
    assert trainer.status().skipped_steps == 0
    assert halfstep.plan_of(teacher).layers == ("0",)
    assert not halfstep.plan_of(student).layers


teacher_that_one_rank_has_repaired()

results = {}
for train in (with_transformers, with_lightning):
    (full, _), (half, status) = train(False), train(True)
    start, expected, actual = (
        torch.nn.utils.parameters_to_vector(m.parameters()) for m in (Module(), full, half)
    )
    results[train.__name__] = {
        "steps": [status.applied_steps, status.healed_steps, status.skipped_steps],
        "error": ((actual - expected).norm() / (expected - start).norm()).item(),
        "weights": actual.tolist(),
    }
finish(folder, rank, results)
