"""The functions that Keras makes, and may compile, around a model's guarded `train_step`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from halfstep import _patching
from halfstep.core.settings import StepOptions
from halfstep.diagnosis.plan import Plan
from halfstep.keras import _compat, _policies, _precision
from halfstep.keras._backends.base import FitAdapter, StepGuard, TrainCall
from halfstep.keras._engine import APPLIED, KerasEngine
from halfstep.keras._scaler import KerasScaler
from halfstep.keras._several import SeveralOptimizers
from halfstep.step.engine import LOSS_SCALE, StepResult
from halfstep.step.repeatable import Undo


class GuardedFunctions:
    """One function for the model as it is, and one for float32, which is made when it is needed.

    Args:
        fit: The model's adapter.
        scaler: That of the compiled optimizer.
        options: What a step does beyond scaling.
        others: The scalers of the model's other optimizers, by name.
        make: Keras's own `make_train_function`.
    """

    def __init__(
        self,
        fit: FitAdapter,
        scaler: KerasScaler,
        options: StepOptions,
        others: dict[str, KerasScaler],
        make: _compat.Method,
    ) -> None:
        self.model = fit.model
        self.scaler = scaler
        self.options = options
        self._fit = fit
        self._others = others
        self._make = make
        self._by_float32 = {False: self._new_function()}

    def _new_guard(self) -> StepGuard:
        if self._others:
            return SeveralOptimizers(self._fit, self.scaler, self.options, self._others).guard
        return KerasEngine(self._fit, self.scaler, self.options).guard

    def _new_function(self) -> Callable[..., Any]:
        """Have Keras make a function, and leave the model's `train_function` as it was."""
        model = self.model
        running = model.train_function
        step = self._fit.wrap_train_step(model.train_step, self._new_guard())
        with _patching.method_replaced(model, "train_step", step):
            self._make(force=True)
        function = model.train_function
        model.train_function = running

        def with_guarded_step(*arguments: object) -> object:
            # Up to Keras 3.15, on PyTorch, the function looks the step up on each call.
            with _patching.method_replaced(model, "train_step", step):
                return function(*arguments)

        return with_guarded_step

    def attempt(self, call: TrainCall, float32: bool) -> StepResult:
        """One attempt. Only under `heal` does its result say whether the batch was applied."""
        if float32 not in self._by_float32:
            call.refresh()
            self._by_float32[float32] = self._new_function()
        with _policies.in_float32(self.model) if float32 else contextlib.nullcontext():
            logs = call.run(self._by_float32[float32])
        if not any(name.endswith(LOSS_SCALE) for name in logs):
            raise ValueError(
                "This model's make_train_function bypasses the step that halfstep guards. Have it "
                "return `super().make_train_function()`, and customize `train_step` instead."
            )
        applied = logs.pop(APPLIED, None)
        return StepResult(applied, logs)

    def repair(self, plan: Plan) -> Undo:
        """Apply the plan in the middle of `fit`, and return a function that takes that back."""
        model = self.model
        functions = self._by_float32
        with self._train_function_kept():
            undo_plan = _precision.apply(model, plan)
        self._by_float32 = {}

        def undo() -> None:
            with self._train_function_kept():
                undo_plan()
            self._by_float32 = functions

        return undo

    @contextlib.contextmanager
    def _train_function_kept(self) -> Iterator[None]:
        """Hide it from a repair, which would replace it. It makes its own functions anew."""
        running = self.model.train_function
        self.model.train_function = None
        try:
            yield
        finally:
            self.model.train_function = running
