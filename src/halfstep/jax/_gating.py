"""A conditional update with no branch, for results that the caller goes on computing with.

What a `cond` returns has to be in memory, so the updates of `tx.update` would cost a copy of the
weights. Selecting at the end is worse, because the old slots then live beside the new. Here each
result is selected as soon as it exists, and what follows reads that. XLA can then update the slots
in place, and fuse the updates into the caller's `apply_updates`.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from halfstep._arrays import jax as arrays
from halfstep.core.state import Scalar
from halfstep.jax import _compat, _operations
from halfstep.jax._operations import Closed, Equation
from halfstep.jax._walker import Place, Value, Walker, arrays_of, values_of

T = TypeVar("T")


def update_if(condition: Scalar, update: Callable[[T], T], keep: Callable[[T], T], operand: T) -> T:
    """`update(operand)` if `condition` holds, and else `keep(operand)`."""
    if not arrays.is_traced(condition):
        return arrays.update_if(condition, update, keep, operand)
    traced = _with_calls_inlined(jax.make_jaxpr(lambda: update(operand))())
    kept, structure = jax.tree.flatten(keep(operand))
    # An operation with several results, such as a `cond`, has no place to select between them.
    has_single_results = all(len(eqn.outvars) == 1 for eqn in traced.eqns)
    if has_single_results and _is_safe_on_bad_gradients(traced.jaxpr):
        results = _EarlySelector(condition, traced, kept).results()
    else:
        results = jax.lax.cond(condition, core.jaxpr_as_fun(traced), lambda: kept)
    return jax.tree.unflatten(structure, results)


def _is_safe_on_bad_gradients(jaxpr: core.Jaxpr) -> bool:
    """On inf or NaN, a loop might not end, and the user's own Python might raise."""
    if jaxpr.effects:
        return False
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("while", "pure_callback"):
            return False
        if not all(map(_is_safe_on_bad_gradients, _compat.jaxprs_in(eqn))):
            return False
    return True


def _with_calls_inlined(closed: Closed) -> Closed:
    """The same jaxpr, with the bodies of jitted calls that have several results in their places."""
    if not any(map(_should_inline, closed.eqns)):
        return closed
    return jax.make_jaxpr(lambda: arrays_of(_Inliner().call(closed, [], Place())))()


def _should_inline(eqn: Equation) -> bool:
    if eqn.primitive.name not in _operations.JITS or len(eqn.outvars) <= 1:
        return False
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


class _Inliner(Walker):
    """Walks into the calls that should be inlined, and into no other body."""

    def equation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        if _should_inline(eqn):
            return self.call(_operations.body_of(eqn), args, place)
        return self.operation(eqn, args, place)


class _EarlySelector(Walker):
    """Evaluates an update, and chooses between each result and the kept one once it is made."""

    def __init__(self, condition: Scalar, update: Closed, kept: list[jax.Array]) -> None:
        super().__init__()
        self._condition = condition
        self._update = update
        self._kept = kept
        self._result_position = {
            atom: position
            for position, atom in enumerate(update.jaxpr.outvars)
            if isinstance(atom, core.Var)
        }
        self._selected_positions: set[int] = set()

    def results(self) -> list[jax.Array]:
        """The update's results if the condition holds, and else the kept ones."""
        inputs = values_of(self._shielded(constant) for constant in self._update.consts)
        results = arrays_of(self.walk(self._update.jaxpr, inputs, Place()))
        for position, result in enumerate(results):
            # What is left is an input, a literal, or a value that is returned twice.
            if position not in self._selected_positions:
                results[position] = self._select(position, result)
        return results

    def equation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        [result] = self.operation(eqn, args, place)
        position = self._result_position.get(eqn.outvars[0])
        if position is None:
            return [result]
        self._selected_positions.add(position)
        return [Value(self._select(position, result.array))]

    def _select(self, position: int, new: jax.Array) -> jax.Array:
        old = self._kept[position]
        return old if new is old else jnp.where(self._condition, new, old)

    def _shielded(self, x: jax.Array) -> jax.Array:
        """The same value. Whoever differentiates a skipped step gets 0 from it, and not NaN."""
        if not arrays.is_traced(x):
            return x
        return jax.lax.select(self._condition, x, jax.lax.stop_gradient(x))
