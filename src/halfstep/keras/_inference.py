"""Hooks healing into a prepared model's evaluation, prediction and generation."""

import functools
from collections.abc import Callable

import keras

from halfstep import _patching
from halfstep.keras import _hub, _turns
from halfstep.keras._answers import AnsweringFunction
from halfstep.keras._backends import FitAdapter, replicas
from halfstep.keras._compat import Method
from halfstep.keras._extra_checks import ExtraChecks
from halfstep.keras._generation import GenerateFunction, Generation
from halfstep.keras._scaler import KerasScaler
from halfstep.step.calls import AnsweringCall, CallHealer
from halfstep.step.healing import Healer

# Of each step: the method that loops over it, and what its warnings begin with.
_LOOPS = {
    "test": ("evaluate", "Evaluation"),
    "predict": ("predict", "Prediction"),
    "generate": ("generate", "Generation"),
}


class LoopHealer(CallHealer):
    """Also checks the first batch of a loop, and one whose values are far larger than before.

    Args:
        title: What its warnings begin with.
        training: Gives the healer of the model's training steps.
    """

    def __init__(self, title: str, training: Callable[[], Healer]) -> None:
        super().__init__(title)
        self._training = training
        self._extra_checks = ExtraChecks()

    def run(self, call: AnsweringCall) -> object:
        self.is_run_diverging = self._training().seems_to_diverge
        if self._extra_checks.is_batch_due(call.batch):
            self.check_next()
        return super().run(call)

    def _check(self, call: AnsweringCall) -> None:
        """A generation is checked once it has its new tokens. If it fails, the check stays due."""
        if isinstance(call, Generation):
            call.check_afterwards(super()._check)
        else:
            super()._check(call)

    def begin_loop(self, steps: int) -> None:
        """A loop begins, with a model that has been trained for so many steps."""
        if self._extra_checks.is_loop_due(steps):
            self.check_next()


def drop_functions(model: keras.Model) -> None:
    """Have them made anew, since `heal` may have changed."""
    for step in _steps_of(model):
        setattr(model, f"{step}_function", None)


def _steps_of(model: keras.Model) -> list[str]:
    return [step for step in _LOOPS if step != "generate" or _hub.generates_text(model)]


class Hooks:
    """Wraps methods of one model instance. They act only while it is prepared with `heal=True`.

    Args:
        model: The model.
        scaler: Gives the one that has the model's settings now.
    """

    def __init__(self, model: keras.Model, scaler: Callable[[], KerasScaler]) -> None:
        self._model = model
        self._scaler = scaler
        self._healers: list[LoopHealer] = []

    def install(self) -> None:
        """Wrap the methods. Each hook is given the original method last of its fixed arguments."""
        for step in _steps_of(self._model):
            loop, title = _LOOPS[step]
            healer = LoopHealer(title, self._training_healer)
            self._healers.append(healer)
            make = functools.partial(self._make_function, step, healer)
            _patching.wrap_method(self._model, f"make_{step}_function", make)
            _patching.wrap_method(self._model, loop, functools.partial(self._loop, healer))
        _patching.wrap_method(self._model, "fit", self._fit)
        for name in ("load_weights", "set_weights"):
            _patching.wrap_method(self._model, name, self._replace_weights)

    def _fit(self, method: Method, /, *args: object, **kwargs: object) -> object:
        """Check its first step, and then the first call of the model that it has trained."""
        if not self.heals() or not self._scaler().extra_checks.is_loop_due():
            return method(*args, **kwargs)
        self._training_healer().check_other_data()
        history = method(*args, **kwargs)
        self._check_next_calls()
        return history

    def _replace_weights(self, method: Method, /, *args: object, **kwargs: object) -> object:
        """What was checked, or was seen to diverge, is no longer the model."""
        result = method(*args, **kwargs)
        self._training_healer().check_next()
        self._check_next_calls()
        return result

    def _check_next_calls(self) -> None:
        for healer in self._healers:
            healer.check_next()

    def _training_healer(self) -> Healer:
        return self._scaler().supervisor.healer

    def heals(self) -> bool:
        """Whether the model is prepared with `heal=True`, and the host sees each batch."""
        options = self._scaler().options
        sees_each_batch = (
            self._model.steps_per_execution == 1 and replicas.threads(self._model) == 1
        )
        return options is not None and options.heal and sees_each_batch

    def _loop(self, healer: LoopHealer, method: Method, *args: object, **kwargs: object) -> object:
        if not self.heals():
            return method(*args, **kwargs)
        healer.begin_loop(self._scaler().host_state().applied)
        with FitAdapter.joining_any_dtypes():
            return method(*args, **kwargs)

    def _make_function(
        self, step: str, healer: LoopHealer, method: Method, *args: object, **kwargs: object
    ) -> object:
        """Make a function that heals in place of Keras's."""
        model = self._model
        attribute = f"{step}_function"
        if not self.heals():
            return method(*args, **kwargs)
        is_forced = any((*args, *kwargs.values()))
        with _turns.of(model):
            if is_forced or getattr(model, attribute) is None:
                if step == "generate":
                    setattr(model, attribute, GenerateFunction(model, method, healer))
                else:
                    setattr(model, attribute, AnsweringFunction(model, step, method, healer))
            return getattr(model, attribute)
