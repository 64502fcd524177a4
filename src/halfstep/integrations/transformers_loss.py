"""The loss of a Transformers trainer, as a function that a diagnosis can call."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import nn

from halfstep.integrations import transformers as internals
from halfstep.integrations.accelerate import MixedPrecision
from halfstep.torch import _compat
from halfstep.torch._attributes import AttributeSnapshot
from halfstep.torch._copies import MutationCache
from halfstep.torch._moments import Moment, Scope
from halfstep.torch._repeatable import in_float32

_COUNT = "num_items_in_batch"
_ACCUMULATION = "current_gradient_accumulation_steps"  # The training loop sets it.


@dataclasses.dataclass
class _Prepared:
    """A batch that the trainer has made ready for `compute_loss`."""

    inputs: object


def subject_of(trainer: Any) -> tuple[nn.Module, Callable[..., object]]:
    """The trainer's model, and its loss on a batch of its loader. The trainer stays as it is."""

    def loss_fn(model: nn.Module, batch: object) -> object:
        before = AttributeSnapshot([trainer])
        try:
            setattr(trainer, _ACCUMULATION, 1)
            if isinstance(batch, _Prepared):
                inputs = batch.inputs
            else:
                inputs = internals.prepare_inputs(trainer, batch)
            return loss_of(trainer, model, inputs, **_options_for(trainer, inputs))
        finally:
            before.restore()

    return trainer.model, loss_fn


def batches_of(trainer: transformers.Trainer) -> Iterable[object]:
    """Those of its loader. Text that it generates for them is made once, and in float32."""
    loader = trainer.get_train_dataloader()
    if not internals.overrides_prepare_inputs(trainer, transformers.Trainer):
        return loader
    return (_prepared(trainer, batch) for batch in loader)


def _prepared(trainer: Any, batch: object) -> _Prepared:
    model = trainer.model
    before = Moment(Scope.of_call(model, MutationCache(), [trainer]))
    try:
        model.train()
        with in_float32(model):
            return _Prepared(internals.prepare_inputs(trainer, batch))
    finally:
        before.restore()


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
        loss = trainer.compute_loss(model, *args, **kwargs)
    # For `DataParallel`, the trainer gives a count of tokens to each device, and takes the mean.
    return loss.mean() if trainer.args.n_gpu > 1 else loss
