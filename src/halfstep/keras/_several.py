"""A step with several optimizers, as a GAN's. It is never run again, and never uses SAM.

Each optimizer decides for its own weights. Whatever else the step changed is kept if any stepped.
"""

import contextlib
import functools
from typing import NamedTuple

from halfstep.core.settings import StepOptions
from halfstep.core.state import Observation, Scalar, State
from halfstep.keras._backends import scalars, state
from halfstep.keras._backends.base import BoundStep, FitAdapter
from halfstep.keras._carried import CarriedVariables
from halfstep.keras._engine import KerasEngine, KerasSnapshot, logged_losses_are_finite
from halfstep.keras._scaler import KerasScaler
from halfstep.keras._usage import StepCall, check_finished_step
from halfstep.step import program
from halfstep.step.engine import Logs, Pass, Updater


class _Member(NamedTuple):
    """One optimizer's part in one step."""

    scaler: KerasScaler
    call: StepCall
    before: State

    @classmethod
    def begin(cls, scaler: KerasScaler, name: str | None = None) -> "_Member":
        """`name` is `None` for the compiled optimizer."""
        return cls(scaler, StepCall(defers_update=False, name=name), scaler.state)

    def was_applied(self) -> Scalar:
        """Whether any of its updates in this step reached its optimizer."""
        return self.scaler.state.applied > self.before.applied


class _ScalerGroup(Updater):
    """All the optimizers during one step, which the step program sees as one updater."""

    xp = scalars.xp

    def __init__(self, compiled: _Member, others: list[_Member]) -> None:
        self.rule = compiled.scaler.rule
        self.compiled = compiled
        self._members = [compiled, *others]

    def run(self, step: BoundStep) -> Logs:
        """Call the model's step, in which each optimizer makes its own updates."""
        with contextlib.ExitStack() as stack:
            for member in self._members:
                stack.enter_context(member.scaler.usage.during(member.call))
            logs = step()
        check_finished_step(logs, applied=bool(self._given_gradients()))
        for member in self._given_gradients():
            if member.call.values:
                state.restore(member.scaler.variables, member.call.values)
        return logs

    def _given_gradients(self) -> list[_Member]:
        return [member for member in self._members if member.call.applied]

    def observe(self, result: Pass) -> Observation:
        raise NotImplementedError("Each optimizer observes its own gradients, inside the pass.")

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        raise NotImplementedError("Each optimizer applies its own gradients, inside the pass.")

    def was_applied(self) -> Scalar:
        """Whether any of the optimizers stepped."""
        any_applied = False
        for member in self._given_gradients():
            any_applied = any_applied | member.was_applied()
        return any_applied

    def applied_by_variable(self) -> dict[int, Scalar]:
        """For the `id` of each trained variable, whether an optimizer that trains it stepped."""
        by_variable: dict[int, Scalar] = {}
        for member in self._given_gradients():
            applied = member.was_applied()
            for key in map(id, member.call.variables):
                by_variable[key] = by_variable[key] | applied if key in by_variable else applied
        return by_variable

    def logs(self) -> Logs:
        """Each scaler's logs. All but the compiled one have their optimizer's name in front."""
        logs = {}
        for member in self._given_gradients():
            prefix = f"{member.call.name}_" if member.call.name else ""
            for name, value in member.scaler.logs().items():
                logs[prefix + name] = scalars.as_log(value)
        return logs


class SeveralOptimizers:
    """Runs the steps of a model that has optimizers besides the compiled one."""

    def __init__(
        self,
        fit: FitAdapter,
        scaler: KerasScaler,
        options: StepOptions,
        others: dict[str, KerasScaler],
    ) -> None:
        self._fit = fit
        self._scaler = scaler
        self._options = options
        self._others = others

    @functools.cached_property
    def _carried(self) -> CarriedVariables:
        guarded = [self._scaler, *self._others.values()]
        return CarriedVariables(self._fit.model, has_own_step=True, guarded=guarded)

    def guard(self, step: BoundStep) -> Logs:
        """Run the step program on the model's step, and return the logs for Keras."""
        others = [_Member.begin(scaler, name) for name, scaler in self._others.items()]
        if self._fit.is_stateless:
            for member in others:
                member.call.values = [variable.value for variable in member.scaler.variables]
        group = _ScalerGroup(_Member.begin(self._scaler), others)
        engine = _GroupEngine(self._fit, self._options, self._carried, group)
        with self._carried.watching_new_slots():
            return program.run_step(engine, group, self._options, step).logs


class _GroupEngine(KerasEngine):
    """The engine of one step. Replicas run their steps at once, so they cannot share one."""

    def __init__(
        self, fit: FitAdapter, options: StepOptions, carried: CarriedVariables, group: _ScalerGroup
    ) -> None:
        super().__init__(fit, group.compiled.scaler, options)
        self._carried = carried
        self._group = group

    def gradients(self, batch: BoundStep) -> Pass:
        logs = self._group.run(batch)
        compiled = self._group.compiled
        if compiled.call.applied:
            loss_finite = self._scaled_loss_is_finite(compiled.call, logs)
            compiled.scaler.blame_loss(compiled.before, loss_finite)
        return Pass(None, logs, logged_losses_are_finite(logs))

    def commit(self, before: KerasSnapshot, result: Pass, applied: Scalar) -> Logs:
        before.carried.keep_finite_if(applied, self._group.applied_by_variable())
        return self._commit_metrics(before.metrics, result, applied)
