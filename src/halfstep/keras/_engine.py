"""The step program's engine in Keras, on every backend.

The model's `train_step` is a black box that reads and assigns variables. It also calls the
optimizer, so unless SAM needs the gradients first, the update is made inside the pass.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import keras
from keras import ops

from halfstep.core import machine
from halfstep.core import sam as sam_math
from halfstep.core.sam import SAM, Stride
from halfstep.core.settings import StepOptions
from halfstep.core.state import HOST, Scalar, Tensor
from halfstep.keras import _layers
from halfstep.keras._backends import control, gradients, scalars, state
from halfstep.keras._backends.base import BoundStep, FitAdapter, Pairs
from halfstep.keras._carried import CarriedVariables, SavedVariables
from halfstep.keras._metrics import SavedMetrics
from halfstep.keras._scaler import KerasScaler, scaled_only
from halfstep.keras._state import seeds_of
from halfstep.keras._usage import StepCall, check_finished_step
from halfstep.step import program
from halfstep.step.engine import SCALER_LOGS, Attempt, Engine, Logs, Pass
from halfstep.step.repeatable import Undo

APPLIED = "halfstep/applied"
"""A compiled `train_function` returns only logs, so `StepResult.applied` leaves it as this one."""

RETRIES = "halfstep/retries"
"""How many extra attempts the step has made leaves it in the same way."""


def has_own_step(model: keras.Model) -> bool:
    """Whether its `train_step` is any other than Keras's."""
    return _layers.overrides(model, "train_step")


class KerasSnapshot(NamedTuple):
    """All that a pass changes, besides what the optimizers do."""

    carried: SavedVariables
    metrics: SavedMetrics
    rewind_randomness: Undo | None  # `None` if no pass is ever repeated.


class KerasEngine(Engine):
    """Runs a model's training steps. The model's variables must all exist by the first."""

    xp = scalars.xp

    def __init__(self, fit: FitAdapter, scaler: KerasScaler, options: StepOptions) -> None:
        self._fit = fit
        self._model = fit.model
        self._scaler = scaler
        self._options = options
        self._has_own_step = has_own_step(fit.model)

    def guard(self, step: BoundStep) -> Logs:
        """Run the step program on the model's step, and return the logs for Keras."""
        earlier_retries = self._scaler.state.retried if self._options.heal else 0
        with self._carried.watching_new_slots():
            result = program.run_step(self, self._scaler, self._options, step)
        logs = dict(result.logs)
        for name in SCALER_LOGS:
            logs[name] = scalars.as_log(logs[name])
        if self._options.heal:
            logs[APPLIED] = scalars.as_log(result.applied)
            logs[RETRIES] = scalars.as_log(self._scaler.state.retried - earlier_retries)
        return logs

    # Passes

    def gradients(self, batch: BoundStep) -> Pass:
        if self._options.sam is not None:
            return self._pass_without_update(batch)
        return self._pass_with_update(batch)

    def _pass_without_update(self, step: BoundStep) -> Pass:
        call = StepCall(defers_update=True)
        logs = self._run(step, call)
        return Pass(call.gradients, logs, self._loss_is_finite(call, logs))

    def _pass_with_update(self, step: BoundStep) -> Pass:
        before = self._scaler.state
        call = StepCall(defers_update=False)
        logs = self._run(step, call)
        if self.xp is HOST and machine.was_applied(self._scaler.state):
            return Pass(None, logs)  # `scale_loss` lets no bad loss through, which spares a wait.
        loss_finite = self._scaler.blame_loss(before, self._loss_is_finite(call, logs))
        return Pass(None, logs, loss_finite)

    def _run(self, step: BoundStep, call: StepCall) -> Logs:
        with self._scaler.usage.during(call):
            logs = step()
        check_finished_step(logs, applied=call.applied or not self._has_own_step)
        return logs

    def _loss_is_finite(self, call: StepCall, logs: Logs) -> Scalar:
        if "loss" in logs:
            return _is_finite(logs["loss"])
        return self._scaled_loss_is_finite(call, logs)

    def _scaled_loss_is_finite(self, call: StepCall, logs: Logs) -> Scalar:
        """As `scale_loss` saw it. On JAX that may be out of reach, and the logs stand in."""
        seen = self._scaler.seen_loss_finite(call)
        if seen is True and self._fit.is_stateless:
            return logged_losses_are_finite(logs)
        return seen

    # What a pass changes

    @functools.cached_property
    def _carried(self) -> CarriedVariables:
        return CarriedVariables(self._model, self._has_own_step, guarded=[self._scaler])

    def snapshot(self) -> KerasSnapshot:
        rewind = None
        if self._options.repeats_passes:
            rewind = state.bookmark_randomness(seeds_of(self._model))
        return KerasSnapshot(self._carried.save(), SavedMetrics(self._model), rewind)

    def restore(self, snapshot: KerasSnapshot) -> None:
        snapshot.carried.restore()
        snapshot.metrics.restore()
        if snapshot.rewind_randomness is not None:
            snapshot.rewind_randomness()

    def commit(self, before: KerasSnapshot, result: Pass, applied: Scalar) -> Logs:
        before.carried.keep_finite_if(applied)
        return self._commit_metrics(before.metrics, result, applied)

    def _commit_metrics(self, before: SavedMetrics, result: Pass, applied: Scalar) -> Logs:
        """Take the pass out of the metrics if it should not count, and return the logs."""
        may_count = result.loss_finite
        if self._options.sam:  # Its metrics are those of its first pass, whatever the second did.
            may_count = _is_finite(result.logs["loss"])
        if self._options.heal:  # A batch that is skipped may run again, and must count only once.
            may_count = may_count & applied
        if control.may_hold(self.xp.logical_not(applied & may_count)):
            return before.restore_unless(may_count, applied, result.logs)
        return dict(result.logs)

    # SAM

    def sam_squares(self, sam: SAM, pairs: Pairs) -> tuple[Scalar, Scalar]:
        pairs = scaled_only(pairs)
        directions = (
            sam_math.direction(sam, _widened(variable.value), _widened(gradients.dense(gradient)))
            for gradient, variable in pairs
        )
        with gradients.unrecorded():
            return gradients.sam_squares(directions, pairs)

    @contextlib.contextmanager
    def uphill(self, sam: SAM, pairs: Pairs, stride: Stride, finite: Scalar) -> Iterator[None]:
        with self._fit.borrowed([variable for _, variable in pairs]):
            _ascend(sam, scaled_only(pairs), stride, finite)
            gradients.release(pairs)
            yield

    # Control flow

    def loop(self, attempt: Attempt) -> Logs:
        return self._fit.loop(attempt)


def _ascend(sam: SAM, pairs: Pairs, stride: Stride, finite: Scalar) -> None:
    """Move the weights uphill, if `finite`."""
    with gradients.unrecorded():
        for gradient, variable in pairs:
            weight = _widened(variable.value)
            ascent = sam_math.ascent(sam, weight, _widened(gradients.dense(gradient)), stride)
            variable.assign(scalars.xp.where(finite, weight + ascent, weight))


def logged_losses_are_finite(logs: Logs) -> Scalar:
    """Whether every log with "loss" in its name is finite."""
    losses = [value for name, value in logs.items() if "loss" in name.lower()]
    if not losses:
        return True
    each_is_finite = [ops.all(ops.isfinite(loss)) for loss in losses]
    return scalars.read(ops.all(ops.stack(each_is_finite)))


def _is_finite(value: Tensor) -> Scalar:
    return scalars.read(ops.all(ops.isfinite(value)))


def _widened(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, keras.backend.result_type(tensor.dtype, "float32"))
