"""A prepared model's `train_function`: it runs the step, heals it, and looks for trouble."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from keras import ops

from halfstep import _patching
from halfstep.core.settings import StepOptions
from halfstep.core.state import State, Tensor
from halfstep.core.status import Status, explain_with_weights
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe
from halfstep.keras import _compat, _policies, _precision, _probe
from halfstep.keras._backends import FitAdapter, replicas, scalars, state
from halfstep.keras._backends.base import TrainCall
from halfstep.keras._engine import APPLIED, KerasEngine
from halfstep.keras._scaler import Scaler
from halfstep.keras._state import seeds_of
from halfstep.step.engine import LOSS_SCALE, Batch, StepResult
from halfstep.step.repeatable import RepeatableStep, Undo

T = TypeVar("T")


class TrainFunction:
    """`make` is Keras's own `make_train_function`."""

    def __init__(
        self,
        model: keras.Model,
        scaler: Scaler,
        options: StepOptions,
        others: dict[str, keras.Optimizer],
        make: _compat.Method,
    ) -> None:
        self.model, self.scaler, self.options, self._make = model, scaler, options, make
        self._fit, self._optimizers = FitAdapter(model, state), others
        self._others = {name: optimizer.scaler for name, optimizer in others.items()}
        self.functions = {False: self._guarded()}  # By whether it runs in float32.

    def _guarded(self) -> Callable[..., Any]:
        model, outer = self.model, self.model.train_function
        engine = KerasEngine(self._fit, self.scaler, self.options, self._others)
        step = self._fit.wrap_train_step(model.train_step, engine.guard)
        # Keras takes the step when it makes the function; up to 3.15, in PyTorch, on each call.
        with _patching.method_replaced(model, "train_step", step):
            self._make(force=True)
        function, model.train_function = model.train_function, outer
        return _patching.method_replaced(model, "train_step", step)(function)

    def run(self, turn: TrainCall, float32: bool = False) -> StepResult:
        """One attempt. Only under `heal` does its result say whether the batch was applied."""
        if float32 not in self.functions:
            turn.refresh()
            self.functions[float32] = self._guarded()
        with _policies.in_float32(self.model) if float32 else contextlib.nullcontext():
            logs = turn.run(self.functions[float32])
        if not any(name.endswith(LOSS_SCALE) for name in logs):
            raise ValueError(
                "This model's make_train_function bypasses the step that halfstep guards. Have it "
                "return `super().make_train_function()`, and customize `train_step` instead."
            )
        return StepResult(logs.pop(APPLIED, None), logs)

    def __call__(self, *arguments: object) -> object:
        if self._others and self._fit.is_stateless and not self._fit.extra:
            threaded = {*map(id, self.model.non_trainable_variables)}
            variables = (v for optimizer in self._optimizers.values() for v in optimizer.variables)
            self._fit.extra = [v for v in variables if id(v) not in threaded]
        turn = self._fit.begin_call(*arguments)
        step = _KerasStep(self, turn)
        try:
            with self.scaler.supervisor.running(step) as result:
                logs = result.logs
            for name, other in self._others.items():
                self._poll_other(name, other, turn)
        except BaseException:
            turn.abandon()
            raise
        return turn.result(logs)

    def _poll_other(self, name: str, other: Scaler, turn: TrainCall) -> None:
        def read() -> State:
            turn.refresh()
            return other.host_state()

        def explain(status: Status) -> str:
            weights = explain_with_weights(self.weights_are_finite)
            return f"This is the optimizer `{name}`. {weights(status)}"

        other.watch.after(self.model.steps_per_execution, other.rule, read, explain)

    def weights_are_finite(self) -> bool:
        floats = (v for v in self.model.weights if keras.backend.is_float_dtype(v.dtype))
        return not any(scalars.read(ops.any(ops.isnan(v.value * 0))) for v in floats)


class _KerasStep(RepeatableStep):
    """One call of `train_function`, as healing sees it."""

    def __init__(self, function: TrainFunction, turn: TrainCall) -> None:
        self.rule = function.scaler.rule
        self.options = function.options
        self.batch = turn.batch
        self.count = function.model.steps_per_execution
        self._function = function
        self._turn = turn
        self._rewind = self.bookmark() if self.options.heal else None

    def attempt(self, float32: bool = False, pieces: int = 1) -> StepResult:
        return self._function.run(self._turn, float32)

    def rewind(self) -> None:
        assert self._rewind is not None
        self._rewind()

    def bookmark(self) -> Undo:
        return self._turn.bookmark_randomness(seeds_of(self._function.model))

    def read_state(self) -> State:
        self._turn.refresh()
        return self._function.scaler.host_state()

    def write_state(self, state: State) -> None:
        self._turn.refresh()
        self._function.scaler.state = state

    def weights_are_finite(self) -> bool:
        return self._function.weights_are_finite()

    def gather(self, value: T) -> list[T]:
        return replicas.gather(value)

    def micro_batches(self, pieces: int) -> list[Batch]:
        def piece(index: int, x: Tensor) -> Tensor:
            return x if x is None else x[index * rows // count : (index + 1) * rows // count]

        rows = len(keras.tree.flatten(self.batch)[0])
        if (count := min(pieces, rows)) == 1:
            return [self.batch]
        return [
            keras.tree.map_structure(functools.partial(piece, i), self.batch) for i in range(count)
        ]

    def probe(self) -> Probe:
        self._turn.refresh()
        return _probe.of_float16_model(self._function.model)

    def repair(self, plan: Plan) -> Undo:
        function = self._function
        model = function.model
        running = model.train_function  # `fit` goes on calling it.
        compiled = function.functions
        undo_plan = _precision.apply(model, plan)
        model.train_function = running
        function.functions = {}

        def undo() -> None:
            undo_plan()
            model.train_function = running
            function.functions = compiled

        return undo
