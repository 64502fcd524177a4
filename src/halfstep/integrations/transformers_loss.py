"""The loss of a Transformers trainer, as a function that a diagnosis can call."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from halfstep.integrations import transformers as internals
from halfstep.integrations.accelerate import MixedPrecision
from halfstep.torch import _compat
from halfstep.torch._attributes import AttributeSnapshot

_COUNT = "num_items_in_batch"


def subject_of(trainer: Any) -> tuple[nn.Module, Callable[..., object]]:
    """The trainer's model, and its loss on a batch of its loader. The trainer stays as it is."""

    def loss_fn(model: nn.Module, batch: object) -> object:
        before = AttributeSnapshot([trainer])
        try:
            inputs = internals.prepare_inputs(trainer, batch)
            return loss_of(trainer, model, inputs, **_options_for(trainer, inputs))
        finally:
            before.restore()

    return trainer.model, loss_fn


def _options_for(trainer: Any, inputs: Any) -> dict[str, object]:
    """What the trainer's own step would give `compute_loss`, if this batch were a whole update."""
    if _COUNT not in inspect.signature(trainer.compute_loss).parameters:
        return {}
    if trainer.args.world_size > 1:  # Counting is a collective, and one rank may diagnose alone.
        return {_COUNT: None}
    _, count = trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)
    return {_COUNT: count}


def loss_of(trainer: Any, model: nn.Module, *args: object, **kwargs: object) -> object:
    """A diagnosis runs all of a loss under autocast. Training has it only in `forward`."""
    device = _compat.autocast_device(model)
    with torch.autocast(device, enabled=False), MixedPrecision().on(trainer.accelerator, model):
        return trainer.compute_loss(model, *args, **kwargs)
