"""Hooks healing into a prepared model's evaluation, prediction and generation."""

import functools
from collections.abc import Callable

import keras

from halfstep import _patching
from halfstep.keras import _hub
from halfstep.keras._answers import AnsweringFunction
from halfstep.keras._backends import FitAdapter, replicas
from halfstep.keras._compat import Method
from halfstep.keras._generation import GenerateFunction
from halfstep.keras._scaler import KerasScaler
from halfstep.step.calls import AnsweringCall, CallHealer
from halfstep.step.checking import INTERVAL
from halfstep.step.healing import Healer

# Of each step: the method that loops over it, and what its warnings begin with.
_LOOPS = {
    "test": ("evaluate", "Evaluation"),
    "predict": ("predict", "Prediction"),
    "generate": ("generate", "Generation"),
}

_LOOPS_CHECKED_AT_FIRST = 8


class LoopHealer(CallHealer):
    """Checks the first batch of a loop too, unless loops are so short that this would slow them.

    Args:
        title: What its warnings begin with.
        training: Gives the healer of the model's training steps.
    """

    def __init__(self, title: str, training: Callable[[], Healer]) -> None:
        super().__init__(title)
        self._training = training
        self._checked_loops = 0

    def run(self, call: AnsweringCall) -> object:
        self.is_run_diverging = self._training().seems_to_diverge
        return super().run(call)

    def begin_loop(self, steps: int) -> None:
        """A loop begins, with a model that has been trained for so many steps."""
        if self._checked_loops < _LOOPS_CHECKED_AT_FIRST + steps // INTERVAL:
            self._checked_loops += 1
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

    def install(self) -> None:
        """Wrap the methods. Each hook is given the original method last of its fixed arguments."""
        for step in _steps_of(self._model):
            loop, title = _LOOPS[step]
            healer = LoopHealer(title, self._training_healer)
            make = functools.partial(self._make_function, step, healer)
            _patching.wrap_method(self._model, f"make_{step}_function", make)
            _patching.wrap_method(self._model, loop, functools.partial(self._loop, healer))

    def _training_healer(self) -> Healer:
        return self._scaler().supervisor.healer

    def _heals(self) -> bool:
        options = self._scaler().options
        sees_each_batch = (
            self._model.steps_per_execution == 1 and replicas.threads(self._model) == 1
        )
        return options is not None and options.heal and sees_each_batch

    def _loop(self, healer: LoopHealer, method: Method, *args: object, **kwargs: object) -> object:
        if not self._heals():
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
        if not self._heals():
            return method(*args, **kwargs)
        is_forced = any((*args, *kwargs.values()))
        if is_forced or getattr(model, attribute) is None:
            if step == "generate":
                setattr(model, attribute, GenerateFunction(model, method, healer))
            else:
                setattr(model, attribute, AnsweringFunction(model, step, method, healer))
        return getattr(model, attribute)
