"""A conditional update with no branch, for results that the caller goes on computing with.

What a `cond` returns has to be in memory, so the updates of `tx.update` would cost a copy of the
weights. Selecting at the end is worse, because the old slots then live beside the new. Here each
result is selected as soon as it exists, and what follows reads that. XLA can then update the slots
in place, and fuse the updates into the caller's `apply_updates`.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from halfstep._arrays import jax as arrays
from halfstep.core.state import Scalar
from halfstep.jax import _compat, _operations

T = TypeVar("T")


def update_if(condition: Scalar, update: Callable[[T], T], keep: Callable[[T], T], operand: T) -> T:
    """The result of `arrays.update_if`."""
    if not arrays.is_traced(condition):
        return arrays.update_if(condition, update, keep, operand)
    traced = _opened(jax.make_jaxpr(lambda: update(operand))())
    kept, structure = jax.tree.flatten(keep(operand))
    # An operation with several results, such as a `cond`, has no place to select between them.
    if _can_run_in_vain(traced.jaxpr) and all(len(eqn.outvars) == 1 for eqn in traced.eqns):
        return jax.tree.unflatten(structure, _select_early(condition, traced, kept))
    results = jax.lax.cond(condition, core.jaxpr_as_fun(traced), lambda: kept)
    return jax.tree.unflatten(structure, results)


def _opened(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    if not any(map(_should_open, closed.eqns)):
        return closed
    return jax.make_jaxpr(lambda: _evaluate(closed, closed.consts))()


def _evaluate(
    closed: core.ClosedJaxpr,
    inputs: Sequence[jax.Array],
    finish: Callable[[core.Var, jax.Array], jax.Array] = lambda _, x: x,
) -> list[jax.Array]:
    """Open the jitted calls that have several results, and pass each new value through `finish`."""

    def read(atom: core.Var | core.Literal) -> jax.Array:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))
    for eqn in jaxpr.eqns:
        args = [*map(read, eqn.invars)]
        if _should_open(eqn):
            body = _operations.body_of(eqn)
            results = _evaluate(body, [*body.consts, *args])
        else:
            results = _compat.bind(eqn, args)
        values |= {var: finish(var, x) for var, x in zip(eqn.outvars, results, strict=True)}
    return [*map(read, jaxpr.outvars)]


def _should_open(eqn: core.JaxprEqn) -> bool:
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return len(eqn.outvars) > 1 and eqn.primitive.name in ("jit", "pjit") and not is_placed


def _select_early(
    condition: Scalar, traced: core.ClosedJaxpr, kept: list[jax.Array]
) -> list[jax.Array]:
    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return old if new is old else jnp.where(condition, new, old)

    def shield(x: jax.Array) -> jax.Array:
        """The same value. Whoever differentiates a skipped step gets 0 from it, and not NaN."""
        return jax.lax.select(condition, x, jax.lax.stop_gradient(x)) if arrays.is_traced(x) else x

    def finish(var: core.Var, new: jax.Array) -> jax.Array:
        if var in places:
            new = selected[places[var]] = select(new, kept[places[var]])
        return new

    outvars, selected = traced.jaxpr.outvars, dict[int, jax.Array]()
    places = {var: place for place, var in enumerate(outvars) if isinstance(var, core.Var)}
    results = _evaluate(traced, [*map(shield, traced.consts)], finish)
    return [
        selected[place] if place in selected else select(new, kept[place])
        for place, new in enumerate(results)
    ]


def _can_run_in_vain(jaxpr: core.Jaxpr) -> bool:
    """On inf or NaN, a loop might not end, and the user's own Python might raise."""
    return not jaxpr.effects and all(
        eqn.primitive.name not in ("while", "pure_callback")
        and all(map(_can_run_in_vain, _compat.jaxprs_in(eqn)))
        for eqn in jaxpr.eqns
    )
