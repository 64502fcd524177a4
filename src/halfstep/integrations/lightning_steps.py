"""Lightning's automatic optimization, told to a guard.

For each micro-batch, Lightning calls `training_step`, then the hooks of `zero_grad` if it is the
first of an update, and then the backward pass with its hooks. The first and the last make a pass.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep.integrations import lightning as internals
from halfstep.torch._guard import Guard, Phase
from halfstep.torch._recording import Recording
from halfstep.torch._repeatable import Subject

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

_Method = Callable[..., Any]

_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
_ZERO_GRAD_HOOK = "on_before_zero_grad"

_CLOSURE_RUN_TWICE = (
    "`optimizer_step` runs its closure more than once. A step that `retries` or `heal` runs again "
    "adds up the gradients of those runs, and leaves out whatever `optimizer_step` did between "
    "them, so its update may be wrong. Leave out both options."
)


@dataclasses.dataclass
class _MicroBatch:
    """One call of `training_step`, and what its latest attempt gave.

    What a pass logs is held back until its loss is known to be finite, and is logged once.
    """

    args: tuple[object, ...]
    was_told_to_stop: bool  # The trainer, before this call. A step that sees NaN may tell it to.
    was_replayed: bool = False
    output: Any = None  # Of the latest replay.
    loss: Tensor | None = None
    logs: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    is_logged: bool = False


class AutomaticSteps:
    """The hooks on one module, for one `fit`."""

    def __init__(self, guard: Guard, module: LightningModule) -> None:
        self._guard = guard
        self._module = module
        self._trainer = module.trainer
        self._step = module.training_step  # The user's own.
        self._micro_batches: list[_MicroBatch] = []  # Of the present update.
        self._holding_logs = contextlib.ExitStack()
        # False while a user's hook could call `training_step`, as `validation_step` often does.
        self._is_loop_calling = False
        self._scaler_logs = internals.ScalerLogs(module)
        self._callbacks = internals.callbacks_with(self._trainer, _BACKWARD_HOOKS)
        own_hooks = (_ZERO_GRAD_HOOK, "optimizer_zero_grad")
        in_module = internals.overrides(module, "LightningModule", own_hooks)
        in_callbacks = internals.callbacks_with(self._trainer, [_ZERO_GRAD_HOOK])
        self._has_zero_grad_hooks = in_module or bool(in_callbacks)

    # The first attempt

    def run_micro_batch(
        self, run: _Method, optimizer: Optimizer, batch_idx: int, *args: object
    ) -> object:
        """Stands in for the loop's method. Returns what the hooks at the batch's end are given."""
        if internals.skips_backward(self._trainer):
            return run(optimizer, batch_idx, *args)
        zeroes_gradients = batch_idx % self._trainer.accumulate_grad_batches == 0
        if zeroes_gradients and self._guard.phase is Phase.BETWEEN_PASSES:
            self.abandon_step()  # An epoch was cut short in the middle of an update.
        try:
            with self._called_by_loop(True):
                output = run(optimizer, batch_idx, *args)
            if self._guard.phase is Phase.IN_PASS:
                self._end_pass(is_last=False)
        except BaseException:  # The batch size finder goes on after one.
            self.abandon_step()
            raise
        if self._micro_batches and self._micro_batches[-1].was_replayed:
            return internals.output_for_hooks(self._micro_batches[-1].output, self._trainer)
        return output

    def training_step(self, step: _Method, *args: object, **kwargs: object) -> object:
        """Stands in for the module's method."""
        if not self._is_loop_calling:
            return step(*args, **kwargs)
        if self._guard.phase is Phase.IN_PASS:  # The module's `optimizer_step` calls it again.
            self._end_pass(is_last=False)
            if self._guard.options.repeats_passes:
                warnings.warn(_CLOSURE_RUN_TWICE, RuntimeWarning, stacklevel=1)
        if self._guard.phase is not Phase.BETWEEN_PASSES:
            self._micro_batches = []
        batch = _MicroBatch(args, self._trainer.should_stop)
        model = self._trainer.strategy.model or self._module
        optimizer = self._trainer.optimizers[0]
        owners = [self._module, *self._callbacks]
        replay = functools.partial(self._replay, batch)
        self._guard.begin_pass(model, optimizer, owners, args, replay, owns_all_gradients=False)
        self._micro_batches.append(batch)
        self._holding_logs.enter_context(self._logs_held(batch.logs))
        with self._called_by_loop(False):
            try:
                output = step(*args)
            except Exception as error:  # The user's code may raise anything.
                self._holding_logs.close()
                output = self._guard.go_on_after(error, functools.partial(self._step_again, batch))
        loss = internals.loss_in(output, self._trainer)
        if loss is None:
            self._holding_logs.close()
            return output
        batch.loss = loss.detach()
        if self._has_zero_grad_hooks:
            self._holding_logs.close()
            self._recording.open_gap()
        return output

    def _step_again(self, batch: _MicroBatch) -> object:
        """After an error. Lightning goes on to the backward pass, as after the first call."""
        batch.logs = []
        self._trainer.should_stop = batch.was_told_to_stop
        with self._logs_held(batch.logs):
            output = self._step(*batch.args)
        self._holding_logs.enter_context(self._logs_held(batch.logs))
        return output

    def backward(self, backward: _Method, loss: Tensor, *args: object, **kwargs: object) -> object:
        """Stands in for the strategy's method."""
        try:
            return backward(loss, *args, **kwargs)
        except Exception as error:  # The user's hooks may raise anything.
            if not self._is_in_first_attempt:
                raise
            self._holding_logs.close()
            self._guard.go_on_after(error, self._guard.replay_latest)
            return loss.detach()

    def before_backward(self) -> None:
        """The backward pass is about to begin."""
        if self._is_in_first_attempt and self._recording.has_open_gap:
            self._recording.close_gap_inside_pass()
            self._holding_logs.enter_context(self._logs_held(self._micro_batches[-1].logs))

    def after_backward(self) -> None:
        """The backward pass and its hooks have run."""
        if self._is_in_first_attempt:
            self._holding_logs.close()

    @contextlib.contextmanager
    def _called_by_loop(self, is_loop_calling: bool) -> Iterator[None]:
        before = self._is_loop_calling
        self._is_loop_calling = is_loop_calling
        try:
            yield
        finally:
            self._is_loop_calling = before

    @property
    def _is_in_first_attempt(self) -> bool:
        return self._guard.phase is Phase.IN_PASS and self._is_loop_calling

    def _end_pass(self, is_last: bool) -> None:
        batch = self._micro_batches[-1]
        self._holding_logs.close()
        self._guard.end_pass(batch.loss, is_last)
        if not is_last and batch.loss is not None:
            self._log_if_finite(batch)

    @property
    def _recording(self) -> Recording:
        assert self._guard.recording is not None
        return self._guard.recording

    def _logs_held(
        self, calls: list[Callable[[], None]]
    ) -> contextlib.AbstractContextManager[None]:
        return internals.logs_held(self._module, self._callbacks, calls)

    # Later attempts

    def _replay(self, batch: _MicroBatch) -> Tensor | None:
        strategy = self._trainer.strategy
        self._trainer.should_stop = batch.was_told_to_stop
        batch.logs = []
        with (
            self._called_by_loop(False),
            internals.running_hook(self._module, "training_step"),
            torch.enable_grad(),
        ):
            with self._logs_held(batch.logs):
                batch.output = strategy.training_step(*batch.args)
            loss = internals.loss_in(batch.output, self._trainer)
            self._recording.redo_gap()
            if loss is not None:
                with self._logs_held(batch.logs), internals.running_hook(self._module, "backward"):
                    strategy.backward(loss, self._trainer.optimizers[0])
        batch.loss = None if loss is None else loss.detach()
        batch.was_replayed = True
        return batch.loss

    def _loss_fn(self, module: LightningModule, args: tuple[object, ...]) -> Tensor:
        """For a diagnosis, to which a step that returns nothing is one that fails."""
        with self._logs_held([]), internals.running_hook(module, "training_step"):
            loss = internals.loss_in(self._step(*args), self._trainer)
        return torch.tensor(math.nan) if loss is None else loss

    # The update

    def decide(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer is to step. If so, `.grad` holds the true gradients."""
        if internals.skips_backward(self._trainer):
            return False
        if self._guard.phase is Phase.IN_PASS:
            self._end_pass(is_last=True)
        with self._called_by_loop(False):
            result = self._guard.decide(Subject(self._module, self._loss_fn), optimizer)
        applies = result is not None and result.applied
        for batch in self._micro_batches:
            if applies or batch.loss is None:
                self._log(batch)
            else:
                self._log_if_finite(batch)
        self._scaler_logs.update(self._guard.logs())
        return applies

    def _log_if_finite(self, batch: _MicroBatch) -> None:
        """All ranks have to log alike, since logging may be a collective."""
        assert batch.loss is not None
        if batch.is_logged or (not batch.logs and arrays.world_size() == 1):
            return
        if arrays.are_finite([batch.loss]):
            self._log(batch)

    def _log(self, batch: _MicroBatch) -> None:
        if not batch.is_logged:
            batch.is_logged = True
            for call in batch.logs:
                call()

    def lr_scheduler_step(self, step: _Method, scheduler: object, *args: object) -> None:
        """Stands in for the module's method, to hold back the schedulers of a skipped step."""
        configs = self._trainer.lr_scheduler_configs
        is_by_step = any(c.scheduler is scheduler and c.interval == "step" for c in configs)
        if not is_by_step or self._guard.was_applied:
            step(scheduler, *args)

    def on_train_batch_end(self, hook: _Method, *args: object, **kwargs: object) -> None:
        """Stands in for the module's method, which is the last of a batch's hooks."""
        hook(*args, **kwargs)
        if self._guard.phase is Phase.DECIDED:
            self._micro_batches = []
            self._guard.end_step()

    def abandon_step(self) -> None:
        """The loop has ended, perhaps in the middle of an update."""
        self._holding_logs.close()
        self._guard.abandon_step()
