"""float16 training with `transformers.Trainer`."""

import copy
import math
from collections.abc import Callable
from typing import Any, TypeVar

from halfstep import _extras, _patching
from halfstep.core import alarms
from halfstep.core.formats import Stored
from halfstep.core.rules import Rule
from halfstep.core.status import Status

with _extras.frameworks_for("transformers"):
    import torch
    import transformers
    from torch import Tensor, nn

    from halfstep._arrays import torch as arrays
    from halfstep.torch import _compat, _precision
    from halfstep.torch._guard import Guard, in_float16

__all__ = ["prepare"]

Trainer = TypeVar("Trainer", bound=transformers.Trainer)
_Method = Callable[..., Any]


def prepare(
    trainer: Trainer, *, rule: Rule | None = None, retries: int = 0, heal: bool = False
) -> Trainer:
    """Make `trainer.train()` run in float16, safely. Changes the trainer in place, and returns it.

    It needs no `fp16=True`. The logs gain `loss_scale`, `skipped_steps` and, with `heal`,
    `healed_steps`; `trainer.accelerator.scaler.status()` gives the rest.

    Args:
        trainer: A `transformers.Trainer`, or one of a subclass.
        rule: How the scale moves; `halfstep.Adaptive()` by default.
        retries: How often to run a batch again, at a lower scale, if it overflows.
        heal: Repair the model whenever float16 fails on a batch that float32 can train on.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"`trainer` must be a transformers.Trainer. Received: trainer={trainer!r}")
    _refuse_what_cannot_be_guarded(trainer)
    guard = Guard(rule, retries, heal, alarms.TRANSFORMERS)
    if isinstance(hooks := trainer.accelerator.scaler, _Hooks):
        guard.load_state_dict(hooks.guard.state_dict())
        hooks.guard = guard
    else:
        _Hooks(trainer, guard).install()
    return trainer


def _refuse_what_cannot_be_guarded(trainer: transformers.Trainer) -> None:
    args, optimizer = trainer.args, str(trainer.args.optim).lower()
    reasons = {
        "DeepSpeed, which scales the loss itself": trainer.is_deepspeed_enabled,
        "FSDP, for which Accelerate sets the precision and the scaler": trainer.is_fsdp_enabled,
        "bf16=True, which needs no loss scale; pass bf16=False": args.bf16,
        "fp16_full_eval=True, which rounds the trained weights": args.fp16_full_eval,
        f"optim={args.optim!r}, which steps during the backward pass": "lomo" in optimizer
        or "layerwise" in optimizer,
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"halfstep.transformers.prepare does not work with {reason}.")


class _Mean:
    """Of the steps' finite losses, over all ranks. With none it is NaN, and not a perfect 0."""

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self._total, self._count = self._total + loss, self._count + 1

    def result(self, device: torch.device) -> float:
        total, count = arrays.sum_over_ranks(
            torch.tensor([self._total, self._count], device=device)
        )
        return (total / count).item()


class _Hooks:
    """Wraps methods of one trainer, and stands in for its accelerator's scaler.

    The last `training_step` of an update leaves the true gradients, so there is none to unscale.
    """

    def __init__(self, trainer: transformers.Trainer, guard: Guard) -> None:
        self._trainer: Any = trainer
        self.guard = guard
        self._since_log, self._overall = _Mean(), _Mean()

    def install(self) -> None:
        self._trainer.accelerator.scaler = self
        for name, hook in (
            ("train", self._train),
            ("training_step", self._training_step),
            ("compute_loss", self._in_float16),
            ("prediction_step", self._in_float16),
            ("log", self._log),
        ):
            _patching.wrap_method(self._trainer, name, hook)

    # The trainer's methods

    def _train(self, train: _Method, *args: object, **kwargs: object) -> object:
        self.guard.forget_step()
        self._since_log, self._overall = _Mean(), _Mean()
        _precision.record(self._trainer.model)
        output = train(*args, **kwargs)
        loss = output and output.metrics.get("train_loss")
        return output if loss is None else output._replace(training_loss=loss)

    def _in_float16(self, method: _Method, *args: object, **kwargs: object) -> object:
        with in_float16(self._trainer.model):
            return method(*args, **kwargs)

    def _training_step(
        self, step: _Method, model: nn.Module, inputs: Any, *args: object, **kwargs: object
    ) -> Tensor:
        def backward(batch: Any) -> Tensor:
            return step(model, copy.copy(batch), *args, **kwargs)  # It may take the labels out.

        trainer, guard = self._trainer, self.guard
        # A search over hyperparameters makes a new accelerator; an earlier run, an old optimizer.
        trainer.accelerator.scaler = trainer.optimizer.scaler = self
        guard.micro_batch(model, trainer.optimizer, inputs, backward, [trainer])
        guard.note_loss(loss := backward(inputs))
        if trainer.accelerator.sync_gradients:
            bare, loss_fn = _compat.subject_of(trainer)
            total = guard.finish(bare, trainer.optimizer, loss_fn)
            for mean in (self._since_log, self._overall):
                mean.add(math.nan if total is None else total.item())
        return loss

    def _log(self, log: _Method, logs: dict[str, float], *args: object, **kwargs: object) -> object:
        device = self._trainer.args.device
        if "loss" in logs:
            logs.update(self.guard.logs(), loss=self._since_log.result(device))
            self._since_log = _Mean()
        if "train_loss" in logs:
            logs.update(self.guard.logs(), train_loss=self._overall.result(device))
        return log(logs, *args, **kwargs)

    # The scaler's methods

    def scale(self, loss: Tensor) -> Tensor:
        return self.guard.scale(loss)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        pass

    def step(self, optimizer: torch.optim.Optimizer, *args: Any) -> None:
        if self.guard.was_applied:  # Accelerate holds the scheduler back if this is not called.
            optimizer.step(*args)

    def update(self) -> None:
        pass

    def get_scale(self) -> float:
        return self.guard.get_scale()

    def status(self) -> Status:
        return self.guard.status()

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: Stored) -> None:
        self.guard.resume(state_dict, self._trainer.model)
