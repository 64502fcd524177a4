"""The step program's engine in Keras, on every backend.

The model's `train_step` is a black box that reads and assigns variables. It also calls the
optimizer, so unless SAM needs the gradients first, the update is made inside the pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
from keras import ops

from halfstep.core import machine
from halfstep.core import sam as sam_math
from halfstep.core.sam import SAM, Stride
from halfstep.core.settings import StepOptions
from halfstep.core.state import HOST, Scalar, State, Tensor, select
from halfstep.keras._backends import control, gradients, replicas, scalars, state
from halfstep.keras._backends.base import FitAdapter, Pairs, Run
from halfstep.keras._carried import Carried, Saved
from halfstep.keras._metrics import SavedMetrics
from halfstep.keras._scaler import Scaler, scaled_only
from halfstep.keras._state import seeds_of
from halfstep.keras._usage import StepCall, refusal
from halfstep.step import program
from halfstep.step.engine import SCALER_LOGS, Attempt, Engine, Logs, Pass

APPLIED = "halfstep/applied"
"""A compiled `train_function` returns only logs, so `StepResult.applied` leaves it as this one."""


def has_own_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


class _Snapshot(NamedTuple):
    carried: Saved
    metrics: SavedMetrics
    rewind: Callable[[], None]


class KerasEngine(Engine):
    """Runs a model's training steps. The model's variables must all exist by the first."""

    xp = scalars.xp

    def __init__(
        self,
        fit: FitAdapter,
        scaler: Scaler,
        options: StepOptions,
        others: dict[str, Scaler] | None = None,
    ) -> None:
        self._others = others or {}
        self._fit, self._model, self._scaler, self._options = fit, fit.model, scaler, options
        self._has_own_step = has_own_step(fit.model)

    def guard(self, run: Run) -> Logs:
        with self._carried.watching():
            if self._others:
                return self._guard_several(run)
            result = program.run_step(self, self._scaler, self._options, run)
        ours = {name: result.logs[name] for name in SCALER_LOGS}
        if self._options.heal:
            ours[APPLIED] = result.applied
        return result.logs | {name: scalars.as_log(value) for name, value in ours.items()}

    def _guard_several(self, run: Run) -> Logs:
        """Each optimizer decides for its own weights. The rest is kept if any stepped."""
        scalers = {"": self._scaler, **self._others}
        calls = {name: StepCall(defers_update=False, name=name or None) for name in scalers}
        before, states = self.snapshot(), {name: scaler.state for name, scaler in scalers.items()}
        with contextlib.ExitStack() as stack:
            for name, scaler in scalers.items():
                if name and self._fit.is_stateless:
                    calls[name].values = [v.value for v in scaler.variables]
                stack.enter_context(scaler.usage.during(calls[name]))
            logs = _checked(run(), any(call.applied for call in calls.values()))
        finite, any_applied, own, ours = _logs_are_finite(logs), False, dict[int, Scalar](), Logs()
        for name, scaler in ((n, s) for n, s in scalers.items() if calls[n].applied):
            if values := calls[name].values:
                state.restore(scaler.variables, values)
            if not name:
                self._blame_loss(states[name], self._loss_is_finite(calls[name], logs))
            after = scaler.state
            any_applied |= (applied := after.applied > states[name].applied)
            for key in map(id, calls[name].variables):
                own[key] = own[key] | applied if key in own else applied
            names = (f"{name}_" * bool(name) + log for log in SCALER_LOGS)
            ours |= zip(names, map(scalars.as_log, (after.scale, after.skipped)), strict=True)
        before.carried.keep_finite_if(any_applied, own)
        if control.may_hold(self.xp.logical_not(any_applied & finite)):
            logs = before.metrics.restore_unless(finite, any_applied, logs)
        return logs | ours

    def gradients(self, batch: Run) -> Pass:
        call = StepCall(defers_update=self._options.sam is not None)
        before = None if call.defers_update else self._scaler.state
        with self._scaler.usage.during(call):
            logs = _checked(batch(), call.applied or not self._has_own_step)
        if before and self.xp is HOST and machine.was_applied(self._scaler.state):
            return Pass(None, logs)  # `scale_loss` lets no bad loss through, which spares a wait.
        finite = self._loss_is_finite(call, logs)
        return Pass(call.gradients, logs, self._blame_loss(before, finite) if before else finite)

    def _loss_is_finite(self, call: StepCall, logs: Logs) -> Scalar:
        if "loss" in logs and not self._others:
            return _is_finite(logs["loss"])
        seen = self._scaler.seen_loss_finite(call)
        return _logs_are_finite(logs) if seen is True and self._fit.is_stateless else seen

    def _blame_loss(self, before: State, loss_finite: Scalar) -> Scalar:
        """The optimizer saw only gradients. If a bad loss caused its skip, spare the scale."""
        xp, scaler, after = self.xp, self._scaler, self._scaler.state
        skipped = xp.logical_not(machine.was_applied(after))
        loss_finite = replicas.all_hold(loss_finite, needed=skipped)
        if control.may_hold(blamed := skipped & xp.logical_not(loss_finite)):
            spared = machine.after_bad_loss(xp, scaler.rule, before)
            scaler.state = select(xp, blamed, spared, after)
        return loss_finite

    @functools.cached_property
    def _carried(self) -> Carried:
        return Carried(self._model, self._has_own_step, [self._scaler, *self._others.values()])

    def snapshot(self) -> _Snapshot:
        repeats = self._options.repeats_passes
        rewind = state.bookmark_randomness(seeds_of(self._model)) if repeats else lambda: None
        return _Snapshot(self._carried.save(), SavedMetrics(self._model), rewind)

    def restore(self, snapshot: _Snapshot) -> None:
        snapshot.carried.restore()
        snapshot.metrics.restore()
        snapshot.rewind()

    def commit(self, before: _Snapshot, result: Pass, applied: Scalar) -> Logs:
        before.carried.keep_finite_if(applied)
        # SAM's metrics are those of its first pass, whatever became of the second.
        finite = _is_finite(result.logs["loss"]) if self._options.sam else result.loss_finite
        finite = finite & applied if self._options.heal else finite  # The batch will run again.
        if control.may_hold(self.xp.logical_not(applied & finite)):
            return before.metrics.restore_unless(finite, applied, result.logs)
        return dict(result.logs)

    def sam_squares(self, sam: SAM, pairs: Pairs) -> tuple[Scalar, Scalar]:
        pairs = scaled_only(pairs)
        directions = (sam_math.direction(sam, *_widened(v, g)) for g, v in pairs)
        with gradients.unrecorded():
            return gradients.sam_squares(directions, pairs)

    @contextlib.contextmanager
    def uphill(self, sam: SAM, pairs: Pairs, stride: Stride, finite: Scalar) -> Iterator[None]:
        with self._fit.borrowed([v for _, v in pairs]):
            _ascend(sam, scaled_only(pairs), stride, finite)
            gradients.release(pairs)
            yield

    def loop(self, attempt: Attempt) -> Logs:
        return self._fit.loop(attempt)


def _ascend(sam: SAM, pairs: Pairs, stride: Stride, finite: Scalar) -> None:
    with gradients.unrecorded():
        for gradient, variable in pairs:
            weight, gradient = _widened(variable, gradient)
            moved = weight + sam_math.ascent(sam, weight, gradient, stride)
            variable.assign(scalars.xp.where(finite, moved, weight))


def _checked(logs: Logs, applied: bool) -> Logs:
    if not applied:
        raise refusal("never applies gradients")
    if not isinstance(logs, dict):
        raise refusal("returns no dict")
    return logs


def _logs_are_finite(logs: Logs) -> Scalar:
    losses = [ops.all(ops.isfinite(x)) for name, x in logs.items() if "loss" in name.lower()]
    return scalars.read(ops.all(ops.stack(losses))) if losses else True


def _is_finite(value: Tensor) -> Scalar:
    return scalars.read(ops.all(ops.isfinite(value)))


def _widened(variable: keras.Variable, gradient: Tensor) -> list[Tensor]:
    tensors = variable.value, gradients.dense(gradient)
    return [ops.cast(x, keras.backend.result_type(x.dtype, "float32")) for x in tensors]
