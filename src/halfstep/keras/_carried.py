"""What a Keras step may change besides the metrics and the seeds, and how it is put back."""

import contextlib
import functools
from collections.abc import Iterator

import keras

from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _compat
from halfstep.keras._backends import state


def _other_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Those that the model or its layers hold, alone or in a list or a dict."""
    found = {}
    for layer in _compat.all_layers(model):
        for value in vars(layer).values():
            held = value.values() if isinstance(value, dict) else value
            for item in held if isinstance(value, dict | list | tuple) else [value]:
                if isinstance(item, keras.Optimizer) and item is not model.optimizer:
                    found[id(item)] = item
    return [*found.values()]


class Saved:
    """Variables with the values that they had."""

    def __init__(self) -> None:
        self.variables: list[keras.Variable] = []
        self._values: list[Tensor] = []

    def add(self, variables: list[keras.Variable]) -> None:
        known = set(map(id, self.variables))
        new = [*{id(v): v for v in variables if id(v) not in known}.values()]
        self.variables += new
        self._values += state.copy(new)

    def restore(self) -> None:
        state.restore(self.variables, self._values)

    def keep_finite_if(self, applied: Scalar) -> None:
        state.keep_finite_if(applied, self.variables, self._values)


class Carried:
    """Keras's step changes only the layers' state. A model's own may move any weight itself."""

    def __init__(self, model: keras.Model, has_own_step: bool) -> None:
        self._model, self._has_own_step = model, has_own_step
        self._statistics = [*_compat.layer_state(model), *state.buffers(model)]
        self._optimizers = _other_optimizers(model) if has_own_step else []
        self._latest = Saved()

    def save(self) -> Saved:
        self._latest = Saved()
        self._latest.add(self._statistics)
        if self._has_own_step:  # It may also build its layers as late as it likes.
            self._latest.add(
                [*self._model.weights, *(v for o in self._optimizers for v in _slots(o))]
            )
        return self._latest

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """An optimizer makes its slots in its first step. Add them to what was saved last."""

        def build(method: _compat.Method, optimizer: keras.Optimizer, variables: object) -> None:
            method(variables)
            self._latest.add(_slots(optimizer))

        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_latest", Saved())
            for optimizer in (o for o in self._optimizers if not o.built):
                hook = functools.partial(build, optimizer.build, optimizer)
                undo.enter_context(_compat.method_replaced(optimizer, "build", hook))
            yield


def _slots(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """A loss scale must keep what it learned from the step, or it would overflow for ever."""
    return getattr(optimizer, "inner_optimizer", optimizer).variables
