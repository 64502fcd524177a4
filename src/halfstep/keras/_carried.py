"""What a Keras step may change besides the metrics and the seeds, and how it is put back."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping

import keras

from halfstep import _patching
from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _compat, _layers, _others
from halfstep.keras._backends import state
from halfstep.keras._scaler import Scaler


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

    def keep_finite_if(self, applied: Scalar, own: Mapping[int, Scalar] | None = None) -> None:
        """`own` has other conditions for some of the variables, by their `id`."""
        conditions = [(own or {}).get(id(v), applied) for v in self.variables]
        for condition in {id(c): c for c in conditions}.values():
            chosen = [i for i, c in enumerate(conditions) if c is condition]
            state.keep_finite_if(
                condition, *([x[i] for i in chosen] for x in (self.variables, self._values))
            )


class Carried:
    """Keras's step changes only the layers' state. A model's own may move any weight itself."""

    def __init__(self, model: keras.Model, has_own_step: bool, guarded: Collection[Scaler]) -> None:
        self._model, self._has_own_step = model, has_own_step
        self._statistics = [
            *_compat.layer_state(model),
            *_layers.recurrent_state(model),
            *state.buffers(model),
        ]
        held = (held.optimizer for held in _others.held_by(model) if has_own_step)
        self._optimizers = [o for o in held if getattr(o, "scaler", None) not in guarded]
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
                undo.enter_context(_patching.method_replaced(optimizer, "build", hook))
            yield


def _slots(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """A loss scale must keep what it learned from the step, or it would overflow for ever."""
    return getattr(optimizer, "inner_optimizer", optimizer).variables
