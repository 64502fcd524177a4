"""The steps of a Transformers trainer, told to a guard."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import _patching
from halfstep._arrays import torch as arrays
from halfstep.core.formats import Stored
from halfstep.integrations import transformers as internals
from halfstep.integrations.accelerate import MixedPrecision
from halfstep.integrations.transformers_loss import loss_of
from halfstep.torch import _precision
from halfstep.torch._guard import Guard
from halfstep.torch._repeatable import Subject
from halfstep.torch._scaler_view import ScalerView

_Method = Callable[..., Any]


class _MeanLoss:
    """Of the steps' finite losses, over all ranks. With none it is NaN, and not a perfect 0."""

    def __init__(self) -> None:
        self._total = 0.0
        self._count = 0

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self._total += loss
            self._count += 1

    def result(self, device: torch.device) -> float:
        own = torch.tensor([self._total, self._count], device=device)
        total, count = arrays.sum_over_ranks(own)
        return (total / count).item()


class TrainerHooks(ScalerView):
    """Wraps methods of one trainer, and stands in for its accelerator's scaler.

    The last `training_step` of an update leaves the true gradients, so there is none to unscale.
    """

    def __init__(self, trainer: transformers.Trainer, guard: Guard) -> None:
        super().__init__(guard)
        self._trainer: Any = trainer
        self._precision = MixedPrecision()
        self._since_log = _MeanLoss()
        self._overall = _MeanLoss()
        self._is_in_train = False
        self._is_in_pass = False

    def install(self) -> None:
        """Put the hooks on the trainer, for good."""
        trainer = self._trainer
        trainer.accelerator.scaler = self
        _patching.wrap_method(trainer, "train", self._train)
        _patching.wrap_method(trainer, "training_step", self._training_step)
        _patching.wrap_method(trainer, "prediction_step", self._call_in_float16)
        _patching.wrap_method(trainer, "compute_loss", self._call_in_float16)
        _patching.wrap_method(trainer, "log", self._log)
        if internals.overrides_prepare_inputs(trainer, transformers.Trainer):
            _patching.wrap_method(trainer, internals.PREPARE_INPUTS, self._prepare_inputs)

    # The trainer's methods

    def _train(self, train: _Method, *args: object, **kwargs: object) -> object:
        self.guard.abandon_step()
        self._since_log = _MeanLoss()
        self._overall = _MeanLoss()
        _precision.record(self._trainer.model)
        handler = self._trainer.callback_handler
        on_step_end = functools.partial(self._on_step_end, handler.on_step_end)
        self._is_in_train = True
        try:
            with _patching.method_replaced(handler, "on_step_end", on_step_end):
                output = train(*args, **kwargs)
            self.guard.end_step()
        finally:
            self._is_in_train = False
            self.guard.abandon_step()
        loss = output and output.metrics.get("train_loss")
        return output if loss is None else output._replace(training_loss=loss)

    def _on_step_end(self, call_callbacks: _Method, *args: object, **kwargs: object) -> object:
        """The optimizer and the scheduler have stepped, and the step is counted."""
        self.guard.end_step()
        return call_callbacks(*args, **kwargs)

    def _in_float16(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """`DataParallel` copies its module's attributes to each device, so it is itself wrapped."""
        wrapped = model if isinstance(model, nn.DataParallel) else self._trainer.model
        return self._precision.on(self._trainer.accelerator, wrapped)

    def _call_in_float16(
        self, method: _Method, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        with self._in_float16(model):
            return method(model, *args, **kwargs)

    def _training_step(
        self, step: _Method, model: nn.Module, inputs: Any, *args: object, **kwargs: object
    ) -> Tensor:
        """Run one micro-batch. After the last of an update, retry or heal the update if need be."""

        def run() -> Tensor:
            self._is_in_pass = True
            try:
                with self._in_float16(model):
                    return step(model, inputs, *args, **kwargs)
            finally:
                self._is_in_pass = False

        trainer = self._trainer
        guard = self.guard
        # A search over hyperparameters makes a new accelerator; an earlier run, an old optimizer.
        trainer.accelerator.scaler = self
        trainer.optimizer.scaler = self
        is_last = trainer.accelerator.sync_gradients
        try:
            guard.begin_pass(model, trainer.optimizer, [trainer], inputs, run)
            loss = run()
            guard.end_pass(loss, is_last)
            if is_last:
                self._decide()
        except BaseException:  # The trainer may start anew, with smaller batches.
            guard.abandon_step()
            raise
        if not self._is_in_train:
            guard.end_step()
        return loss

    def _prepare_inputs(self, prepare: _Method, batch: object) -> object:
        """A subclass may generate and score text here, which a replay must not do again."""
        recording = self.guard.recording
        if recording is None or not self._is_in_pass:
            return prepare(batch)
        return recording.prepare_once(functools.partial(prepare, batch))

    def _decide(self) -> None:
        trainer = self._trainer
        result = self.guard.decide(Subject(trainer.model, self._loss_fn), trainer.optimizer)
        if result is not None:
            loss = result.logs["loss"].item()
            self._since_log.add(loss)
            self._overall.add(loss)

    def _loss_fn(self, model: nn.Module, inputs: object) -> object:
        """For a diagnosis. Any override of `_prepare_inputs` has been through the inputs."""
        on_device = internals.prepare_inputs(self._trainer, inputs, transformers.Trainer)
        return loss_of(self._trainer, model, on_device)

    def _log(self, log: _Method, logs: dict[str, float], *args: object, **kwargs: object) -> object:
        device = self._trainer.args.device
        if "loss" in logs:
            logs.update(self.guard.logs(), loss=self._since_log.result(device))
            self._since_log = _MeanLoss()
        if "train_loss" in logs:
            logs.update(self.guard.logs(), train_loss=self._overall.result(device))
        return log(logs, *args, **kwargs)

    # The scaler's methods that Accelerate calls

    def step(self, optimizer: Optimizer, *args: Any) -> None:
        """Step the optimizer, unless the update is skipped. Accelerate then holds the scheduler."""
        if self.guard.was_applied:
            optimizer.step(*args)

    def update(self) -> None:
        """Do nothing: the scale has moved already."""

    def load_state_dict(self, state_dict: Stored) -> None:
        self.guard.load_state_dict(state_dict, self._trainer.model)
