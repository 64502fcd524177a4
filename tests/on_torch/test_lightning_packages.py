"""The plugin under `pytorch_lightning`, whose classes are not those of `lightning`."""

import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
from support.on_lightning import QUIET
from torch import nn

import halfstep
from halfstep.lightning import Precision

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))

    def training_step(self, x):
        return (self.net(x).float() - 3).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(plugin):
    module = Module()
    before = nn.utils.parameters_to_vector(module.parameters()).detach()
    trainer = pl.Trainer(
        plugins=plugin, max_epochs=1, accelerator="cpu", gradient_clip_val=0.1, **QUIET
    )
    trainer.fit(module, torch.utils.data.DataLoader([X, X * 1e6, X], batch_size=None))
    return nn.utils.parameters_to_vector(module.parameters()).detach() - before, trainer


def test_a_run_is_healed_and_clipped_and_its_checkpoint_carries_the_plan(tmp_path):
    expected, _ = fit(None)
    with pytest.warns(RuntimeWarning, match="Step 2: halfstep repaired"):
        actual, trainer = fit(Precision(heal=True))
    assert (actual - expected).norm() < 0.01 * expected.norm()
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    loaded = Module.load_from_checkpoint(tmp_path / "last.ckpt")
    assert halfstep.plan_of(loaded).layers == halfstep.plan_of(trainer).layers != ()


@pytest.mark.costly
def test_it_needs_no_other_package():
    program = (
        "import sys; sys.modules['lightning'] = None\n"
        "import pytorch_lightning as pl, halfstep\n"
        "from pytorch_lightning.demos.boring_classes import BoringModel\n"
        "plugin = halfstep.lightning.Precision(heal=True)\n"
        "pl.Trainer(plugins=plugin, max_steps=2, barebones=True).fit(BoringModel())\n"
        "assert plugin.status().applied_steps == 2"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
