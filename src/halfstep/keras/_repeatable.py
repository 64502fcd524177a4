"""One call of a prepared model's `train_function`, as healing sees it."""

from typing import TypeVar

import keras
from keras import ops

from halfstep.core.state import State, Tensor
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe
from halfstep.keras import _precision, _probe
from halfstep.keras._backends import replicas, scalars
from halfstep.keras._backends.base import TrainCall
from halfstep.keras._functions import GuardedFunctions
from halfstep.keras._state import seeds_of
from halfstep.step.engine import Batch, StepResult
from halfstep.step.repeatable import RepeatableStep, Undo

T = TypeVar("T")


class KerasStep(RepeatableStep):
    """A skipped attempt rolls the model back itself, so only the random state needs rewinding."""

    def __init__(self, functions: GuardedFunctions, call: TrainCall) -> None:
        self.rule = functions.scaler.rule
        self.options = functions.options
        self.batch = call.batch
        self.count = functions.model.steps_per_execution
        self._functions = functions
        self._model = functions.model
        self._call = call
        self._rewind = self.bookmark() if self.options.heal else None

    def attempt(self, float32: bool = False, pieces: int = 1) -> StepResult:
        return self._functions.attempt(self._call, float32)

    def rewind(self) -> None:
        assert self._rewind is not None
        self._rewind()

    def bookmark(self) -> Undo:
        return self._call.bookmark_randomness(seeds_of(self._model))

    def read_state(self) -> State:
        self._call.refresh()
        return self._functions.scaler.host_state()

    def write_state(self, state: State) -> None:
        self._call.refresh()
        self._functions.scaler.state = state

    def weights_are_finite(self) -> bool:
        for weight in self._model.weights:
            if not keras.backend.is_float_dtype(weight.dtype):
                continue
            zeros_or_nan = weight.value * 0  # inf times 0 is NaN too.
            if scalars.read(ops.any(ops.isnan(zeros_or_nan))):
                return False
        return True

    def gather(self, value: T) -> list[T]:
        return replicas.gather(value)

    def micro_batches(self, pieces: int) -> list[Batch]:
        batch = self._call.fit.copy_of(self.batch)
        rows = len(keras.tree.flatten(batch)[0])
        count = min(pieces, rows)
        if count == 1:
            return [batch]
        return [
            _rows_of(batch, index * rows // count, (index + 1) * rows // count)
            for index in range(count)
        ]

    def probe(self) -> Probe:
        self._call.refresh()
        return _probe.of_float16_model(self._model)

    def plan(self) -> Plan:
        return _precision.current_plan(self._model)

    def repair(self, plan: Plan) -> Undo:
        return self._functions.repair(plan)


def _rows_of(batch: Batch, start: int, stop: int) -> Batch:
    def rows(array: Tensor) -> Tensor:
        return None if array is None else array[start:stop]

    return keras.tree.map_structure(rows, batch)
