"""One call of a prepared model's functions, as healing sees it."""

from typing import TypeVar

import keras
from keras import ops

from halfstep.core.settings import StepOptions
from halfstep.core.state import State, Tensor
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.diagnosis.trace import Probe
from halfstep.keras import _probe, _state
from halfstep.keras._backends import replicas, scalars, state
from halfstep.keras._backends.base import FunctionCall
from halfstep.keras._engine import APPLIED, RETRIES
from halfstep.keras._functions import Functions
from halfstep.keras._scaler import KerasScaler
from halfstep.step.engine import LOSS_SCALE, Batch, Logs, StepResult
from halfstep.step.repeatable import RepeatableCall, RepeatableStep, Undo

T = TypeVar("T")


class KerasCall(RepeatableCall):
    """What training, evaluation, prediction and generation have in common."""

    def __init__(self, functions: Functions, call: FunctionCall) -> None:
        self.batch = call.batch
        self._functions = functions
        self._model = functions.model
        self._call = call

    def _run(self, float32: bool) -> Logs:
        if float32 or not self._functions.has(float32):
            self._call.refresh()
        with self._functions.using(float32) as function:
            return self._call.run(function)

    def _bookmark_all(self) -> Undo:
        """Return a function that takes back all that a pass changes, but for weights."""
        variables = self._functions.changeable()
        rewind_variables = self._call.bookmark(variables)

        def rewind() -> None:
            rewind_variables()
            known = set(map(id, variables))
            for variable in self._model.metrics_variables:
                if id(variable) not in known:  # On TensorFlow, the first pass builds the metrics.
                    variable.assign(ops.zeros(variable.shape, variable.dtype))

        return rewind

    @property
    def is_alone(self) -> bool:
        return replicas.is_alone()

    def gather(self, value: T) -> list[T]:
        return [value] if self.is_alone else replicas.gather(value)

    def micro_batches(self, pieces: int) -> list[Batch]:
        return in_rows(self._call.fit.copy_of(self.batch), pieces)

    def probe(self) -> Probe:
        _probe.require_float16(self._model)
        self._call.refresh()
        return self._functions.probe

    def plan(self) -> Plan:
        return self._common_to_all_ranks(self._functions.probe.models.plan())

    def plan_with_full_range(self) -> Plan:
        return self._common_to_all_ranks(self._functions.probe.models.plan_with_full_range())

    def _common_to_all_ranks(self, plan: Plan) -> Plan:
        """A rank may have healed a prediction alone, and all must go on to try the same repairs."""
        of_ranks = self.gather(plan.treatments)
        weakest = {
            path: min(treatments.get(path, Treatment.AS_IT_IS) for treatments in of_ranks)
            for path in plan.layers
        }
        return Plan.of(weakest, plan.structure)

    def repair(self, plan: Plan) -> Undo:
        self._call.refresh()
        return self._functions.repair(plan)


class KerasStep(KerasCall, RepeatableStep):
    """A training step. An attempt that is skipped rolls back all but the random state itself."""

    def __init__(
        self, functions: Functions, call: FunctionCall, scaler: KerasScaler, options: StepOptions
    ) -> None:
        super().__init__(functions, call)
        self.rule = scaler.rule
        self.options = options
        self.count = self._model.steps_per_execution
        self._scaler = scaler
        self._has_updated_and_raised = False
        self._rewind = self.bookmark() if options.heal else None

    def attempt(self, float32: bool = False, pieces: int = 1) -> StepResult:
        """Only under `heal` does the result say whether the batch was applied."""
        may_stop_halfway = self.options.heal and not self._call.fit.is_stateless
        before = state.copy(self._scaler.variables) if may_stop_halfway else None
        try:
            logs = self._run(float32)
        except Exception:
            if before is not None:
                self._forget_attempt(_state.to_host(before))
            raise
        if not any(name.endswith(LOSS_SCALE) for name in logs):
            raise ValueError(
                "This model's make_train_function bypasses the step that halfstep guards. Have it "
                "return `super().make_train_function()`, and customize `train_step` instead."
            )
        self.note_retries(int(logs.pop(RETRIES, 0)))
        applied = logs.pop(APPLIED, None)
        return StepResult(applied, logs)

    def _forget_attempt(self, before: State) -> None:
        """Take a skip back out of the scaler, if the attempt made one before it raised."""
        self._has_updated_and_raised = self.read_state().applied != before.applied
        if not self._has_updated_and_raised:
            self.write_state(before)

    def can_go_on_after(self, error: Exception) -> bool:
        return self._call.has_its_variables() and not self._has_updated_and_raised

    def rewind(self) -> None:
        assert self._rewind is not None
        self._rewind()

    def bookmark(self) -> Undo:
        if self._call.fit.is_stateless:  # An attempt that raises has changed nothing.
            return self._call.bookmark(_state.seeds_of(self._model))
        return self._bookmark_all()

    def read_state(self) -> State:
        self._call.refresh()
        return self._scaler.host_state()

    def write_state(self, state: State) -> None:
        self._call.refresh()
        self._scaler.state = state

    def weights_are_finite(self) -> bool:
        for weight in self._model.weights:
            if not keras.backend.is_float_dtype(weight.dtype):
                continue
            zeros_or_nan = weight.value * 0  # inf times 0 is NaN too.
            if scalars.read(ops.any(ops.isnan(zeros_or_nan))):
                return False
        return True


def in_rows(batch: Batch, pieces: int) -> list[Batch]:
    """The batch in so many pieces, or in single rows if it has fewer."""
    if pieces == 1:
        return [batch]
    rows = keras.tree.flatten(batch)[0].shape[0]
    count = min(pieces, rows)
    return [
        _rows_of(batch, index * rows // count, (index + 1) * rows // count)
        for index in range(count)
    ]


def _rows_of(batch: Batch, start: int, stop: int) -> Batch:
    def rows(array: Tensor) -> Tensor:
        return None if array is None else array[start:stop]

    return keras.tree.map_structure(rows, batch)
