"""Widens the bodies that a walker cannot enter, because only their primitive can run them.

A scatter or a reduction holds the rule by which it combines two numbers, and a choice of platform
holds its branches. Each was traced for one dtype, and is traced again here for float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from halfstep.jax import _operations
from halfstep.jax._operations import Closed, Equation
from halfstep.jax._walker import Place, Walker, values_of

BODY_PARAMETERS = {
    "cond": "branches",
    "reduce": "jaxpr",
    "reduce_window": "jaxpr",
    "scatter": "update_jaxpr",
    "scatter-add": "update_jaxpr",
    "scatter-max": "update_jaxpr",
    "scatter-min": "update_jaxpr",
    "scatter-mul": "update_jaxpr",
    "scatter-sub": "update_jaxpr",
}
"""For each such primitive, the parameter that holds its body or its bodies."""


def can_widen(eqn: Equation) -> bool:
    """Whether it has such a body, with half precision and no product in it."""
    if eqn.primitive.name not in BODY_PARAMETERS:
        return False
    return _operations.has_halves(eqn) and not _operations.has_products(eqn)


def widened(eqn: Equation, in_float32: Walker) -> dict[str, Any]:
    """The changes to the equation's parameters with which it takes and gives float32."""
    name = BODY_PARAMETERS[eqn.primitive.name]
    bodies = eqn.params[name]
    if isinstance(bodies, tuple):
        return {name: tuple(_traced_again(body, in_float32) for body in bodies)}
    return {name: _traced_again(bodies, in_float32)}


def _traced_again(body: Closed, in_float32: Walker) -> Closed:
    jaxpr = _operations.opened(body)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        results = in_float32.call(body, values_of(arrays), Place())
        return in_float32.carried(results, jaxpr.outvars)

    types = []
    for variable in jaxpr.invars:
        is_half = _operations.is_half(variable)
        types.append(variable.aval.update(dtype=jnp.dtype("float32")) if is_half else variable.aval)
    closed = jax.make_jaxpr(function)(*types)
    return closed.jaxpr if isinstance(body, core.Jaxpr) else closed
