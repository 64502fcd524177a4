"""The step program's engine in JAX, where the state is a pytree that each change replaces."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core import sam as sam_math
from halfstep.core.rules import Rule
from halfstep.core.sam import SAM, Stride
from halfstep.core.settings import StepOptions
from halfstep.core.state import Observation, Scalar, State
from halfstep.jax._layout import Layout
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._transform import unscale_tree
from halfstep.step import program
from halfstep.step.engine import (
    Attempt,
    Batch,
    Differentiate,
    Engine,
    Logs,
    Pass,
    StepResult,
    Updater,
)


class Carry(NamedTuple):
    """Everything that a step reads and replaces."""

    params: PyTree
    opt_state: LossScaledState
    state: PyTree
    key: jax.Array | None


class Model(abc.ABC):
    """What a step needs from a model and its optimizer. All methods are pure."""

    has_overwritten = False
    """Whether some "gradients" are really their variables' next values, as in float8 layers."""

    weight_fn: Callable[[Batch], Scalar] | None = None

    @abc.abstractmethod
    def forward(
        self, params: PyTree, state: PyTree, batch: Batch, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree, Logs]:
        """Return the loss, the new state and a dict to log."""

    @abc.abstractmethod
    def update(
        self, grads: PyTree, slots: PyTree, params: PyTree, loss: jax.Array
    ) -> tuple[PyTree, PyTree]:
        """Apply true gradients. Return the new parameters and optimizer state."""

    @abc.abstractmethod
    def in_float32(self) -> AbstractContextManager[object]:
        """A block in which `forward` is traced with nothing in half precision."""

    def commit(self, old: PyTree, new: PyTree, applied: Scalar, loss_finite: Scalar) -> PyTree:
        """The state to go on with."""
        return arrays.keep_finite_if(applied, old, new)

    def seeds_in(self, state: PyTree) -> PyTree:
        """The part of the state that moves on even in a step that is skipped."""
        return None

    def with_seeds(self, state: PyTree, seeds: PyTree) -> PyTree:
        """The state, with what `seeds_in` gave in its place."""
        return state

    def logs(self, state: PyTree) -> Logs:
        return {}

    def differentiated(self, tree: PyTree) -> PyTree:
        """`tree`, shaped like the parameters, with `None` where there is no true gradient."""
        return tree

    def merge(self, differentiated: PyTree, tree: PyTree) -> PyTree:
        """The inverse of `differentiated`, taking what is missing from `tree`."""
        return differentiated


class _Part(NamedTuple):
    """A batch, or a micro-batch of it. Its key goes with it, so a repeated pass draws the same."""

    data: Batch
    key: jax.Array | None
    share: Scalar = None


def step(
    model: Model, rule: Rule, options: StepOptions, layout: Layout, carry: Carry, batch: Batch
) -> tuple[Carry, StepResult]:
    """One training step, as a pure function of its last two arguments."""
    key, step_key = (None, None) if carry.key is None else jax.random.split(carry.key)
    engine = _JaxEngine(model, rule, options, layout, carry._replace(key=key))
    result = program.run_step(engine, engine, options, _Part(batch, step_key))
    return engine.carry, result


class _JaxEngine(Engine, Updater):
    xp = jnp

    def __init__(
        self, model: Model, rule: Rule, options: StepOptions, layout: Layout, carry: Carry
    ) -> None:
        self.rule = rule
        self.carry = carry
        self._model = model
        self._options = options
        self._layout = layout

    def _set(self, **parts: PyTree) -> None:
        self.carry = self.carry._replace(**parts)

    def gradients(self, batch: _Part) -> Pass:
        def scaled(params: PyTree) -> tuple[jax.Array, tuple[PyTree, Logs]]:
            loss, state, logs = self._model.forward(params, self.carry.state, batch.data, batch.key)
            if jnp.shape(loss) != ():
                raise ValueError(f"The loss must be a scalar. Received: shape {jnp.shape(loss)}")
            logs = {**logs, "loss": arrays.widen(loss)}
            if batch.share is not None:
                logs = jax.tree.map(lambda x: x * batch.share, logs)
            return logs["loss"] * self.state.scale, (state, logs)

        grads, (state, logs) = jax.grad(scaled, has_aux=True)(self.carry.params)
        self._set(state=arrays.cast_like(state, self.carry.state))
        return Pass(grads, logs, jnp.isfinite(logs["loss"]))

    def accumulate(self, differentiate: Differentiate, steps: int, batch: _Part) -> Pass:
        stacks, rebuild = self._layout.split(batch.data, steps)
        keys = None if batch.key is None else jax.random.split(batch.key, steps)
        rows = stacks, keys, self._shares(stacks, rebuild)

        def one(state: PyTree, row: PyTree) -> tuple[PyTree, Pass]:
            self._set(state=state)
            data, key, share = rebuild(row[0]), row[1], 1 / steps if row[2] is None else row[2]
            result = differentiate(_Part(data, key, share))
            if row[2] is None:
                return self.carry.state, result
            # A mean of nothing is NaN, which a share of 0 does not clear.
            nothing = jax.tree.map(jnp.zeros_like, result)._replace(loss_finite=True)
            unless_empty = functools.partial(jnp.where, share != 0)
            return jax.tree.map(unless_empty, (self.carry.state, result), (state, nothing))

        def add(so_far: tuple[PyTree, Pass], row: PyTree) -> tuple[tuple[PyTree, Pass], None]:
            (state, more), total = one(so_far[0], row), so_far[1]
            summed, logs = jax.tree.map(jnp.add, total[:2], more[:2])
            # Keras keeps the largest of the values that stand in for gradients.
            largest = jax.tree.map(jnp.maximum, total.gradients, more.gradients)
            grads = self._model.merge(self._model.differentiated(summed), largest)
            return (state, total.plus(more, grads, logs)), None

        start, first = self.carry, jax.tree.map(lambda x: x[0], rows)
        nothing = arrays.zeros_like_result(one, start.state, first)[1]._replace(loss_finite=True)
        (state, total), _ = jax.lax.scan(add, (start.state, nothing), rows)
        self.carry = start._replace(state=state)
        return total

    def _shares(self, stacks: PyTree, rebuild: Callable[[PyTree], Batch]) -> jax.Array | None:
        if (weight_fn := self._model.weight_fn) is None:
            return None
        weights = jax.lax.map(lambda row: jnp.asarray(weight_fn(rebuild(row)), float), stacks)
        if weights.size != len(weights):
            raise ValueError(
                f"`weight_fn` must return one number. Received: shape {weights.shape[1:]}"
            )
        weights = jnp.where(weights >= 0, weights, jnp.nan).reshape(-1).astype(jnp.float32)
        # If the whole batch is a mean of nothing, it is whatever the loss makes of that.
        return jnp.where(weights.sum() == 0, 1 / len(weights), weights / weights.sum())

    def snapshot(self) -> PyTree:
        return self.carry.state

    def restore(self, snapshot: PyTree) -> None:
        self._set(state=snapshot)

    def commit(self, before: PyTree, result: Pass, applied: Scalar) -> Logs:
        loss_finite = jnp.isfinite(result.logs["loss"])
        if self._options.heal:  # A batch that is skipped may run again, and must count only once.
            loss_finite = loss_finite & applied
        self._set(state=self._model.commit(before, self.carry.state, applied, loss_finite))
        return {**self._model.logs(self.carry.state), **result.logs}

    def _wide(self, tree: PyTree) -> PyTree:
        return jax.tree.map(arrays.widen, self._model.differentiated(tree))

    def sam_squares(self, sam: SAM, gradients: PyTree) -> tuple[Scalar, Scalar]:
        direction = functools.partial(sam_math.direction, sam)
        directions = jax.tree.map(direction, self._wide(self.carry.params), self._wide(gradients))
        return tuple(self._layout.sum_over_params(arrays.sam_squares, directions))

    @contextlib.contextmanager
    def uphill(self, sam: SAM, gradients: PyTree, stride: Stride, finite: Scalar) -> Iterator[None]:
        def move(weight: jax.Array, gradient: jax.Array) -> jax.Array:
            return jnp.where(
                finite, weight + sam_math.ascent(sam, weight, gradient, stride), weight
            )

        params = self.carry.params
        moved = jax.tree.map(move, self._wide(params), self._wide(gradients))
        self._set(params=arrays.cast_like(self._model.merge(moved, params), params))
        yield
        self._set(params=params)

    def loop(self, attempt: Attempt) -> Logs:
        def pure(carry: Carry, count: Scalar) -> tuple[Carry, Scalar, Logs]:
            self.carry = carry
            again, logs = attempt(count)
            return self.carry, again, logs

        self.carry, logs = arrays.repeat(pure, self.carry)
        return logs

    @property
    def state(self) -> State:
        return self.carry.opt_state.scaler

    @state.setter
    def state(self, state: State) -> None:
        self._set(opt_state=self.carry.opt_state._replace(scaler=arrays.as_arrays(state)))

    def observe(self, result: Pass) -> Observation:
        total = functools.partial(self._layout.sum_over_params, arrays.squares)
        norm = jnp.sqrt(total(self._model.differentiated(result.gradients)))
        if self._model.has_overwritten:  # They must be finite, but their size says nothing.
            norm += 0 * total(result.gradients)
        return Observation(norm, result.loss_finite)

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        model, (params, (scaler, slots), *_) = self._model, self.carry

        def take(old: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            true = unscale_tree(model.differentiated(result.gradients), scaler.scale)
            grads, loss = model.merge(true, result.gradients), result.logs["loss"]
            return self._layout.typed_like(model.update(grads, old[1], old[0], loss), old)

        params, slots = jax.lax.cond(accepted, take, tuple, (params, slots))
        self._set(params=params, opt_state=LossScaledState(scaler, slots))

    def advance(self, state: State, observation: Observation) -> State:
        return arrays.advance(self.rule, state, observation)
