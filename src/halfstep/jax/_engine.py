"""The step program's engine in JAX, where the state is a pytree that each change replaces."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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
from halfstep.jax._model import Carry, Model, split_key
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


class _Part(NamedTuple):
    """A batch, or a micro-batch of it. Its key goes with it, so a repeated pass draws the same."""

    data: Batch
    key: jax.Array | None
    share: Scalar = None  # Of the whole batch's loss, for a micro-batch.


class _Row(NamedTuple):
    """What `scan` gives the pass over one micro-batch. Before the scan, all rows are stacked."""

    arrays: PyTree
    key: jax.Array | None
    share: jax.Array | None  # `None` if all micro-batches count the same.


class _Progress(NamedTuple):
    """The model's state after some micro-batches, and the sum of their passes."""

    state: PyTree
    total: Pass


def step(
    model: Model, rule: Rule, options: StepOptions, layout: Layout, carry: Carry, batch: Batch
) -> tuple[Carry, StepResult]:
    """One training step, as a pure function of its last two arguments."""
    step_key = None
    if carry.key is not None:
        next_key, step_key = split_key(carry.key)
        carry = carry._replace(key=next_key)
    engine = _JaxEngine(model, rule, options, layout, carry)
    result = program.run_step(engine, engine, options, _Part(batch, step_key))
    return engine.carry, result


class _JaxEngine(Engine, Updater):
    """Lives for one trace. The model and the optimizer share a carry, so it stands for both."""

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

    # Passes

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
        rows = _Row(stacks, keys, self._shares(stacks, rebuild))

        def one_pass(state: PyTree, row: _Row) -> tuple[PyTree, Pass]:
            self._set(state=state)
            share = 1 / steps if row.share is None else row.share
            result = differentiate(_Part(rebuild(row.arrays), row.key, share))
            if row.share is None:
                return self.carry.state, result
            # A mean of nothing is NaN, which a share of 0 does not clear.
            nothing = jax.tree.map(jnp.zeros_like, result)._replace(loss_finite=True)
            unless_empty = functools.partial(jnp.where, share != 0)
            return jax.tree.map(unless_empty, (self.carry.state, result), (state, nothing))

        def add(so_far: _Progress, row: _Row) -> tuple[_Progress, None]:
            state, result = one_pass(so_far.state, row)
            return _Progress(state, self._added(so_far.total, result)), None

        start = self.carry
        first_row = jax.tree.map(lambda stack: stack[0], rows)
        _, zeros = arrays.zeros_like_result(one_pass, start.state, first_row)
        nothing = zeros._replace(loss_finite=True)
        end, _ = jax.lax.scan(add, _Progress(start.state, nothing), rows)
        self.carry = start._replace(state=end.state)
        return end.total

    def _added(self, total: Pass, more: Pass) -> Pass:
        """The sum of two passes. Of values that stand in for gradients, Keras keeps the largest."""
        summed = jax.tree.map(jnp.add, total.gradients, more.gradients)
        largest = jax.tree.map(jnp.maximum, total.gradients, more.gradients)
        gradients = self._model.merge(self._model.differentiated(summed), largest)
        logs = jax.tree.map(jnp.add, total.logs, more.logs)
        return total.plus(more, gradients, logs)

    def _shares(self, stacks: PyTree, rebuild: Callable[[PyTree], Batch]) -> jax.Array | None:
        """Each micro-batch's share of the loss, by `weight_fn`. A negative weight gives NaN."""
        weight_fn = self._model.weight_fn
        if weight_fn is None:
            return None
        weights = jax.lax.map(lambda row: jnp.asarray(weight_fn(rebuild(row)), float), stacks)
        if weights.size != len(weights):
            raise ValueError(
                f"`weight_fn` must return one number. Received: shape {weights.shape[1:]}"
            )
        weights = jnp.where(weights >= 0, weights, jnp.nan)
        weights = weights.reshape(-1).astype(jnp.float32)
        total = weights.sum()
        # If the whole batch is a mean of nothing, it is whatever the loss makes of that.
        return jnp.where(total == 0, 1 / len(weights), weights / total)

    # What a pass changes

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

    # SAM

    def _wide(self, tree: PyTree) -> PyTree:
        return jax.tree.map(arrays.widen, self._model.differentiated(tree))

    def sam_squares(self, sam: SAM, gradients: PyTree) -> tuple[Scalar, Scalar]:
        direction = functools.partial(sam_math.direction, sam)
        directions = jax.tree.map(direction, self._wide(self.carry.params), self._wide(gradients))
        return tuple(self._layout.sum_over_params(arrays.sam_squares, directions))

    @contextlib.contextmanager
    def uphill(self, sam: SAM, gradients: PyTree, stride: Stride, finite: Scalar) -> Iterator[None]:
        def move(weight: jax.Array, gradient: jax.Array) -> jax.Array:
            ascent = sam_math.ascent(sam, weight, gradient, stride)
            return jnp.where(finite, weight + ascent, weight)

        params = self.carry.params
        moved = jax.tree.map(move, self._wide(params), self._wide(gradients))
        self._set(params=arrays.cast_like(self._model.merge(moved, params), params))
        yield
        self._set(params=params)

    # Control flow

    def loop(self, attempt: Attempt) -> Logs:
        def pure(carry: Carry, count: Scalar) -> tuple[Carry, Scalar, Logs]:
            self.carry = carry
            again, logs = attempt(count)
            return self.carry, again, logs

        # `repeat` calls it twice, and `jit` traces the model only once for that.
        self.carry, logs = arrays.repeat(jax.jit(pure, inline=True), self.carry)
        return logs

    # The updater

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
        model = self._model
        scaler = self.carry.opt_state.scaler

        def take(old: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            params, slots = old
            unscaled = unscale_tree(model.differentiated(result.gradients), scaler.scale)
            grads = model.merge(unscaled, result.gradients)
            new = model.update(grads, slots, params, result.logs["loss"])
            return self._layout.typed_like(new, old)

        def skip(old: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            return old

        old = (self.carry.params, self.carry.opt_state.inner_state)
        params, slots = jax.lax.cond(accepted, take, skip, old)
        self._set(params=params, opt_state=LossScaledState(scaler, slots))

    def advance(self, state: State, observation: Observation) -> State:
        return arrays.advance(self.rule, state, observation)
