"""Keras on JAX, where a stateless scope turns assignments into values."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras import Variable, ops

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep._arrays.jax_meter import METER
from halfstep._patching import Patch
from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _compat
from halfstep.keras._backends import base, jax_state
from halfstep.keras._backends.base import Differentiable, F, Function, Pairs, StepGuard
from halfstep.step.engine import Attempt, Logs

T = TypeVar("T")

_ATTENTION = Patch(jax.nn, "dot_product_attention")


def _attention_in_float32(
    attention: Function, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """A detour for JAX's fused attention, which XLA cannot differentiate in float16 on CPU.

    Keras calls it with no way to opt out. It takes its scores in float32 anyway.
    """
    wide = [ops.cast(x, "float32") if x.dtype == "float16" else x for x in (query, key, value)]
    return ops.cast(attention(*wide, *args, **kwargs), query.dtype)


def _flat(groups: Sequence[Sequence[T]]) -> list[T]:
    return [item for group in groups for item in group]


def _values(variables: list[Variable]) -> list[jax.Array]:
    return [v.value for v in variables]


def _scope(variables: list[Variable], values: list[jax.Array]) -> keras.StatelessScope:
    return keras.StatelessScope(list(zip(variables, values, strict=True)))


@jax.jit
def _copies(values: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(value) for value in values]


class Scalars(base.Scalars):
    xp = jnp
    advance = staticmethod(arrays.advance)


class Control(base.Control):
    def is_frozen(self, scale: Tensor) -> bool:
        return arrays.is_frozen(scale)

    def is_traced(self, tensor: Tensor) -> bool:
        return arrays.is_traced(tensor)

    def is_symbolic(self, tensor: Tensor) -> bool:
        return arrays.is_traced(tensor)

    def reaches(self, tensor: Tensor, beside: Tensor) -> bool:
        return _compat.are_of_one_trace(tensor, beside)

    def may_hold(self, condition: Scalar) -> bool:
        return True

    def run_if(
        self, condition: Scalar, update: Callable[[], None], touched: list[Variable]
    ) -> None:
        def updated(values: list[jax.Array]) -> list[jax.Array]:
            with _scope(touched, values):
                update()
                return _values(touched)

        def unchanged(values: list[jax.Array]) -> list[jax.Array]:
            return values

        if arrays.is_traced(condition):
            values = jax.lax.cond(condition, updated, unchanged, _values(touched))
            ModelState().restore(touched, values)
        else:
            super().run_if(condition, update, touched)


class Gradients(base.Gradients):
    unscale = staticmethod(arrays.unscale)

    def norm(self, pairs: Pairs) -> Scalar:
        gradients = [gradient for gradient, _ in pairs]
        shardings = [_compat.sharding(variable) for _, variable in pairs]
        if not any(shardings):
            return arrays.observe(gradients).norm  # Which also agrees inside a `shard_map`.
        return jnp.sqrt(arrays.sum_over_shards(arrays.squares, gradients, shardings))

    def sam_squares(self, directions: Iterator[Tensor], pairs: Pairs) -> tuple[Scalar, Scalar]:
        shardings = [_compat.sharding(v) for _, v in pairs]
        return tuple(arrays.sum_over_shards(arrays.sam_squares, list(directions), shardings))


class ModelState(base.ModelState):
    needed_of_a_model = _compat.NEEDED_OF_A_MODEL_ON_JAX
    keep_through_errors = staticmethod(jax_state.keep_through_errors)


class Replicas(base.Replicas):
    def is_only_process(self) -> bool:
        return jax.process_count() == 1


class Autodiff(base.Autodiff):
    meter = METER
    unrolled = staticmethod(jax.disable_jit)

    def true_float32(self) -> contextlib.AbstractContextManager[object]:
        return jax.default_matmul_precision("highest")

    def gradients(
        self, loss: Callable[[], Tensor], variables: list[Variable], others: list[Variable]
    ) -> list[Tensor]:
        # A scope hides those around it, so what it did not map would be compiled as a constant.
        other_values = _values(others)

        def pure(values: list[jax.Array]) -> jax.Array:
            with base.scope_of([*others, *variables], [*other_values, *values]):
                return loss()

        return jax.grad(pure)(_values(variables))

    def compiled(self, function: F, model: keras.Model, variables: list[Variable]) -> F:
        if model.run_eagerly or not model.jit_compile:
            return function

        @jax.jit
        def pure(values: list[jax.Array], *arguments: PyTree) -> PyTree:
            with _scope(variables, values):
                return function(*arguments)

        return cast(F, lambda *arguments: pure(_values(variables), *arguments))

    @contextlib.contextmanager
    def kept(self, variables: list[Variable], state: base.ModelState) -> Iterator[None]:
        with _scope(variables, _values(variables)):
            yield

    def as_on_a_gpu(self) -> contextlib.AbstractContextManager[object]:
        if jax.default_backend() == "cpu":
            return _ATTENTION.through(_attention_in_float32)
        return contextlib.nullcontext()

    def ends(self, tensor: Tensor) -> np.ndarray:
        return METER.ends(tensor)

    detached = staticmethod(_compat.jax_primal)
    tap = staticmethod(arrays.tap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(function: Differentiable, first: Tensor, second: Tensor) -> Tensor:
    return function.value(first, second)


def _forward(function: Differentiable, first: Tensor, second: Tensor) -> tuple[Tensor, PyTree]:
    return _differentiable(function, first, second), (first, second)


def _backward(function: Differentiable, operands: PyTree, upstream: Tensor) -> PyTree:
    first, second = operands
    return tuple(function.gradient(index, first, second, upstream) for index in range(2))


_differentiable.defvjp(_forward, _backward)


@functools.cache
def _concrete_array_class() -> type:
    """JAX has no public name for it."""
    with jax.ensure_compile_time_eval():
        return type(jnp.zeros(()))


class Products(base.Products):
    def tensor_classes(self) -> Sequence[type]:
        return jax.core.Tracer, _concrete_array_class()

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    def einsum(self, subscripts: str, *operands: Tensor) -> Tensor:
        return jnp.einsum(subscripts, *operands)

    def floor_to_power_of_two(self, tensor: Tensor) -> Tensor:
        bits = jax.lax.bitcast_convert_type(tensor, jnp.int32)
        return jax.lax.bitcast_convert_type(bits & base.EXPONENT_BITS, jnp.float32)

    def differentiable(self, function: Differentiable, first: Tensor, second: Tensor) -> Tensor:
        return _differentiable(function, *arrays.varying_alike([first, second]))

    def tied(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return jax.lax.optimization_barrier((first, second))

    def transposed(
        self, linear: Callable[[Tensor], Tensor], shape: Sequence[Any], upstream: Tensor
    ) -> Tensor:
        zeros, _ = arrays.varying_alike([jnp.zeros(shape, upstream.dtype), upstream])
        [gradient] = jax.vjp(linear, zeros)[1](upstream)
        return gradient

    def is_dense(self, tensor: Tensor) -> bool:
        return isinstance(tensor, jax.Array | np.ndarray)

    def has_gpu(self) -> bool:
        return jax.default_backend() == "gpu"

    def compiled(self, function: F) -> F:
        return cast(F, jax.jit(function, static_argnums=0))


class FitAdapter(base.FitAdapter):
    is_stateless = True

    def groups(self) -> tuple[list[Variable], ...]:
        """The variables, laid out like the state of Keras's step."""
        model = self.model
        weights = (model.trainable_variables, model.non_trainable_variables)
        if self.step == "predict":
            return weights
        if self.step == "test":
            return (*weights, model.metrics_variables)
        return (*weights, model.optimizer.variables, model.metrics_variables)

    def run_step(self, batch: PyTree) -> object:
        step = getattr(self.model, f"{self.step}_step")
        result, _ = step(tuple(map(_values, self.groups())), self.copy_of(batch))
        return result

    def loop(self, attempt: Attempt) -> Logs:
        variables = _flat(self.groups())

        def pure(values: list[jax.Array], count: Scalar) -> tuple[list[jax.Array], Scalar, Logs]:
            with _scope(variables, values):
                again, logs = attempt(count)
                return _values(variables), again, logs

        if not any(map(arrays.is_traced, _values(variables))):
            return super().loop(attempt)
        values, logs = arrays.repeat(pure, _values(variables))
        self.state.restore(variables, values)
        return logs

    def wrap_train_step(self, train_step: Callable[..., PyTree], guard: StepGuard) -> Function:
        if keras.config.is_nnx_enabled():
            raise ValueError(
                "With KERAS_NNX_ENABLED, `fit` bypasses the train_step that halfstep guards. Turn "
                "it off, or use halfstep.jax.Trainer on the NNX model."
            )

        def guarded(state: PyTree, data: PyTree) -> tuple[Logs, PyTree]:
            groups = self.groups()

            def run() -> Logs:
                logs, new_state = train_step(tuple(map(_values, groups)), self.copy_of(data))
                self.state.restore(_flat(groups), _flat(new_state))
                return logs

            has_extra_group = len(state) > len(groups)
            threaded = (*groups, self.extra) if has_extra_group else groups
            with _scope(_flat(threaded), _flat(state)):
                logs = guard(run)
                return logs, tuple(map(_values, threaded))

        return guarded

    def begin_call(self, *arguments: PyTree) -> base.FunctionCall:
        return _FunctionCall(self, *arguments)


class _FunctionCall(base.FunctionCall):
    """The state is in flight, and in the variables only once it is asked for."""

    fit: FitAdapter

    def __init__(self, fit: FitAdapter, state: PyTree, data: PyTree) -> None:
        super().__init__(fit, data)
        self._state = state

    def _current(self) -> PyTree:
        """The state in flight or, after `refresh`, that in the variables."""
        return self._state or tuple(map(_values, self.fit.groups()))

    def run(self, function: Callable[..., PyTree]) -> Logs:
        state = tuple(self._current())
        extra = self.fit.extra
        if not extra:
            logs, self._state = function(state, self.argument())
            return logs
        logs, new_state = function((*state, _values(extra)), self.argument())
        *keras_groups, extra_values = new_state
        self._state = tuple(keras_groups)
        self.fit.state.restore(extra, extra_values)
        return logs

    def bookmark(self, variables: list[Variable]) -> Callable[[], None]:
        """They are copied, because a step uses up the arrays that it is given."""
        saved = []
        if variables:
            ids = map(id, _flat(self.fit.groups()))
            in_flight = dict(zip(ids, _flat(self._current()), strict=True))
            variables = [variable for variable in variables if id(variable) in in_flight]
            saved = _copies([in_flight[id(variable)] for variable in variables])

        def rewind() -> None:
            self.refresh()
            self.fit.state.restore(variables, _copies(saved))

        return rewind

    def has_its_variables(self) -> bool:
        values = _flat(self._current())
        return not any(isinstance(value, jax.Array) and value.is_deleted() for value in values)

    def refresh(self) -> None:
        if self._state:
            self.fit.state.restore(_flat(self.fit.groups()), _flat(self._state))
            self._state = None

    def result(self, logs: object) -> object:
        return logs, self._current()

    def abandon(self) -> None:
        _compat.update_jax_state(self.fit.model, self._current())
