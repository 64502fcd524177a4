"""The steps of a Transformers trainer, told to a guard."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import _patching
from halfstep.core.formats import Stored
from halfstep.integrations import accelerates_autocast
from halfstep.integrations import transformers as internals
from halfstep.integrations.accelerate import MixedPrecision
from halfstep.integrations.transformers_logs import HeldCalls, TrainerLogs
from halfstep.integrations.transformers_loss import loss_of
from halfstep.torch import _layers, _own_passes, _plans, _precision, _saving
from halfstep.torch._guard import Guard
from halfstep.torch._others import Models
from halfstep.torch._repeatable import Subject
from halfstep.torch._scaler_view import ScalerView

_Method = Callable[..., Any]

_NOT_FOR_A_DIAGNOSIS = ("inputs", "return_outputs")


class TrainerHooks(ScalerView):
    """Wraps methods of one trainer, and stands in for its accelerator's scaler.

    The last `training_step` of an update leaves the true gradients, so there is none to unscale.
    """

    def __init__(self, trainer: transformers.Trainer, guard: Guard) -> None:
        super().__init__(guard)
        self._trainer: Any = trainer
        self._precision = MixedPrecision()
        self._is_in_train = False
        self._is_in_pass = False
        # What the step last gave `compute_loss`, besides the model and the inputs.
        self._loss_arguments: tuple[object, ...] = ()
        self._loss_options: dict[str, object] = {}
        self._logs = TrainerLogs()

    def install(self) -> None:
        """Put the hooks on the trainer, for good."""
        trainer = self._trainer
        trainer.accelerator.scaler = self
        _patching.wrap_method(trainer, "train", self._train)
        _patching.wrap_method(trainer, "training_step", self._training_step)
        _patching.wrap_method(trainer, "evaluation_loop", self._evaluation_loop)
        _patching.wrap_method(trainer, "prediction_step", self._call_in_float16)
        _patching.wrap_method(trainer, "compute_loss", self._compute_loss)
        _patching.wrap_method(trainer, "log", self._log)
        _patching.wrap_method(trainer, internals.LOAD_FROM_CHECKPOINT, self._load_from_checkpoint)
        if internals.overrides_prepare_inputs(trainer, transformers.Trainer):
            _patching.wrap_method(trainer, internals.PREPARE_INPUTS, self._prepare_inputs)

    def follow(self, running: nn.Module) -> None:
        """The trainer is about to run its model, as `running` wraps it."""
        model = self._trainer.model
        self.guard.follow(model)
        called = running if _layers.root(running) is _layers.root(model) else model
        self.guard.watch_calls_of(called, [self._trainer])

    def leave_bfloat16(self) -> None:
        """Undo an earlier accelerator's bfloat16, in the model and in others such as DPO's."""
        trainer = self._trainer
        if trainer.model is not None:
            for model in Models(trainer.model, [trainer]).members.values():
                accelerates_autocast.remove_bfloat16(model)

    # The trainer's methods

    def _train(self, train: _Method, *args: object, **kwargs: object) -> object:
        self.guard.abandon_step()
        self.leave_bfloat16()
        self._logs = TrainerLogs()
        handler = self._trainer.callback_handler
        self._is_in_train = True
        try:
            with _patching.method_hooked(handler, "on_step_end", self._on_step_end):
                output = train(*args, **kwargs)
            self.guard.end_step()
        finally:
            self._is_in_train = False
            self.guard.abandon_step()
        loss = output.metrics.get("train_loss") if output else None
        return output if loss is None else output._replace(training_loss=loss)

    def _evaluation_loop(self, loop: _Method, *args: object, **kwargs: object) -> object:
        self.leave_bfloat16()
        self.guard.watch.check_next()
        output = loop(*args, **kwargs)
        trainer = self._trainer
        if trainer.args.world_size > 1:
            self.guard.end_evaluation(trainer.model, [trainer], trainer.args.device)
        return output

    def _load_from_checkpoint(
        self, load: _Method, resume_from_checkpoint: str, *args: object, **kwargs: object
    ) -> None:
        """The scaler's state has the plan too, but not every checkpoint has that state."""
        load(resume_from_checkpoint, *args, **kwargs)
        model = self._trainer.model
        for stored in internals.kept_in_checkpoint(resume_from_checkpoint, _plans.IN_CONFIG):
            _precision.apply_where_it_fits(_plans.base_of(model)[1], _plans.parsed(stored))
        _saving.watch(model)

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
        self.follow(model)
        with self._in_float16(model):
            return method(model, *args, **kwargs)

    def _compute_loss(
        self, compute: _Method, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        if self._is_in_pass:  # A diagnosis will need `num_items_in_batch`, and the like.
            self._loss_arguments = args[1:]
            self._loss_options = {k: v for k, v in kwargs.items() if k not in _NOT_FOR_A_DIAGNOSIS}
        return self._call_in_float16(compute, model, *args, **kwargs)

    def _training_step(
        self, step: _Method, model: nn.Module, inputs: Any, *args: object, **kwargs: object
    ) -> Tensor:
        """Run one micro-batch. After the last of an update, retry or heal the update if need be."""

        # What the pass's latest attempt has logged. If it cannot run again, nothing is held.
        logs: HeldCalls | None = [] if self.guard.options.repeats_passes else None

        def run() -> Tensor:
            self._is_in_pass = True
            try:
                with self._in_float16(model), self._logs.held(logs):
                    return step(model, inputs, *args, **kwargs)
            finally:
                self._is_in_pass = False

        trainer = self._trainer
        guard = self.guard
        # A search over hyperparameters makes a new accelerator; an earlier run, an old optimizer.
        trainer.accelerator.scaler = self
        trainer.optimizer.scaler = self
        self.follow(model)
        is_last = trainer.accelerator.sync_gradients
        try:
            guard.begin_pass(
                model, trainer.optimizer, [trainer], inputs, run, owns_all_gradients=True
            )
            try:
                loss = run()
            except Exception as error:  # The user's code may raise anything.
                loss = guard.go_on_after(error, guard.replay_latest)
            guard.end_pass(loss, is_last)
            if is_last:
                self._decide()
        except BaseException:  # The trainer may start anew, with smaller batches.
            guard.abandon_step()
            raise
        for call in logs or ():
            call()
        if not self._is_in_train:
            guard.end_step()
        return loss

    def _prepare_inputs(self, prepare: _Method, batch: object) -> object:
        """A subclass may generate and score text here, which a replay must not do again."""
        recording = self.guard.recording
        if recording is None or not self._is_in_pass:
            return prepare(batch)

        def prepare_batch() -> object:
            with self._logs.held(None), _own_passes.marked(False):
                return prepare(batch)

        return recording.prepare_once(prepare_batch)

    def _decide(self) -> None:
        trainer = self._trainer
        result = self.guard.decide(Subject(trainer.model, self._loss_fn), trainer.optimizer)
        if result is not None:
            self._logs.add_loss(result.logs["loss"].item())

    def _loss_fn(self, model: nn.Module, inputs: object) -> object:
        """For a diagnosis. Any override of `_prepare_inputs` has been through the inputs."""
        on_device = internals.prepare_inputs(self._trainer, inputs, transformers.Trainer)
        with self._logs.held([]):
            return loss_of(
                self._trainer, model, on_device, *self._loss_arguments, **self._loss_options
            )

    def _log(self, log: _Method, logs: dict[str, float], *args: object, **kwargs: object) -> object:
        if self._logs.hold(functools.partial(log, dict(logs), *args, **kwargs)):
            return None
        if not self._is_in_pass:
            self._logs.complete(logs, self.guard.logs(), self._trainer.args.device)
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
