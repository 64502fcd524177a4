"""Keras on JAX, where a stateless scope turns assignments into values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import keras
from keras import Variable

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep._patching import Patch
from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _compat
from halfstep.keras._backends import base
from halfstep.keras._backends.base import Function, Guard, Pairs
from halfstep.step.engine import Attempt, Logs

T = TypeVar("T")

Replicas = base.Replicas

_ATTENTION = Patch(jax.nn, "dot_product_attention")  # See `_compat.widened_attention`.


def _flat(groups: Sequence[Sequence[T]]) -> list[T]:
    return [item for group in groups for item in group]


def _values(variables: list[Variable]) -> list[jax.Array]:
    return [v.value for v in variables]


def _scope(variables: list[Variable], values: list[jax.Array]) -> keras.StatelessScope:
    return keras.StatelessScope(list(zip(variables, values, strict=True)))


class Scalars(base.Scalars):
    xp = jnp
    advance = staticmethod(arrays.advance)


class Control(base.Control):
    reaches = staticmethod(_compat.are_of_one_trace)  # type: ignore[assignment]
    is_frozen = staticmethod(arrays.is_frozen)
    is_traced = staticmethod(arrays.is_traced)  # type: ignore[assignment]

    def may_hold(self, condition: Scalar) -> bool:
        return True

    def run_if(
        self, condition: Scalar, update: Callable[[], None], touched: list[Variable]
    ) -> None:
        def updated(values: list[jax.Array]) -> list[jax.Array]:
            with _scope(touched, values):
                update()
                return _values(touched)

        if arrays.is_traced(condition):
            ModelState().restore(touched, jax.lax.cond(condition, updated, list, _values(touched)))
        else:
            super().run_if(condition, update, touched)


class Gradients(base.Gradients):
    unscale = staticmethod(arrays.unscale)

    def norm(self, pairs: Pairs) -> Scalar:
        gradients, shardings = [g for g, _ in pairs], [_compat.sharding(v) for _, v in pairs]
        if not any(shardings):
            return arrays.observe(gradients).norm  # Which also agrees inside a `shard_map`.
        return jnp.sqrt(arrays.sum_over_shards(arrays.squares, gradients, shardings))

    def sam_squares(self, directions: Iterator[Tensor], pairs: Pairs) -> tuple[Scalar, Scalar]:
        shardings = [_compat.sharding(v) for _, v in pairs]
        return tuple(arrays.sum_over_shards(arrays.sam_squares, list(directions), shardings))


class ModelState(base.ModelState):
    keep_through_errors = staticmethod(_compat.keep_jax_state)


class Autodiff(base.Autodiff):
    unrolled = staticmethod(jax.disable_jit)

    def true_float32(self) -> contextlib.AbstractContextManager[object]:
        return jax.default_matmul_precision("highest")

    def gradients(self, loss: Callable[[], Tensor], variables: list[Variable]) -> list[Tensor]:
        def pure(values: list[jax.Array]) -> jax.Array:
            with base.scope_of(variables, values):
                return loss()

        on_cpu = jax.default_backend() == "cpu"
        with _ATTENTION.through(_compat.widened_attention) if on_cpu else contextlib.nullcontext():
            return jax.grad(pure)(_values(variables))

    tap = staticmethod(arrays.tap)


class FitAdapter(base.FitAdapter):
    is_stateless = True

    def groups(self) -> tuple[list[Variable], ...]:
        """The variables, laid out like the state of Keras's `train_step`."""
        model = self.model
        weights = model.trainable_variables, model.non_trainable_variables
        return *weights, model.optimizer.variables, model.metrics_variables

    def loop(self, attempt: Attempt) -> Logs:
        def pure(values: list[jax.Array], count: Scalar) -> tuple[list[jax.Array], Scalar, Logs]:
            with _scope(variables, values):
                again, logs = attempt(count)
                return _values(variables), again, logs

        variables = _flat(self.groups())
        if not any(map(arrays.is_traced, _values(variables))):
            return super().loop(attempt)
        values, logs = arrays.repeat(pure, _values(variables))
        self.state.restore(variables, values)
        return logs

    def wrap_train_step(self, train_step: Callable[..., PyTree], guard: Guard) -> Function:
        if keras.config.is_nnx_enabled():
            raise ValueError(
                "With KERAS_NNX_ENABLED, `fit` bypasses the train_step that halfstep guards. Turn "
                "it off, or use halfstep.jax.Trainer on the NNX model."
            )

        def guarded(state: PyTree, data: PyTree) -> tuple[Logs, PyTree]:
            groups = self.groups()

            def run() -> Logs:
                logs, new_state = train_step(tuple(map(_values, groups)), data)
                self.state.restore(_flat(groups), _flat(new_state))
                return logs

            threaded = (*groups, self.extra)[: len(state)]
            with _scope(_flat(threaded), _flat(state)):
                return guard(run), tuple(map(_values, threaded))

        return guarded

    def begin_call(self, *arguments: PyTree) -> base.TrainCall:
        return _TrainCall(self, *arguments)


class _TrainCall(base.TrainCall):
    """The state is in flight, and in the variables only once it is asked for."""

    fit: FitAdapter

    def __init__(self, fit: FitAdapter, state: PyTree, data: PyTree) -> None:
        super().__init__(fit, data)
        self._state = state

    def _current(self) -> PyTree:
        return self._state or tuple(map(_values, self.fit.groups()))

    def run(self, function: Callable[..., PyTree]) -> Logs:
        extra = self.fit.extra
        logs, state = function((*self._current(), *[_values(extra)] * bool(extra)), self.argument())
        self._state = state[:4]
        self.fit.state.restore(extra, _flat(state[4:]))
        return logs

    def bookmark_randomness(self, seeds: list[Variable]) -> Callable[[], None]:
        """The seeds are copied, because a step uses up the arrays that it is given."""
        variables = _flat(self.fit.groups())
        in_flight = dict(zip(map(id, variables), _flat(self._current()), strict=True))
        saved = [in_flight[id(seed)].copy() for seed in seeds]

        def rewind() -> None:
            self.refresh()
            self.fit.state.restore(seeds, [value.copy() for value in saved])

        return rewind

    def refresh(self) -> None:
        if self._state:
            self.fit.state.restore(_flat(self.fit.groups()), _flat(self._state))
            self._state = None

    def result(self, logs: Logs) -> object:
        return logs, self._current()

    def abandon(self) -> None:
        _compat.note_jax_state(self.fit.model, self._current())
