"""What a Keras step may change besides the metrics and the seeds, and how it is put back."""

import collections
import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping

import keras

from halfstep import _patching
from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _compat, _layers, _others
from halfstep.keras._backends import state
from halfstep.keras._scaler import KerasScaler


class SavedVariables:
    """Variables with the values that they had."""

    def __init__(self) -> None:
        self._variables: list[keras.Variable] = []
        self._values: list[Tensor] = []

    def add(self, variables: list[keras.Variable]) -> None:
        """Save the present values of those variables that are not saved yet."""
        known = set(map(id, self._variables))
        new = []
        for variable in variables:
            if id(variable) not in known:
                known.add(id(variable))
                new.append(variable)
        self._variables += new
        self._values += state.copy(new)

    def restore(self) -> None:
        """Put all the saved values back."""
        state.restore(self._variables, self._values)

    def keep_finite_if(
        self, applied: Scalar, applied_by_variable: Mapping[int, Scalar] | None = None
    ) -> None:
        """Put the saved values back, except where the step was applied and the new are finite.

        Args:
            applied: Whether the step was applied.
            applied_by_variable: Overrides `applied` for some variables, by their `id`.
        """
        overrides = applied_by_variable or {}
        # A condition may be a tensor, which cannot be a key. Its variables are handled together.
        conditions = {}
        variables = collections.defaultdict(list)
        values = collections.defaultdict(list)
        for variable, value in zip(self._variables, self._values, strict=True):
            condition = overrides.get(id(variable), applied)
            conditions[id(condition)] = condition
            variables[id(condition)].append(variable)
            values[id(condition)].append(value)
        for key, condition in conditions.items():
            state.keep_finite_if(condition, variables[key], values[key])


class CarriedVariables:
    """Knows which variables of a model a pass may change.

    Keras's step changes only the layers' state. A model's own may move any weight itself, and may
    step optimizers that no scaler in `guarded` looks after.
    """

    def __init__(
        self, model: keras.Model, has_own_step: bool, guarded: Collection[KerasScaler]
    ) -> None:
        self._model = model
        self._has_own_step = has_own_step
        self._statistics = [
            *_compat.layer_state(model),
            *_layers.recurrent_state(model),
            *state.buffers(model),
        ]
        self._unguarded: list[keras.Optimizer] = []
        if has_own_step:
            for held in _others.held_by(model):
                if getattr(held.optimizer, "scaler", None) not in guarded:
                    self._unguarded.append(held.optimizer)
        self._latest = SavedVariables()

    def save(self) -> SavedVariables:
        """Their values as they are now."""
        self._latest = SavedVariables()
        self._latest.add(self._statistics)
        if self._has_own_step:  # It may also build its layers as late as it likes.
            self._latest.add(self._model.weights)
            for optimizer in self._unguarded:
                self._latest.add(_slots(optimizer))
        return self._latest

    @contextlib.contextmanager
    def watching_new_slots(self) -> Iterator[None]:
        """An optimizer makes its slots in its first step. Add them to what was saved last."""

        def build(method: _compat.Method, optimizer: keras.Optimizer, variables: object) -> None:
            method(variables)
            self._latest.add(_slots(optimizer))

        with contextlib.ExitStack() as undo:
            undo.callback(self._release_copies)
            for optimizer in self._unguarded:
                if not optimizer.built:
                    hook = functools.partial(build, optimizer.build, optimizer)
                    undo.enter_context(_patching.method_replaced(optimizer, "build", hook))
            yield

    def _release_copies(self) -> None:
        self._latest = SavedVariables()


def _slots(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """A loss scale must keep what it learned from the step, or it would overflow for ever."""
    return getattr(optimizer, "inner_optimizer", optimizer).variables
