"""The functions that Keras makes, and may compile, around one of a model's steps."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from halfstep import _patching
from halfstep.diagnosis.plan import Plan
from halfstep.keras import _compat, _state
from halfstep.keras._backends.base import Function
from halfstep.keras._computations import Computation
from halfstep.keras._probe import KerasProbe
from halfstep.step.repeatable import Undo


class Functions:
    """One function for the model as it is, and one for float32, each made when it is needed.

    Args:
        computation: What the function computes, for checks and for the diagnosis.
        step: "train", "test", "predict" or "generate".
        make: Keras's own method that makes the function.
        new_step: Gives what stands in for the model's step in each new function, if anything does.

    Attributes:
        probe: It lasts as long as these functions do, and so do its compiled passes.
    """

    def __init__(
        self,
        computation: Computation,
        step: str,
        make: _compat.Method,
        new_step: Callable[[], Function] | None = None,
    ) -> None:
        self.model = computation.model
        self._computation = computation
        self._step = step
        self._attribute = f"{step}_function"
        self._make = make
        self._new_step = new_step
        self._changeable: list[keras.Variable] | None = None
        self._has_run = False
        self._by_float32 = {False: self._new_function()}

    @functools.cached_property
    def probe(self) -> KerasProbe:
        return KerasProbe(self._computation)

    def _new_function(self) -> Callable[..., Any]:
        """Have Keras make a function, and leave the model's attribute as it was."""
        model = self.model
        step_replaced: Callable[[], contextlib.AbstractContextManager[None]]
        step_replaced = contextlib.nullcontext
        if self._new_step is not None:
            name = f"{self._step}_step"
            step_replaced = functools.partial(
                _patching.method_replaced, model, name, self._new_step()
            )
        with self._attribute_hidden(), step_replaced():
            self._make()
            function = getattr(model, self._attribute)

        def with_its_step(*args: object, **kwargs: object) -> object:
            # Some of Keras's functions look the step up only when they are called.
            with step_replaced():
                return function(*args, **kwargs)

        return with_its_step

    def has(self, float32: bool) -> bool:
        """Whether that function has been made. Making one reads the model's variables."""
        return float32 in self._by_float32

    @contextlib.contextmanager
    def using(self, float32: bool) -> Iterator[Callable[..., Any]]:
        """A block in which to call the function."""
        if float32 not in self._by_float32:
            self._by_float32[float32] = self._new_function()
        with self.probe.models.in_precision(None) if float32 else contextlib.nullcontext():
            yield self._by_float32[float32]
        self._has_run = True

    def changeable(self) -> list[keras.Variable]:
        """What a call may change besides weights. The first call may still add to it."""
        if self._changeable is not None:
            return self._changeable
        variables = _state.changed_by_a_pass(self.model)
        if self._has_run:
            self._changeable = variables
        return variables

    def repair(self, plan: Plan) -> Undo:
        """Apply the plan in the middle of a loop, and return a function that takes that back."""
        functions = self._by_float32
        with self._attribute_hidden():
            undo_plan = self.probe.models.apply(plan)
        self._by_float32 = {}

        def undo() -> None:
            with self._attribute_hidden():
                undo_plan()
            self._by_float32 = functions

        return undo

    @contextlib.contextmanager
    def _attribute_hidden(self) -> Iterator[None]:
        """Keras makes a function only if there is none, and a repair would replace this one."""
        running = getattr(self.model, self._attribute)
        setattr(self.model, self._attribute, None)
        try:
            yield
        finally:
            setattr(self.model, self._attribute, running)
