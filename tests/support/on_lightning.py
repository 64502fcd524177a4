"""A quiet Lightning trainer on the device of the tests."""

import lightning
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from support.torch_device import DEVICE

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class _AnyAccelerator(CPUAccelerator):
    """For a device of PyTorch's that Lightning does not know."""

    def setup_device(self, device):
        pass


def make_trainer(plugin=None, max_epochs=1, **settings):
    if DEVICE in ("cpu", "cuda"):
        settings |= {"accelerator": DEVICE, "devices": 1}
    else:
        device = torch.device(DEVICE, 0)
        settings["strategy"] = SingleDeviceStrategy(device, _AnyAccelerator())
    return lightning.Trainer(plugins=plugin, max_epochs=max_epochs, **QUIET, **settings)


def fit(module, batches, plugin=None, checkpoint=None, **settings):
    """Train on ready batches, and return the trainer. The loader draws no global randomness."""
    trainer = make_trainer(plugin, **settings)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, generator=torch.Generator())
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return trainer
