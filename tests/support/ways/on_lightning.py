"""The ways in the documentation of Lightning. Its stock precision runs the loaded module."""

import lightning
import torch

from support.ways import Way
from support.ways.on_torch import Plain, overflowing

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = overflowing().half().requires_grad_(False)

    def forward(self, x):
        return self.net(x)


class InLightning(Plain):
    def build(self):
        return Module()


MODULE = InLightning()


def trainer():
    return lightning.Trainer(accelerator="cpu", **QUIET)


def save(module, folder, **options):
    import halfstep.lightning

    saving = lightning.Trainer(accelerator="cpu", plugins=[halfstep.lightning.Precision()], **QUIET)
    saving.predict(module, [MODULE.inputs])
    saving.save_checkpoint(folder / "last.ckpt", **options)


def load(folder):
    return Module.load_from_checkpoint(folder / "last.ckpt")


def predict_from(folder):
    module = Module()
    trainer().predict(module, [MODULE.inputs], ckpt_path=folder / "last.ckpt")
    return module


def load_with_fabric(folder):
    module = Module()
    lightning.Fabric(accelerator="cpu").load(folder / "last.ckpt", {"model": module})
    return module


def save_with_fabric(module, folder):
    lightning.Fabric(accelerator="cpu").save(folder / "last.ckpt", {"model": module})


def traced(module, folder):
    module.to_torchscript(folder / "model.pt", method="trace", example_inputs=MODULE.inputs)


WAYS = [
    Way("A checkpoint, with `load_from_checkpoint`", MODULE, save, load, line=0),
    Way("A checkpoint, with `ckpt_path`", MODULE, save, predict_from, line=0),
    Way(
        "A checkpoint of the weights only",
        MODULE,
        lambda module, folder: save(module, folder, weights_only=True),
        load,
        line=0,
    ),
    Way("`Fabric.save`", MODULE, save_with_fabric, load_with_fabric, line=0),
    Way(
        '`to_torchscript(method="trace")`',
        MODULE,
        traced,
        lambda folder: torch.jit.load(folder / "model.pt"),
    ),
]
