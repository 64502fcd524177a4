"""The loss of a Transformers trainer, as a function that a diagnosis can call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from halfstep.integrations import transformers as internals
from halfstep.integrations.accelerate import MixedPrecision
from halfstep.torch import _compat
from halfstep.torch._attributes import AttributeSnapshot


def subject_of(trainer: Any) -> tuple[nn.Module, Callable[..., object]]:
    """The trainer's model, and its loss on a batch of its loader. The trainer stays as it is."""

    def loss_fn(model: nn.Module, batch: object) -> object:
        before = AttributeSnapshot([trainer])
        try:
            return loss_of(trainer, model, internals.prepare_inputs(trainer, batch))
        finally:
            before.restore()

    return trainer.model, loss_fn


def loss_of(trainer: Any, model: nn.Module, inputs: object) -> object:
    """A diagnosis runs all of a loss under autocast. Training has it only in `forward`."""
    device = _compat.autocast_device(model)
    with torch.autocast(device, enabled=False), MixedPrecision().on(trainer.accelerator, model):
        return trainer.compute_loss(model, inputs)
