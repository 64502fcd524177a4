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
from halfstep.jax import _compat

T = TypeVar("T")


def update_if(condition: Scalar, update: Callable[[T], T], keep: Callable[[T], T], operand: T) -> T:
    """The result of `arrays.update_if`."""
    if not arrays.is_traced(condition):
        return arrays.update_if(condition, update, keep, operand)
    traced = jax.make_jaxpr(lambda: update(operand))()
    kept, structure = jax.tree.flatten(keep(operand))
    # A call with several results, such as a jitted optimizer, has no place to select between them.
    if _can_run_in_vain(traced.jaxpr) and all(len(eqn.outvars) == 1 for eqn in traced.eqns):
        return jax.tree.unflatten(structure, _select_early(condition, traced, kept))
    results = jax.lax.cond(condition, core.jaxpr_as_fun(traced), lambda: kept)
    return jax.tree.unflatten(structure, results)


def _select_early(
    condition: Scalar, traced: core.ClosedJaxpr, kept: list[jax.Array]
) -> list[jax.Array]:
    def read(atom: core.Var | core.Literal) -> jax.Array:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return old if new is old else jnp.where(condition, new, old)

    def shield(x: jax.Array) -> jax.Array:
        """The same value. Whoever differentiates a skipped step gets 0 from it, and not NaN."""
        return jax.lax.select(condition, x, jax.lax.stop_gradient(x)) if arrays.is_traced(x) else x

    outvars, results = traced.jaxpr.outvars, {}
    places = {var: place for place, var in enumerate(outvars) if isinstance(var, core.Var)}
    values = dict(zip(traced.jaxpr.constvars, map(shield, traced.consts), strict=True))
    for eqn in traced.eqns:
        [var], [new] = eqn.outvars, _compat.bind(eqn, [*map(read, eqn.invars)])
        if var in places:
            new = results[places[var]] = select(new, kept[places[var]])
        values[var] = new
    return [
        results[place] if place in results else select(read(var), kept[place])
        for place, var in enumerate(outvars)
    ]


def _can_run_in_vain(jaxpr: core.Jaxpr) -> bool:
    """On inf or NaN, a loop might not end, and the user's own Python might raise."""
    return not jaxpr.effects and all(
        eqn.primitive.name not in ("while", "pure_callback")
        and all(map(_can_run_in_vain, _compat.jaxprs_in(eqn)))
        for eqn in jaxpr.eqns
    )
