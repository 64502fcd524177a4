"""A notebook, in which Lightning starts the ranks itself and brings the weights back."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from support.ways.on_lightning import QUIET
from support.ways.on_torch import PLAIN, overflowing
from torch.utils.data import DataLoader

import halfstep

os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # The ranks meet in a file.

FOLDER = Path(sys.argv[2])
X = PLAIN.inputs.float()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = overflowing()

    def training_step(self, x):
        return self.net(x).float().square().mean()

    def validation_step(self, x):
        self.log("loss", self.training_step(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class OverAFile(DDPStrategy):
    """So that no port is opened beyond loopback."""

    def setup_distributed(self):
        self.set_world_ranks()
        store = f"file://{FOLDER}/store"
        torch.distributed.init_process_group("gloo", store, rank=self.global_rank, world_size=2)


if __name__ == "__main__":
    plugin = halfstep.lightning.Precision(heal=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OverAFile(start_method=sys.argv[3]),
        plugins=[plugin],
        max_epochs=1,
        num_sanity_val_steps=0,
        default_root_dir=FOLDER,
        **QUIET,
    )
    module = Module()
    trainer.fit(module, DataLoader([X] * 4, None), DataLoader([X] * 2, None))
    with torch.autocast("cpu", torch.float16):
        after = module.training_step(X).item()
    result = {
        "layers": halfstep.plan_of(module).layers,
        "steps": [plugin.status().applied_steps, plugin.status().healed_steps],
        "during": trainer.callback_metrics["loss"].item(),
        "after": after,
    }
    (FOLDER / "0.json").write_text(json.dumps(result))
