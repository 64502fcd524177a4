"""A prepared model's `train_function`: it runs the step, heals it, and looks for trouble."""

import contextlib

import keras

from halfstep.core.settings import StepOptions
from halfstep.core.state import State
from halfstep.core.status import Status, explain_with_weights
from halfstep.keras import _compat, _own_steps, _turns
from halfstep.keras._backends import FitAdapter, state
from halfstep.keras._backends.base import Function, FunctionCall
from halfstep.keras._engine import KerasEngine
from halfstep.keras._functions import Functions
from halfstep.keras._repeatable import KerasStep
from halfstep.keras._scaler import KerasScaler
from halfstep.keras._several import SeveralOptimizers


class TrainFunction:
    """What `fit` and `train_on_batch` call in place of Keras's function.

    Args:
        model: The prepared model.
        scaler: That of the compiled optimizer.
        options: What a step does beyond scaling.
        others: The model's other wrapped optimizers, by name.
        make: Keras's own `make_train_function`.
    """

    def __init__(
        self,
        model: keras.Model,
        scaler: KerasScaler,
        options: StepOptions,
        others: dict[str, keras.Optimizer],
        make: _compat.Method,
    ) -> None:
        self._scaler = scaler
        self._options = options
        self._others = others
        self._fit = FitAdapter(model, state, options.repeats_passes)
        computation = _own_steps.computation_of(model, "train")
        self._functions = Functions(computation, "train", make, self._new_step)

    def _new_step(self) -> Function:
        """The model's `train_step`, inside the step program."""
        fit = self._fit
        engine: KerasEngine | SeveralOptimizers
        if self._others:
            other_scalers = {name: optimizer.scaler for name, optimizer in self._others.items()}
            engine = SeveralOptimizers(fit, self._scaler, self._options, other_scalers)
        else:
            engine = KerasEngine(fit, self._scaler, self._options)
        return fit.wrap_train_step(fit.model.train_step, engine.guard)

    def __call__(self, *arguments: object) -> object:
        if self._others and self._fit.is_stateless and not self._fit.extra:
            self._fit.extra = self._unthreaded_variables()
        call = self._fit.begin_call(*arguments)
        try:
            if self._options.heal and self._scaler.extra_checks.is_batch_due(call.batch):
                self._scaler.supervisor.healer.check_other_data()
            with _turns.of(self._fit.model) if self._options.heal else contextlib.nullcontext():
                step = KerasStep(self._functions, call, self._scaler, self._options)
                with self._scaler.supervisor.running(step) as result:
                    logs = result.logs
            for name, optimizer in self._others.items():
                _look_for_trouble(name, optimizer.scaler, call, step)
        except BaseException:
            call.abandon()
            raise
        return call.result(logs)

    def _unthreaded_variables(self) -> list[keras.Variable]:
        """Those of the other optimizers that Keras does not pass through a stateless step."""
        threaded = set(map(id, self._fit.model.non_trainable_variables))
        unthreaded = []
        for optimizer in self._others.values():
            unthreaded += [v for v in optimizer.variables if id(v) not in threaded]
        return unthreaded


def _look_for_trouble(name: str, scaler: KerasScaler, call: FunctionCall, step: KerasStep) -> None:
    """Warn or raise for an optimizer other than the compiled one."""

    def read_state() -> State:
        call.refresh()
        return scaler.host_state()

    def explain(status: Status) -> str:
        about_weights = explain_with_weights(step.weights_are_finite)
        return f"This is the optimizer `{name}`. {about_weights(status)}"

    scaler.monitor.after(step.count, scaler.rule, read_state, explain)
